"""Rollback and re-execution after the store rejects a commit."""

import asyncio
import json

import pytest

from farro import AgentError
from farro_silo.store import open_store
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Read,
    create_inline_message,
    create_ledger_app,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A, LEDGER_B, FULL_INBOX_AGENT = "ledger/a", "ledger/b", "unhosted/full"


async def overwrite_state(store_url, agent, values):
    store = await open_store(store_url)
    try:
        await store.database.execute(
            "UPDATE states SET version = version + 1, body = $1 WHERE agent = $2",
            *(json.dumps({"values": values}).encode(), agent.encode()),
        )
    finally:
        await store.close()


async def overfill_inbox(agent, ctx):
    agent.state.values.append("rolled back")
    await agent.tell(FULL_INBOX_AGENT, Append(0))
    await agent.tell(FULL_INBOX_AGENT, Append(0))


async def test_queued_turns_are_reexecuted_after_a_version_conflict(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        client = cluster.client
        await client.call(LEDGER_A, Append("old"))
        await overwrite_state(store_url, LEDGER_A, ["new"])
        calls = send_all(client, LEDGER_A, map(Append, range(200))) + send_all(
            client, LEDGER_B, [Append(0)]
        )
        assert await asyncio.gather(*calls) == [*range(2, 202), 1]
        assert await client.call(LEDGER_A, Read()) == ["new", *range(200)]


async def test_reexecuted_turn_does_not_repeat_its_nested_call(store_url):
    async def handle(agent, ctx):
        agent.state.values.append(await agent.call(LEDGER_B, Append("nested")))

    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        await cluster.client.call(LEDGER_A, Append("old"))
        await overwrite_state(store_url, LEDGER_A, ["new"])
        await cluster.client.call(LEDGER_A, create_inline_message(handle))
        assert await cluster.client.call(LEDGER_A, Read()) == ["new", 1]
        assert await cluster.client.call(LEDGER_B, Read()) == ["nested"]


async def test_running_reentrant_turn_does_not_overwrite_a_conflicting_write(store_url):
    async with LocalCluster(create_ledger_app(reentrant=True), 1, store=store_url) as cluster:
        await cluster.client.call(LEDGER_A, Append("old"))
        gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
        await overwrite_state(store_url, LEDGER_A, ["new"])
        await cluster.client.call(LEDGER_A, Append("quick"))
        gate.open()
        await blocked_call
        assert sorted(await cluster.client.call(LEDGER_A, Read())) == ["blocked", "new", "quick"]


async def test_reentrant_turn_keeps_its_change_when_another_turns_commit_is_rejected(store_url):
    app = create_ledger_app(reentrant=True)
    async with LocalCluster(app, 1, store=store_url, inbox_messages=1) as cluster:
        gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
        with pytest.raises(AgentError, match="full"):
            await cluster.client.call(LEDGER_A, create_inline_message(overfill_inbox))
        gate.open()
        assert await blocked_call == ["blocked"]


async def test_full_inbox_fails_only_the_turns_that_tell_it_and_preserves_order(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url, inbox_messages=1) as cluster:
        messages = [
            Append(number) if number % 4 else create_inline_message(overfill_inbox)
            for number in range(40)
        ]
        calls = send_all(cluster.client, LEDGER_A, messages)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [error.type for error in outcomes[::4]] == ["Overloaded"] * 10
        assert await cluster.client.call(LEDGER_A, Read()) == [
            number for number in range(40) if number % 4
        ]


async def test_agent_is_deactivated_when_idle_after_a_rejected_checkpoint(store_url):
    async def handle(agent, ctx):
        await overfill_inbox(agent, ctx)
        await agent.checkpoint()

    async with LocalCluster(
        create_ledger_app(idle=0.3), 1, store=store_url, inbox_messages=1
    ) as cluster:
        with pytest.raises(AgentError, match="full"):
            await cluster.client.call(LEDGER_A, create_inline_message(handle))
        await wait_until(lambda: cluster.silos[0].activations == 0)
        assert await cluster.client.call(LEDGER_A, Read()) == []
