"""Tracks whether a runtime is idle, and whether it has failed."""

import asyncio
from collections.abc import Callable


class InFlightTracker:
    """Counts a runtime's in-flight operations, and keeps the failure that `stop` will raise.

    An operation increments `count` when it begins, and calls `end_operation` when it ends.

    Args:
        ignore_failures: If True, `record_failure` does nothing.
        on_failure: Called with each error that becomes `failure`.
    """

    def __init__(
        self, *, ignore_failures: bool, on_failure: Callable[[BaseException], None]
    ) -> None:
        self.count = 0
        self.failure: BaseException | None = None
        self._on_failure = on_failure
        self._ignore_failures = ignore_failures
        self._waiters: list[asyncio.Future[None]] = []

    def end_operation(self) -> None:
        self.count -= 1
        if not self.count and self._waiters:
            self._wake_waiters()

    def record_failure(self, error: BaseException) -> None:
        """Keeps the first `error` that an event's delivery or handler raises."""
        if not self._ignore_failures and self.failure is None:
            self.failure = error
            self._wake_waiters()
            self._on_failure(error)

    def raise_if_failed(self) -> None:
        """Raises and clears `failure`, if there is one."""
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    async def wait_until_idle(self) -> None:
        """Waits until `count` is 0 or a failure has been recorded."""
        while self.count and self.failure is None:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def _wake_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
