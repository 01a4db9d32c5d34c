"""Results recorded for replay are kept until their message completes, and are then deleted."""

import asyncio
import time

import pytest

from farro_silo.store import open_store
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    count_rows,
    create_inline_message,
    create_mixed_app,
)
from harness.polling import wait_until

PARENT, CHILD = "ledger/parent", "ledger/child"


@pytest.fixture
async def cluster(store_url):
    app = create_mixed_app(attempts=2)
    async with LocalCluster(app, 2, store=store_url, backoff=0.02) as cluster:
        yield cluster


def create_relay_message(message):
    return create_inline_message(lambda agent, ctx: agent.call(CHILD, message))


async def delete_expired_after(store_url, monkeypatch, seconds):
    store = await open_store(store_url)
    with monkeypatch.context() as patch:
        patch.setattr(store.clock, "get_expiry_time", lambda: time.time() + seconds)
        await store.retention.delete_expired()
    await store.close()


async def count_scope_rows(store_url):
    tables = ("keyed_results", "step_logs")
    return [await count_rows(store_url, f"{table} WHERE scope IS NOT NULL") for table in tables]


async def create_dead_letter(cluster):
    """Sends a message that fails twice. Returns the list in which each attempt records replies."""
    attempts = []

    async def handle(agent, ctx):
        values = await agent.call(CHILD, Read())
        attempts.append([values, await agent.call(CHILD, Append("effect")), ctx.message_id])
        if len(attempts) <= 2:
            raise ConnectionError

    await cluster.client.tell(PARENT, create_inline_message(handle))
    await wait_until(cluster.client.dead_letters)
    return attempts


async def test_dead_letter_replayed_a_year_later_repeats_no_effect(cluster, store_url, monkeypatch):
    attempts = await create_dead_letter(cluster)
    for days in (2, 365):
        await delete_expired_after(store_url, monkeypatch, days * 86400)
    assert await count_scope_rows(store_url) == [1, 2]
    await cluster.client.replay_dead_letters()
    await wait_until(lambda: len(attempts) == 3)
    assert attempts == [attempts[0]] * 3
    assert await cluster.client.call(CHILD, Read()) == ["effect"]


async def test_fresh_replay_of_a_dead_letter_repeats_its_calls(cluster):
    attempts = await create_dead_letter(cluster)
    await cluster.client.replay_dead_letters(fresh=True)
    await wait_until(lambda: len(attempts) == 3)
    assert attempts[2] == [["effect"], 2, attempts[0][2]]


@pytest.mark.parametrize("action", ["replay_dead_letters", "purge_dead_letters"])
async def test_results_are_deleted_with_their_message(cluster, store_url, action):
    await create_dead_letter(cluster)
    await getattr(cluster.client, action)()

    async def is_deleted():
        return await count_scope_rows(store_url) == [0, 0]

    await wait_until(is_deleted)


async def test_results_are_deleted_when_their_keyed_call_succeeds(cluster, store_url):
    async def handle(agent, ctx):
        await agent.call(
            "stateless/a", create_relay_message(Append(await agent.call(CHILD, Read())))
        )
        return await count_scope_rows(store_url)

    message = create_inline_message(handle)
    for _ in range(2):
        assert await cluster.client.call(PARENT, message, idempotency_key="k") == [2, 1]
        assert await count_scope_rows(store_url) == [0, 0]


async def test_result_stored_after_its_message_completed_expires(cluster, store_url, monkeypatch):
    gate, tasks = Gate(), []

    async def handle(agent, ctx):
        tasks.append(
            asyncio.create_task(agent.call(CHILD, create_inline_message(lambda *_: gate.wait())))
        )
        await gate.reached.wait()

    async def is_handled():
        return not (await cluster.client.backlog()).waiting

    await cluster.client.tell(PARENT, create_inline_message(handle))
    await wait_until(is_handled)
    gate.open()
    await tasks[0]
    assert await count_scope_rows(store_url) == [1, 0]
    await delete_expired_after(store_url, monkeypatch, 2 * 3600)
    assert await count_scope_rows(store_url) == [0, 0]


async def test_failed_keyed_call_of_a_dead_letter_repeats_no_effect(
    cluster, store_url, monkeypatch
):
    executions = []

    async def charge(agent, ctx):
        if not ctx.resumed:
            await agent.call(CHILD, Append("reserved"))
            await agent.checkpoint()
        executions.append(await agent.call(CHILD, Append("charged")))
        if len(executions) <= 2:
            raise ConnectionError

    message = create_inline_message(charge)
    await cluster.client.tell(
        PARENT,
        create_inline_message(
            lambda agent, ctx: agent.call("ledger/shop", message, idempotency_key="k")
        ),
    )
    await wait_until(cluster.client.dead_letters)
    for days in (2, 365):
        await delete_expired_after(store_url, monkeypatch, days * 86400)
    await cluster.client.replay_dead_letters()
    await wait_until(lambda: len(executions) == 3)
    assert await cluster.client.call(CHILD, Read()) == ["reserved", "charged"]
