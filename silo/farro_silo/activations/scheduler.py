"""Runs turns on asyncio tasks, in the order that they became ready.

Creating a task costs a large share of a short turn, so one task runs ready turns one after another
for as long as none of them suspends. Once one does, each of the others gets a task of its own.

Libraries key sessions and cancel scopes on `asyncio.current_task()`. So a task runs no further
turn once a turn has left a reference to it, a callback on it or a context variable in it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from sys import getrefcount
from time import monotonic
from weakref import getweakrefcount

# After this many turns of one agent, a task yields so that their replies can be sent.
_MAX_CONSECUTIVE_TURNS = 64
# After this long, the agent's next turn is delayed. Another agent's call needs several
# iterations of the event loop, and would otherwise wait for one slow turn in each of them.
_TIME_SLICE_SECONDS = 0.05
_PAUSE_SECONDS = 0.002


class Scheduler[D, T]:
    """A queue of ready turns, of class `T`, and the tasks that run them.

    Args:
        dispatcher: The first argument of `run_turn`.
        run_turn: Runs a turn on the given task, and returns its agent's next turn if that is ready.
        create_context: Creates the context of a new task.
        own_variable_count: The number of context variables that `run_turn` sets for every turn.
    """

    def __init__(
        self,
        dispatcher: D,
        run_turn: Callable[[D, T, asyncio.Task[None]], Awaitable[T | None]],
        create_context: Callable[[], Context],
        own_variable_count: int,
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._dispatcher = dispatcher
        self._run_turn = run_turn
        self._create_context = create_context
        self._own_variable_count = own_variable_count
        self._loop = asyncio.get_running_loop()
        self._ready: deque[T] = deque()
        self._unstarted_task_count = 0

    def add(self, turn: T) -> None:
        self._ready.append(turn)
        if not self._unstarted_task_count:
            self._spawn_worker()

    def _add_after_slice(self, turn: T, slice_ends_at: float) -> None:
        if monotonic() > slice_ends_at:
            self._loop.call_later(_PAUSE_SECONDS, self.add, turn, context=Context())
        else:
            self.add(turn)

    def _spawn_worker(self) -> None:
        self._unstarted_task_count += 1
        context = self._create_context()
        self.tasks.add(
            asyncio.Task(self._run_worker(), loop=self._loop, name="turn", context=context)
        )

    def _spawn_workers(self) -> None:
        for _ in range(len(self._ready) - self._unstarted_task_count):
            self._spawn_worker()

    async def _run_worker(self) -> None:
        self._unstarted_task_count -= 1
        ready, run_turn, own_variable_count = self._ready, self._run_turn, self._own_variable_count
        # Turns that become ready from now on wait for the next iteration of the event loop.
        remaining_count = len(ready)
        # This callback runs only if a turn suspends.
        needs_workers = remaining_count > self._unstarted_task_count + 1
        spawn_handle = self._loop.call_soon(self._spawn_workers) if needs_workers else None
        task = asyncio.current_task(self._loop)
        assert task is not None
        references, weak_references = getrefcount(task), getweakrefcount(task)
        context, dispatcher = task.get_context(), self._dispatcher
        slice_ends_at = monotonic() + _TIME_SLICE_SECONDS
        try:
            while remaining_count and ready:
                remaining_count -= 1
                turn: T | None = ready.popleft()
                consecutive_count = 0
                while turn is not None:
                    turn = await run_turn(dispatcher, turn, task)
                    if (
                        getrefcount(task) != references
                        or getweakrefcount(task) != weak_references
                        or task._callbacks
                        or task.cancelling()
                        or len(context) > own_variable_count
                    ):
                        if turn is not None:
                            self._add_after_slice(turn, slice_ends_at)
                        return
                    if turn is None:
                        break
                    consecutive_count += 1
                    if monotonic() > slice_ends_at:
                        self._add_after_slice(turn, slice_ends_at)
                        return
                    if consecutive_count == _MAX_CONSECUTIVE_TURNS:
                        self.add(turn)
                        break
            if spawn_handle is not None:
                spawn_handle.cancel()  # it would give a task to each turn of the next batch
        finally:
            self.tasks.discard(task)
