"""The time of the cluster's last crash, and the markers of the turns that ran after one."""

from typing import NamedTuple

from farro_silo.store.database import Database, Statement
from farro_silo.store.retrying_reader import RetryingReader

SAVE_TURN_MARKERS = Statement(
    "key text, crash_count int, started_at real, crash_delay real, expires_at int",
    """INSERT INTO turn_markers SELECT * FROM r WHERE true
    ON CONFLICT (key) DO UPDATE SET crash_count = excluded.crash_count,
        started_at = excluded.started_at, crash_delay = excluded.crash_delay,
        expires_at = excluded.expires_at""",
)
DELETE_TURN_MARKERS = Statement(
    "key text", "DELETE FROM turn_markers WHERE key IN (SELECT key FROM r)"
)
_FIND_MARKER = Statement("key text", "SELECT m.* FROM r JOIN turn_markers m ON m.key = r.key")


class TurnMarker(NamedTuple):
    """A row of `turn_markers`. It commits before a turn runs, and is deleted with its outcome."""

    key: str
    crash_count: int
    """The number of crashes that earlier marked attempts ended in."""
    started_at: float
    crash_delay: float
    """The seconds from the start of the previous attempt until its crash was detected."""
    expires_at: int


class MarkerDeletion(NamedTuple):
    """Deletes the `TurnMarker` that has `key`."""

    key: str


class Crashes:
    """Records crashes, and reads turn markers."""

    def __init__(self, database: Database, reader: RetryingReader) -> None:
        self._database = database
        self._reader = reader

    async def record_crash(self, detected_at: float) -> None:
        sql = """INSERT INTO counters VALUES ('last_crash_ms', $1)
            ON CONFLICT (name) DO UPDATE SET value = excluded.value"""
        await self._database.execute(sql, int(detected_at * 1000))

    async def get_last_crash_time(self) -> float:
        """Returns 0 if no silo has ever crashed."""
        rows = await self._reader.fetch("SELECT value FROM counters WHERE name = 'last_crash_ms'")
        return rows[0][0] / 1000 if rows else 0.0

    async def find_marker(self, key: str) -> TurnMarker | None:
        row = await self._reader.lookup(_FIND_MARKER, key)
        return None if row is None else TurnMarker(*row)
