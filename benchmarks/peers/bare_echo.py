"""A lower bound on cost: an echo over raw TCP, with length-prefixed frames and batched writes."""

import asyncio
import struct
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import cast

from peers.server_process import run_server_process

AGENT_COUNT = 1000
ACTIVATION_COUNT = 25_000

LENGTH_PREFIX = struct.Struct("!I")
# Sending a long batch in parts lets both processes work at once.
FRAMES_PER_WRITE = 64


class FramedProtocol(asyncio.Protocol):
    """Reads frames, and joins those sent in one iteration of the event loop into few writes."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._read_buffer = b""
        self._pending_writes: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        data = self._read_buffer + data
        start = 0
        while (body_start := start + LENGTH_PREFIX.size) <= len(data):
            end = body_start + LENGTH_PREFIX.unpack_from(data, start)[0]
            if end > len(data):
                break
            self.frame_received(data[body_start:end])
            start = end
        self._read_buffer = data[start:]

    def frame_received(self, frame: bytes) -> None:
        raise NotImplementedError

    def send_frame(self, frame: bytes) -> None:
        if not self._pending_writes:
            self._loop.call_soon(self._flush)
        self._pending_writes.append(LENGTH_PREFIX.pack(len(frame)) + frame)
        if len(self._pending_writes) == FRAMES_PER_WRITE:
            self._flush()

    def _flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(self._pending_writes)
        self._pending_writes = []


class EchoServer(FramedProtocol):
    """The server side of a connection, which sends each frame back."""

    def frame_received(self, frame: bytes) -> None:
        self.send_frame(frame)


class Target(FramedProtocol):
    """The client side of a connection."""

    def __init__(self) -> None:
        super().__init__()
        # Replies come in the order of the calls, so frames need no ids.
        self._replies: deque[asyncio.Future[str]] = deque()

    async def echo(self, key: str, text: str) -> str:
        if self._transport.is_closing():
            raise ConnectionError("the echo connection is closed")
        reply = self._loop.create_future()
        self._replies.append(reply)
        self.send_frame(text.encode())
        return await reply

    def frame_received(self, frame: bytes) -> None:
        reply = self._replies.popleft()
        if not reply.cancelled():
            reply.set_result(frame.decode())

    def connection_lost(self, exc: Exception | None) -> None:
        for reply in self._replies:
            if not reply.cancelled():
                reply.set_exception(ConnectionError("the echo connection was lost"))


@asynccontextmanager
async def serve(address: str, directory: Path) -> AsyncIterator[None]:
    host, port = address.split(":")
    async with await asyncio.get_running_loop().create_server(EchoServer, host, int(port)):
        yield


@asynccontextmanager
async def connect(directory: Path) -> AsyncIterator[Target]:
    async with run_server_process(__name__, directory) as address:
        host, port = address.split(":")
        loop = asyncio.get_running_loop()
        transport, target = await loop.create_connection(Target, host, int(port))
        with closing(transport):
            yield target
