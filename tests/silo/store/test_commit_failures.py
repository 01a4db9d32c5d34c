"""Commits that the database refuses, because of their content or because of its own condition."""

import asyncio

import aiohttp
import pytest

from farro.errors import AgentError
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_ledger_app
from harness.polling import wait_until
from harness.postgres import Postgres


async def wait_for_readiness_status(cluster, expected_status):
    async def has_status():
        async with aiohttp.request("GET", f"http://{cluster.silos[0].address}/readyz") as response:
            return response.status == expected_status

    await wait_until(has_status)


async def add_state_trigger(postgres, url, body):
    await postgres.run_sql(
        f"""CREATE FUNCTION farro.fault() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN {body}; RETURN NEW; END $$""",
        url,
    )
    await postgres.run_sql(
        """CREATE TRIGGER fault BEFORE INSERT ON farro.states
        FOR EACH ROW EXECUTE FUNCTION farro.fault()""",
        url,
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("pg_sleep(60)", "statement timeout"),
        ("pg_terminate_backend(pg_backend_pid())", "failed 3 times"),
    ],
)
async def test_commit_that_always_fails_fails_only_its_turn(postgres, postgres_url, fault, cause):
    url = f"{postgres_url}?statement_timeout=400"
    async with LocalCluster(create_ledger_app(), 1, store=url) as cluster:
        body = f"IF NEW.agent = 'ledger/bad' THEN PERFORM {fault}; END IF"
        await add_state_trigger(postgres, postgres_url, body)
        call = cluster.client.call
        before, failure, after = await asyncio.gather(
            *(call(f"ledger/{key}", Append(1), timeout=30) for key in ("a", "bad", "b")),
            return_exceptions=True,
        )
        assert (before, after) == (1, 1)
        assert isinstance(failure, AgentError) and cause in str(failure)
        assert await call("ledger/bad", Read()) == []
        await wait_for_readiness_status(cluster, 200)


async def test_full_disk_pauses_turns_and_readiness(postgres, postgres_url):
    async with LocalCluster(create_ledger_app(), 1, store=postgres_url) as cluster:
        await postgres.run_sql("CREATE SEQUENCE farro.attempts", postgres_url)
        body = "PERFORM nextval('farro.attempts'); RAISE disk_full"
        await add_state_trigger(postgres, postgres_url, body)
        pending_call = asyncio.create_task(cluster.client.call("ledger/a", Append(1)))
        sql = "SELECT FROM farro.attempts WHERE last_value > 5"
        await wait_until(lambda: postgres.run_sql(sql, postgres_url))
        await wait_for_readiness_status(cluster, 503)
        await postgres.run_sql("DROP TRIGGER fault ON farro.states", postgres_url)
        assert await pending_call == 1
        await wait_for_readiness_status(cluster, 200)


async def test_locked_table_is_an_outage_and_fails_no_turn(postgres, postgres_url):
    url = f"{postgres_url}?lock_timeout=20"
    async with LocalCluster(create_ledger_app(), 1, store=url) as cluster:
        await cluster.client.call("ledger/a", Append(1))
        sql = "DO $$ BEGIN LOCK farro.states IN SHARE MODE; PERFORM pg_sleep(1); END $$"
        lock_holder = asyncio.create_task(postgres.run_sql(sql, postgres_url))
        while not lock_holder.done():
            await cluster.client.call("ledger/a", Append(1))
        await lock_holder


async def test_idle_silo_is_not_ready_while_commits_wait_for_a_standby(postgres_program):
    with Postgres() as server:
        async with LocalCluster(create_ledger_app(), 1, store=server.get_url()) as cluster:
            await wait_for_readiness_status(cluster, 200)
            await server.set_parameter("synchronous_standby_names", "absent")
            await wait_for_readiness_status(cluster, 503)
            await server.set_parameter("synchronous_standby_names", "")
            await wait_for_readiness_status(cluster, 200)
            await server.set_parameter("default_transaction_read_only", "on")
            await wait_for_readiness_status(cluster, 503)
            await server.set_parameter("default_transaction_read_only", "off")
            await wait_for_readiness_status(cluster, 200)
