"""One timer for many deadlines. A timer for each call would cost more than the call does."""

import asyncio
import math
from collections.abc import Callable
from contextvars import Context
from time import monotonic

_RESOLUTION_SECONDS = 0.002


class DeadlineTimer:
    """A timer that is set for the earliest of many deadlines on the monotonic clock.

    When it fires, it calls `expire` with the current time. `expire` must handle the deadlines that
    have passed, and return the earliest remaining one, or infinity.
    """

    __slots__ = ("_expire", "_timer", "next_deadline")

    def __init__(self, expire: Callable[[float], float]) -> None:
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None
        self.next_deadline = math.inf

    def schedule(self, deadline: float) -> None:
        """Sets the timer for `deadline`, unless it is already set for an earlier time."""
        if deadline < self.next_deadline:
            self.cancel()
            self.next_deadline = deadline
            delay = max(deadline - monotonic(), 0) + _RESOLUTION_SECONDS
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(delay, self._on_timer, context=Context())

    def cancel(self) -> None:
        self.next_deadline = math.inf
        if self._timer:
            self._timer.cancel()

    def _on_timer(self) -> None:
        self.next_deadline = math.inf
        now = monotonic()
        earliest = self._expire(now)
        # Waiting 20 times as long as `expire` took limits its scans to 5% of the loop's time.
        self.schedule(max(earliest, now + 20 * (monotonic() - now)))
