"""Handoff of an agent to a new owner, after a join or during a drain."""

import asyncio
import itertools

import pytest

from farro import CallCycle
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    RunReadonly,
    create_inline_message,
    create_ledger_app,
    find_ledger_moving_to,
    iterate_ledgers_on,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until, wait_until_draining


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        yield cluster


async def prepare_handoff(cluster, change):
    """Returns a ledger's address, and an async function that starts its handoff.

    `change` is the membership change that causes the handoff: "join" or "drain".
    """
    if change == "join":
        target = await find_ledger_moving_to(cluster, "joiner")

        async def add_joining_silo():
            await cluster.add_silo(name="joiner")

        return target, add_joining_silo
    leaving_silo, stop_tasks = await cluster.add_silo(), []
    target = next(iterate_ledgers_on(cluster, leaving_silo))

    async def start_drain():
        stop_tasks.append(asyncio.create_task(leaving_silo.stop()))
        await wait_until_draining(cluster)

    return target, start_drain


@pytest.mark.parametrize("change", ["join", "drain"])
async def test_long_turn_runs_once_and_finishes_on_its_original_silo(cluster, change):
    client = cluster.client
    target, start_handoff = await prepare_handoff(cluster, change)
    await client.call(target, Append("before"))
    gate, blocked_call = await start_blocked_turn(client, target)
    queued_calls = send_all(client, target, [Append(0), Append(1)])
    await start_handoff()
    queued_calls += send_all(client, target, [Append(2)])
    assert await client.call(target, Read()) == ["before"]
    await asyncio.gather(*(client.call(f"ledger/other {key}", Append(0)) for key in range(30)))
    gate.open()
    await asyncio.gather(blocked_call, *queued_calls)
    assert gate.arrival_count == 1
    assert await client.call(target, Read()) == ["before", "blocked", 0, 1, 2]


@pytest.mark.parametrize("change", ["join", "drain"])
async def test_cancellation_reaches_the_previous_owner_that_runs_the_turn(cluster, change):
    target, start_handoff = await prepare_handoff(cluster, change)
    gate, blocked_call = await start_blocked_turn(cluster.client, target)
    await start_handoff()
    blocked_call.cancel()
    await gate.cancelled.wait()
    assert await cluster.client.call(target, Append(0)) == 1


@pytest.mark.parametrize("change", ["join", "drain"])
async def test_reentrant_turn_can_call_its_own_agent_during_a_handoff(store_url, change):
    gate = Gate()

    async def handle(agent, ctx):
        await gate.wait()
        return await agent.call(agent.id, Append("own call"))

    async with LocalCluster(create_ledger_app(reentrant=True), 1, store=store_url) as cluster:
        target, start_handoff = await prepare_handoff(cluster, change)
        (call,) = send_all(cluster.client, target, [create_inline_message(handle)])
        await gate.reached.wait()
        await start_handoff()
        gate.open()
        assert await call == 1


async def call_each_other_during_drain(cluster, leaving_silo, first, second):
    """Makes agents `first` and `second` call each other while `leaving_silo` drains.

    Returns the replies of both turns.
    """
    gate = Gate()

    async def handle(agent, ctx):
        await gate.wait()
        try:
            return await agent.call(second if str(agent.id) == first else first, Append(0))
        except CallCycle:
            return "cycle"

    calls = [
        cluster.client.call(target, create_inline_message(handle), timeout=8)
        for target in (first, second)
    ]
    replies = asyncio.gather(*calls)
    await wait_until(lambda: gate.arrival_count == 2)
    stop_task = asyncio.create_task(cluster.stop_silo(leaving_silo))
    await wait_until_draining(cluster)
    gate.open()
    await stop_task
    return await replies


@pytest.mark.parametrize("reentrant", [True, False])
async def test_agents_that_call_each_other_during_their_handoff_do_not_hang(store_url, reentrant):
    async with LocalCluster(create_ledger_app(reentrant=reentrant), 2, store=store_url) as cluster:
        leaving_silo = cluster.silos[0]
        pair = itertools.islice(iterate_ledgers_on(cluster, leaving_silo), 2)
        replies = await call_each_other_during_drain(cluster, leaving_silo, *pair)
        assert replies == [1, 1] if reentrant else "cycle" in replies


async def test_calls_redirected_to_a_reentrant_agents_previous_owner_keep_their_order():
    gate, target_gate, numbers = Gate(), Gate(), list(range(20))
    async with LocalCluster(create_ledger_app(reentrant=True), 2) as cluster:
        leaving_silo = cluster.silos[0]
        sender, target = itertools.islice(iterate_ledgers_on(cluster, leaving_silo), 2)

        async def send_appends(agent, ctx):
            await gate.wait()
            await asyncio.gather(*(agent.call(target, Append(number)) for number in numbers))
            target_gate.open()

        calls = send_all(
            cluster.client, target, [create_inline_message(lambda agent, ctx: target_gate.wait())]
        )
        calls += send_all(cluster.client, sender, [create_inline_message(send_appends)])
        await wait_until(lambda: gate.arrival_count and target_gate.arrival_count)
        stop_task = asyncio.create_task(cluster.stop_silo(leaving_silo))
        await wait_until_draining(cluster)
        gate.open()
        await asyncio.gather(stop_task, *calls)
        assert await cluster.client.call(target, Read()) == numbers


async def test_handoff_of_a_reentrant_agent_causes_no_call_cycle(store_url):
    app = create_ledger_app(reentrant=True)
    app.agent("serial")(Ledger)
    async with LocalCluster(app, 2, store=store_url) as cluster:
        leaving_silo = cluster.silos[0]
        addresses = (f"serial/{key}" for key in itertools.count())
        stationary_agent = next(
            address for address in addresses if cluster.silo_of(address) is not leaving_silo
        )
        moving_agent = next(iterate_ledgers_on(cluster, leaving_silo))
        assert await call_each_other_during_drain(
            cluster, leaving_silo, moving_agent, stationary_agent
        ) == [1, 1]


@pytest.mark.parametrize("change", ["join", "drain"])
async def test_readonly_turn_that_starts_during_a_handoff_does_not_delay_it(store_url, change):
    activation_gate, read_gate = Gate(), Gate()

    class SlowActivationLedger(Ledger):
        async def on_activate(self):
            await activation_gate.wait()

    async with LocalCluster(create_ledger_app(SlowActivationLedger), 1, store=store_url) as cluster:
        target, start_handoff = await prepare_handoff(cluster, change)
        message = create_inline_message(lambda agent, ctx: read_gate.wait(), RunReadonly)
        (read_call,) = send_all(cluster.client, target, [message])
        await activation_gate.reached.wait()
        await start_handoff()
        activation_gate.open()
        assert await cluster.client.call(target, Append(0), timeout=5) == 1
        read_gate.open()
        await read_call


async def test_call_order_is_preserved_when_the_previous_owner_crashes_during_a_handoff(cluster):
    target, start_handoff = await prepare_handoff(cluster, "join")
    gate, blocked_call = await start_blocked_turn(cluster.client, target)
    await start_handoff()
    queued_calls = send_all(cluster.client, target, [Append(0), Append(1)])
    await asyncio.sleep(0)
    await cluster.client.call(target, Read())  # reaches the new owner after the queued calls
    await cluster.crash_silo(cluster.silos[0])
    gate.open()
    await asyncio.gather(blocked_call, *queued_calls)
    assert await cluster.client.call(target, Read()) == ["blocked", 0, 1]


async def test_on_deactivate_commits_before_the_new_owner_activates_the_agent(store_url):
    class LedgerWithHook(Ledger):
        async def on_deactivate(self):
            await asyncio.sleep(0.05)
            self.state.values.append("deactivated")

    async with LocalCluster(create_ledger_app(LedgerWithHook), 1, store=store_url) as cluster:
        target, start_handoff = await prepare_handoff(cluster, "join")
        await cluster.client.call(target, Append("first"))
        await start_handoff()
        await cluster.client.call(target, Append("second"))
        assert await cluster.client.call(target, Read()) == ["first", "deactivated", "second"]


async def increment_in_memory(agent, ctx):
    agent.count = getattr(agent, "count", 0) + 1
    return agent.count


async def test_pinned_activation_survives_a_join_the_idle_timeout_and_max_activations(store_url):
    app = create_ledger_app(pinned=True, idle=0.01)
    async with LocalCluster(app, 1, store=store_url, max_activations=1) as cluster:
        target, start_handoff = await prepare_handoff(cluster, "join")
        assert await cluster.client.call(target, create_inline_message(increment_in_memory)) == 1
        await asyncio.gather(*(cluster.client.call(f"ledger/x{key}", Read()) for key in range(5)))
        await start_handoff()
        calls = send_all(cluster.client, target, [create_inline_message(increment_in_memory)] * 20)
        assert await asyncio.gather(*calls) == list(range(2, 22))
