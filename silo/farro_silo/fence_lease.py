"""A silo may run turns and send messages only while it has recently read its fence row as unfenced.

A silo that fences another waits `FENCE_LEASE_SECONDS` before it activates that silo's agents, so
the two never serve the same agent at the same time.
"""

import asyncio

from farro_client.routing.cluster_clock import read_clock

FENCE_LEASE_SECONDS = 1.0


class FenceLease:
    """An incarnation's lease on its fence row. Its times are values of `read_clock`."""

    __slots__ = ("_is_revoked", "_loop", "_renewed", "expires_at", "valid_since")

    def __init__(self) -> None:
        self.expires_at = 0.0
        self.valid_since = 0.0
        """The time of the last renewal that followed an expiry."""
        self._is_revoked = False
        self._renewed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def is_valid(self) -> bool:
        return read_clock() < self.expires_at

    def renew(self, read_started_at: float) -> None:
        """Extends the lease from `read_started_at`, a time before the fence row was read.

        Any thread may call this method.
        """
        had_expired = not self.is_valid()
        self.expires_at = read_started_at + FENCE_LEASE_SECONDS
        if self._is_revoked:
            self.expires_at = 0.0
        elif had_expired:
            self.valid_since = read_started_at
        self._loop.call_soon_threadsafe(self._renewed.set)

    def revoke(self) -> None:
        """Ends the lease permanently."""
        self._is_revoked = True
        self.expires_at = 0.0

    async def wait_until_valid(self) -> None:
        while not self.is_valid():
            self._renewed.clear()
            await self._renewed.wait()
