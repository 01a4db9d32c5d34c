"""SQLite, for silos on one host.

On a worker thread, each statement has to reacquire the GIL from a busy event loop, which takes
longer than most statements do. Operations that are known to be fast therefore run on the event
loop: indexed reads, which in WAL mode never wait for a writer, and a small commit that finds the
write lock free. That commit's fsync also runs on the event loop if the previous fsync was fast.
"""

import asyncio
import math
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import filelock

from farro.errors import ConfigurationError
from farro_silo.store.database import (
    BoundStatement,
    Conflict,
    Execute,
    Row,
    Statement,
    StoreFull,
    StoreUnavailable,
)
from farro_silo.store.sqlite_copy_marker import check_not_partial_copy, compute_marker
from farro_silo.store.sqlite_write_lock import WriteLock

_DIALECT = {
    "blob": "BLOB",
    "real": "REAL",
    "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "physical_id": "rowid",
    "in_subquery": "IN (SELECT * FROM ",
}
_MIN_VERSION = (3, 35)
_MAX_ROWS_PER_STATEMENT = 512
_LOCK_TIMEOUT = 5.0
_MAX_SMALL_COMMIT_BYTES = 1024 * 1024
_FAST_SYNC_SECONDS = 0.002


class Sqlite:
    """The `Database` for SQLite: a read connection, and a write connection with its own thread.

    Liveness locks are file locks in a directory next to the database file.
    """

    list_tables_sql = "SELECT tbl_name FROM sqlite_master"
    current_time_sql = "SELECT (julianday('now') - julianday('1970-01-01')) * 86400"

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < _MIN_VERSION:
            raise ConfigurationError(
                f"SQLite {sqlite3.sqlite_version} is too old; use 3.35 or newer"
            )
        self._path = path.resolve()
        self.location, self.url = str(self._path), f"sqlite:///{self._path}"
        self._lock_directory = self._path.with_name(f"{self._path.name}.locks")
        self._liveness_lock: filelock.BaseFileLock | None = None
        self._is_closed = False
        self._write_lock = WriteLock(self._lock_directory)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing any handle on the file would drop this process's locks on it.
            if not self._path.exists():
                self._path.touch(mode=0o600)
            with ExitStack() as cleanup:
                self._reader = cleanup.enter_context(closing(self._connect(_LOCK_TIMEOUT)))
                check_not_partial_copy(self._reader, self._path)
                cleanup.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise ConfigurationError(f"can't open the store {self._path}: {error}") from None
        self._writer: sqlite3.Connection | None = None
        self._executor = ThreadPoolExecutor(1, "farro-sqlite")
        self._last_job: Future[Any] = Future()
        self._last_sync_seconds = math.inf

    async def check_writable(self) -> None:
        if not all(os.access(path, os.W_OK) for path in (self._path, self._path.parent)):
            raise StoreUnavailable("the file or its directory is read-only")

    @asynccontextmanager
    async def change_schema(self) -> AsyncIterator[Execute]:
        def run(sql: str, parameters: Row) -> Sequence[Row]:
            assert self._writer is not None
            with _translate_errors():
                return _execute_when_unlocked(self._writer, _translate_sql(sql), parameters)

        def roll_back(_: None) -> None:
            if self._writer is not None:
                self._roll_back(self._writer)

        try:
            connection = await self._run_on_writer_thread(lambda _: self._begin(), None)
            yield lambda sql, *parameters: self._run_on_writer_thread(partial(run, sql), parameters)
            await self._run_on_writer_thread(self._commit, connection)
        except BaseException:
            await self._run_on_writer_thread(roll_back, None)
            raise

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return _fetch_rows(self._reader, _translate_sql(sql), parameters)

    async def fetch_slow(self, sql: str, *parameters: Any) -> Sequence[Row]:
        def read() -> Sequence[Row]:
            with _translate_errors(), closing(self._connect(_LOCK_TIMEOUT)) as connection:
                return _fetch_rows(connection, _translate_sql(sql), parameters)

        return await asyncio.to_thread(read)

    async def fetch_for_rows(self, statement: Statement, rows: Sequence[Row]) -> Sequence[Row]:
        return [
            row
            for chunk in _bind_rows(statement, rows)
            for row in _fetch_rows(self._reader, *chunk)
        ]

    async def lookup(self, statement: Statement, key: Row) -> Row | None:
        rows = _fetch_rows(self._reader, _format_statement(statement, 1), (*key, 1))
        return rows[0] if rows else None

    async def execute(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._submit_write(
            lambda connection: connection.execute(_translate_sql(sql), parameters).fetchall()
        )

    async def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({','.join('?' * len(columns))})"
        await self._submit_write(
            lambda connection: connection.executemany(sql, map(tuple, rows)).close()
        )

    async def transact(self, statements: Sequence[BoundStatement]) -> None:
        def run(connection: sqlite3.Connection) -> None:
            for statement, rows in statements:
                change_count = connection.total_changes
                for sql, parameters in _bind_rows(statement, rows):
                    connection.execute(sql, parameters)
                if statement.is_checked and connection.total_changes - change_count != len(rows):
                    raise Conflict

        connection = self._writer if self._last_job.done() else None
        if not (connection and _is_small_commit(statements) and self._try_to_begin(connection)):
            return await self._submit_write(run)
        with _translate_errors():
            try:
                run(connection)
            except BaseException:
                self._roll_back(connection)
                raise
        if self._last_sync_seconds < _FAST_SYNC_SECONDS:
            self._commit(connection)
        else:
            await self._run_on_writer_thread(self._commit, connection)

    async def acquire_liveness_lock(self, incarnation: str) -> None:
        if self._liveness_lock is None:
            await self._run_on_writer_thread(self._mark_in_use, incarnation)

    async def is_alive(self, incarnation: str) -> bool:
        return _is_locked(self._lock_directory / incarnation)

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._reader.close()
        try:
            await self._run_on_writer_thread(lambda _: self._close_writer(), None)
        finally:
            self._executor.shutdown(wait=False)

    def _connect(self, timeout: float) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path,
            timeout=timeout,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )

    def _submit_write[T](self, operation: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        return self._run_on_writer_thread(self._run_transaction, operation)

    def _run_on_writer_thread[T](
        self, job: Callable[[Any], T], argument: object
    ) -> asyncio.Future[T]:
        """Submits `job`, shielded from cancellation.

        Jobs always run to completion in order, so `_writer` is free once `_last_job` is done.
        """
        self._last_job = future = self._executor.submit(job, argument)
        # Unlike `asyncio.shield`, a copy doesn't log the error of a job whose caller is cancelled.
        outcome = Future[T]()
        outcome.set_running_or_notify_cancel()
        future.add_done_callback(partial(_copy_outcome, outcome))
        return asyncio.wrap_future(outcome)

    def _begin(self) -> sqlite3.Connection:
        """Takes the write lock and starts a transaction, which `_commit` or `_roll_back` ends."""
        with _translate_errors():
            connection = self._writer or self._open_writer()
            self._acquire_write_lock()
            try:
                _execute_when_unlocked(connection, "BEGIN IMMEDIATE")
            except BaseException:
                self._write_lock.release()
                raise
        return connection

    def _try_to_begin(self, connection: sqlite3.Connection) -> bool:
        try:
            if not self._write_lock.try_acquire():
                return False
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.DatabaseError, OSError:
            self._write_lock.release()
            return False
        return True

    def _acquire_write_lock(self) -> None:
        for _ in _iterate_lock_attempts():
            if self._write_lock.try_acquire():
                return

    def _commit(self, connection: sqlite3.Connection) -> None:
        started_at = time.perf_counter()
        try:
            with _translate_errors(), connection:
                pass  # The connection's context manager commits, or rolls back if that fails.
        finally:
            self._write_lock.release()
        self._last_sync_seconds = time.perf_counter() - started_at

    def _roll_back(self, connection: sqlite3.Connection) -> None:
        try:
            connection.rollback()
        finally:
            self._write_lock.release()

    def _run_transaction[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        connection = self._begin()
        try:
            with _translate_errors(), connection:
                return operation(connection)
        finally:
            self._write_lock.release()

    def _mark_in_use(self, incarnation: str) -> None:
        """Takes the liveness lock, and checkpoints into the file the marker of a partial copy.

        The write lock is held throughout, so `_clear_marker_if_unused` sees both or neither.
        """
        connection = self._begin()
        try:
            with _translate_errors():
                with connection:
                    self._liveness_lock = filelock.FileLock(
                        self._lock_directory / incarnation, mode=0o600, thread_local=False
                    )
                    self._liveness_lock.acquire()
                    marker = compute_marker(connection, self._path)
                    connection.execute(f"PRAGMA user_version={marker}")
                # If a reader prevents this checkpoint, the next automatic one has the same effect.
                connection.execute("PRAGMA busy_timeout=200")
                try:
                    connection.execute("PRAGMA wal_checkpoint(FULL)").fetchall()
                finally:
                    connection.execute("PRAGMA busy_timeout=0")
        finally:
            self._write_lock.release()

    def _clear_marker_if_unused(self, connection: sqlite3.Connection) -> None:
        if not any(map(_is_locked, self._lock_directory.iterdir())):
            connection.execute("PRAGMA user_version=0")

    def _close_writer(self) -> None:
        if self._liveness_lock:
            self._liveness_lock.release()
            Path(self._liveness_lock.lock_file).unlink(missing_ok=True)
            with suppress(StoreUnavailable):  # The marker then remains, as it does after a crash.
                self._run_transaction(self._clear_marker_if_unused)
        if self._writer:
            self._writer.close()
        self._write_lock.close()

    def _open_writer(self) -> sqlite3.Connection:
        connection = self._connect(0)
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "temp_store=MEMORY"):
            _execute_when_unlocked(connection, f"PRAGMA {pragma}")
        connection.execute("PRAGMA cache_size=-32768")
        connection.execute("PRAGMA journal_size_limit=67108864")
        self._writer = connection
        return connection


def _is_small_commit(statements: Sequence[BoundStatement]) -> bool:
    size = 0
    for statement, rows in statements:
        if statement.is_unbounded or len(rows) > _MAX_ROWS_PER_STATEMENT:
            return False
        for index in statement.body_indexes:
            size += sum(map(len, filter(None, map(itemgetter(index), rows))))
    return size <= _MAX_SMALL_COMMIT_BYTES


def _is_locked(path: Path) -> bool:
    """Returns whether a process holds the liveness lock at `path`."""
    try:
        if path.exists():
            with filelock.FileLock(path, blocking=False):
                path.unlink(missing_ok=True)
    except filelock.Timeout:
        return True
    return False


def _iterate_lock_attempts() -> Iterator[None]:
    """Yields before each attempt, and raises `StoreUnavailable` after `_LOCK_TIMEOUT` seconds.

    SQLite's own busy handler backs off to 100 ms, which lets one busy silo starve the others.
    """
    deadline = time.monotonic() + _LOCK_TIMEOUT
    retry_delay = 0.0001
    while True:
        yield
        if time.monotonic() > deadline:
            raise StoreUnavailable(
                f"another process has held the write lock for over {_LOCK_TIMEOUT:g} s"
            )
        time.sleep(retry_delay)
        retry_delay = min(retry_delay * 1.1, 0.002)


def _execute_when_unlocked(
    connection: sqlite3.Connection, sql: str, parameters: Row = ()
) -> list[Any]:
    attempts = _iterate_lock_attempts()
    while True:
        next(attempts)
        try:
            return connection.execute(sql, parameters).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise


def _fetch_rows(connection: sqlite3.Connection, sql: str, parameters: Row) -> list[Any]:
    try:
        return connection.execute(sql, parameters).fetchall()
    except sqlite3.DatabaseError:
        with _translate_errors():
            raise


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raises `StoreUnavailable` for I/O, locking and corruption errors, but not for bad data."""
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(str(error)) from error
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise StoreFull(str(error)) from error
        if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
            raise StoreUnavailable(str(error)) from error
        raise


def _bind_rows(statement: Statement, rows: Sequence[Row]) -> Iterator[tuple[str, list[Any]]]:
    """Yields the SQL and parameters for each chunk of `rows`.

    A chunk is padded to one of a few sizes, so that its compiled statement stays in the cache. The
    last parameter is the true row count, which a LIMIT clause uses to drop the padding.
    """
    for start in range(0, len(rows), _MAX_ROWS_PER_STATEMENT):
        chunk = rows[start : start + _MAX_ROWS_PER_STATEMENT]
        padding = -len(chunk) % (1 << max(len(chunk).bit_length() - 3, 0))
        parameters = [*chain.from_iterable(chunk), *[0] * (padding * len(chunk[0])), len(chunk)]
        yield _format_statement(statement, len(chunk) + padding), parameters


@lru_cache(maxsize=1024)
def _format_statement(statement: Statement, row_count: int) -> str:
    names = statement.column_names
    values = ",".join([f"({','.join('?' * len(names))})"] * row_count)
    rows = f"r({', '.join(names)}) AS (SELECT * FROM (VALUES {values}) LIMIT +?)"
    return f"WITH {rows} {_translate_sql(statement.sql)}"


@lru_cache(maxsize=256)
def _translate_sql(sql: str) -> str:
    # Newer versions of SQLite recompile a statement on each run if its LIMIT is a bare parameter.
    return sql.format_map(_DIALECT).replace("LIMIT $", "LIMIT +$").replace("$", "?")


def _copy_outcome[T](target: Future[T], source: Future[T]) -> None:
    if (error := source.exception()) is None:
        target.set_result(source.result())
    else:
        target.set_exception(error)
