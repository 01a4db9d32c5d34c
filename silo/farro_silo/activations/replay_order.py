"""Returns replayed steps in the order in which they first finished.

Steps that share a name are told apart by their count. Where concurrent branches start them, the
counts follow the order in which the branches' earlier steps finished, so a replay has to repeat it.
"""

import asyncio
import heapq
from itertools import count

# A step that an earlier attempt ran may never come, as when the handler's code has changed.
_MISSING_STEP_TIMEOUT_SECONDS = 0.1


class ReplayOrder:
    """Counts the steps of one scope that have started, and those that have finished."""

    __slots__ = ("_tiebreakers", "_timer", "_waiters", "finished_count", "started_count")

    def __init__(self) -> None:
        self.started_count = self.finished_count = 0
        self._waiters: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._tiebreakers = count()
        self._timer: asyncio.TimerHandle | None = None

    def record_start(self) -> None:
        self.started_count += 1
        self._schedule_release()

    def record_finish(self) -> tuple[int, int]:
        """Returns the counts of finished and of started steps, for a later `wait_for_counts`."""
        counts = self.finished_count, self.started_count
        self.finished_count += 1
        self._schedule_release()
        return counts

    async def wait_for_counts(self, finished_count: int, started_count: int) -> None:
        """Waits until at least as many steps have finished and started as on the first attempt."""
        if finished_count > self.finished_count or started_count > self.started_count:
            released = asyncio.get_running_loop().create_future()
            waiter = (finished_count, started_count, next(self._tiebreakers), released)
            heapq.heappush(self._waiters, waiter)
            self._schedule_release()
            await released

    def _schedule_release(self) -> None:
        if self._waiters:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            finished_count, started_count, _, released = self._waiters[0]
            if released.done() or (
                finished_count <= self.finished_count and started_count <= self.started_count
            ):
                self._release_first()
            else:
                loop = released.get_loop()
                self._timer = loop.call_later(_MISSING_STEP_TIMEOUT_SECONDS, self._release_first)

    def _release_first(self) -> None:
        """The released step calls `record_finish`, which schedules the next release."""
        finished_count, started_count, _, released = heapq.heappop(self._waiters)
        self.finished_count = max(self.finished_count, finished_count)
        self.started_count = max(self.started_count, started_count)
        if released.done():
            self._schedule_release()
        else:
            released.set_result(None)
