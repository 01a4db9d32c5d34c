"""Readonly handlers share a large state, and can't change their agent."""

import asyncio
from functools import cached_property

import pytest

from farro import AgentError
from farro_silo.activations.readonly_snapshots import MIN_SHARED_STATE_BYTES
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    RunReadonly,
    create_inline_message,
    create_ledger_app,
)
from harness.polling import wait_until

LARGE_VALUE = "x" * MIN_SHARED_STATE_BYTES


class LedgerWithAttributes(Ledger):
    __slots__ = ("slot",)

    def __init__(self):
        self.existing = 1

    @cached_property
    def cached(self):
        return 7


@pytest.fixture
async def client():
    async with LocalCluster(create_ledger_app(LedgerWithAttributes), 1) as cluster:
        yield cluster.client


def call_readonly(client, handle):
    return asyncio.create_task(client.call("ledger/a", create_inline_message(handle, RunReadonly)))


async def test_concurrent_readers_share_one_copy_of_each_committed_state(client):
    gate, states = Gate(), []

    async def count_values(agent, ctx):
        states.append(agent.state)
        await gate.wait()
        return len(agent.state.values)

    await client.call("ledger/a", Append(LARGE_VALUE))
    calls = [call_readonly(client, count_values) for _ in range(3)]
    await wait_until(lambda: gate.arrival_count == 3)
    await client.call("ledger/a", Append(1))
    calls += [call_readonly(client, count_values) for _ in range(2)]
    await wait_until(lambda: gate.arrival_count == 5)
    gate.open()
    assert await asyncio.gather(*calls) == [1, 1, 1, 2, 2]
    assert len({id(state) for state in states}) == 2


async def test_change_to_a_shared_copy_reaches_no_reply(client):
    gate = Gate()

    async def count_values(agent, ctx):
        await gate.wait()
        return len(agent.state.values)

    async def append_value(agent, ctx):
        agent.state.values.append(1)

    await client.call("ledger/a", Append(LARGE_VALUE))
    concurrent_read = call_readonly(client, count_values)
    await gate.reached.wait()
    with pytest.raises(AgentError, match="is readonly, and changed the state"):
        await call_readonly(client, append_value)
    assert await client.call("ledger/a", Read()) == [LARGE_VALUE]
    gate.open()
    with pytest.raises(AgentError, match="is readonly, and changed the state"):
        await concurrent_read


@pytest.mark.parametrize("name", ["flag", "existing", "slot"])
async def test_attribute_assignment_fails_the_call(client, name):
    async def assign_attribute(agent, ctx):
        setattr(agent, name, 2)

    with pytest.raises(AgentError, match=f"is readonly, and changed self.{name};"):
        await call_readonly(client, assign_attribute)


async def test_reading_a_cached_property_is_not_a_change(client):
    async def read_property(agent, ctx):
        return agent.cached

    assert await call_readonly(client, read_property) == 7
