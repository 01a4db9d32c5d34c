import asyncio
import json
import random
import subprocess

import pytest

from farro import Journal, NoHandler, RawMessage
from farro.errors import ConfigurationError
from farro.limits import MIB
from farro_silo.extensions import get_context
from farro_silo.store import copy, open_store, schema
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Ledger, Read, create_inline_message, create_ledger_app
from harness.polling import wait_until

LARGE_TEXT = random.Random(0).randbytes(MIB).hex()
KEYS = ["a", "a\0", "a\0b", "A", "a/b", "'\"\\%{}$1", "\t\n", "é", "e\u0301", "🌾" * 256]


async def read_all_tables(url):
    store = await open_store(url, create=False)
    try:
        return {
            table: sorted(map(tuple, await store.database.fetch(f"SELECT * FROM {table}")), key=str)
            for table in schema.TABLES
        }
    finally:
        await store.close()


async def populate_store(url, **settings):
    async with LocalCluster(create_ledger_app(), 1, store=url, **settings) as cluster:
        await cluster.client.call("ledger/a", Append(1))


async def run_copy_store_command(*arguments):
    command = ["farro", "copy-store", *arguments]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'other.db'}"


@pytest.mark.parametrize("final_backend", ["postgres", "sqlite"])
async def test_cluster_resumes_on_copy_with_all_its_data(
    sqlite_url, postgres_url, tmp_path, etcd, monkeypatch, final_backend
):
    monkeypatch.setattr(copy, "_PAGE_ROWS", 3)
    monkeypatch.setattr(copy, "_PAGE_BYTES", MIB // 2)
    settings = {"etcd": etcd, "cluster": f"copied-to-{final_backend}", "attempts": 1}
    is_failing = True

    async def append_unless_failing(agent, ctx):
        for _ in range(2):
            await agent.call("ledger/nested", Append("nested"))
        assert not is_failing, "odd \0 text"
        agent.state.values.append("replayed")

    async def keep_unconfirmed(agent, ctx):
        get_context().keep_unconfirmed("stream", 1, lambda: None)

    async def set_reminder(agent, ctx):
        await agent.remind("\0🌾", Append("tick"), after=1000)
        Journal(int, "numbers").append(1)

    async with LocalCluster(create_ledger_app(), 1, store=sqlite_url, **settings) as cluster:
        client = cluster.client
        for key in KEYS:
            await client.call(f"ledger/{key}", Append(key), idempotency_key=key)
            await client.tell(f"late/{key}", Append(key))
        await client.call("ledger/large", Append(LARGE_TEXT))
        await client.call("ledger/clock", create_inline_message(set_reminder))
        await client.tell("ledger/relay", create_inline_message(keep_unconfirmed))
        await client.subscribe("news", "late")
        with pytest.raises(NoHandler):  # after a rejection, concurrent calls store their order
            await client.call("ledger/a", RawMessage("Unknown"))
        await asyncio.gather(*(client.call("ledger/other", Append(1)) for _ in range(2)))
        await client.publish("news/a", Append(LARGE_TEXT))
        await client.publish("retained/retained", Append("retained"))
        await client.tell("ledger/dead", create_inline_message(append_unless_failing))
        await wait_until(client.dead_letters)

    original_rows, url = await read_all_tables(sqlite_url), postgres_url
    row_counts = await copy.copy_store(sqlite_url, url)
    assert row_counts == {table: len(original_rows[table]) for table in row_counts}
    assert [table for table, count in row_counts.items() if not count] == []
    if final_backend == "sqlite":
        await copy.copy_store(postgres_url, url := f"sqlite:///{tmp_path / 'back.db'}")
    assert await read_all_tables(url) == await read_all_tables(sqlite_url) == original_rows

    store, is_failing, app = await open_store(url), False, create_ledger_app()
    await store.database.execute("UPDATE messages SET due_at = 1 WHERE reminder IS NOT NULL")
    await store.close()
    app.agent("late")(Ledger)
    async with LocalCluster(app, 2, store=url, **settings) as cluster:
        client = cluster.client

        async def wait_for_values(agent, expected):
            async def has_expected_values():
                return await client.call(agent, Read()) == expected

            await wait_until(has_expected_values)

        await client.publish("news/a", Append("new"))
        await client.subscribe("retained", "ledger")
        assert await client.replay_dead_letters() == 1
        for key in KEYS:
            assert await client.call(f"ledger/{key}", Append(key), idempotency_key=key) == 1
            await wait_for_values(f"ledger/{key}", [key])
            await wait_for_values(f"late/{key}", ["a", LARGE_TEXT, "new"] if key == "a" else [key])
        await wait_for_values("ledger/large", [LARGE_TEXT])
        await wait_for_values("ledger/clock", ["tick"])
        await wait_for_values("ledger/retained", ["retained"])
        await wait_for_values("ledger/dead", ["replayed"])
        with pytest.raises(ConfigurationError, match="another copy of this store"):
            await cluster.add_silo(store=sqlite_url)


async def test_running_source_is_rejected(store_url, sqlite_url, tmp_path):
    async with LocalCluster(create_ledger_app(), 1, store=store_url):
        with pytest.raises(ConfigurationError, match="stop every silo first"):
            await copy.copy_store(store_url, sqlite_url)
    assert not (tmp_path / "other.db").exists()


async def test_non_empty_target_is_rejected_and_not_modified(store_url, sqlite_url):
    await populate_store(sqlite_url)
    await populate_store(store_url)
    rows_before = await read_all_tables(store_url)
    for source in (sqlite_url, store_url):
        with pytest.raises(ConfigurationError, match="copy to a new, empty store"):
            await copy.copy_store(source, store_url)
    assert await read_all_tables(store_url) == rows_before


async def test_missing_source_is_rejected_and_not_created(store_url, sqlite_url, tmp_path):
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="there is no store"):
            await copy.copy_store(store_url, sqlite_url)
    assert list(tmp_path.iterdir()) == []


async def test_copy_stays_unusable_if_silo_ran_during_it(store_url, sqlite_url, monkeypatch):
    read_pages = copy._read_pages

    async def start_silo_and_read_pages(database, table):
        if table == "events":
            await populate_store(sqlite_url)
        async for page in read_pages(database, table):
            yield page

    await populate_store(sqlite_url)
    monkeypatch.setattr(copy, "_read_pages", start_silo_and_read_pages)
    with pytest.raises(ConfigurationError, match="a silo ran during the copy"):
        await copy.copy_store(sqlite_url, store_url)
    for operation in (populate_store(store_url), copy.copy_store(sqlite_url, store_url)):
        with pytest.raises(ConfigurationError, match="a copy that never finished"):
            await operation


async def test_command_prints_row_counts_and_one_line_errors(sqlite_url, postgres_url):
    await populate_store(sqlite_url)
    result = await run_copy_store_command(sqlite_url, postgres_url, "--json")
    assert json.loads(result.stdout)["states"] == 1
    for target, expected_error in (
        (postgres_url, "copy to a new, empty store"),
        (postgres_url.replace("farro@", "farro:SESAME@"), "put the password in PGPASSWORD"),
    ):
        result = await run_copy_store_command(sqlite_url, target)
        [line] = result.stderr.splitlines()
        assert result.returncode != 0 and expected_error in line and "SESAME" not in line
