"""Streams the events of a run or a conversation across handoffs, crashes and lost connections."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress

from farro.conversation import Event, WatchEvents
from farro.errors import OutcomeUnknown
from farro.ids import AgentId
from farro.sender import Sender

RECONNECT_DELAY_SECONDS = 0.02


def follow(sender: Sender, conversation: AgentId | str, after: int = 0) -> AsyncGenerator[Event]:
    """Yields each event of `conversation` after the number `after`, once and in order, forever.

    A stored event keeps its `position` only if it was also yielded as a provisional event. A
    retraction is yielded when provisional events were discarded, or when some were missed.
    """
    return follow_stream(sender, conversation, WatchEvents, after)


async def follow_stream(
    sender: Sender, agent: AgentId | str, create_request: Callable[[int], object], after: int
) -> AsyncGenerator[Event]:
    """Merges streams, each requested with the last event number, until one of them yields None."""
    merger = EventMerger(after)
    while True:
        with suppress(OutcomeUnknown):
            stream = sender.stream(agent, create_request(merger.after), replay=False)
            async with aclosing(stream) as events:
                async for event in events:
                    if event is None:
                        return
                    for merged_event in merger.merge_event(event):
                        yield merged_event
        await asyncio.sleep(RECONNECT_DELAY_SECONDS)


class EventMerger:
    """Merges successive event streams, which may overlap or have gaps, into one sequence."""

    def __init__(self, after: int) -> None:
        self.after = after
        self._run = self._attempt = ""
        self._last_positions: dict[str, int] = {}
        """The position of each source's last provisional event in the current attempt."""
        self._provisional_messages: set[tuple[str, int]] = set()
        """The source and position of each provisional message that has been yielded."""
        self._unconfirmed_sources: set[str] = set()
        """The sources whose last provisional event is not yet confirmed by a stored event."""

    def merge_event(self, event: Event) -> Iterator[Event]:
        return self._merge_stored(event) if event.number else self._merge_provisional(event)

    def _merge_provisional(self, event: Event) -> Iterator[Event]:
        if event.attempt != self._attempt:
            yield from self._retract_provisional()
            self._run, self._attempt, self._last_positions = event.run, event.attempt, {}
        if event.position <= (last_position := self._last_positions.get(event.source, 0)):
            return
        if event.position > last_position + 1 and event.source in self._unconfirmed_sources:
            yield from self._retract_provisional()
        self._last_positions[event.source] = event.position
        self._unconfirmed_sources.add(event.source)
        if event.kind == "message":
            self._provisional_messages.add((event.source, event.position))
        yield event

    def _merge_stored(self, event: Event) -> Iterator[Event]:
        if event.number <= self.after:
            return
        self.after, is_same_attempt = event.number, event.attempt == self._attempt
        last_position = self._last_positions.get(event.source, 0)
        if event.kind != "message":
            if event.kind in ("question", "end", "failure") and event.run == self._run:
                yield from self._retract_provisional()
        elif is_same_attempt and (event.source, event.position) in self._provisional_messages:
            self._provisional_messages.remove((event.source, event.position))
            if event.position == last_position:
                self._unconfirmed_sources.discard(event.source)
        else:
            if not is_same_attempt or (
                event.position > last_position and event.source in self._unconfirmed_sources
            ):
                yield from self._retract_provisional()
            elif event.position == last_position:
                self._unconfirmed_sources.discard(event.source)  # it has the text of the tokens
            event.position = 0
        yield event

    def _retract_provisional(self) -> Iterator[Event]:
        self._provisional_messages.clear()
        if self._unconfirmed_sources:
            self._unconfirmed_sources.clear()
            yield Event("retraction", self._run)
