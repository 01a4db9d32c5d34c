"""The router at the other end of one of a silo's connections."""

import asyncio
from dataclasses import dataclass, field

from farro.errors import FarroError
from farro_client.protocol.frames import ErrorInfo, ErrorReply, Redirect, ToSilo
from farro_client.transport.connection import Connection

_ERROR_FRAME_BYTES = 1024


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """One connection of a router. `id` stays the same when that router connects again."""

    id: str
    connection: Connection[ToSilo]
    is_silo: bool
    disconnected: asyncio.Future[None] = field(default_factory=asyncio.Future)
    """Is done once the silo has stopped reading from `connection`."""

    def send_error(self, sequence: int, error: FarroError) -> None:
        self.connection.send(ErrorReply(sequence, ErrorInfo.from_error(error)), _ERROR_FRAME_BYTES)

    def send_redirect(self, sequence: int, holder: str | None = None) -> None:
        """Has the request sent again: to the silo `holder`, or else to its agent's owner."""
        self.connection.send(Redirect(sequence, holder))
