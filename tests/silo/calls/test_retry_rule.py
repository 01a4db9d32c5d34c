"""A call takes effect at most once, in its sender's order, and a repeat gets the first reply."""

import asyncio
import itertools

import pytest

from farro import AgentError, IdempotencyKeyReused, OutcomeUnknown, RawMessage
from farro_silo import limits
from farro_silo.calls import admission
from farro_silo.calls.call_turn import CallTurn
from farro_silo.calls.caller import Caller
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    RunStream,
    count_rows,
    create_inline_message,
    create_mixed_app,
    drop_connections,
    send_all,
)
from harness.polling import wait_until

LEDGER = "ledger/a"


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_mixed_app(), 2, store=store_url) as cluster:
        yield cluster


@pytest.fixture
def lost_replies(monkeypatch):
    """The sequence numbers of calls to any `*/a` whose first reply was dropped."""
    sequences = []

    def drop_first_reply(turn, reply):
        request = turn.request
        is_first = request.target.endswith("/a") and request.sequence not in sequences
        if is_first and request.name != "Read":
            sequences.append(request.sequence)
        else:
            send_reply(turn, reply)

    def drop_first_error(caller, sequence, error):
        if caller.is_silo or sequence in sequences:
            send_error(caller, sequence, error)
        else:
            sequences.append(sequence)

    send_reply, send_error = CallTurn.send_reply, Caller.send_error
    monkeypatch.setattr(CallTurn, "send_reply", drop_first_reply)
    monkeypatch.setattr(Caller, "send_error", drop_first_error)
    return sequences


async def retry_pair(cluster, lost_replies, target, first, second, fault="disconnect", **options):
    """Sends two calls whose replies are lost, and returns the outcome of the retry of `first`."""
    first_call = asyncio.create_task(cluster.client.call(target, first, **options))
    (second_call,) = send_all(cluster.client, target, [second])
    await wait_until(lambda: len(lost_replies) == 2)
    if fault == "disconnect":
        drop_connections(cluster.client)
    else:
        await cluster.crash_silo(cluster.silo_of(target))
    await second_call
    return await first_call


@pytest.mark.parametrize("fault", ["disconnect", "crash"])
@pytest.mark.parametrize("agent_type", ["ledger", "journal"])
async def test_retried_no_op_gets_its_first_reply_and_keeps_a_later_write(
    cluster, lost_replies, agent_type, fault
):
    async def delete_unless_empty(agent, ctx):
        values = await agent.call(agent.id, Read())
        if values:
            await agent.delete()
        return [values, "x" * 10_000]

    target = f"{agent_type}/a"
    reply = await retry_pair(
        cluster,
        lost_replies,
        target,
        create_inline_message(delete_unless_empty),
        Append("kept"),
        fault,
    )
    assert reply == [[], "x" * 10_000]
    assert await cluster.client.call(target, Read()) == ["kept"]


@pytest.mark.parametrize("fault", ["disconnect", "crash"])
@pytest.mark.parametrize("key", [None, "once"])
async def test_retried_failure_gets_its_first_error(cluster, lost_replies, key, fault):
    async def pop_value(agent, ctx):
        if not agent.state.values:
            raise LookupError("empty " * 1000)
        return agent.state.values.pop()

    with pytest.raises(AgentError, match="LookupError: empty") as exc_info:
        await retry_pair(
            cluster,
            lost_replies,
            LEDGER,
            create_inline_message(pop_value),
            Append("kept"),
            fault,
            idempotency_key=key,
        )
    assert "in pop" in exc_info.value.traceback
    assert await cluster.client.call(LEDGER, Read()) == ["kept"]


async def test_retried_failure_after_a_checkpoint_does_not_resume(cluster, lost_replies):
    async def handle(agent, ctx):
        if not ctx.resumed:
            await agent.checkpoint()
            raise ConnectionError
        agent.state.values.clear()

    with pytest.raises(AgentError, match="ConnectionError"):
        await retry_pair(
            cluster, lost_replies, LEDGER, create_inline_message(handle), Append("kept")
        )
    assert await cluster.client.call(LEDGER, Read()) == ["kept"]


async def test_rejected_call_is_not_retried_after_a_later_call(cluster, lost_replies, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(admission, "MAX_IN_FLIGHT_BYTES", 0)
        patch.setattr(limits, "RESERVED_BYTES", 0)
        (first,) = send_all(cluster.client, LEDGER, [Append("first")])
        await wait_until(lambda: lost_replies)
    (second,) = send_all(cluster.client, LEDGER, [Append("second")])
    await wait_until(lambda: len(lost_replies) == 2)
    drop_connections(cluster.client)
    assert await second == 1
    with pytest.raises(OutcomeUnknown, match="out of order"):
        await first
    assert await cluster.client.call(LEDGER, Read()) == ["second"]


def create_relayed_append(value):
    return create_inline_message(lambda agent, ctx: agent.call("ledger/b", Append(value)))


@pytest.mark.parametrize("fault", ["disconnect", "crash"])
@pytest.mark.parametrize("effect", ["call", "tell"])
async def test_stateless_retry_cannot_take_effect_after_a_later_call(
    cluster, lost_replies, effect, fault
):
    async def append_if_any(agent, ctx):
        if await agent.call("ledger/b", Read()):
            await getattr(agent, effect)("ledger/b", Append("too late"))

    first, second = create_inline_message(append_if_any), create_relayed_append("kept")
    with pytest.raises(OutcomeUnknown, match="out of order"):
        await retry_pair(cluster, lost_replies, "stateless/a", first, second, fault)
    assert await cluster.client.call("ledger/b", Read()) == ["kept"]
    assert not (await cluster.client.backlog()).waiting


@pytest.mark.parametrize("agent_type", ["stateless", "ledger"])
async def test_retry_cannot_take_effect_after_an_unfinished_later_call(
    cluster, lost_replies, agent_type, monkeypatch
):
    gate, target = Gate(), f"{agent_type}/a"
    callee = "ledger/b"

    async def append_if_any(agent, ctx):
        if await agent.call(callee, Read()):
            await agent.call(callee, Append("too late"))

    async def append_and_block(agent, ctx):
        await agent.call(callee, Append("kept"))
        await gate.wait()

    # A stateful type leaves a call unrecorded only if admission rejects it.
    with monkeypatch.context() as patch:
        if agent_type == "ledger":
            patch.setattr(admission, "MAX_VALUE_BYTES", 0)
        (first,) = send_all(cluster.client, target, [create_inline_message(append_if_any)])
        await wait_until(lambda: lost_replies)
    (second,) = send_all(cluster.client, target, [create_inline_message(append_and_block)])
    await gate.reached.wait()
    lost_replies.append(lost_replies[0] + 1)  # the second call's reply is delivered
    await cluster.crash_silo(cluster.silo_of(target))
    gate.open()
    await second
    with pytest.raises(OutcomeUnknown, match="out of order"):
        await first
    assert await cluster.client.call(callee, Read()) == ["kept"]


async def test_stateless_retry_with_no_effect_gets_a_reply(cluster, lost_replies):
    first = create_inline_message(lambda agent, ctx: agent.call("ledger/c", Read()))
    second = create_relayed_append("kept")
    assert await retry_pair(cluster, lost_replies, "stateless/a", first, second) == []


async def test_stateless_call_with_an_effect_does_not_run_again(cluster, lost_replies):
    values = itertools.count()
    first = create_inline_message(lambda agent, ctx: agent.call("ledger/b", Append(next(values))))
    second = create_relayed_append("second")
    assert await retry_pair(cluster, lost_replies, "stateless/a", first, second) == 1
    assert await cluster.client.call("ledger/b", Read()) == [0, "second"]


async def test_calls_with_no_effect_commit_nothing(cluster, store_url):
    echo = create_inline_message(lambda agent, ctx: asyncio.sleep(0, "echo"))

    def relay_echo(agent, ctx):
        return agent.call("stateless/b", echo)

    async def relay_reads(agent, ctx):
        return [await agent.call(LEDGER, Read()) for _ in range(2)]

    row_count = await count_rows(store_url, "sequenced_results")
    assert await cluster.client.call(LEDGER, Read()) == []
    assert await cluster.client.call("stateless/a", create_inline_message(relay_reads)) == [[], []]
    assert await cluster.client.call("stateless/a", create_inline_message(relay_echo)) == "echo"
    assert await count_rows(store_url, "sender_sequences") == 0
    relayed_echo = create_inline_message(lambda agent, ctx: agent.call("stateless/b", echo))
    assert await cluster.client.call("stateless/a", relayed_echo) == "echo"
    assert await count_rows(store_url, "sequenced_results") == row_count
    assert await count_rows(store_url, "keyed_results") == 0
    assert await count_rows(store_url, "step_logs") == 0


@pytest.mark.parametrize("send", ["call", "tell", "publish"])
async def test_idempotency_key_with_another_body_is_rejected(cluster, send):
    await cluster.client.subscribe("ledger", "ledger")
    send_message = getattr(cluster.client, send)
    first_reply = await send_message(LEDGER, Append({"a": 5, "b": 1}), idempotency_key="k")
    with pytest.raises(IdempotencyKeyReused, match=r"Append to ledger/a with a different body"):
        await send_message(LEDGER, Append({"a": 500, "b": 1}), idempotency_key="k")
    reordered = RawMessage("Append", {"value": {"b": 1, "a": 5}})
    assert await send_message(LEDGER, reordered, idempotency_key="k") == first_reply
    assert await wait_until(lambda: cluster.client.call(LEDGER, Read())) == [{"a": 5, "b": 1}]


async def test_key_of_a_failed_call_accepts_another_body(cluster):
    async def raise_error(agent, ctx):
        raise ValueError

    with pytest.raises(AgentError):
        await cluster.client.call(LEDGER, create_inline_message(raise_error), idempotency_key="k")
    successful_message = create_inline_message(lambda agent, ctx: asyncio.sleep(0, "done"))
    assert await cluster.client.call(LEDGER, successful_message, idempotency_key="k") == "done"


@pytest.mark.parametrize("chunk_size", [0, 10, 1_000_000])
async def test_repeated_stream_gets_its_first_chunks(cluster, chunk_size):
    expected = [f"{index}" * chunk_size for index in range(10 if chunk_size else 0)]

    async def produce(agent, ctx):
        agent.state.values.append("streamed")
        for chunk in expected:
            yield chunk

    message = create_inline_message(produce, RunStream)
    for _ in range(2):
        chunks = cluster.client.stream(LEDGER, message, idempotency_key="k")
        assert [chunk async for chunk in chunks] == expected
    assert await cluster.client.call(LEDGER, Read()) == ["streamed"]


async def test_duplicate_of_a_running_reentrant_call_joins_it(cluster):
    gate = Gate()

    async def handle(agent, ctx):
        await gate.wait()
        agent.state.values.append("once")
        return len(agent.state.values)

    message = create_inline_message(handle)
    calls = asyncio.gather(
        *(cluster.client.call("reentrant/b", message, idempotency_key="k") for _ in range(3))
    )
    await gate.reached.wait()
    assert await cluster.client.call("reentrant/b", Read()) == []
    gate.open()
    assert await calls == [1, 1, 1]
    assert gate.arrival_count == 1
