"""A silo isolates a connection that sends invalid frames or does not read its replies."""

import asyncio
import logging
import math
import secrets
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from farro import (
    Unavailable,
    errors,
)
from farro.limits import MAX_VALUE_BYTES, MIB
from farro.sender import EncodingMode
from farro.system_messages import PRODUCER_TYPE, REGISTRY
from farro_client import Client
from farro_client.protocol import frames
from farro_client.protocol.frames import Envelope, ErrorReply, Reply, Request
from farro_client.transport import websocket
from farro_silo.calls import call_turn
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    RunStream,
    create_inline_message,
    create_ledger_app,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        yield cluster


def encode_nested_lists(depth):
    return b'{"value":%s}' % (b"[" * depth + b"]" * depth)


def get_runtime(cluster):
    return cluster.silos[0]._incarnation.runtime


def create_request(
    sequence, target=LEDGER_A, name="Append", body=b'{"value":1}', timeout=60.0, **fields
):
    return Request(sequence, target, name, body, timeout, int(time.time()) + 60, **fields)


def create_inline_request(sequence, message, target=LEDGER_A, **fields):
    return create_request(
        sequence, target, type(message).__name__, b'{"body":%d}' % message.body, **fields
    )


@dataclass
class RawConnection:
    """A WebSocket connection to a silo, on which a test sends hand-built frames."""

    socket: aiohttp.ClientWebSocketResponse

    async def send(self, *batch):
        await self.socket.send_bytes(frames.encode_frames(batch))

    async def receive_replies(self, count):
        replies = []
        while len(replies) < count:
            batch = frames.decode_from_silo(await self.socket.receive_bytes())
            replies += [frame for frame in batch if isinstance(frame, Reply | ErrorReply)]
        return replies

    async def wait_until_closed(self):
        async for _ in self.socket:
            pass


@asynccontextmanager
async def open_raw_connection(cluster):
    silo = cluster.silos[0]
    query = {"protocol": frames.PROTOCOL, "sender": secrets.token_hex(4)}
    url = f"ws://{silo.address}{frames.CONNECTION_PATH}"
    async with aiohttp.ClientSession() as session:
        raw_connection = RawConnection(await session.ws_connect(url, params=query, max_msg_size=0))
        await raw_connection.send(frames.ViewSync(silo.client.view.version))
        yield raw_connection


@pytest.mark.parametrize(
    ("invalid_request", "error_name"),
    [
        (create_request(1, timeout=math.nan), "Unavailable"),
        (create_request(1, timeout=-1.0), "Unavailable"),
        (create_request(1, timeout=-math.inf), "Unavailable"),
        (create_request(1, "ledger"), "InvalidMessage"),
        (create_request(1, "ledger/" + "é" * 513), "InvalidMessage"),
        (
            create_request(
                1, f"{PRODUCER_TYPE}/a", "M" * 256, envelope=Envelope(destination=LEDGER_A)
            ),
            "InvalidMessage",
        ),
        (
            create_request(1, f"{PRODUCER_TYPE}/a", envelope=Envelope(destination="nowhere")),
            "InvalidMessage",
        ),
        (create_request(1, envelope=Envelope(key="")), "InvalidMessage"),
        (create_request(1, envelope=Envelope(key="\0")), "InvalidMessage"),
        (create_request(1, body=b"\xff"), "InvalidMessage"),
        (create_request(1, body=encode_nested_lists(1_000_000)), "InvalidMessage"),
        (
            create_request(1, body=encode_nested_lists(300), flags=EncodingMode.RAW),
            "InvalidMessage",
        ),
        (create_request(1, body=b" " * (MAX_VALUE_BYTES + 1)), "TooLarge"),
        (create_request(1, body=zstandard.compress(b" " * (MAX_VALUE_BYTES + 1))), "TooLarge"),
        (create_request(1, body=zstandard.compress(b'{"value":1}')[:-2]), "InvalidMessage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_invalid_request_is_rejected_and_its_connection_stays_usable(
    cluster, invalid_request, error_name
):
    async with open_raw_connection(cluster) as raw_connection:
        await raw_connection.send(invalid_request, create_request(2, timeout=math.inf))
        rejection, reply = await raw_connection.receive_replies(2)
    assert isinstance(rejection.error.to_error(), getattr(errors, error_name))
    assert reply == Reply(2, b"1")


@pytest.mark.parametrize("size", [0, 1, frames.MAX_BATCH_BYTES + 1])
async def test_malformed_or_oversized_batch_closes_only_its_connection(cluster, size):
    gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
    async with open_raw_connection(cluster) as raw_connection:
        await asyncio.gather(
            raw_connection.socket.send_bytes(b"\xc1" * size), return_exceptions=True
        )
        await raw_connection.wait_until_closed()
    gate.open()
    assert await blocked_call == ["blocked"]


async def test_sequence_number_of_a_call_in_flight_is_rejected(cluster):
    gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
    async with open_raw_connection(cluster) as raw_connection:
        await raw_connection.send(create_request(1), create_request(1))
        [rejection] = await raw_connection.receive_replies(1)
        gate.open()
        assert (rejection.error.kind, await raw_connection.receive_replies(1)) == (
            "InvalidMessage",
            [Reply(1, b"2")],
        )
    await blocked_call
    await wait_until(lambda: get_runtime(cluster).dispatcher.in_flight_bytes == 0)


def create_frame_batch_strategy(messages):
    numbers = st.integers(0, 3) | st.sampled_from([2**31, 2**62])
    integers = st.integers(-(2**63), 2**64 - 1)
    targets = st.sampled_from(
        [LEDGER_A, LEDGER_A, "reentrant/a", f"{PRODUCER_TYPE}/a", REGISTRY, "ledger/\0", "ledger"]
    )
    texts = st.none() | targets | st.text(max_size=3)
    flags = st.sampled_from([0, 0, 2, frames.RETRY, frames.STREAM, frames.DIRECT]) | integers
    envelopes = st.builds(
        Envelope, key=texts, expires_at=numbers, destination=texts, is_event=st.booleans()
    )
    requests = st.builds(
        lambda message, **fields: Request(name=message[0], body=message[1], **fields),
        sequence=numbers,
        target=targets,
        message=st.sampled_from(messages) | st.tuples(st.text(), st.binary()),
        timeout=st.just(30.0) | st.floats(),
        expires_at=numbers,
        flags=flags,
        envelope=st.none() | envelopes,
    )
    control_frames = st.one_of(
        st.builds(frames.Cancel, numbers, targets),
        st.builds(frames.Credit, numbers, targets, integers, integers),
        st.builds(frames.Listen, integers, targets | st.text(), st.none() | st.floats()),
        st.builds(frames.InboxNotification, st.lists(targets), integers),
        st.builds(frames.Probe, numbers, targets, st.text(), st.tuples(targets)),
    )
    return st.lists(
        st.lists(requests, max_size=12) | st.lists(control_frames, max_size=4), max_size=6
    )


async def test_random_frames_cause_no_silo_error_or_leak(store_url, caplog):
    async def produce_chunks(agent, ctx):
        yield 1

    async def checkpoint_and_call(agent, ctx):
        await agent.checkpoint()
        await agent.call(LEDGER_B, Append(0))

    app = create_ledger_app()
    app.agent("reentrant", reentrant=True)(Ledger)
    messages = [("Append", b'{"value":1}'), ("Read", b"{}"), ("ListTypes", b"{}")]
    for message in (
        create_inline_message(produce_chunks, RunStream),
        create_inline_message(checkpoint_and_call),
    ):
        messages.append((type(message).__name__, b'{"body":%d}' % message.body))

    async def send_batches(batches):
        async with open_raw_connection(cluster) as raw_connection:
            for batch in batches:
                await raw_connection.send(*batch)
            await raw_connection.send(create_request(99, "ledger/last"))
            while not any(
                reply.sequence == 99 for reply in await raw_connection.receive_replies(1)
            ):
                pass
        await wait_until(lambda: runtime.dispatcher.in_flight_bytes == 0, timeout=10)
        logged_errors = [
            record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR
        ]
        assert [text for text in logged_errors if "is a dead letter" not in text] == []

    @settings(max_examples=100)
    @given(create_frame_batch_strategy(messages))
    def run_fuzzer(batches):
        asyncio.run_coroutine_threadsafe(send_batches(batches), loop).result(30)

    async with LocalCluster(app, 1, store=store_url, attempts=1) as cluster:
        loop, runtime = asyncio.get_running_loop(), get_runtime(cluster)
        gate, blocked_call = await start_blocked_turn(cluster.client, "ledger/unrelated")
        gate.open()
        await blocked_call
        await asyncio.to_thread(run_fuzzer)
        assert await cluster.client.call("ledger/unrelated", Append(1)) == 2
        assert get_runtime(cluster) is runtime


async def test_client_that_never_reads_gets_backpressure_and_other_clients_are_served(
    cluster, monkeypatch
):
    monkeypatch.setattr(websocket, "_HIGH_WATER_BYTES", MIB)
    monkeypatch.setattr(call_turn, "MAX_UNREAD_BYTES", 2 * MIB)
    text, message_ids = secrets.token_hex(100_000), []

    async def return_large_reply(agent, ctx):
        message_ids.append(ctx.message_id)
        return text

    async with open_raw_connection(cluster) as raw_connection:
        await raw_connection.send(
            *(
                create_inline_request(sequence, create_inline_message(return_large_reply))
                for sequence in range(1000)
            )
        )
        await wait_until(
            lambda: message_ids and get_runtime(cluster).dispatcher.in_flight_bytes == 0
        )
        assert await cluster.client.call(LEDGER_A, Append(0)) == 1
        replies = await raw_connection.receive_replies(1000)
    error_names = [reply.error.kind for reply in replies if isinstance(reply, ErrorReply)]
    assert error_names == ["Overloaded"] * (1000 - len(message_ids))
    assert len(message_ids) < 500


async def test_credit_from_a_client_that_never_reads_does_not_bypass_backpressure(
    cluster, monkeypatch
):
    monkeypatch.setattr(websocket, "_HIGH_WATER_BYTES", MIB)
    text, sent_numbers, gate = secrets.token_hex(100_000), [], Gate()

    async def produce_chunks(agent, ctx):
        yield text
        await gate.wait()
        for number in range(1000):
            yield text
            sent_numbers.append(number)

    async with open_raw_connection(cluster) as raw_connection:
        await raw_connection.send(
            create_inline_request(
                1, create_inline_message(produce_chunks, RunStream), flags=frames.STREAM
            )
        )
        await gate.reached.wait()
        await raw_connection.send(
            frames.Credit(1, LEDGER_A, 2**40, 2**40), create_request(2, LEDGER_B)
        )
        await raw_connection.receive_replies(1)
        gate.open()
        await wait_until(lambda: sent_numbers)
        assert await cluster.client.call(LEDGER_B, Append(0)) == 2
        assert len(sent_numbers) < 500


async def test_connection_beyond_the_limit_is_rejected_until_another_closes(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url, max_connections=2) as cluster:
        assert await cluster.client.call(LEDGER_A, Append(0)) == 1
        async with open_raw_connection(cluster):
            with pytest.raises(Unavailable, match="2 client connections already"):
                await Client(cluster.silos[0].address).connect()
            await cluster.add_silo()
            assert await cluster.client.call(LEDGER_A, Append(0)) == 2
        await wait_until(lambda: len(get_runtime(cluster).sessions._sessions) == 3)
        async with Client(cluster.silos[0].address) as client:
            assert await client.call(LEDGER_A, Append(0)) == 3
