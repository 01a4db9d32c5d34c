"""Cancellation of queued and running turns."""

import asyncio
import gc
import threading
import time

import pytest

from farro import DeadlineExceeded, TurnEnded
from farro_silo.activations import dispatcher
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    RunOnThread,
    create_inline_message,
    create_ledger_app,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


@pytest.fixture
async def client(store_url):
    async with LocalCluster(create_ledger_app(), 2, store=store_url) as cluster:
        yield cluster.client


@pytest.fixture
async def reentrant_client(store_url):
    async with LocalCluster(create_ledger_app(reentrant=True), 1, store=store_url) as cluster:
        yield cluster.client


async def test_cancelled_sync_handler_is_rolled_back_when_its_thread_ends(client):
    blocked, released = threading.Event(), threading.Event()

    def handle(agent, ctx):
        blocked.set()
        assert released.wait(60)
        agent.state.values.append("late")

    (call,) = send_all(client, LEDGER_A, [create_inline_message(handle, RunOnThread)])
    await wait_until(blocked.is_set)
    call.cancel()
    (queued_call,) = send_all(client, LEDGER_A, [Append("queued")])
    await asyncio.wait([call])
    await client.call(LEDGER_A, Read())  # reaches the silo after the Cancel frame
    released.set()
    await queued_call
    assert await client.call(LEDGER_A, Read()) == ["queued"]


@pytest.mark.parametrize("cause", ["deadline", "cancel"])
async def test_deadline_or_cancellation_of_a_call_cancels_its_nested_handlers(client, cause):
    gate, deadlines = Gate(), []

    async def handle_inner(agent, ctx):
        deadlines.append(ctx.deadline)
        agent.state.values.append("rolled back")
        await gate.wait()

    async def handle_outer(agent, ctx):
        deadlines.append(ctx.deadline)
        agent.state.values.append("rolled back")
        await agent.call(LEDGER_B, create_inline_message(handle_inner), timeout=1000)

    await asyncio.gather(client.call(LEDGER_A, Read()), client.call(LEDGER_B, Read()))
    call = asyncio.create_task(
        client.call(
            LEDGER_A, create_inline_message(handle_outer), timeout=3 if cause == "deadline" else 99
        )
    )
    await gate.reached.wait()
    if cause == "cancel":
        call.cancel()
    with pytest.raises(DeadlineExceeded if cause == "deadline" else asyncio.CancelledError):
        await call
    await gate.cancelled.wait()
    assert deadlines[1] == pytest.approx(deadlines[0], abs=10)
    assert [await client.call(target, Append(0)) for target in (LEDGER_A, LEDGER_B)] == [1, 1]


async def test_call_cancelled_while_queued_never_runs(client):
    gate, blocked_call = await start_blocked_turn(client, LEDGER_A)
    cancelled_call, remaining_call = send_all(
        client, LEDGER_A, [Append("cancelled"), Append("kept")]
    )
    await asyncio.sleep(0)
    cancelled_call.cancel()
    await asyncio.wait([cancelled_call])
    await client.call(LEDGER_A, Read())  # reaches the silo after the Cancel frame
    gate.open()
    await asyncio.gather(blocked_call, remaining_call)
    assert await client.call(LEDGER_A, Read()) == ["blocked", "kept"]


async def test_handler_that_ignores_cancellation_can_neither_change_state_nor_send(
    client, monkeypatch
):
    monkeypatch.setattr(dispatcher, "CANCEL_GRACE_SECONDS", 0.05)
    gate, outcome = Gate(), asyncio.Future()

    async def ignore_cancellation(agent, ctx):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            await gate.wait()
        agent.state.values.append("stale")
        nested_call = agent.call(LEDGER_B, Append("stale"))
        outcome.set_result(await asyncio.gather(nested_call, return_exceptions=True))

    (call,) = send_all(client, LEDGER_A, [create_inline_message(ignore_cancellation)])
    await gate.reached.wait()
    call.cancel()
    assert await client.call(LEDGER_A, Append("first")) == 1
    gate.open()
    assert [type(error) for error in await outcome] == [TurnEnded]
    assert await client.call(LEDGER_A, Append("second")) == 2


async def test_reentrant_handler_that_ignores_cancellation_is_closed(reentrant_client, monkeypatch):
    monkeypatch.setattr(dispatcher, "CANCEL_GRACE_SECONDS", 0.05)
    gate, closed = Gate(), asyncio.Event()

    async def ignore_cancellation(agent, ctx):
        try:
            try:
                await gate.wait()
            except asyncio.CancelledError:
                await gate.wait()
            agent.state.values.append("stale")
        finally:
            closed.set()

    async def deactivate_agent(agent, ctx):
        await agent.deactivate()

    (call,) = send_all(reentrant_client, LEDGER_A, [create_inline_message(ignore_cancellation)])
    await gate.reached.wait()
    call.cancel()
    await reentrant_client.call(LEDGER_A, create_inline_message(deactivate_agent))
    assert await reentrant_client.call(LEDGER_A, Append("first")) == 1
    gate.open()
    await closed.wait()
    assert await reentrant_client.call(LEDGER_A, Append("second")) == 2


async def test_timeout_inside_a_handler_cancels_no_other_turn(client):
    async def exceed_timeout(agent, ctx):
        try:
            async with asyncio.timeout(0):
                await asyncio.Future()
        except TimeoutError:
            return "timed out"

    async def return_normally(agent, ctx):
        await asyncio.sleep(0)
        return "done"

    messages = [create_inline_message(exceed_timeout), create_inline_message(return_normally)] * 20
    calls = [client.call(f"ledger/{key % 3}", message) for key, message in enumerate(messages)]
    assert await asyncio.gather(*calls) == ["timed out", "done"] * 20


async def test_cancelled_sync_handler_that_raises_logs_no_error(client, caplog):
    contexts = []

    def handle(agent, ctx):
        contexts.append(ctx)
        while not ctx._turn.is_ended:
            time.sleep(0.01)
        raise ValueError("too late")

    call = asyncio.create_task(client.call(LEDGER_A, create_inline_message(handle, RunOnThread)))
    await wait_until(lambda: contexts)
    call.cancel()
    assert await client.call(LEDGER_A, Append(0)) == 1
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]
