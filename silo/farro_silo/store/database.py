"""The interface that hides the differences between SQLite and PostgreSQL.

The other modules of this package write their SQL once, against this interface.
"""

from collections.abc import Awaitable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, Protocol

from farro.errors import FarroError

Row = Sequence[Any]


class StoreUnavailable(FarroError):
    """The database did not respond, or can't write for now. A write may still have committed."""


class StoreFull(StoreUnavailable):
    """The database's disk has no space for a write."""


class Conflict(FarroError):
    """A checked statement changed too few rows, so its transaction was rolled back."""


@dataclass(frozen=True, eq=False)
class Statement:
    """SQL that reads any number of input rows from a table named ``r``."""

    columns: str
    """The names and types of the columns of ``r``, as in ``"agent blob, version int"``."""
    sql: str
    is_checked: bool = False
    """If True, the statement must change one row for each row of ``r``, or `Conflict` is raised."""
    is_unbounded: bool = False
    """If True, one row of ``r`` may change any number of rows or bytes."""

    @cached_property
    def column_names(self) -> list[str]:
        return [column.split()[0] for column in self.columns.split(",")]

    @cached_property
    def column_types(self) -> list[str]:
        return [column.split()[1] for column in self.columns.split(",")]

    @cached_property
    def body_indexes(self) -> list[int]:
        """The indexes of the columns named ``body``, which are the only ones that may be large."""
        return [index for index, name in enumerate(self.column_names) if name == "body"]


BoundStatement = tuple[Statement, Sequence[Row]]


class Execute(Protocol):
    """Runs one statement in an open transaction."""

    def __call__(self, sql: str, /, *parameters: Any) -> Awaitable[Sequence[Row]]: ...


def count_body_bytes(statements: Sequence[BoundStatement]) -> int:
    return sum(
        sum(map(len, filter(None, map(itemgetter(index), rows))))
        for statement, rows in statements
        for index in statement.body_indexes
    )


class Database(Protocol):
    """The connections to one SQLite or PostgreSQL database.

    SQL has ``$1`` parameters, and these placeholders for what differs between the dialects:

    - ``{blob}``, ``{real}`` and ``{serial}`` are column types.
    - ``{physical_id}`` is the hidden column that locates a row.
    - ``{in_subquery}(SELECT ...))`` tests membership. The placeholder opens one parenthesis.
    """

    location: str
    """The database's path or URL without any password, for use in messages."""
    url: str
    """A URL that opens the same database even after the working directory has changed."""

    list_tables_sql: str
    """A query for the names of Farro's tables."""
    current_time_sql: str
    """A query for the database's time, in seconds since the Unix epoch."""

    async def check_writable(self) -> None:
        """Raises `StoreUnavailable` if permissions would make every commit fail."""

    def change_schema(self) -> AbstractAsyncContextManager[Execute]:
        """Opens a transaction that excludes other schema changes, and commits it on exit."""

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Runs a query that an index makes fast. SQLite runs it on the event loop."""

    async def fetch_slow(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Runs a query that may be slow, without blocking the event loop."""

    async def fetch_for_rows(self, statement: Statement, rows: Sequence[Row]) -> Sequence[Row]:
        """Runs the query `statement` with `rows` as its table ``r``."""

    async def lookup(self, statement: Statement, key: Row) -> Row | None:
        """Returns the row for `key`. Each result row of `statement` must start with its key."""

    async def execute(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Runs a write in its own transaction."""

    async def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
        """Bulk-loads `rows` into `table`, keeping their row ids."""

    async def transact(self, statements: Sequence[BoundStatement]) -> None:
        """Runs `statements` atomically. They must be members of `COMMIT`, in that order.

        A statement with no rows changes nothing, but fails if its table can't be written.
        """

    async def acquire_liveness_lock(self, incarnation: str) -> None:
        """Acquires, unless already held, the lock that shows that `incarnation` is alive.

        The lock is released by `close`, or when the process dies. A database server can lose it,
        so the holder calls this method periodically.
        """

    async def is_alive(self, incarnation: str) -> bool:
        """Returns whether a process holds the liveness lock of `incarnation`."""

    async def close(self) -> None: ...
