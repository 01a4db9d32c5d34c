"""A connection within one process."""

import asyncio
from typing import Any, override

from farro_client.protocol.frames import Frame
from farro_client.transport.connection import Connection, ConnectionClosed


class LocalConnection[F](Connection[F]):
    """One end of the connection between a silo and its own router. Frames are not encoded.

    Without a `peer`, it creates the opposite end itself.
    """

    def __init__(self, peer: LocalConnection[Any] | None = None) -> None:
        super().__init__()
        self.peer: LocalConnection[Any] = peer or LocalConnection(self)
        self._received_frames: list[F] = []
        self._receive_waiter: asyncio.Future[None] | None = None

    @override
    def send(self, frame: Frame, size: int = 0) -> None:
        peer = self.peer
        if not peer.is_closed:
            peer._received_frames.append(frame)
            if peer._receive_waiter is not None:
                peer._wake_receiver()

    @override
    async def receive(self) -> list[F]:
        while not self._received_frames:
            if self.is_closed:
                raise ConnectionClosed("the connection closed")
            self._receive_waiter = self._loop.create_future()
            await self._receive_waiter
        batch, self._received_frames = self._received_frames, []
        return batch

    @override
    async def close(self) -> None:
        self.abort()

    @override
    def abort(self) -> None:
        for end in (self, self.peer):
            end.is_closed = True
            end._wake_receiver()

    def _wake_receiver(self) -> None:
        waiter, self._receive_waiter = self._receive_waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)


def create_local_pair() -> tuple[LocalConnection[Any], LocalConnection[Any]]:
    connection = LocalConnection[Any]()
    return connection, connection.peer
