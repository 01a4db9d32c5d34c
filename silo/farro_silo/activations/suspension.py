"""Ends a turn that only waits, so that it holds no memory until it can continue."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import NamedTuple

from farro.errors import FarroError
from farro_client.routing.pending_calls import PendingCall
from farro_silo.activations.step_attempt import StepAttempt

# Another branch of the handler has this long to start a step.
_SUSPENSION_DELAY_SECONDS = 0.005


class Suspended(FarroError):
    """The cancel reason of a turn that runs again at `wake_at`. It is not a failed attempt."""

    def __init__(self, wake_at: float, awaited_ids: frozenset[str]) -> None:
        super().__init__("the turn is suspended")
        self.wake_at = wake_at
        self.awaited_ids = awaited_ids


class _Waiter(NamedTuple):
    """One wait of a handler."""

    step: StepAttempt | None
    wake_at: float
    awaited_id: str | None
    task: asyncio.Task[object] | None


class Suspender:
    """Suspends a turn once something in it waits, and no step or nested call is in progress."""

    def __init__(
        self,
        cancel_turn: Callable[[FarroError], None],
        active_steps: Mapping[str, object],
        pending_calls: set[PendingCall],
        count_preparing_calls: Callable[[], int],
    ) -> None:
        self._cancel_turn = cancel_turn
        self._active_steps = active_steps
        self._pending_calls = pending_calls
        self._count_preparing_calls = count_preparing_calls
        self._waiters: dict[asyncio.Future[None], _Waiter] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def wait(
        self,
        step: StepAttempt | None,
        wake_at: float,
        timeout: float = math.inf,
        awaited_id: str | None = None,
    ) -> None:
        """Returns after `timeout` seconds or `notify(awaited_id)`, unless it suspends the turn."""
        woken = asyncio.get_running_loop().create_future()
        self._waiters[woken] = _Waiter(step, wake_at, awaited_id, asyncio.current_task())
        self.schedule_check()
        try:
            await asyncio.wait([woken], timeout=None if timeout == math.inf else timeout)
        finally:
            self._waiters.pop(woken, None)

    def list_waiting_tasks(self) -> list[asyncio.Task[object] | None]:
        return [waiter.task for waiter in self._waiters.values()]

    def notify(self, awaited_id: str) -> None:
        for woken, waiter in list(self._waiters.items()):
            if waiter.awaited_id == awaited_id:
                del self._waiters[woken]
                woken.set_result(None)
        self.schedule_check()

    def schedule_check(self, _: object = None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._waiters:
            self._timer = asyncio.get_running_loop().call_later(
                _SUSPENSION_DELAY_SECONDS, self._suspend_if_idle, context=Context()
            )

    def _suspend_if_idle(self) -> None:
        waiters = self._waiters.values()
        waiting_steps = {
            step.key for waiter in waiters if waiter.step for step in waiter.step.iterate_ancestry()
        }
        if not waiters or self._active_steps.keys() - waiting_steps:
            return  # the end of a step schedules another check
        if self._count_preparing_calls():
            return  # so does the end of a call's preparation
        for call in self._pending_calls:
            if not call.future.done():
                return call.future.add_done_callback(self.schedule_check, context=Context())
        awaited_ids = frozenset(waiter.awaited_id for waiter in waiters if waiter.awaited_id)
        self._cancel_turn(Suspended(min(waiter.wake_at for waiter in waiters), awaited_ids))
