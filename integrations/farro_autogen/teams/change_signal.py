"""Lets tasks wait for a predicate on mutable state."""

import asyncio
from collections.abc import Callable


class ChangeSignal:
    """A condition variable without a lock, so that synchronous code can notify it."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        """Makes every waiting task evaluate its predicate again."""
        self._event.set()
        self._event.clear()

    async def wait_until(self, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
        """Waits until `predicate` is true. Returns False if `timeout` seconds pass first."""
        if predicate():
            return True
        try:
            async with asyncio.timeout(timeout):
                while not predicate():
                    await self._event.wait()
        except TimeoutError:
            return predicate()
        return True
