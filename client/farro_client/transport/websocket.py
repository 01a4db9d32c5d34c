"""A connection over a WebSocket, which batches its frames."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, override

import aiohttp

from farro.codec import compress
from farro.limits import MIB
from farro_client.protocol.frames import (
    BATCH_BYTES,
    BATCH_FRAMES,
    MALFORMED,
    MAX_BATCH_BYTES,
    Frame,
    encode_frames,
)
from farro_client.transport.busy_poll import BusyPoller
from farro_client.transport.connection import Connection, ConnectionClosed

if TYPE_CHECKING:
    from aiohttp import web

# Longer than a silo may block its event loop, so that only a dead peer times out.
HEARTBEAT_SECONDS = 130.0

_TCP_USER_TIMEOUT_MILLISECONDS = 10_000
_CLOSE_TIMEOUT_SECONDS = 0.5
_HIGH_WATER_BYTES = 32 * MIB
_MESSAGE_OVERHEAD_BYTES = 128
_MAX_SMALL_BATCH_FRAMES = 4
# This level finds repeats and skips entropy coding, which is slower than a local network.
_COMPRESSION_LEVEL = -1


class WebSocketConnection[F](Connection[F]):
    """A connection that sends each batch of frames as one binary WebSocket message."""

    def __init__(
        self,
        websocket: aiohttp.ClientWebSocketResponse[Any] | web.WebSocketResponse[Any],
        transport: asyncio.Transport | None,
        decode: Callable[[bytes], list[F]],
        busy_poll: bool,
    ) -> None:
        super().__init__()
        self._socket = websocket
        self._transport = transport
        self._decode_frames = decode
        self._batch: list[Frame] = []
        self._batch_bytes = 0
        self._encoded_batches: deque[bytes] = deque()
        self._writer_waiter: asyncio.Future[None] | None = None
        self._below_high_water = asyncio.Event()
        self._was_batch_small = True
        """True if the last batch had at most _MAX_SMALL_BATCH_FRAMES frames.

        Larger batches amortize the cost of waking the process, so they skip busy polling.
        """
        self._busy_poller = BusyPoller(busy_poll)
        self._writer_task = self._loop.create_task(self._write_batches())
        local_host = (websocket.get_extra_info("sockname") or [None])[0]
        peer_host = (websocket.get_extra_info("peername") or [None])[0]
        self._is_remote = local_host != peer_host
        _set_tcp_user_timeout(websocket.get_extra_info("socket"))

    @override
    def send(self, frame: Frame, size: int = 0) -> None:
        self._batch.append(frame)
        self._batch_bytes += size
        if self._writer_waiter is not None:
            self._wake_writer()
        if len(self._batch) >= BATCH_FRAMES or self._batch_bytes > BATCH_BYTES:
            self._encode_batch()

    @override
    def compress_body(self, body: bytes) -> bytes:
        return compress(body, _COMPRESSION_LEVEL) if self._is_remote else body

    @override
    async def receive(self) -> list[F]:
        message = await self._socket.receive()
        self._busy_poller.deadline = 0.0
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise ConnectionClosed(f"the connection closed ({message.data or message.type.name})")
        try:
            return self._decode_frames(message.data)
        except MALFORMED as error:
            raise ConnectionClosed(f"a frame was malformed: {error}") from None

    @override
    async def drain(self) -> None:
        while self.unsent_bytes > _HIGH_WATER_BYTES and not self.is_closed:
            self._below_high_water.clear()
            await self._below_high_water.wait()

    @override
    async def close(self) -> None:
        self.is_closed = True
        self._wake_writer()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                    await self._writer_task
                    await self._socket.close()
        finally:
            self.abort()

    @override
    def abort(self) -> None:
        self.is_closed = True
        self._writer_task.cancel()
        if self._transport is not None:
            self._transport.abort()

    def _wake_writer(self) -> None:
        waiter, self._writer_waiter = self._writer_waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _encode_batch(self) -> None:
        self._was_batch_small = len(self._batch) <= _MAX_SMALL_BATCH_FRAMES
        if not self._writer_task.done():
            data = encode_frames(self._batch)
            # The sizes passed to `send` omit error texts and envelopes, so a batch can exceed the
            # limit. Each frame of such a batch is sent as a message of its own.
            is_within_limit = len(data) < MAX_BATCH_BYTES
            for message in (
                (data,) if is_within_limit else (encode_frames([frame]) for frame in self._batch)
            ):
                self._encoded_batches.append(message)
                self.unsent_bytes += len(message) + _MESSAGE_OVERHEAD_BYTES
        self._batch, self._batch_bytes = [], 0

    async def _write_batches(self) -> None:
        try:
            while True:
                if self._batch and not self._encoded_batches:
                    self._encode_batch()
                if self._encoded_batches:
                    data = self._encoded_batches.popleft()
                    await self._socket.send_bytes(data)
                    self.unsent_bytes -= len(data) + _MESSAGE_OVERHEAD_BYTES
                    self._below_high_water.set()
                elif self.is_closed:
                    return
                else:
                    if self._was_batch_small:
                        self._busy_poller.start_polling()
                    self._writer_waiter = self._loop.create_future()
                    await self._writer_waiter
        except OSError, aiohttp.ClientError:
            pass  # `receive` reports the same failure
        finally:
            self.is_closed = True
            self._encoded_batches.clear()
            self._below_high_water.set()


def _set_tcp_user_timeout(tcp_socket: socket.socket | None) -> None:
    """Makes `tcp_socket` fail when its data stays unacknowledged, so that it is reopened.

    Otherwise TCP's retransmission backoff stalls a connection long after a partition has healed.
    """
    if tcp_socket is not None and hasattr(socket, "TCP_USER_TIMEOUT"):
        with suppress(OSError):  # the socket has already closed
            tcp_socket.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_MILLISECONDS
            )
