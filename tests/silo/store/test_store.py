import asyncio
import secrets
import sqlite3
import traceback
from contextlib import closing
from urllib.parse import quote

import pytest

from farro.errors import ConfigurationError
from farro_silo.store import open_store, schema
from farro_silo.store.store import get_sqlite_path
from farro_silo.testing import LocalCluster, find_free_port
from harness.ledgers import Append, create_ledger_app


@pytest.fixture
def run_sql(store_url, request):
    """Runs SQL in the store's database, with none of Farro's checks."""
    path = get_sqlite_path(store_url)
    postgres = None if path else request.getfixturevalue("postgres")

    async def run_sql(sql):
        if postgres:
            await postgres.run_sql("CREATE SCHEMA IF NOT EXISTS farro", store_url)
            return await postgres.run_sql(sql, f"{store_url}?search_path=farro")
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            return connection.execute(sql).fetchall()

    return run_sql


async def get_open_error(url):
    with pytest.raises(ConfigurationError) as exc_info:
        await LocalCluster(create_ledger_app(), 1, store=url).__aenter__()
    assert "\n" not in str(exc_info.value)
    return "".join(traceback.format_exception(exc_info.value))


async def populate_store(url):
    async with LocalCluster(create_ledger_app(), 1, store=url) as cluster:
        assert await cluster.client.call("ledger/a", Append(1)) == 1


async def test_concurrent_creators_agree_on_store_identity(store_url):
    stores = await asyncio.gather(*(open_store(store_url) for _ in range(6)))
    await asyncio.gather(*(store.close() for store in stores))
    assert len({store.identity for store in stores}) == 1


async def test_newer_format_is_rejected_and_not_modified(store_url, run_sql):
    await populate_store(store_url)
    await run_sql(f"UPDATE meta SET value = '{schema.FORMAT + 1}' WHERE name = 'format'")
    await run_sql("ALTER TABLE fences RENAME TO renamed_fences")
    tables = ["renamed_fences", *schema.TABLES.keys() - {"fences"}]
    original = [await run_sql(f"SELECT * FROM {table}") for table in tables]
    assert "upgrade Farro" in await get_open_error(store_url)
    assert [await run_sql(f"SELECT * FROM {table}") for table in tables] == original


@pytest.mark.parametrize("table", ["orders (name TEXT)", "meta (name TEXT)"])
async def test_another_programs_data_is_rejected_and_not_modified(store_url, run_sql, table):
    await run_sql(f"CREATE TABLE {table}")
    path = get_sqlite_path(store_url)
    original = path and path.read_bytes()
    assert "something other than Farro's data" in await get_open_error(store_url)
    assert (path and path.read_bytes()) == original
    await run_sql("CREATE TABLE counters (unused TEXT)")


@pytest.mark.parametrize(
    ("damaging_sql", "expected_error"),
    [
        ("DROP TABLE states", "has no table states"),
        ("UPDATE meta SET value = 'x' WHERE name = 'format'", "something other"),
        ("DELETE FROM meta WHERE name = 'identity'", "something other"),
    ],
)
async def test_damaged_store_is_rejected(store_url, run_sql, damaging_sql, expected_error):
    await populate_store(store_url)
    await run_sql(damaging_sql)
    assert expected_error in await get_open_error(store_url)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"a shopping list\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + b"\xff" * (len(data) - 100),
    ],
    ids=["text", "truncated", "overwritten"],
)
async def test_corrupt_file_is_rejected_and_not_modified(tmp_path, corrupt):
    path = tmp_path / "state.db"
    await populate_store(f"sqlite:///{path}")
    path.write_bytes(original := corrupt(path.read_bytes()))
    assert f"can't open the store {path}" in await get_open_error(f"sqlite:///{path}")
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://nobody:SESAME@127.0.0.1:{open_port}/postgres",
        "postgresql://nobody:SESAME@127.0.0.1:{closed_port}/postgres",
        "postgresql://nobody:SESAME@127.0.0.1:99999/postgres",
        "postgresql://nobody@127.0.0.1:{open_port}/postgres?password=SESAME",
        "postgresql://nobody:SESAME@127.0.0.1:{open_port}/postgres?sslmode=nonsense",
        "postgresql://127.0.0.1:{closed_port}/SESAME@127.0.0.1:{open_port}/postgres",
        "postgresql://nobody:SESAME#1@127.0.0.1:{open_port}/postgres",
        "postgresql://nobody:SESAME[1@127.0.0.1:{open_port}/postgres",
        "mysql://nobody:SESAME@127.0.0.1:{closed_port}/postgres",
    ],
)
async def test_open_error_never_contains_password(postgres, url, caplog):
    caplog.set_level("DEBUG")
    assert "SESAME" not in await get_open_error(
        url.format(open_port=postgres.port, closed_port=find_free_port())
    )
    assert "SESAME" not in caplog.text


async def test_error_names_each_privilege_that_user_lacks(postgres, postgres_url):
    user, database = f"user_{secrets.token_hex(4)}", postgres_url.rpartition("/")[2]
    url = postgres_url.replace("farro@", f"{user}:{quote('p@/?#', safe='')}@")
    await postgres.run_sql(f"CREATE USER {user} PASSWORD 'p@/?#'")
    assert "permission denied" in await get_open_error(url)
    await postgres.run_sql(f"GRANT CREATE ON DATABASE {database} TO {user}")
    await postgres.run_sql(f"REVOKE TEMPORARY ON DATABASE {database} FROM PUBLIC")
    assert "needs the TEMPORARY privilege" in await get_open_error(url)
    await postgres.run_sql(f"GRANT TEMPORARY ON DATABASE {database} TO {user}")
    await populate_store(url)
    await postgres.run_sql(f"ALTER USER {user} SET default_transaction_read_only = on")
    assert "the database is read-only" in await get_open_error(url)
