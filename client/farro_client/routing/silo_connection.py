"""The reconnect loop for one incarnation of a silo."""

import asyncio
from contextvars import Context
from typing import Protocol

from farro.errors import Unauthorized
from farro_client.protocol.frames import FromSilo, Handshake
from farro_client.transport.connection import Connection, ConnectionClosed
from farro_client.transport.connection_factory import ConnectFailed, ConnectionFactory
from farro_placement import Member, Version

_MIN_RECONNECT_DELAY_SECONDS = 0.01
_MAX_RECONNECT_DELAY_SECONDS = 0.25


class SiloConnectionOwner(Protocol):
    """The router, as a SiloConnection sees it: an id to connect with, and event handlers."""

    id: str

    def apply_handshake(self, handshake: Handshake) -> None: ...

    def on_connection_opened(self, silo: SiloConnection) -> None: ...

    def on_frames_received(self, silo: SiloConnection, batch: list[FromSilo]) -> None: ...

    def on_connection_closed(self, silo: SiloConnection) -> None: ...

    def on_connect_failed(self, silo: SiloConnection, error: Exception) -> None: ...


class SiloConnection:
    """Keeps a connection to `member` open, with exponential backoff, until it is stopped."""

    __slots__ = ("_owner", "_task", "connection", "member", "synced_version")

    def __init__(
        self,
        member: Member,
        address: str,
        connection_factory: ConnectionFactory,
        owner: SiloConnectionOwner,
    ) -> None:
        self.member = member
        self.connection: Connection[FromSilo] | None = None
        """The open connection, or None between connections."""
        self.synced_version: Version | None = None
        """The view version of the latest ViewSyncAck on `connection`."""
        self._owner = owner
        self._task = asyncio.create_task(
            self._run_reconnect_loop(address, connection_factory), context=Context()
        )

    def stop(self) -> asyncio.Task[None]:
        """Stops reconnecting, and returns a task that ends once the connection has closed."""
        self.connection = None
        self._task.cancel()
        return self._task

    async def _run_reconnect_loop(self, address: str, factory: ConnectionFactory) -> None:
        delay = _MIN_RECONNECT_DELAY_SECONDS
        while True:
            try:
                connection, handshake, first_batch = await factory.connect(address, self._owner.id)
            except (ConnectFailed, Unauthorized) as error:
                self._owner.on_connect_failed(self, error)
            else:
                if await self._read_connection(connection, handshake, first_batch):
                    delay = _MIN_RECONNECT_DELAY_SECONDS
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_RECONNECT_DELAY_SECONDS)

    async def _read_connection(
        self, connection: Connection[FromSilo], handshake: Handshake, first_batch: list[FromSilo]
    ) -> bool:
        """Reads `connection` until it closes. Returns whether it reached `member`'s incarnation."""
        owner = self._owner
        try:
            owner.apply_handshake(handshake)
            if handshake.incarnation != self.member.incarnation:
                error = ConnectFailed(self.member.address, "it restarted", is_refused=True)
                owner.on_connect_failed(self, error)
                return False
            if self._task.cancelling():
                return False
            self.connection, self.synced_version = connection, None
            owner.on_connection_opened(self)
            owner.on_frames_received(self, first_batch)
            while True:
                owner.on_frames_received(self, await connection.receive())
        except ConnectionClosed:
            self.connection = None
            owner.on_connection_closed(self)
            return True
        finally:
            await connection.close()
