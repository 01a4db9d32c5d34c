"""Streaming calls: flow control, commit, cancellation and errors."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

import pytest

from farro import AgentError, Stream, handler
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    RunStream,
    create_inline_message,
    create_ledger_app,
)

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


@pytest.fixture
async def client(store_url):
    async with LocalCluster(create_ledger_app(), 2, store=store_url) as cluster:
        yield cluster.client


async def test_stream_waits_for_its_consumer_and_commits_at_its_end(client):
    last_produced = 0

    async def handle(agent, ctx):
        nonlocal last_produced
        agent.state.values.append("streamed")
        for last_produced in range(2000):
            yield last_produced

    chunks = client.stream(LEDGER_A, create_inline_message(handle, RunStream))
    assert await anext(chunks) == 0
    assert await client.call(LEDGER_A, Read()) == []
    assert last_produced < 500
    assert [chunk async for chunk in chunks] == list(range(1, 2000))
    assert await client.call(LEDGER_A, Read()) == ["streamed"]


@dataclass
class StreamCharacters(Stream[str]):
    text: str


async def test_typed_stream_yields_its_chunks_and_commits(store_url):
    class StreamingLedger(Ledger):
        @handler
        async def stream_characters(self, message: StreamCharacters) -> AsyncIterator[str]:
            for character in message.text:
                self.state.values.append(character)
                yield character

    async with LocalCluster(create_ledger_app(StreamingLedger), 1, store=store_url) as cluster:
        assert [
            character async for character in cluster.client.stream(LEDGER_A, StreamCharacters("hi"))
        ] == ["h", "i"]
        assert await cluster.client.call(LEDGER_A, Read()) == ["h", "i"]


async def test_closing_a_stream_cancels_its_nested_streams(client):
    gate = Gate()

    async def produce_chunks(agent, ctx):
        agent.state.values.append("rolled back")
        yield "first"
        await gate.wait()

    async def relay_chunks(agent, ctx):
        agent.state.values.append("rolled back")
        async for chunk in agent.stream(LEDGER_B, create_inline_message(produce_chunks, RunStream)):
            yield chunk

    chunks = client.stream(LEDGER_A, create_inline_message(relay_chunks, RunStream))
    assert await anext(chunks) == "first"
    await chunks.aclose()
    await gate.cancelled.wait()
    assert [await client.call(target, Append(0)) for target in (LEDGER_A, LEDGER_B)] == [1, 1]


async def test_stream_that_raises_delivers_its_chunks_and_then_the_error(client):
    async def handle(agent, ctx):
        yield 1
        raise ValueError("stream failed")

    chunks = client.stream(LEDGER_A, create_inline_message(handle, RunStream))
    assert await anext(chunks) == 1
    with pytest.raises(AgentError, match="stream failed"):
        await anext(chunks)
