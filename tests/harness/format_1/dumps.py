"""Loads the dumps in this directory."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import asyncpg

from farro_silo.store.store import _connect, get_sqlite_path


async def load_dump(store_url):
    """Returns a database in format 1, whose times are shifted as if it had just been written."""
    path = get_sqlite_path(store_url)
    dump = (Path(__file__).parent / f"{'sqlite' if path else 'postgres'}.sql").read_text()
    if path:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(dump)
    else:
        connection = await asyncpg.connect(store_url)
        await connection.execute(dump)
        await connection.close()
    database = await _connect(store_url)
    age = time.time() - (await database.fetch("SELECT max(written) FROM receipts"))[0][0]
    for sql in (
        "UPDATE receipts SET written = written + $1",
        "UPDATE messages SET sent_at = sent_at + $1",
        "UPDATE events SET sent_at = sent_at + $1, keep_until = keep_until + $1",
    ):
        await database.execute(sql, age)
    await database.execute("UPDATE messages SET due = sent_at WHERE reminder IS NOT NULL")
    return database
