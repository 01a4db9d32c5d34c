"""Running and newly arriving calls on a silo that is draining."""

import asyncio
import itertools

import pytest

from farro import App
from farro_client.protocol.frames import Request
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    Run,
    RunReadonly,
    create_inline_message,
    create_ledger_app,
    iterate_ledgers_on,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until, wait_until_draining


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        yield cluster


async def test_calls_to_a_pinned_agent_do_not_prevent_its_silo_from_draining(store_url):
    async with LocalCluster(create_ledger_app(pinned=True), 2, store=store_url) as cluster:
        leaving_silo = cluster.silos[0]
        target, counter, calls = (
            next(iterate_ledgers_on(cluster, leaving_silo)),
            itertools.count(),
            [],
        )

        async def handle(agent, ctx):
            """Each turn waits until the next has been sent, so the agent is never idle."""
            agent.state.values.append(next(counter))
            if not stop_task.done():
                calls.extend(send_all(cluster.client, target, [create_inline_message(handle)]))
                await asyncio.sleep(0.02)

        stop_task = asyncio.Future()
        await cluster.client.call(target, create_inline_message(handle))
        stop_task = asyncio.create_task(cluster.stop_silo(leaving_silo))
        await asyncio.wait_for(stop_task, 20)
        await wait_until(lambda: all(call.done() for call in calls))
        await asyncio.gather(*calls)
        assert await cluster.client.call(target, Read()) == list(range(len(calls) + 1))


async def test_only_silo_finishes_its_running_turn_and_its_successor_serves_deferred_calls(cluster):
    gate, (silo,) = Gate(), cluster.silos

    async def handle(agent, ctx):
        await gate.wait()
        return await agent.call("ledger/b", Append("nested"))

    (running_call,) = send_all(cluster.client, "ledger/a", [create_inline_message(handle)])
    await gate.reached.wait()
    stop_task = asyncio.create_task(cluster.stop_silo(silo))
    await wait_until_draining(cluster)
    (late_call,) = send_all(cluster.client, "ledger/b", [Append("late")])
    gate.open()
    assert await running_call == 1
    await stop_task
    await cluster.add_silo()
    assert await asyncio.wait_for(late_call, 20) == 2


async def test_turn_that_exceeds_the_drain_timeout_runs_again_on_another_silo(cluster):
    leaving_silo = await cluster.add_silo(drain_timeout=0.1)
    gate, blocked_call = await start_blocked_turn(
        cluster.client, next(iterate_ledgers_on(cluster, leaving_silo))
    )
    await cluster.stop_silo(leaving_silo)
    gate.open()
    assert await blocked_call == ["blocked"]
    assert gate.arrival_count == 2


@pytest.mark.parametrize("message_class", [Run, RunReadonly])
async def test_draining_silo_serves_a_call_that_its_running_turn_depends_on(message_class):
    exclusive_app, gate = App(), Gate()
    exclusive_app.agent("exclusive")(Ledger)

    def create_calling_message(target, message_class=Run):
        async def handle(agent, ctx):
            await gate.wait()
            return await agent.call(target, Append(0))

        return create_inline_message(handle, message_class)

    async with LocalCluster(create_ledger_app(), 1) as cluster:
        leaving_silo = await cluster.add_silo(exclusive_app, drain_timeout=20)
        (first_call,) = send_all(
            cluster.client, "ledger/a", [create_calling_message("exclusive/b")]
        )
        (second_call,) = send_all(
            cluster.client, "exclusive/a", [create_calling_message("ledger/a", message_class)]
        )
        await wait_until(lambda: gate.arrival_count == 2)
        stop_task = asyncio.create_task(cluster.stop_silo(leaving_silo))
        await wait_until_draining(cluster)
        gate.open()
        await stop_task
        assert await asyncio.wait_for(asyncio.gather(first_call, second_call), 10) == [1, 1]


async def test_drain_does_not_retain_the_body_of_a_deferred_call():
    async with LocalCluster(create_ledger_app(), 1) as cluster:
        silo = cluster.silos[0]
        runtime = silo._get_runtime()
        gate, blocked_call = await start_blocked_turn(cluster.client, "ledger/a")
        stop_task = asyncio.create_task(cluster.stop_silo(silo))
        await wait_until(lambda: runtime.dispatcher.is_draining)
        (late_call,) = send_all(cluster.client, "ledger/b", [Append("x" * 200_000)])
        (deferred,) = await wait_until(lambda: runtime._drain._deferred_calls)
        assert not any(isinstance(field, bytes | Request) for field in deferred)
        late_call.cancel()
        gate.open()
        await asyncio.gather(stop_task, blocked_call)
