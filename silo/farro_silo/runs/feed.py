"""Passes an agent's events to the callers that are watching them."""

import asyncio
from dataclasses import dataclass

from farro.events import Event


@dataclass(slots=True)
class FeedNode:
    """One notification, in a singly linked list whose links are futures."""

    event: Event | None
    """None only makes each watcher check whether it has to end."""
    next_node: asyncio.Future[FeedNode]


class Feed:
    """A linked list of events, which each watcher traverses independently.

    Only watchers refer to past nodes, so a node is freed when all of them have passed it. A
    numbered event is added before it commits, so a watcher waits for that before it yields one.
    """

    def __init__(self) -> None:
        self.next_node: asyncio.Future[FeedNode] = asyncio.get_running_loop().create_future()
        self._provisional_events: dict[str, list[Event]] = {}
        """By source, the provisional events that no stored event has replaced yet."""

    def list_provisional_events(self) -> list[Event]:
        return [event for events in self._provisional_events.values() for event in events]

    def add_event(self, event: Event) -> None:
        if not event.number:
            self._provisional_events.setdefault(event.source, []).append(event)
        elif event.position:
            self.discard_provisional_events(event.source, event.position)
        self._append_node(event)

    def discard_provisional_events(self, source: str, last_position: int) -> None:
        if events := self._provisional_events.get(source):
            events[:] = [event for event in events if event.position > last_position]

    def discard_all_provisional_events(self) -> None:
        self._provisional_events = {}

    def wake_watchers(self) -> None:
        self._append_node(None)

    def _append_node(self, event: Event | None) -> None:
        node = FeedNode(event, self.next_node.get_loop().create_future())
        self.next_node.set_result(node)
        self.next_node = node.next_node
