"""A turn that runs again gets the results that its effects may have depended on."""

import asyncio
import itertools
import math
from contextlib import aclosing, suppress
from types import NoneType

import pytest

from farro import AgentError, App, handler
from farro_silo.activations import step_log
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    RunReadonly,
    RunStream,
    count_rows,
    create_inline_message,
    create_ledger_app,
    create_mixed_app,
    iterate_ledgers_on,
    send_all,
)
from harness.polling import wait_until

PARENT, CHILD = "ledger/parent", "ledger/child"


@pytest.fixture
async def cluster(store_url):
    app = create_mixed_app(attempts=2)
    async with LocalCluster(app, 2, store=store_url, backoff=0.02) as cluster:
        yield cluster


async def run_twice(cluster, make_calls, fault="raise"):
    """Returns the results of two attempts at a stored message. The first ends in `fault`."""
    results, gate = [], Gate()

    async def handle(agent, ctx):
        results.append(await make_calls(agent, len(results)))
        if len(results) == 1:
            await gate.wait()
            raise ConnectionError

    await cluster.client.tell(PARENT, create_inline_message(handle))
    await gate.reached.wait()
    if fault == "crash":
        await cluster.crash_silo(cluster.silo_of(PARENT))
    gate.open()
    await wait_until(lambda: len(results) == 2)
    return results


def create_flaky_message(*, checkpoint=False):
    """Returns a message whose first execution raises, and whose second appends "charged"."""
    executions = itertools.count()

    async def charge(agent, ctx):
        if checkpoint and not ctx.resumed:
            await agent.checkpoint()
        if next(executions) == 0:
            raise ConnectionError("unavailable " * 1000)
        agent.state.values.append("charged")

    return create_inline_message(charge)


def create_relay_message(message):
    return create_inline_message(lambda agent, ctx: agent.call(CHILD, message))


async def clear_values(agent, ctx):
    agent.state.values.clear()


@pytest.mark.parametrize("fault", ["raise", "crash"])
@pytest.mark.parametrize("target", [CHILD, "journal/child"])
async def test_read_before_an_effect_is_replayed(cluster, target, fault):
    await cluster.client.call(target, Append("x" * 5000))

    async def make_calls(agent, attempt):
        values = await agent.call(target, Read())
        return await agent.call(target, Append(f"entry {len(values)}"))

    assert await run_twice(cluster, make_calls, fault) == [2, 2]
    assert (await cluster.client.call(target, Read()))[1:] == ["entry 1"]


@pytest.mark.parametrize("concurrently", [False, True])
@pytest.mark.parametrize("through_relay", [False, True])
async def test_no_op_does_not_undo_a_later_call(cluster, concurrently, through_relay):
    messages = [create_inline_message(clear_values), Append("kept")]
    target, sent_messages = (
        ("stateless/a", [*map(create_relay_message, messages)])
        if through_relay
        else (CHILD, messages)
    )

    async def make_calls(agent, attempt):
        calls = (agent.call(target, message) for message in sent_messages)
        return await asyncio.gather(*calls) if concurrently else [await call for call in calls]

    assert await run_twice(cluster, make_calls, "crash") == [[None, 1], [None, 1]]
    assert await cluster.client.call(CHILD, Read()) == ["kept"]


@pytest.mark.parametrize(
    ("target", "fault"),
    [(CHILD, "crash"), ("journal/a", "crash"), ("journal/a", "raise"), ("stateless/a", "raise")],
)
async def test_last_effect_returns_its_first_reply_even_if_it_changed_nothing(
    cluster, target, fault
):
    counter = itertools.count()
    message = create_inline_message(lambda agent, ctx: asyncio.sleep(0, next(counter)))
    results = await run_twice(cluster, lambda agent, attempt: agent.call(target, message), fault)
    assert results == [0, 0]


async def test_read_after_the_last_effect_is_fresh(cluster):
    async def make_calls(agent, attempt):
        await agent.call("ledger/other", Append("effect"))
        values = await agent.call(CHILD, Read())
        await cluster.client.call(CHILD, Append("restocked"))
        return values

    assert await run_twice(cluster, make_calls) == [[], ["restocked"]]


async def test_calls_with_replay_disabled_are_fresh(cluster):
    async def make_calls(agent, attempt):
        values = await agent.call(CHILD, Read(), replay=False)
        length = await agent.call(CHILD, Append("permit"), replay=False)
        await agent.call("ledger/other", Append("effect"))
        return [values, length]

    assert await run_twice(cluster, make_calls) == [[[], 1], [["permit"], 2]]
    assert await cluster.client.call("ledger/other", Read()) == ["effect"]


@pytest.mark.parametrize("key", [None, "explicit"])
async def test_failed_last_call_is_sent_again(cluster, key):
    message = create_flaky_message()

    async def make_calls(agent, attempt):
        with suppress(AgentError):
            await agent.call(CHILD, message, idempotency_key=key)
            return "succeeded"

    assert await run_twice(cluster, make_calls) == [None, "succeeded"]


@pytest.mark.parametrize("fault", ["raise", "crash"])
@pytest.mark.parametrize("key", [None, "explicit"])
async def test_error_before_a_fallback_is_replayed(cluster, key, fault):
    message = create_flaky_message()

    async def make_calls(agent, attempt):
        try:
            await agent.call(CHILD, message, idempotency_key=key)
        except AgentError as error:
            return [error.type, len(error.text), await agent.call(CHILD, Append("fallback"))]

    assert await run_twice(cluster, make_calls, fault) == [["ConnectionError", 12_000, 1]] * 2
    assert await cluster.client.call(CHILD, Read()) == ["fallback"]


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("through_relay", [False, True])
async def test_call_that_a_loop_retried_takes_effect_once(cluster, checkpoint, through_relay):
    message = create_flaky_message(checkpoint=checkpoint)
    target, sent_message = (
        ("stateless/a", create_relay_message(message)) if through_relay else (CHILD, message)
    )

    async def make_calls(agent, attempt):
        for index in range(3):
            with suppress(AgentError):
                await agent.call(target, sent_message)
                return index

    assert await run_twice(cluster, make_calls) == [1, 1]
    assert await cluster.client.call(CHILD, Read()) == ["charged"]


async def test_failure_of_a_concurrent_call_is_not_replayed(cluster):
    message = create_flaky_message()

    async def make_calls(agent, attempt):
        await agent.call(CHILD, Read())
        calls = (agent.call(CHILD, message) for _ in range(3))
        return [type(result) for result in await asyncio.gather(*calls, return_exceptions=True)]

    assert await run_twice(cluster, make_calls) == [
        [AgentError, NoneType, NoneType],
        [NoneType] * 3,
    ]
    assert await cluster.client.call(CHILD, Read()) == ["charged"] * 3


@pytest.mark.parametrize("fault", ["raise", "crash"])
@pytest.mark.parametrize("has_later_effect", [False, True])
async def test_nested_stream_is_replayed(cluster, fault, has_later_effect, monkeypatch):
    monkeypatch.setattr(step_log, "_MAX_BUFFER_BYTES", 1000)
    counter = itertools.count()

    async def produce(agent, ctx):
        for _ in range(20):
            yield next(counter)

    message = create_inline_message(produce, RunStream)

    async def make_calls(agent, attempt):
        chunks = [chunk async for chunk in agent.stream(CHILD, message)]
        if has_later_effect:
            await agent.call(CHILD, Append("effect"))
        return chunks

    assert await run_twice(cluster, make_calls, fault) == [list(range(20))] * 2


@pytest.mark.parametrize("has_effect", [False, True])
async def test_reads_that_overflow_the_buffer_are_replayed_only_before_an_effect(
    cluster, has_effect, monkeypatch
):
    monkeypatch.setattr(step_log, "_MAX_BUFFER_BYTES", 1000)
    counter = itertools.count()
    message = create_inline_message(lambda agent, ctx: asyncio.sleep(0, next(counter)), RunReadonly)

    async def make_calls(agent, attempt):
        replies = [await agent.call(CHILD, message) for _ in range(20)]
        if has_effect:
            await agent.call(CHILD, Append("effect"))
        return replies

    first, second = await run_twice(cluster, make_calls)
    assert first == list(range(20))
    assert second == (first if has_effect else list(range(20, 40)))


async def test_readonly_turn_that_has_effects_is_replayed(cluster):
    parent, child = (next(iterate_ledgers_on(cluster, silo)) for silo in cluster.silos)
    gate = Gate()

    async def handle(agent, ctx):
        values = await agent.call(child, Read())
        await agent.call(child, Append(f"entry {len(values)}"))
        await gate.wait()

    (call,) = send_all(cluster.client, parent, [create_inline_message(handle, RunReadonly)])
    await gate.reached.wait()
    await cluster.crash_silo(cluster.silos[0])
    gate.open()
    await call
    assert await cluster.client.call(child, Read()) == ["entry 0"]


async def test_call_is_an_effect_where_another_version_of_its_handler_is_not_readonly(store_url):
    class WritingLedger(Ledger):
        @handler
        async def read(self, message: Read) -> list:
            self.state.values.append("read")
            return self.state.values

    newer_app = App()
    newer_app.agent("ledger")(WritingLedger)
    async with LocalCluster(create_mixed_app(), 1, store=store_url, backoff=0.02) as cluster:
        await cluster.add_silo(newer_app)
        older_ledger, newer_ledger = (
            next(iterate_ledgers_on(cluster, silo)) for silo in cluster.silos
        )

        async def handle(agent, ctx):
            return [await agent.call(target, Read()) for target in (older_ledger, newer_ledger)]

        assert await cluster.client.call("stateless/a", create_inline_message(handle)) == [
            [],
            ["read"],
        ]
        assert await count_rows(store_url, "step_logs") == 1


async def test_stream_that_was_closed_before_an_effect_is_replayed(cluster):
    async def produce(agent, ctx):
        yield len(agent.state.values)
        await asyncio.Event().wait()

    message = create_inline_message(produce, RunStream)

    async def make_calls(agent, attempt):
        async with aclosing(agent.stream(CHILD, message)) as chunks:
            length = await anext(chunks)
        return await agent.call(CHILD, Append(length))

    assert await run_twice(cluster, make_calls) == [1, 1]


async def test_on_activate_reads_are_fresh_and_do_not_affect_the_handlers_replay(store_url):
    hook_reads = []

    class CachingLedger(Ledger):
        async def on_activate(self):
            if str(self.id) == PARENT:
                hook_reads.append(await self.call(CHILD, Read()))

    async def make_calls(agent, attempt):
        await agent.call(CHILD, Append("first"))
        return await agent.call(CHILD, Append(await agent.call(CHILD, Read())))

    app = create_ledger_app(CachingLedger, turn_limit=math.inf)
    async with LocalCluster(app, 2, store=store_url) as cluster:
        assert await run_twice(cluster, make_calls, "crash") == [2, 2]
        assert hook_reads == [[], ["first", ["first"]]]
