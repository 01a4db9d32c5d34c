"""Limits on the size, depth and concurrency of calls."""

import asyncio
import math

import pytest

from farro import (
    AgentError,
    CallCycle,
    InvalidMessage,
    Overloaded,
    RawMessage,
)
from farro.limits import MAX_VALUE_BYTES, MIB
from farro_silo import limits
from farro_silo.calls import admission
from farro_silo.commits import group_committer
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    create_inline_message,
    create_ledger_app,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        yield cluster


async def test_many_concurrent_long_errors_do_not_close_the_connection(cluster):
    gate = Gate()

    async def raise_long_error(agent, ctx):
        await gate.wait()
        raise type("😀" * 40_000, (Exception,), {})("😀" * 40_000)

    calls = [
        cluster.client.call(f"ledger/{key}", create_inline_message(raise_long_error), timeout=20)
        for key in range(64)
    ]
    errors = asyncio.gather(*calls, return_exceptions=True)
    await wait_until(lambda: gate.arrival_count == 64)
    gate.open()
    assert {type(error) for error in await errors} == {AgentError}
    assert gate.arrival_count == 64


async def test_oversized_reply_or_state_rolls_back_only_its_turn(cluster):
    async def return_oversized_reply(agent, ctx):
        agent.state.values.append("rolled back")
        return "x" * MAX_VALUE_BYTES

    async def write_oversized_state(agent, ctx):
        agent.state.values.append("x" * MAX_VALUE_BYTES)

    *failing_calls, last_call = send_all(
        cluster.client,
        LEDGER_A,
        [
            create_inline_message(return_oversized_reply),
            create_inline_message(write_oversized_state),
            Append("kept"),
        ],
    )
    for call in failing_calls:
        with pytest.raises(AgentError, match="the limit is 16,777,216"):
            await call
    assert await last_call == 1


async def test_names_keys_and_timeouts_beyond_their_limits_are_rejected(cluster):
    client = cluster.client
    assert (
        await client.call(LEDGER_A, Append(0), timeout=30 * 86400, idempotency_key="k" * 1024) == 1
    )
    for options in ({"timeout": 30 * 86400 + 1}, {"timeout": math.nan}, {"timeout": -1}):
        with pytest.raises(InvalidMessage, match="timeout"):
            await client.call(LEDGER_A, Append(0), **options)
    with pytest.raises(InvalidMessage, match="1,024"):
        await client.call(LEDGER_A, Append(0), idempotency_key="k" * 1025)
    with pytest.raises(InvalidMessage, match="255"):
        await client.tell("unhosted/a", RawMessage("M" * 256, {}))


async def test_calls_nest_to_a_depth_of_128(cluster):
    async def call_next_agent(agent, ctx):
        try:
            return await agent.call(f"ledger/{int(agent.id.key) + 1}", message)
        except CallCycle:
            return int(agent.id.key)

    message = create_inline_message(call_next_agent)
    await cluster.add_silo()
    assert await cluster.client.call("ledger/0", message) == 128


async def test_silo_rejects_calls_beyond_its_in_flight_limit_and_recovers(cluster, monkeypatch):
    gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
    monkeypatch.setattr(admission, "MAX_IN_FLIGHT_BYTES", MIB)
    monkeypatch.setattr(limits, "RESERVED_BYTES", 0)
    with pytest.raises(Overloaded):
        await cluster.client.call(LEDGER_B, Append("x" * MIB))
    assert await cluster.client.call(LEDGER_B, Append(0)) == 1
    gate.open()
    await blocked_call


async def test_turns_complete_under_commit_backpressure(cluster, monkeypatch):
    monkeypatch.setattr(group_committer, "_MAX_QUEUED_BYTES", 100)
    calls = send_all(cluster.client, LEDGER_A, [Append("x" * 200)] * 20)
    assert await asyncio.gather(*calls) == list(range(1, 21))
