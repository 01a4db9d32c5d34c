"""Tells the other silos which agents this one is still running, though it no longer owns them."""

import asyncio
from contextvars import Context
from itertools import batched

from farro_client.protocol.frames import (
    BATCH_BYTES,
    Frame,
    HandoffCompleted,
    HandoffStarted,
    ToSilo,
)
from farro_client.transport.connection import Connection
from farro_placement import Version
from farro_silo.activations.activation import Activation
from farro_silo.activations.catalog import Catalog

_ADDRESSES_PER_FRAME = 1000


class HandoffAnnouncer:
    """Tracks the activations that are in a handoff. It is the dispatcher's `ActivationObserver`."""

    def __init__(self, catalog: Catalog) -> None:
        self.releasing: set[Activation] = set()
        self.acquiring: set[Activation] = set()
        self._catalog = catalog
        self._connections: set[Connection[ToSilo]] = set()
        self._unannounced: list[str] = []
        """The addresses whose handoff has completed in this iteration of the event loop."""

    def add_connection(self, connection: Connection[ToSilo], version: Version) -> None:
        """Adds the connection of a silo, and sends it the handoffs that are in progress."""
        self._connections.add(connection)
        for frame in self._build_started_frames(version):
            connection.send(frame, len(frame.busy) * 1024)

    def remove_connection(self, connection: Connection[ToSilo]) -> None:
        self._connections.discard(connection)

    def announce_view(self, version: Version) -> None:
        """Releases all that the view `version` gave to other silos, except `releasing`."""
        self._unannounced.clear()
        for frame in self._build_started_frames(version):
            self._broadcast(frame)

    def on_released(self, activation: Activation) -> None:
        activation.release()
        self.releasing.discard(activation)
        if not self._unannounced:
            asyncio.get_running_loop().call_soon(self._announce_completed, context=Context())
        self._unannounced.append(activation.address)

    def on_deactivated(self, activation: Activation) -> None:
        self.acquiring.discard(activation)
        self._catalog.remove(activation)

    def _build_started_frames(self, version: Version) -> list[HandoffStarted]:
        pins = (
            (activation.address, activation.type_context.definition.pinned)
            for activation in self.releasing
        )
        parts = list(batched(pins, _ADDRESSES_PER_FRAME, strict=False)) or [()]
        return [
            HandoffStarted(version, dict(part), index, index + 1 < len(parts))
            for index, part in enumerate(parts)
        ]

    def _announce_completed(self) -> None:
        addresses, self._unannounced = self._unannounced, []
        for part in batched(addresses, _ADDRESSES_PER_FRAME, strict=False):
            self._broadcast(HandoffCompleted(list(part)))

    def _broadcast(self, frame: Frame) -> None:
        for connection in self._connections:
            connection.send(frame, BATCH_BYTES)
