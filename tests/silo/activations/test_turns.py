"""Ordering, atomicity and isolation of turns."""

import asyncio
import contextvars
import threading

import pytest

from farro import AgentError, AgentId, TurnEnded
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    RunOnThread,
    RunReadonly,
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


async def test_concurrent_first_calls_share_one_instance(store_url):
    constructed_ids = []

    class CountingLedger(Ledger):
        def __init__(self):
            constructed_ids.append(self.id)

    async with LocalCluster(create_ledger_app(CountingLedger), 2, store=store_url) as cluster:
        clients = [cluster.client, *(silo.client for silo in cluster.silos)] * 20
        lengths = await asyncio.gather(*(client.call(LEDGER_A, Append(0)) for client in clients))
    assert sorted(lengths) == list(range(1, 61))
    assert constructed_ids == [AgentId("ledger", "a")]


async def test_calls_from_one_sender_keep_their_order(client):
    await asyncio.gather(*send_all(client, LEDGER_A, map(Append, range(500))))
    assert await client.call(LEDGER_A, Read()) == list(range(500))


async def test_long_turn_delays_only_writes_to_its_own_agent(client):
    await client.call(LEDGER_A, Append("before"))
    gate, blocked_call = await start_blocked_turn(client, LEDGER_A)
    (queued_call,) = send_all(client, LEDGER_A, [Append("queued")])
    await asyncio.gather(*(client.call(f"ledger/{key}", Append(0)) for key in range(10)))
    assert await client.call(LEDGER_A, Read()) == ["before"]
    gate.open()
    assert await blocked_call == ["before", "blocked"]
    assert await queued_call == 3


async def test_turn_that_raises_commits_no_state_and_no_tell(client):
    async def write_and_raise(agent, ctx):
        agent.state.values.append("rolled back")
        await agent.tell(LEDGER_B, Append("rolled back"))
        raise KeyError("missing")

    async def write_and_return(agent, ctx):
        await agent.tell(LEDGER_B, Append("kept"))
        return agent.state.values

    calls = send_all(
        client,
        LEDGER_A,
        [
            Append("kept"),
            create_inline_message(write_and_raise),
            create_inline_message(write_and_return),
        ],
    )
    _, error, values = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(error), error.type, error.text) == (AgentError, "KeyError", "'missing'")
    assert 'raise KeyError("missing")' in error.traceback
    assert values == ["kept"]
    assert await wait_until(lambda: client.call(LEDGER_B, Read())) == ["kept"]


async def test_failed_turn_keeps_its_checkpoint_and_its_nested_calls(client):
    async def handle(agent, ctx):
        agent.state.values.append("kept")
        await agent.checkpoint()
        agent.state.values.append("rolled back")
        await agent.call(LEDGER_B, Append("called"))
        raise ValueError

    with pytest.raises(AgentError):
        await client.call(LEDGER_A, create_inline_message(handle))
    assert await client.call(LEDGER_A, Append("next")) == 2
    assert await client.call(LEDGER_A, Read()) == ["kept", "next"]
    assert await client.call(LEDGER_B, Read()) == ["called"]


@pytest.mark.parametrize("error", [TimeoutError, asyncio.CancelledError, SystemExit, BaseException])
async def test_any_exception_from_a_handler_becomes_an_agent_error(client, error):
    async def handle(agent, ctx):
        raise error

    with pytest.raises(AgentError) as exc_info:
        await client.call(LEDGER_A, create_inline_message(handle))
    assert exc_info.value.type == error.__name__
    assert await client.call(LEDGER_A, Append(0)) == 1


@pytest.mark.parametrize("invalid_part", ["reply", "state"])
async def test_value_that_cannot_be_encoded_rolls_back_the_turn(client, invalid_part):
    async def handle(agent, ctx):
        agent.state.values.append(object() if invalid_part == "state" else "rolled back")
        return object() if invalid_part == "reply" else None

    with pytest.raises(AgentError, match="InvalidValue"):
        await client.call(LEDGER_A, create_inline_message(handle))
    assert await client.call(LEDGER_A, Append(0)) == 1


async def test_readonly_handler_cannot_change_state_or_tell(client):
    async def change_state(agent, ctx):
        agent.state.values.append("no")

    async def send_tell(agent, ctx):
        await agent.tell(LEDGER_B, Append("no"))

    for handle in (change_state, send_tell):
        with pytest.raises(AgentError, match="readonly"):
            await client.call(LEDGER_A, create_inline_message(handle, RunReadonly))
    assert await client.call(LEDGER_A, Append(0)) == 1


async def test_turns_of_a_reentrant_agent_interleave(reentrant_client):
    first_gate, first_call = await start_blocked_turn(reentrant_client, LEDGER_A, 1)
    second_gate, second_call = await start_blocked_turn(reentrant_client, LEDGER_A, 2)
    second_gate.open()
    assert await second_call == [1, 2]
    assert not first_call.done()
    first_gate.open()
    await first_call


async def test_failed_reentrant_turn_rolls_back_only_changes_after_its_last_await(reentrant_client):
    async def handle(agent, ctx):
        await agent.call(agent.id, Append("own call"))
        agent.state.values.append("rolled back")
        raise ValueError

    gate, blocked_call = await start_blocked_turn(reentrant_client, LEDGER_A)
    with pytest.raises(AgentError):
        await reentrant_client.call(LEDGER_A, create_inline_message(handle))
    gate.open()
    assert await blocked_call == ["blocked", "own call"]


async def test_sync_handler_blocks_only_its_thread_and_awaits_with_ctx_wait(client):
    blocked, released = threading.Event(), threading.Event()

    def handle(agent, ctx):
        blocked.set()
        assert released.wait(60)
        agent.state.values.append(ctx.wait(agent.call(LEDGER_B, Append("nested"))))

    (call,) = send_all(client, LEDGER_A, [create_inline_message(handle, RunOnThread)])
    await wait_until(blocked.is_set)
    await client.call(LEDGER_B, Append("concurrent"))
    released.set()
    await call
    assert await client.call(LEDGER_A, Read()) == [2]


async def test_task_that_outlives_its_turn_cannot_send(client):
    gate, tasks = Gate(), []

    async def handle(agent, ctx):
        async def tell_after_gate():
            await gate.wait()
            await agent.tell(LEDGER_B, Append("late"))

        tasks.append(asyncio.create_task(tell_after_gate()))

    await client.call(LEDGER_A, create_inline_message(handle))
    gate.open()
    with pytest.raises(TurnEnded):
        await tasks[0]


async def test_context_variables_are_local_to_their_turn(client):
    tenant = contextvars.ContextVar("tenant", default=None)

    async def handle(agent, ctx):
        initial_value = tenant.get()
        tenant.set(str(agent.id))
        return initial_value

    tenant.set("caller")
    calls = [client.call(f"ledger/{key % 3}", create_inline_message(handle)) for key in range(90)]
    assert await asyncio.gather(*calls) == [None] * 90


async def test_context_identifies_the_agent_and_the_sender(client):
    async def handle_inner(agent, ctx):
        return [str(ctx.agent), str(ctx.sender)]

    async def handle_outer(agent, ctx):
        return [
            ctx.sender,
            ctx.topic,
            ctx.resumed,
            await agent.call(LEDGER_B, create_inline_message(handle_inner)),
        ]

    assert await client.call(LEDGER_A, create_inline_message(handle_outer)) == [
        None,
        None,
        False,
        [LEDGER_B, LEDGER_A],
    ]


async def test_every_valid_key_identifies_a_distinct_agent(client):
    keys = ["a", "A", "a/", "a/b", " a", "a\0", "~a", "é", "e\u0301", "%61", "🙂" * 256]
    for key in keys:
        assert await client.call(AgentId("ledger", key), Append(key)) == 1
