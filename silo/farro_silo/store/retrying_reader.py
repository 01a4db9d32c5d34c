"""Reads that retry for as long as the store is unavailable."""

from collections.abc import Awaitable, Sequence
from typing import Any

from farro_silo.store.database import Database, Row, Statement
from farro_silo.store.retry import StoreRetrier


class RetryingReader:
    """The read methods of `Database`, retried on `StoreUnavailable`.

    Retries have no limit, so each caller needs a deadline or an owner that cancels it.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._retry = StoreRetrier("read")

    def fetch(self, sql: str, *parameters: Any) -> Awaitable[Sequence[Row]]:
        return self._retry(self._database.fetch, sql, *parameters)

    def fetch_slow(self, sql: str, *parameters: Any) -> Awaitable[Sequence[Row]]:
        return self._retry(self._database.fetch_slow, sql, *parameters)

    def lookup(self, statement: Statement, *key: Any) -> Awaitable[Row | None]:
        return self._retry(self._database.lookup, statement, key)

    async def fetch_for_rows(self, statement: Statement, rows: Sequence[Row]) -> Sequence[Row]:
        return await self._retry(self._database.fetch_for_rows, statement, rows) if rows else []
