"""A reentrant turn is never retried automatically once part of its changes is committed."""

import asyncio
import threading

import pytest

from farro import AgentError, OutcomeUnknown
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    RunOnThread,
    RunStream,
    create_inline_message,
    create_mixed_app,
    start_blocked_turn,
)
from harness.polling import wait_until

AGENT = "reentrant/a"


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_mixed_app(), 2, store=store_url, backoff=0.02) as cluster:
        yield cluster


def create_blocking_append(gate, *, failure_count=0, in_child_task=False):
    async def append(agent):
        agent.state.values.append("slow")

    async def handle(agent, ctx):
        await (asyncio.create_task(append(agent)) if in_child_task else append(agent))
        await gate.wait()
        if gate.arrival_count <= failure_count:
            raise ConnectionError("reset")

    return create_inline_message(handle)


async def crash_owner(cluster):
    await cluster.crash_silo(cluster.silo_of(AGENT))


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("in_child_task", [False, True])
async def test_partly_committed_call_has_an_unknown_outcome(cluster, key, in_child_task):
    gate = Gate()
    message = create_blocking_append(gate, in_child_task=in_child_task)
    call = asyncio.create_task(cluster.client.call(AGENT, message, idempotency_key=key))
    await gate.reached.wait()
    await cluster.client.call(AGENT, Append("quick"))
    await crash_owner(cluster)
    with pytest.raises(OutcomeUnknown, match="part of its changes is committed"):
        await call
    assert await cluster.client.call(AGENT, Read()) == ["slow", "quick"]


async def test_change_that_another_turn_has_consumed_counts_as_committed(cluster):
    _, call = await start_blocked_turn(cluster.client, AGENT)
    pop_message = create_inline_message(
        lambda agent, ctx: asyncio.sleep(0, agent.state.values.pop())
    )
    assert await cluster.client.call(AGENT, pop_message) == "blocked"
    await crash_owner(cluster)
    with pytest.raises(OutcomeUnknown):
        await call


async def test_partly_committed_threaded_call_has_an_unknown_outcome(cluster):
    changed, released = threading.Event(), threading.Event()

    def handle(agent, ctx):
        agent.state.values.append("thread")
        changed.set()
        released.wait(20)

    call = asyncio.create_task(
        cluster.client.call(AGENT, create_inline_message(handle, RunOnThread))
    )
    await wait_until(changed.is_set)
    await cluster.client.call(AGENT, Append("quick"))
    await crash_owner(cluster)
    released.set()
    with pytest.raises(OutcomeUnknown):
        await call


@pytest.mark.parametrize("fault", ["crash", "raise"])
async def test_partly_committed_message_becomes_a_dead_letter(cluster, fault):
    gate = Gate()
    await cluster.client.tell(AGENT, create_blocking_append(gate, failure_count=1))
    await gate.reached.wait()
    await cluster.client.call(AGENT, Append("quick"))
    if fault == "crash":
        await crash_owner(cluster)
    gate.open()
    [dead_letter] = await wait_until(cluster.client.dead_letters)
    assert "part of its changes is committed" in dead_letter.reason
    assert await cluster.client.call(AGENT, Read()) == ["slow", "quick"]
    await cluster.client.replay_dead_letters()
    await wait_until(lambda: gate.arrival_count == 2)


async def test_failed_turn_that_did_not_interleave_is_rolled_back_and_retried(cluster):
    gate = Gate()
    gate.open()
    await cluster.client.tell(AGENT, create_blocking_append(gate, failure_count=2))
    assert await wait_until(lambda: cluster.client.call(AGENT, Read())) == ["slow"]
    assert gate.arrival_count == 3


async def test_failed_turn_whose_changes_are_mixed_with_other_turns_is_not_resent(cluster):
    gate = Gate()
    message = create_blocking_append(gate, failure_count=1)
    call = asyncio.create_task(cluster.client.call(AGENT, message, idempotency_key="k"))
    await gate.reached.wait()
    other_gate, other_call = await start_blocked_turn(cluster.client, AGENT)
    gate.open()
    with pytest.raises(AgentError):
        await call
    with pytest.raises(OutcomeUnknown):
        await cluster.client.call(AGENT, message, idempotency_key="k")
    other_gate.open()
    assert await other_call == ["slow", "blocked"]


@pytest.mark.parametrize("send", ["call", "tell"])
async def test_turn_with_no_uncommitted_change_runs_again(cluster, send):
    first_gate, second_gate = Gate(), Gate()

    async def handle(agent, ctx):
        if not ctx.resumed:
            agent.state.values.append("first half")
            await first_gate.wait()
            await agent.checkpoint()
        await second_gate.wait()
        agent.state.values.append("second half")

    send_task = asyncio.create_task(
        getattr(cluster.client, send)(AGENT, create_inline_message(handle))
    )
    await first_gate.reached.wait()
    await cluster.client.call(AGENT, Append("quick"))
    first_gate.open()
    await second_gate.reached.wait()
    await cluster.client.call(AGENT, Append("quick"))
    await crash_owner(cluster)
    second_gate.open()
    await send_task

    async def is_complete():
        expected = ["first half", "quick", "quick", "second half"]
        return await cluster.client.call(AGENT, Read()) == expected

    await wait_until(is_complete)


@pytest.fixture
async def small_inbox_client(store_url):
    """A client of a cluster in which the inbox of `unhosted/a` is full."""
    async with LocalCluster(create_mixed_app(), 1, store=store_url, inbox_messages=1) as cluster:
        await cluster.client.tell("unhosted/a", Append(0))
        yield cluster.client


async def test_rejected_checkpoint_leaves_a_turn_partly_committed(small_inbox_client):
    gate = Gate()

    async def handle(agent, ctx):
        agent.state.values.append("slow")
        await gate.wait()
        await agent.tell("unhosted/a", Append(1))
        await agent.checkpoint()

    await small_inbox_client.tell(AGENT, create_inline_message(handle))
    await gate.reached.wait()
    await small_inbox_client.call(AGENT, Append("quick"))
    gate.open()
    [dead_letter] = await wait_until(small_inbox_client.dead_letters)
    assert dead_letter.attempts == 1
    assert await small_inbox_client.call(AGENT, Read()) == ["slow", "quick"]


async def test_stream_that_is_rolled_back_does_not_repeat_its_chunks(small_inbox_client):
    async def produce(agent, ctx):
        yield 1
        await asyncio.Event().wait()

    chunks = small_inbox_client.stream(AGENT, create_inline_message(produce, RunStream))
    assert await anext(chunks) == 1
    with pytest.raises(AgentError, match="full"):
        await small_inbox_client.call(
            AGENT, create_inline_message(lambda agent, ctx: agent.tell("unhosted/a", Append(1)))
        )
    with pytest.raises(OutcomeUnknown, match="rolled back"):
        await anext(chunks)
