"""Receives a topic's events as they commit.

Each silo forwards the events that it commits. When a connection opens or a silo leaves, the
listener requests the stored events of the period that it may have missed, and discards duplicates.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from farro.codec import PLAIN_CODEC
from farro.errors import FarroError, OutcomeUnknown, Overloaded, Unavailable
from farro.ids import AgentId, TopicId
from farro.limits import MIB, RECENT_EVENT_SECONDS
from farro.messages import RawMessage, get_message_type
from farro.stored_message import StoredMessage
from farro_client.protocol.frames import FromSilo, Listen, ListenAck, TopicEvent
from farro_client.routing.router import Router
from farro_client.routing.silo_connection import SiloConnection
from farro_placement import View

MAX_UNREAD_EVENTS = 100_000
_MAX_UNREAD_BYTES = 256 * MIB
# An unresponsive silo stays in the view for less than this, so a catch-up starts this much earlier.
_OVERLAP_SECONDS = 15.0
_START_TIMEOUT_SECONDS = 5.0
# A silo that has left the view can commit until it is fenced.
_MAX_FENCING_DELAY_SECONDS = 3.0

_listener_ids = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Event[M]:
    """A message that was published to `topic`. `sender` is None if a client published it."""

    message: M
    topic: TopicId
    sender: AgentId | None
    message_id: str


class Listener[M]:
    """An async iterator of a topic's events. Entering ``async with`` starts the listening."""

    def __init__(self, router: Router, topic: str, classes: Sequence[type]) -> None:
        self._router = router
        self._topic = topic
        self._codecs = {cls.__name__: get_message_type(cls).codec for cls in classes}
        self._id = next(_listener_ids)
        self._unread_events: deque[StoredMessage] = deque()
        self._unread_bytes = 0
        self._seen_ids: dict[str, None] = {}
        self._previous_seen_ids: dict[str, None] = {}
        self._started_at = self._rotated_at = 0.0
        self._disconnected_since: float | None = None
        self._incarnations: set[str] = set()
        self._acked_incarnations: set[str] = set()
        self._changed = asyncio.Event()
        self._error: FarroError | None = None

    async def __aenter__(self) -> Self:
        if self._started_at:
            return self
        self._started_at = self._rotated_at = self._get_cluster_time()
        self._incarnations = set(self._router.silos)
        self._router.observers.append(self)
        for incarnation in self._incarnations:
            self._router.send_frame(incarnation, Listen(self._id, self._topic))
        # A silo that doesn't acknowledge in time is asked for missed events once it connects.
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                while not self._incarnations <= self._acked_incarnations and not self._error:
                    await self._wait_for_change()
        except TimeoutError:
            if not self._acked_incarnations:
                self.close()
                raise Unavailable(
                    f"no silo acknowledged the listener for {self._topic} "
                    f"within {_START_TIMEOUT_SECONDS:g} s"
                ) from None
        except asyncio.CancelledError:
            self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[Event[M]]:
        is_started_here = not self._started_at
        await self.__aenter__()
        try:
            while True:
                yield await self.__anext__()
        except StopAsyncIteration:
            return
        finally:
            if is_started_here:
                self.close()

    async def receive_encoded(self) -> StoredMessage:
        """Returns the next event without decoding its body."""
        await self.__aenter__()
        while not self._unread_events:
            if self._error:
                raise self._error
            if self not in self._router.observers:
                raise StopAsyncIteration
            await self._wait_for_change()
        event = self._unread_events.popleft()
        self._unread_bytes -= len(event.body)
        return event

    async def __anext__(self) -> Event[M]:
        event = await self.receive_encoded()
        codec = self._codecs.get(event.name)
        message: Any = (
            codec.decode(event.body)
            if codec
            else RawMessage(event.name, PLAIN_CODEC.decode(event.body))
        )
        sender = AgentId.parse(event.sender) if event.sender else None
        return Event(message, TopicId.parse(event.topic or ""), sender, event.id)

    def close(self, error: FarroError | None = None) -> None:
        """Stops listening. After the unread events, iteration ends, or raises `error` if given."""
        if self in self._router.observers:
            # A new list, as the router may be iterating over the old one.
            self._router.observers = [
                observer for observer in self._router.observers if observer is not self
            ]
            self._error = error
            for incarnation in self._router.silos:
                self._router.send_frame(incarnation, Listen(self._id, ""))
        self._changed.set()

    def on_view_changed(self, view: View) -> None:
        departed = self._incarnations - view.by_incarnation.keys()
        self._incarnations = set(view.by_incarnation)
        self._changed.set()
        if departed:
            self._request_missed_events()
            self._router.loop.call_later(_MAX_FENCING_DELAY_SECONDS, self._request_missed_events)

    def _request_missed_events(self) -> None:
        self._disconnected_since = self._disconnected_since or self._get_cluster_time()
        for silo in self._router.silos.values():
            if silo.connection and self in self._router.observers:
                self.on_connection_opened(silo)

    def on_connection_opened(self, silo: SiloConnection) -> None:
        now = self._get_cluster_time()
        since = max((self._disconnected_since or now) - _OVERLAP_SECONDS, self._started_at)
        if now - since > RECENT_EVENT_SECONDS:
            self.close(
                OutcomeUnknown(
                    f"the listener for {self._topic} was disconnected for too long, and may have "
                    f"missed events: it needs the last {now - since:.0f} s of events, and only "
                    f"the last {RECENT_EVENT_SECONDS:g} s are stored"
                )
            )
            return
        self._router.send_frame(silo.member.incarnation, Listen(self._id, self._topic, since))
        if all(other_silo.connection for other_silo in self._router.silos.values()):
            self._disconnected_since = None

    def on_connection_failed(self, silo: SiloConnection, error: Exception | None) -> None:
        self._disconnected_since = self._disconnected_since or self._get_cluster_time()

    def on_frame_received(self, silo: SiloConnection, frame: FromSilo) -> None:
        if isinstance(frame, ListenAck) and frame.listener_id == self._id:
            self._acked_incarnations.add(silo.member.incarnation)
        elif isinstance(frame, TopicEvent) and frame.listener_id == self._id:
            self._buffer_event(frame.event)
        self._changed.set()

    def _buffer_event(self, event: StoredMessage) -> None:
        # Two generations of ids cover every event that a silo can send again, in bounded memory.
        if (now := self._get_cluster_time()) - self._rotated_at > RECENT_EVENT_SECONDS:
            self._previous_seen_ids, self._seen_ids, self._rotated_at = self._seen_ids, {}, now
        if event.id in self._seen_ids or event.id in self._previous_seen_ids:
            return
        self._seen_ids[event.id] = None
        if not self._codecs or event.name in self._codecs:
            self._unread_events.append(event)
            self._unread_bytes += len(event.body)
        if len(self._unread_events) > MAX_UNREAD_EVENTS or self._unread_bytes > _MAX_UNREAD_BYTES:
            self.close(
                Overloaded(
                    f"the listener for {self._topic} fell too far behind: "
                    f"{len(self._unread_events):,} events of {self._unread_bytes:,} bytes are "
                    f"unread; the limits are {MAX_UNREAD_EVENTS:,} and {_MAX_UNREAD_BYTES:,}"
                )
            )

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _get_cluster_time(self) -> float:
        return self._router.clock.get_time()
