"""A silo upgrades a store that release 0.1.0 wrote."""

import asyncio

import pytest

from farro import ConfigurationError
from farro_autogen import RemoteTeam
from farro_silo.store import migrations, open_store, schema
from farro_silo.store.store import get_sqlite_path
from farro_silo.testing import LocalCluster
from harness.format_1.app import LARGE_TEXT, PROFILE, Append, GetProfile, Order, ReadAll, create_app
from harness.format_1.dumps import load_dump
from harness.polling import wait_until


@pytest.fixture
async def old_database(store_url):
    database = await load_dump(store_url)
    yield database
    await database.close()


async def get_format(database):
    return (await database.fetch("SELECT value FROM meta WHERE name = 'format'"))[0][0]


async def test_upgraded_store_keeps_all_its_data(old_database, store_url):
    await old_database.execute("UPDATE messages SET due = 1 WHERE reminder IS NOT NULL")
    async with LocalCluster(create_app(is_failing=False), 2, store=store_url) as cluster:
        client = cluster.client

        async def wait_for_lines(agent, expected):
            await wait_until(lambda: client.call(agent, ReadAll()))
            await wait_until(is_delivered)
            assert await client.call(agent, ReadAll()) == expected

        async def is_delivered():
            return not (await client.backlog()).waiting

        assert await client.call("account/profile", GetProfile()) == PROFILE
        assert await client.call("account/journal", Append("third")) == 3
        await wait_for_lines("account/journal", ["first", LARGE_TEXT, "third"])
        await wait_for_lines("late/waiting", ["first", LARGE_TEXT])
        await wait_for_lines("late/event", ["published"])
        await client.subscribe("held", "late")
        await wait_for_lines("late/held", ["held"])
        await wait_for_lines("account/clock", ["tick"])
        assert (await client.inspect("account/clock")).reminders[0].every == 86400

        assert await client.call("account/keyed", Append("paid"), idempotency_key="call") == 1
        await client.tell("account/keyed", Append("told"), idempotency_key="tell")
        await wait_for_lines("account/keyed", ["paid", "told"])
        resumed_order = Order("account/b", True)
        assert await client.call("account/resumed", resumed_order, idempotency_key="order") is True
        await wait_for_lines("account/b", ["ordered"])

        [dead_letter] = await client.dead_letters()
        assert dead_letter.reason == "ConnectionError: the supplier is down"
        await client.replay_dead_letters()
        await wait_for_lines("account/dead", ["order at 1"])
        await wait_for_lines("account/a", ["ordered"])

        team = RemoteTeam(client, "team/article")
        assert (await team.status()).question.source == "editor"
        await team.answer("APPROVE")

        async def is_idle():
            return (await team.status()).state == "idle"

        await wait_until(is_idle)
        texts = [message.to_text() for message in await team.transcript()]
        assert [text for text in texts if text in ("Write", "Draft", "APPROVE")] == [
            "Write",
            "Draft",
            "APPROVE",
        ]


async def describe_schema(url):
    store = await open_store(url)
    if get_sqlite_path(url):
        queries = [
            """SELECT t.name, c.cid, c.name, c.type, c."notnull", c.pk
            FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'""",
            """SELECT i.name, i.tbl_name, c.seqno, c.name
            FROM sqlite_master i, pragma_index_info(i.name) c WHERE i.type = 'index'""",
        ]
    else:
        queries = [
            """SELECT table_name, column_name, data_type, is_nullable,
            rank() OVER (PARTITION BY table_name ORDER BY ordinal_position)
            FROM information_schema.columns WHERE table_schema = 'farro'""",
            """SELECT regexp_replace(indexdef, 'UNIQUE INDEX \\w+', '')
            FROM pg_indexes WHERE schemaname = 'farro'""",
        ]
    description = {tuple(row) for sql in queries for row in await store.database.fetch(sql)}
    await store.close()
    return description


async def test_upgraded_store_has_the_schema_of_a_new_one(
    old_database, store_url, tmp_path, request
):
    new_url = f"sqlite:///{tmp_path}/new.db"
    if not get_sqlite_path(store_url):
        new_url = await request.getfixturevalue("postgres").create_database()
    assert await describe_schema(store_url) == await describe_schema(new_url)


async def test_upgrade_renames_counters_and_backfill_keys(old_database, store_url):
    await old_database.execute("UPDATE counters SET value = 7 WHERE name = 'swept'")
    [(registry_version,)] = await old_database.fetch("SELECT max(version) FROM registry")
    store = await open_store(store_url)
    counters = await store.database.fetch("SELECT name, value FROM counters")
    keys = {key for key, _, _ in await store.list_registry_changes(0)}
    await store.close()
    assert {row[0]: row[1] for row in counters} == {
        "dropped_dead_letters": 0,
        "dropped_events": 0,
        "epoch": 0,
        "registry": registry_version,
        "results_deleted_until": 7,
        "silo_start_count": 1,
    }
    assert keys >= {"type/account", "type/team", "subscription/news>late", "backfill/news>late"}
    assert not any(key.startswith("catching-up/") for key in keys)


async def test_unfinished_copy_in_format_1_is_not_upgraded(old_database, store_url):
    await old_database.execute("INSERT INTO meta VALUES ('copying', '')")
    with pytest.raises(ConfigurationError, match="a copy that never finished"):
        await open_store(store_url)
    assert await get_format(old_database) == "1"


async def test_upgrade_is_rejected_while_an_old_silo_is_alive(old_database, store_url):
    [(incarnation, address)] = await old_database.fetch("SELECT id, address FROM incarnations")
    await old_database.acquire_liveness_lock(incarnation)
    with pytest.raises(ConfigurationError, match=f"the silo at {address} is still using it"):
        await open_store(store_url)
    assert await get_format(old_database) == "1"
    assert await old_database.fetch("SELECT id FROM incarnations")


async def test_failed_upgrade_changes_nothing(old_database, store_url, monkeypatch):
    statements = [*migrations._list_statements_for_format_2(0), "SELECT * FROM missing"]
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "_list_statements_for_format_2", lambda now: statements)
        with pytest.raises(ConfigurationError, match="missing"):
            await open_store(store_url)
    assert await get_format(old_database) == "1"
    assert await old_database.fetch("SELECT id FROM receipts")


async def test_silos_that_start_together_upgrade_once(old_database, store_url):
    for store in await asyncio.gather(*(open_store(store_url) for _ in range(4))):
        await store.close()
    assert await get_format(old_database) == str(schema.FORMAT)


async def test_store_that_is_only_read_is_not_upgraded(old_database, store_url):
    with pytest.raises(ConfigurationError, match="start a silo on it once"):
        await open_store(store_url, create=False)
    assert await get_format(old_database) == "1"
