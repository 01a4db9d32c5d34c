"""Reads step logs. Each row is one flush of a turn's buffered results."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from farro_silo.store.database import Statement
from farro_silo.store.retrying_reader import RetryingReader

_FIND_LOG = Statement(
    "log_id text",
    """SELECT r.log_id FROM r WHERE EXISTS (SELECT 1 FROM step_logs t WHERE t.log_id = r.log_id)""",
)
_FIND_ONLY_ROW = Statement(
    "log_id text", "SELECT t.log_id, body FROM r JOIN step_logs t ON t.log_id = r.log_id"
)
_PAGE_ROWS = 16


class LogRow(NamedTuple):
    """A row of the table `step_logs`."""

    log_id: str
    scope: bytes | None
    expires_at: int
    body: bytes


class StepLogs:
    """Queries on stored step logs."""

    def __init__(self, reader: RetryingReader) -> None:
        self._reader = reader

    async def exists(self, log_id: str) -> bool:
        return await self._reader.lookup(_FIND_LOG, log_id) is not None

    async def read_rows(self, log_id: str) -> AsyncIterator[bytes]:
        """Yields the bodies of a log's rows, in the order that they were written."""
        sql = """SELECT row_id, body FROM step_logs WHERE log_id = $1 AND row_id > $2
            ORDER BY row_id LIMIT $3"""
        after = 0
        while rows := await self._reader.fetch(sql, log_id, after, _PAGE_ROWS):
            after = rows[-1][0]
            for row in rows:
                yield row[1]

    async def find_only_row(self, log_id: str) -> bytes | None:
        """Returns the body of a log that has one row."""
        row = await self._reader.lookup(_FIND_ONLY_ROW, log_id)
        return row[1] if row else None

    async def read_scope(self, scope: str, first_row_id: int) -> AsyncIterator[tuple[int, bytes]]:
        """Yields the id and the body of the rows of all the logs in `scope`, oldest first."""
        sql = """SELECT row_id, body FROM step_logs WHERE scope = $1 AND row_id >= $2
            ORDER BY row_id LIMIT $3"""
        while rows := await self._reader.fetch(sql, scope.encode(), first_row_id, _PAGE_ROWS):
            first_row_id = rows[-1][0] + 1
            for row in rows:
                yield row[0], row[1]
            await asyncio.sleep(0)  # SQLite reads block the event loop
