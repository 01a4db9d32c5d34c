"""Retries of calls after dropped connections, crashes and restarts."""

import asyncio

import pytest

from farro import AgentError, OutcomeUnknown
from farro_silo.calls.call_turn import CallTurn
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    RunStream,
    create_inline_message,
    create_ledger_app,
    drop_connections,
    iterate_ledgers_on,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A = "ledger/a"


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 2, store=store_url) as cluster:
        yield cluster


async def test_idempotency_key_deduplicates_across_clients_and_restarts(cluster):
    clients = [cluster.client, *(silo.client for silo in cluster.silos)] * 3
    calls = (client.call(LEDGER_A, Append(0), idempotency_key="k") for client in clients)
    assert await asyncio.gather(*calls) == [1] * 9
    await cluster.restart()
    assert await cluster.client.call(LEDGER_A, Append(0), idempotency_key="other") == 2
    assert await cluster.client.call(LEDGER_A, Append(0), idempotency_key="k") == 1


async def test_failed_call_leaves_its_idempotency_key_unused(cluster):
    attempts = []

    async def handle(agent, ctx):
        attempts.append(ctx.message_id)
        return 1 / (len(attempts) - 1)

    message = create_inline_message(handle)
    with pytest.raises(AgentError):
        await cluster.client.call(LEDGER_A, message, idempotency_key="k")
    for _ in range(2):
        assert await cluster.client.call(LEDGER_A, message, idempotency_key="k") == 1
    assert attempts == [attempts[0]] * 2


async def test_dropped_connection_neither_cancels_nor_repeats_calls(cluster):
    gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
    queued_calls = send_all(cluster.client, LEDGER_A, map(Append, range(5)))
    await asyncio.sleep(0)
    drop_connections(cluster.client)
    assert await cluster.client.call(LEDGER_A, Read()) == []
    gate.open()
    await asyncio.gather(blocked_call, *queued_calls)
    assert gate.arrival_count == 1
    assert await cluster.client.call(LEDGER_A, Read()) == ["blocked", *range(5)]


@pytest.mark.parametrize("fault", ["disconnect", "crash"])
async def test_lost_reply_is_resent_from_the_stored_result(cluster, monkeypatch, fault):
    lost_replies = []
    with monkeypatch.context() as patch:
        patch.setattr(CallTurn, "send_reply", lambda turn, reply: lost_replies.append(reply))
        calls = send_all(cluster.client, LEDGER_A, map(Append, range(5)))
        await wait_until(lambda: len(lost_replies) >= 5)
    if fault == "crash":
        await cluster.crash_silo(cluster.silo_of(LEDGER_A))
    else:
        drop_connections(cluster.client)
    assert await asyncio.gather(*calls) == [1, 2, 3, 4, 5]
    assert await cluster.client.call(LEDGER_A, Read()) == list(range(5))


async def test_crashed_turn_resumes_from_its_checkpoint_and_its_calls_take_effect_once(cluster):
    caller, callee = (next(iterate_ledgers_on(cluster, silo)) for silo in cluster.silos)
    gate, attempts = Gate(), []

    async def handle(agent, ctx):
        attempts.append((ctx.message_id, ctx.resumed))
        if not ctx.resumed:
            agent.state.values.append("first half")
            await agent.checkpoint()
        replies = [await agent.call(callee, Append("same")) for _ in range(2)]
        await agent.call(callee, Append(f"keyed {len(attempts)}"), idempotency_key="k")
        await agent.call(callee, Append(f"changed {len(attempts)}"))
        agent.state.values.append(replies)
        await gate.wait()

    (call,) = send_all(cluster.client, caller, [create_inline_message(handle)])
    await gate.reached.wait()
    await cluster.crash_silo(cluster.silo_of(caller))
    gate.open()
    await call
    assert attempts == [(attempts[0][0], False), (attempts[0][0], True)]
    assert await cluster.client.call(caller, Read()) == ["first half", [1, 2]]
    expected_values = ["same", "same", "keyed 1", "changed 1", "changed 2"]
    assert await cluster.client.call(callee, Read()) == expected_values


async def test_disconnected_stream_has_an_unknown_outcome_and_runs_to_completion(cluster):
    gate = Gate()

    async def handle(agent, ctx):
        yield 0
        await gate.wait()
        for number in range(1000):
            yield number
        agent.state.values.append("ended")

    chunks = cluster.client.stream(LEDGER_A, create_inline_message(handle, RunStream))
    await anext(chunks)
    drop_connections(cluster.client)
    with pytest.raises(OutcomeUnknown):
        await anext(chunks)
    gate.open()
    assert await cluster.client.call(LEDGER_A, Append(0)) == 2
