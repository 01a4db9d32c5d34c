"""Finds the message whose handler crashes its silo, and fails it within five crashes.

A turn that may have been running during a crash is a *suspect*. It commits a marker before it runs,
and deletes it with its outcome, so a marker that is left counts one more crash. The more crashes a
suspect has, the fewer other suspects run with it, until it crashes a silo by itself.

A suspect that runs for much longer than it took to crash before is cleared early, so that a long
turn neither delays the others nor collects their crashes.
"""

import asyncio
import math

from farro.errors import AgentError
from farro.limits import IDEMPOTENCY_SECONDS
from farro_client.protocol.idempotency import compute_digest
from farro_silo.activations.activation import Turn
from farro_silo.activations.lifecycle_turns import DeactivationTurn
from farro_silo.activations.nested_calls import READONLY_PREFIX
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.activations.weighted_semaphore import WeightedSemaphore
from farro_silo.store.crashes import MarkerDeletion, TurnMarker

SILO_CRASHED = "SiloCrashed"
"""The `AgentError.type` of a turn that was found to crash its silo."""

_CAPACITY = 64
_WEIGHTS = (0, 1, 8, _CAPACITY)
"""By a marker's crash count. So any number of suspects run at once, then 64, then 8, then one."""
MAX_CRASHES = len(_WEIGHTS) + 1
"""The first crash has no marker."""
_CLEARANCE_MARGIN_SECONDS = 5.0
_DEADLOCK_CHECK_SECONDS = 0.2
_NOT_RUNNING = math.inf
"""As a marker's `started_at`, this is later than any crash."""


class Quarantine:
    """Marks and throttles the suspects of one silo."""

    def __init__(self, writer: TurnWriter) -> None:
        self.last_crash_at = math.inf
        """0 if no silo has ever crashed; infinite while it has to be read from the store."""
        self._writer = writer
        self._crashes = writer.store.crashes
        self._semaphore = WeightedSemaphore[Turn](_CAPACITY)
        self._reload_lock = asyncio.Lock()
        self._takeover_count = 0
        self._crashing_addresses: set[str] = set()
        """The agents that were found to have caused the last crash."""

    def on_takeover(self) -> None:
        self.last_crash_at = math.inf
        self._takeover_count += 1
        self._crashing_addresses.clear()

    async def admit(self, turn: Turn) -> AgentError | None:
        """Waits until a turn may run, or returns the error for one that has crashed too often."""
        await self._reload_last_crash()
        if not (self.last_crash_at and turn.may_have_crashed(self.last_crash_at)):
            return None
        address, last_crash_at = turn.activation.address, self.last_crash_at
        # The hook has no message, so all of an agent's deactivations share one marker.
        is_hook = isinstance(turn, DeactivationTurn)
        key = compute_digest(address, "on_deactivate" if is_hook else turn.get_replay_id())
        marker = await self._crashes.find_marker(key) or TurnMarker(key, 0, _NOT_RUNNING, 0.0, 0)
        crash_count, crash_delay = marker.crash_count, marker.crash_delay
        if marker.started_at <= last_crash_at:
            crash_count, crash_delay = crash_count + 1, last_crash_at - marker.started_at
        if is_hook and crash_count >= len(_WEIGHTS):
            return AgentError(  # The marker remains, so that later deactivations fail too.
                SILO_CRASHED,
                f"the silo of {address} crashed {MAX_CRASHES} times while its on_deactivate was "
                f"running, so that hook is skipped for {IDEMPOTENCY_SECONDS / 3600:g} hours",
            )
        suspicion = _Suspicion(key, turn, self._semaphore, self._writer)
        turn.begin_suspicion(suspicion)
        # Such an agent's next message may crash too, which must not count against a lone suspect.
        weight_index = max(crash_count, address in self._crashing_addresses)
        if crash_count >= len(_WEIGHTS):
            self._crashing_addresses.add(address)
            return AgentError(
                SILO_CRASHED,
                f"the silo of {address} crashed {MAX_CRASHES} times while "
                f"{turn.handler.function.__qualname__} was handling this message, so it is not run "
                "again",
            )
        if weight_index and not self._list_admitted_callers(turn):
            await self._acquire_share(turn, _WEIGHTS[weight_index])
        now = self._writer.store.clock.get_time()
        await suspicion.mark(
            TurnMarker(key, crash_count, now, crash_delay, int(now + IDEMPOTENCY_SECONDS))
        )
        if weight_index:
            suspicion.clear_after(2 * crash_delay + _CLEARANCE_MARGIN_SECONDS)
        return None

    async def _acquire_share(self, turn: Turn, weight: int) -> None:
        """Takes the share of any holder whose call is queued behind `turn`, as both would wait."""
        granted = self._semaphore.request(turn, weight)
        while not granted.done():
            await asyncio.wait([granted], timeout=_DEADLOCK_CHECK_SECONDS)
            for queued in () if granted.done() else turn.activation.list_queued_turns():
                for holder in self._list_admitted_callers(queued):
                    assert isinstance(holder.suspicion, _Suspicion)
                    holder.suspicion.give_up_share()

    async def _reload_last_crash(self) -> None:
        async with self._reload_lock:
            while self.last_crash_at == math.inf:
                takeover_count = self._takeover_count
                last_crash_at = await self._crashes.get_last_crash_time()
                if takeover_count == self._takeover_count:
                    self.last_crash_at = last_crash_at

    def _list_admitted_callers(self, turn: Turn) -> list[Turn]:
        """A nested call runs under its caller's share of the semaphore, which it would wait for."""
        callers = {entry.removeprefix(READONLY_PREFIX) for entry in turn.call_chain}
        holders = self._semaphore.holders if callers else ()
        return [holder for holder in holders if holder.activation.address in callers]


class _Suspicion:
    """One suspect's marker, and its share of the semaphore."""

    def __init__(
        self, key: str, turn: Turn, semaphore: WeightedSemaphore[Turn], writer: TurnWriter
    ) -> None:
        self._key = key
        self._turn = turn
        self._semaphore = semaphore
        self._writer = writer
        self._timer: asyncio.TimerHandle | None = None
        self._marker: TurnMarker | None = None

    def mark(self, marker: TurnMarker) -> asyncio.Future[None]:
        """Returns a future that is done once `marker` has committed."""
        self._marker, write = marker, self._turn.build_empty_write()
        write.add_record(marker)
        return self._writer.submit(write)

    def give_up_share(self) -> None:
        """Lets other suspects run. The turn keeps its count, and collects none of their crashes."""
        if self._marker is not None and not self._turn.is_ended:
            self.mark(self._marker._replace(started_at=_NOT_RUNNING))
            self._semaphore.release(self._turn)

    def clear_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._clear)

    def end(self) -> MarkerDeletion:
        if self._timer is not None:
            self._timer.cancel()
        self._semaphore.release(self._turn)
        return MarkerDeletion(self._key)

    def _clear(self) -> None:
        if not self._turn.is_ended:
            write = self._turn.build_empty_write()
            self._turn.end_suspicion(write)
            self._writer.submit(write)
