"""Copies a stopped cluster's data into an empty store. Each may be SQLite or PostgreSQL."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from itertools import accumulate, takewhile

from farro.errors import ConfigurationError
from farro.limits import MIB
from farro_silo.store import schema
from farro_silo.store.database import Database, Row
from farro_silo.store.store import Store, open_store

_PAGE_ROWS = 5000
_PAGE_BYTES = 32 * MIB

# For each table, the key to paginate by, and the column that may be large.
_DATA_TABLES = {
    "states": ("agent", "body"),
    "journals": ("journal", "journal"),
    "journal_entries": ("journal, position", "body"),
    "sequenced_results": ("expires_at, sender", "body"),
    "keyed_results": ("key", "body"),
    "sender_sequences": ("sender, agent", "agent"),
    "step_logs": ("row_id", "body"),
    "messages": ("row_id", "body"),
    "inboxes": ("target", "target"),
    "events": ("row_id", "body"),
    "dead_letters": ("row_id", "body"),
    "unconfirmed_messages": ("stream, sequence, row_id", "body"),
    "registry": ("key", "body"),
}


async def copy_store(source_url: str, target_url: str) -> dict[str, int]:
    """Copies every table, and returns the row count of each. The source is not modified.

    The copy takes the source's identity, so the cluster that is recorded in etcd accepts it.
    """
    async with AsyncExitStack() as stack:
        source = await open_store(source_url, create=False)
        stack.push_async_callback(source.close)
        await _check_stopped(source)
        start_count = await _get_silo_start_count(source)
        target = await open_store(target_url)
        stack.push_async_callback(target.close)
        await _check_stopped(target)
        if target.identity == source.identity or await _has_data(target.database):
            raise ConfigurationError(
                f"{target.database.location} is in use; copy to a new, empty store"
            )
        await target.database.execute("INSERT INTO meta VALUES ('copy_in_progress', '')")
        row_counts = dict.fromkeys(_DATA_TABLES, 0)
        for table in _DATA_TABLES:
            async for rows in _read_pages(source.database, table):
                await target.database.insert(table, schema.list_columns(table), rows)
                row_counts[table] += len(rows)
        await _check_stopped(source)
        if await _get_silo_start_count(source) != start_count:
            raise ConfigurationError(
                f"a silo ran during the copy of {source.database.location}; "
                f"delete {target.database.location}, and copy again"
            )
        for table in ("counters", "meta"):
            upsert = f"""INSERT INTO {table} VALUES ($1, $2)
                ON CONFLICT (name) DO UPDATE SET value = excluded.value"""
            for name, value in await source.database.fetch(f"SELECT name, value FROM {table}"):
                await target.database.execute(upsert, name, value)
        await target.database.execute("DELETE FROM meta WHERE name = 'copy_in_progress'")
        return row_counts


async def _check_stopped(store: Store) -> None:
    for registration in await store.fence.list_registrations():
        if await store.fence.is_alive(registration.incarnation):
            raise ConfigurationError(
                f"the silo at {registration.address} is using {store.database.location}; "
                "stop every silo first"
            )


async def _get_silo_start_count(store: Store) -> int:
    rows = await store.database.fetch("SELECT value FROM counters WHERE name = 'silo_start_count'")
    return int(rows[0][0])


async def _has_data(database: Database) -> bool:
    for table in _DATA_TABLES:
        if await database.fetch(f"SELECT 1 FROM {table} LIMIT 1"):
            return True
    return False


async def _read_pages(database: Database, table: str) -> AsyncIterator[Sequence[Row]]:
    """Yields the rows of `table` in pages. Each page's keys and sizes are read before its rows."""
    key, large_column = _DATA_TABLES[table]
    key_width = key.count(",") + 1
    parameters = [f"${index + 1}" for index in range(2 * key_width)]
    first_bound, second_bound = ", ".join(parameters[:key_width]), ", ".join(parameters[key_width:])
    columns = ", ".join(schema.list_columns(table))
    after: Row = ()
    while keys := await database.fetch_slow(
        f"""SELECT {key}, length({large_column}) FROM {table}
        {f"WHERE ({key}) > ({first_bound})" if after else ""} ORDER BY {key} LIMIT {_PAGE_ROWS}""",
        *after,
    ):
        total_sizes = accumulate(row[key_width] or 0 for row in keys)
        row_count = sum(1 for _ in takewhile(lambda size: size <= _PAGE_BYTES, total_sizes))
        last_key = tuple(keys[max(row_count, 1) - 1])[:key_width]
        if after:
            condition = f"({key}) > ({first_bound}) AND ({key}) <= ({second_bound})"
        else:
            condition = f"({key}) <= ({first_bound})"
        yield await database.fetch_slow(
            f"SELECT {columns} FROM {table} WHERE {condition}", *after, *last_key
        )
        after = last_key
