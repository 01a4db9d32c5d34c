"""Keeps a stream from getting far ahead of its consumer."""

import asyncio

from farro_client.protocol.frames import STREAM_WINDOW_BYTES, STREAM_WINDOW_CHUNKS


class FlowControlWindow:
    """The chunks of one stream that have been sent, and that its consumer has not yet credited."""

    __slots__ = ("_byte_count", "_chunk_count", "_credited", "has_received_credit")

    def __init__(self) -> None:
        self.has_received_credit = False
        self._chunk_count = self._byte_count = 0
        self._credited: asyncio.Future[None] | None = None

    def record_chunk(self, byte_count: int) -> None:
        self._chunk_count += 1
        self._byte_count += byte_count

    def record_credit(self, chunk_count: int, byte_count: int) -> None:
        self._chunk_count -= chunk_count
        self._byte_count -= byte_count
        self.has_received_credit = True
        if self._credited is not None:
            self._credited.set_result(None)
            self._credited = None

    async def wait_for_capacity(self, disconnected: asyncio.Future[None]) -> None:
        """Returns once another chunk may be sent, or once no credit can arrive."""
        while not disconnected.done() and (
            self._chunk_count >= STREAM_WINDOW_CHUNKS or self._byte_count >= STREAM_WINDOW_BYTES
        ):
            self._credited = asyncio.Future()
            await asyncio.wait([self._credited, disconnected], return_when=asyncio.FIRST_COMPLETED)
