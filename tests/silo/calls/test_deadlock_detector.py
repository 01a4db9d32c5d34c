"""Detection of call cycles, within one call chain and between concurrent chains."""

import asyncio

import pytest

from farro import (
    CallCycle,
)
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    create_inline_message,
    create_ledger_app,
    iterate_ledgers_on,
    send_all,
)

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 2, store=store_url) as cluster:
        yield cluster


async def test_call_to_an_agent_in_the_call_chain_fails_and_names_the_chain(cluster):
    async def handle_inner(agent, ctx):
        with pytest.raises(CallCycle) as exc_info:
            await agent.call(LEDGER_A, Append(0))
        return [str(exc_info.value), await agent.call(LEDGER_A, Read())]

    async def handle_outer(agent, ctx):
        agent.state.values.append("uncommitted")
        return await agent.call(LEDGER_B, create_inline_message(handle_inner))

    error_text, values = await cluster.client.call(LEDGER_A, create_inline_message(handle_outer))
    assert f"{LEDGER_A} -> {LEDGER_B} -> {LEDGER_A}" in error_text
    assert values == []


async def test_agents_that_call_each_other_concurrently_get_call_cycle(cluster):
    first, second = (next(iterate_ledgers_on(cluster, silo)) for silo in cluster.silos)
    barrier = asyncio.Barrier(2)

    async def handle(agent, ctx):
        await barrier.wait()
        try:
            await agent.call(second if str(agent.id) == first else first, Append(0))
        except CallCycle as error:
            return str(error)

    error_texts = await asyncio.gather(
        *(cluster.client.call(target, create_inline_message(handle)) for target in (first, second))
    )
    assert any(error_texts)
    assert all(first in text and second in text for text in filter(None, error_texts))


async def test_queued_calls_without_a_cycle_are_not_a_deadlock(cluster):
    gate = Gate()

    async def wait_at_gate(agent, ctx):
        await gate.wait()

    async def call_b(agent, ctx):
        await agent.call(LEDGER_B, create_inline_message(wait_at_gate))

    async def call_a(agent, ctx):
        await agent.call(LEDGER_A, Append(0))

    (first,) = send_all(cluster.client, LEDGER_A, [create_inline_message(call_b)])
    await gate.reached.wait()
    (second,) = send_all(cluster.client, "ledger/c", [create_inline_message(call_a)])
    done, _ = await asyncio.wait([first, second], timeout=1.5)  # longer than the probe interval
    assert not done
    gate.open()
    await asyncio.gather(first, second)
