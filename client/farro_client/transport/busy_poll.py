"""Adaptive busy polling, which keeps the event loop awake briefly after a write."""

import asyncio
import math
from contextvars import Context
from time import perf_counter

_POLL_SECONDS = 0.0005
_MAX_BACKOFF_WRITES = 256


class BusyPoller:
    """Stops the event loop from sleeping just after a write, in case the reply comes at once.

    Waking a sleeping process can cost more than all the rest of a call. A poll that ends without
    a reply is wasted, so each such poll doubles the number of writes that skip polling.
    """

    __slots__ = ("_backoff", "_context", "_is_polling", "_loop", "_writes_to_skip", "deadline")

    def __init__(self, is_enabled: bool) -> None:
        self.deadline = 0.0
        """When the current poll ends. The code that receives the reply resets this to 0."""
        self._loop = asyncio.get_running_loop()
        self._context = Context()
        self._is_polling = False
        self._backoff = 0
        self._writes_to_skip = 0 if is_enabled else math.inf

    def start_polling(self) -> None:
        """Starts a poll after a write, unless the backoff skips this write."""
        if self._writes_to_skip:
            self._writes_to_skip -= 1
        elif not self.deadline:
            self.deadline = perf_counter() + _POLL_SECONDS
            if not self._is_polling:
                self._is_polling = True
                self._loop.call_soon(self._poll, context=self._context)

    def _poll(self) -> None:
        # While a callback is ready, the loop checks its sockets without sleeping.
        if perf_counter() < self.deadline:
            self._loop.call_soon(self._poll, context=self._context)
            return
        if self.deadline:
            self._writes_to_skip = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF_WRITES)
        else:
            self._backoff //= 2
        self._is_polling, self.deadline = False, 0.0
