"""A first-in, first-out semaphore whose holders each take several of its units."""

import asyncio
from collections.abc import Hashable


class WeightedSemaphore[H: Hashable]:
    """Grants `capacity` units to holders of class `H`, in the order of their requests."""

    def __init__(self, capacity: int) -> None:
        self.holders: dict[H, int] = {}
        self._available = capacity
        self._waiters: dict[H, tuple[int, asyncio.Future[None]]] = {}

    def request(self, holder: H, weight: int) -> asyncio.Future[None]:
        """Returns a future of the grant. The caller must call `release`, granted or not."""
        granted = asyncio.Future[None]()
        self._waiters[holder] = (weight, granted)
        self._grant()
        return granted

    def release(self, holder: H) -> None:
        self._waiters.pop(holder, None)
        self._available += self.holders.pop(holder, 0)
        self._grant()

    def _grant(self) -> None:
        while self._waiters:
            holder, (weight, granted) = next(iter(self._waiters.items()))
            if weight > self._available:
                return
            del self._waiters[holder]
            self._available -= weight
            self.holders[holder] = weight
            if not granted.done():
                granted.set_result(None)
