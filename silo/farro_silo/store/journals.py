"""Reads journals.

A journal's key is its agent's id, the byte 0xFF (which never occurs in UTF-8), and its name.
"""

import asyncio

from farro_silo.store.retrying_reader import RetryingReader

_PAGE_ROWS = 500


def format_journal_key(agent: str, name: str) -> bytes:
    return b"%b\xff%b" % (agent.encode(), name.encode())


def get_journal_key_range(agent: str) -> tuple[bytes, bytes]:
    """Returns inclusive bounds on the keys of all the journals of `agent`."""
    return agent.encode() + b"\xff", agent.encode() + b"\xff\xff"


class Journals:
    """Queries on stored journals."""

    def __init__(self, reader: RetryingReader) -> None:
        self._reader = reader

    async def get_length(self, key: bytes) -> int:
        rows = await self._reader.fetch("SELECT length FROM journals WHERE journal = $1", key)
        return int(rows[0][0]) if rows else 0

    async def get_lengths(self, agent: str) -> dict[str, int]:
        """Returns the length of each journal of `agent`, by journal name."""
        sql = "SELECT journal, length FROM journals WHERE agent = $1"
        rows = await self._reader.fetch(sql, agent.encode())
        return {row[0].partition(b"\xff")[2].decode(): row[1] for row in rows}

    async def read_entries(self, key: bytes, after: int, until: int) -> list[bytes]:
        """Returns the entries with ``after < position <= until``. Positions start at 1."""
        sql = """SELECT body FROM journal_entries
            WHERE journal = $1 AND position > $2 AND position <= $3 ORDER BY position"""
        entries: list[bytes] = []
        for start in range(after, until, _PAGE_ROWS):
            if entries:
                await asyncio.sleep(0)  # SQLite reads block the event loop, so yield between pages.
            rows = await self._reader.fetch(sql, key, start, min(start + _PAGE_ROWS, until))
            entries += (row[0] for row in rows)
        return entries
