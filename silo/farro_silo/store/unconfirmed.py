"""The messages that left their inboxes on a stream to another process, which may yet lose them."""

from typing import NamedTuple

from farro_silo.store.database import Statement
from farro_silo.store.retrying_reader import RetryingReader

SAVE_UNCONFIRMED = Statement(
    "stream text, sequence int, row_id int, incarnation text, "
    "target blob, id text, metadata blob, sent_at real, size int, body blob",
    "INSERT INTO unconfirmed_messages SELECT * FROM r",
)
_JOIN_RANGES = """r JOIN unconfirmed_messages u
    ON u.stream = r.stream AND u.sequence BETWEEN r.first AND r.last"""
DEAD_LETTER_UNCONFIRMED = Statement(
    "stream text, first int, last int, reason text, dead_lettered_at real",
    f"""INSERT INTO dead_letters
        (target, id, metadata, sent_at, size, body, reason, dead_lettered_at)
    SELECT target, id, metadata, sent_at, size, body, reason, dead_lettered_at
    FROM {_JOIN_RANGES} ORDER BY u.sequence""",
    is_unbounded=True,
)
DELETE_UNCONFIRMED = Statement(
    "stream text, first int, last int",
    f"""DELETE FROM unconfirmed_messages WHERE {{physical_id}} {{in_subquery}}(
        SELECT u.{{physical_id}} FROM {_JOIN_RANGES}))""",
    is_unbounded=True,
)


class UnconfirmedRow(NamedTuple):
    """The summary of a row of `unconfirmed_messages`."""

    sequence: int
    size: int
    is_orphaned: bool
    """Whether the incarnation that sent the message has stopped or been fenced."""


class UnconfirmedRows:
    """Queries on `unconfirmed_messages`."""

    def __init__(self, reader: RetryingReader) -> None:
        self._reader = reader

    async def find_next_stream(self, after: str) -> str | None:
        """Returns the lowest stream id above `after` that has a row."""
        sql = "SELECT stream FROM unconfirmed_messages WHERE stream > $1 ORDER BY stream LIMIT 1"
        rows = await self._reader.fetch(sql, after)
        return rows[0][0] if rows else None

    async def list_rows(
        self, stream: str, first: int, last: int, limit: int
    ) -> list[UnconfirmedRow]:
        """Returns the rows of `stream` with ``first <= sequence <= last``, in that order."""
        sql = """SELECT sequence, size, incarnation NOT IN (SELECT id FROM fences WHERE fenced = 0)
            FROM unconfirmed_messages WHERE stream = $1 AND sequence BETWEEN $2 AND $3
            ORDER BY sequence LIMIT $4"""
        rows = await self._reader.fetch(sql, stream, first, last, limit)
        return [UnconfirmedRow(row[0], row[1], bool(row[2])) for row in rows]
