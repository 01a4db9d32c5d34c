"""Determines whether the store accepts commits, which a successful read doesn't show."""

import asyncio
import math
import time

from farro_silo.store.database import Database, StoreUnavailable

_PROBE_TIMEOUT_SECONDS = 2.0
_PROBE_INTERVAL_SECONDS = 0.25
_PROBE = """INSERT INTO counters VALUES ('readiness_probe_count', 1)
    ON CONFLICT (name) DO UPDATE SET value = counters.value + 1"""


class Readiness:
    """Combines the committer's status with a probe write, which covers a silo that is idle."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_commit_failing = False
        self._probe_lock = asyncio.Lock()
        self._probed_at = -math.inf
        self._did_probe_commit = False

    def set_commit_failing(self, is_failing: bool) -> None:
        self._is_commit_failing = is_failing

    async def can_commit(self) -> bool:
        """Writes at most once in `_PROBE_INTERVAL_SECONDS`, however many callers there are."""
        if self._is_commit_failing:
            return False
        async with self._probe_lock:
            if time.monotonic() - self._probed_at > _PROBE_INTERVAL_SECONDS:
                self._did_probe_commit = await self._run_probe()
                self._probed_at = time.monotonic()
        return self._did_probe_commit

    async def _run_probe(self) -> bool:
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                await self._database.execute(_PROBE)
        except StoreUnavailable, TimeoutError:
            return False
        return True
