"""Streams stored and provisional events, first from the store and then from the agent's feed."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from time import monotonic

from farro.conversation_agent import EVENT_JOURNAL
from farro.events import Event
from farro_silo.activations.activation import Turn
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.runs.feed import FeedNode
from farro_silo.runs.queue import EVENT_CODEC, RunQueue
from farro_silo.store.journals import format_journal_key

# A watch then ends, well within its caller's timeout, and the caller starts another.
_MAX_WATCH_SECONDS = 60.0
_PAGE_EVENTS = 100


class EventReader:
    """Reads the events of runs and of conversations for readonly turns."""

    def __init__(self, dispatcher: Dispatcher, writer: TurnWriter) -> None:
        self._dispatcher = dispatcher
        self._writer = writer

    async def get_last_number(self, owner: str) -> int:
        return await self._writer.store.journals.get_length(
            format_journal_key(owner, EVENT_JOURNAL)
        )

    async def read_stored(self, owner: str, after: int, until: int) -> AsyncIterator[Event]:
        """Yields the events in the journal of `owner` with ``after < number <= until``."""
        journal, journals = format_journal_key(owner, EVENT_JOURNAL), self._writer.store.journals
        for start in range(after, until, _PAGE_EVENTS):
            for body in await journals.read_entries(
                journal, start, min(start + _PAGE_EVENTS, until)
            ):
                yield EVENT_CODEC.decode(body)

    def watch(
        self, turn: Turn, queue: RunQueue, owner: str, after: int, last_number: int
    ) -> AsyncGenerator[Event]:
        """Yields the events in the journal of `owner` after `after`, and then those of the feed.

        `last_number` is the number of the last event that `queue` has added to that journal. The
        generator ends once the queue has closed, or has nothing to finish before a drain.
        """
        feed = queue.feed
        backlog, next_node = feed.list_provisional_events(), feed.next_node

        async def generate_events() -> AsyncGenerator[Event]:
            if not await self.wait_until_committed(turn, queue):
                return
            async for event in self.read_stored(owner, after, last_number):
                yield event
            for event in backlog:
                yield event
            async for event in self._follow_feed(turn, queue, next_nodes.pop()):
                yield event

        next_nodes = [next_node]  # a reference to the first node would keep every later one
        del next_node
        return generate_events()

    async def wait_until_committed(self, turn: Turn, queue: RunQueue) -> bool:
        """Returns whether all that `queue` has done so far is known to have committed."""
        await self._writer.flush_writes(turn)
        return not queue.is_closed

    async def _follow_feed(
        self, turn: Turn, queue: RunQueue, next_node: asyncio.Future[FeedNode]
    ) -> AsyncIterator[Event]:
        deadline = monotonic() + _MAX_WATCH_SECONDS
        while (remaining_seconds := deadline - monotonic()) > 0:
            if not next_node.done():
                if queue.is_closed or (self._dispatcher.is_draining and queue.execution is None):
                    return
                await asyncio.wait([next_node], timeout=remaining_seconds)
                continue
            event, next_node = next_node.result().event, next_node.result().next_node
            if event is not None:
                if event.number and not await self.wait_until_committed(turn, queue):
                    return
                yield event
