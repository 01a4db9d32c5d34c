"""The store's time, which a silo uses for every wall time that it stores or compares.

It is the host's monotonic clock plus an offset, so reading it needs no round trip, and a change to
the host's wall clock doesn't affect it.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress

from farro_client.routing.cluster_clock import read_clock
from farro_silo.store.database import Database, StoreUnavailable

_SYNC_INTERVAL_SECONDS = 1.0
_RESOLUTION_SECONDS = 0.002
_MAX_DRIFT_SECONDS = 1.0
"""A larger correction is a step of the database's clock, which may be a temporary fault."""
_STEP_CONFIRMATION_SECONDS = 60.0

log = logging.getLogger("farro.store")


class StoreClock:
    """Follows the database's clock, but ignores a step until it has lasted for a minute."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._offset = time.time() - read_clock()
        self._min_time = -math.inf
        """Keeps the time from decreasing when a drift is corrected."""
        self._step_detected_at: float | None = None
        self._is_synchronized = False

    def get_time(self) -> float:
        """Returns the store's time, in seconds since the Unix epoch."""
        return max(read_clock() + self._offset, self._min_time)

    def get_expiry_time(self) -> float:
        """Returns the earlier of the store's time and the host's, against which data expires.

        A deletion can't be undone, so one clock that is ahead must not cause any.
        """
        return min(self.get_time(), time.time())

    async def run(self) -> None:
        """Synchronizes periodically. During a store outage, the offset stays as it is."""
        while True:
            await asyncio.sleep(_SYNC_INTERVAL_SECONDS)
            with suppress(StoreUnavailable):
                await self.synchronize()

    async def synchronize(self) -> None:
        sent_at = read_clock()
        [(store_time,)] = await self._database.fetch(self._database.current_time_sql)
        received_at = read_clock()
        # The database read its clock at an unknown point of the round trip. Any offset between
        # these bounds agrees with its answer, so a slow round trip introduces no error.
        min_offset = store_time - received_at - _RESOLUTION_SECONDS
        max_offset = store_time - sent_at + _RESOLUTION_SECONDS
        offset = min(max(self._offset, min_offset), max_offset)
        correction = offset - self._offset
        if abs(correction) <= _MAX_DRIFT_SECONDS:
            self._min_time = self.get_time() if self._is_synchronized else -math.inf
        elif self._is_synchronized and not self._confirm_step(correction, received_at):
            return
        else:
            self._min_time = -math.inf
        self._offset, self._step_detected_at, self._is_synchronized = offset, None, True

    def _confirm_step(self, correction: float, now: float) -> bool:
        """Records that the clocks differ by `correction`, and returns whether to follow it."""
        if self._step_detected_at is None:
            self._step_detected_at = now
            log.warning(
                "the clock of the store %s has stepped by %+.1f s; "
                "this silo will follow it if the step lasts for %g s",
                self._database.location,
                correction,
                _STEP_CONFIRMATION_SECONDS,
            )
        return now - self._step_detected_at >= _STEP_CONFIRMATION_SECONDS
