import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from farro import AgentError, FarroError, Unavailable
from farro_client import BlockingClient
from harness import ledgers
from harness.ledgers import (
    Append,
    Gate,
    Read,
    RunStream,
    create_inline_message,
    start_blocked_turn,
)
from harness.polling import wait_until

AGENT = "ledger/a"


@pytest.fixture
async def client(cluster):
    client = await asyncio.to_thread(BlockingClient, cluster.silos[0].address)
    yield client
    await asyncio.to_thread(client.close)


async def stream_forever(agent, ctx):
    while True:
        yield "chunk"


async def test_blocking_client_calls_streams_tells_and_listens(cluster, client):
    async def stream_numbers(agent, ctx):
        for number in range(3):
            yield number

    async def raise_error(agent, ctx):
        raise ValueError("nope")

    def run_script():
        assert client.call(AGENT, Append("called")) == 1
        assert list(client.stream(AGENT, create_inline_message(stream_numbers, RunStream))) == [
            0,
            1,
            2,
        ]
        with pytest.raises(AgentError, match="nope"):
            client.call(AGENT, create_inline_message(raise_error))
        client.tell("ledger/b", Append("told"))
        with client.listen("news", Append) as events:
            client.publish("news/today", Append("published"))
            assert next(events).message == Append("published")

    await asyncio.to_thread(run_script)
    assert await wait_until(lambda: cluster.client.call("ledger/b", Read())) == ["told"]


async def test_threads_can_share_a_blocking_client(client):
    calls = (asyncio.to_thread(client.call, AGENT, Append(0)) for _ in range(40))
    assert sorted(await asyncio.gather(*calls)) == list(range(1, 41))


async def test_abandoning_a_stream_cancels_its_turn(client):
    gate = Gate()

    async def stream_then_block(agent, ctx):
        yield "first"
        await gate.wait()

    def run_script():
        for chunk in client.stream(AGENT, create_inline_message(stream_then_block, RunStream)):
            return chunk

    assert await asyncio.to_thread(run_script) == "first"
    await gate.cancelled.wait()


async def test_closing_a_blocking_client_ends_other_threads_calls(cluster, client):
    gate, blocked_call = await start_blocked_turn(cluster.client, AGENT)

    def call_until_closed(target):
        while True:
            try:
                client.call(target, Append(0))
            except FarroError as error:
                if str(error) == "the client is closed":
                    return

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(call_until_closed, f"ledger/{key}") for key in "abcd"]
        await wait_until(lambda: cluster.client.call("ledger/d", Read()))
        await asyncio.gather(*(asyncio.to_thread(client.close) for _ in range(2)))
        await asyncio.gather(*map(asyncio.wrap_future, callers))
    gate.open()
    await blocked_call


async def test_script_exits_without_closing_its_client_or_stream(cluster):
    message = create_inline_message(stream_forever, RunStream)
    script = f"""
from farro_client import BlockingClient
from harness.ledgers import RunStream
chunks = BlockingClient("{cluster.silos[0].address}").stream("{AGENT}", {message})
print(next(chunks))
"""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        script,
        cwd=Path(ledgers.__file__).parents[1],
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert await asyncio.wait_for(process.communicate(), 25) == (b"chunk\n", None)
    finally:
        if process.returncode is None:
            process.kill()


def test_connection_error_names_the_unreachable_address(unreachable_address):
    with pytest.raises(Unavailable, match=f"{unreachable_address}: connection refused"):
        BlockingClient(unreachable_address)
