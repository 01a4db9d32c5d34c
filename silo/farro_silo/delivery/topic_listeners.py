"""Sends the events that this silo commits to the clients that listen for them."""

from dataclasses import dataclass

from farro.ids import get_address_type
from farro.stored_message import StoredMessage
from farro_client.protocol.frames import Listen, ListenAck, TopicEvent, ToSilo
from farro_client.routing.router import Router
from farro_client.transport.connection import Connection
from farro_silo.activations.activation import TurnWrite
from farro_silo.commits.write import CommitReport
from farro_silo.limits import MAX_UNREAD_BYTES
from farro_silo.store.messages import Messages

MAX_LISTENERS_PER_CONNECTION = 10_000
_PAGE_SIZE = 500


@dataclass(eq=False, slots=True)
class _Listener:
    """One client's interest in a topic, or in all topics of a type."""

    connection: Connection[ToSilo]
    id: int
    topic: str
    buffered_events: list[StoredMessage] | None = None
    """The live events that wait while stored ones are sent."""

    def send_event(self, event: StoredMessage) -> None:
        if self.connection.unsent_bytes <= MAX_UNREAD_BYTES:
            self.connection.send(TopicEvent(self.id, event), event.size)
        else:
            self.connection.abort()  # when it connects again, it asks for what it missed


class TopicListeners:
    """The listeners of all connections, by topic."""

    def __init__(self, messages: Messages, router: Router) -> None:
        self._messages = messages
        self._router = router
        self._by_topic: dict[str, set[_Listener]] = {}
        self._by_connection: dict[Connection[ToSilo], dict[int, _Listener]] = {}

    def update_listener(self, connection: Connection[ToSilo], frame: Listen) -> None:
        """Adds or replaces a listener. A frame with an empty topic removes it."""
        listeners = self._by_connection.setdefault(connection, {})
        if previous := listeners.pop(frame.listener_id, None):
            self._remove_listener(previous)
        if not frame.topic or len(listeners) >= MAX_LISTENERS_PER_CONNECTION:
            return
        listener = listeners[frame.listener_id] = _Listener(
            connection, frame.listener_id, frame.topic
        )
        self._by_topic.setdefault(frame.topic, set()).add(listener)
        connection.send(ListenAck(frame.listener_id))
        if frame.since is not None and get_address_type(frame.topic).isprintable():
            listener.buffered_events = []
            self._router.spawn_task(self._send_stored_events(listener, frame.since))

    def remove_connection(self, connection: Connection[ToSilo]) -> None:
        for listener in self._by_connection.pop(connection, {}).values():
            self._remove_listener(listener)

    def on_commit(self, report: CommitReport[TurnWrite]) -> None:
        for event in report.events if self._by_topic else ():
            for topic in _list_matching_topics(event):
                for listener in self._by_topic.get(topic, ()):
                    if listener.buffered_events is None:
                        listener.send_event(event)
                    else:
                        listener.buffered_events.append(event)

    def _remove_listener(self, listener: _Listener) -> None:
        self._by_topic[listener.topic].discard(listener)
        if not self._by_topic[listener.topic]:
            del self._by_topic[listener.topic]

    async def _send_stored_events(self, listener: _Listener, since: float) -> None:
        topic_type, connection, cursor = get_address_type(listener.topic), listener.connection, 0
        while not connection.is_closed and (
            events := await self._messages.list_recent_events(topic_type, since, cursor, _PAGE_SIZE)
        ):
            cursor = events[-1].row_id
            for event in events:
                if listener.topic in _list_matching_topics(event):
                    event.body = event.body or await self._messages.get_event_body(event.row_id)
                    if event.body:
                        listener.send_event(event)
                    await connection.drain()
        buffered_events, listener.buffered_events = listener.buffered_events or [], None
        for event in buffered_events:
            listener.send_event(event)


def _list_matching_topics(event: StoredMessage) -> tuple[str, str]:
    return event.topic or "", get_address_type(event.topic or "")
