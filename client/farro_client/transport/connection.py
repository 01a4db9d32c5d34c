"""The interface that WebSocket connections and in-process connections share."""

import asyncio

from farro_client.protocol.frames import Frame

COMPRESSION_THRESHOLD_BYTES = 256 * 1024


class ConnectionClosed(Exception):
    """The connection has closed, or has received malformed data and can't be used."""


class Connection[F]:
    """One end of an ordered, two-way channel of frames. `F` is the type of the received frames."""

    def __init__(self) -> None:
        self.is_closed = False
        self.unsent_bytes = 0
        self._loop = asyncio.get_running_loop()

    def send(self, frame: Frame, size: int = 0) -> None:
        """Queues `frame`, whose estimated `size` is in bytes, and never blocks.

        Frames that are queued in one iteration of the event loop are sent together.
        """
        raise NotImplementedError

    def compress_body(self, body: bytes) -> bytes:
        """Compresses a `body` over COMPRESSION_THRESHOLD_BYTES, if that speeds up its transfer."""
        return body

    async def receive(self) -> list[F]:
        """Returns the next batch of frames, or raises ConnectionClosed."""
        raise NotImplementedError

    async def drain(self) -> None:
        """Waits while `unsent_bytes` is above the high-water mark, as the peer reads slowly."""

    async def close(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        """Closes the server's end immediately, and discards the unsent frames."""
        raise NotImplementedError
