"""Decides when each message that a team emits enters the stored transcript."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from autogen_agentchat.messages import UserInputRequestedEvent

from farro.conversation import Event
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.change_signal import ChangeSignal

# An enclosing agent can suppress a nested speaker's message, which then is never emitted.
_EMISSION_TIMEOUT = 0.25


class TranscriptBuffer:
    """The message events of one attempt that have not been committed yet.

    A message is *withheld* until the turn that produced it has a step result, asks a question
    or reaches a barrier, because an unfinished turn is executed again. An attempt that resumes from
    a barrier emits its messages again, and those that are already committed are duplicates.
    """

    def __init__(self, committed_counts: Mapping[str, int]) -> None:
        self.committed_counts: Counter[str] = Counter(committed_counts)
        """By source, how many messages have been committed since the last barrier."""
        self._duplicate_counts = self.committed_counts.copy()
        """By source, how many of the next messages an earlier attempt has committed."""
        self._events: list[tuple[str, Event]] = []
        """Each buffered event, with its message's id."""
        self._withheld_ids: set[str] = set()
        self._last_emitted_ids: dict[str, str] = {}
        self._requesting_sources: set[str] = set()
        """The sources whose last emitted message is a request for input."""
        self._message_emitted = ChangeSignal()

    def record_emission(self, message: ChatItem) -> bool:
        """Records that the outermost team emitted `message`. Returns False for a duplicate."""
        self._last_emitted_ids[message.source] = message.id
        if isinstance(message, UserInputRequestedEvent):
            self._requesting_sources.add(message.source)
        else:
            self._requesting_sources.discard(message.source)
        self._message_emitted.notify_all()
        if self.is_replaying(message.source):
            self._duplicate_counts[message.source] -= 1
            return False
        return True

    def is_replaying(self, source: str) -> bool:
        """Returns whether the next message of `source` is a duplicate."""
        return self._duplicate_counts[source] > 0

    async def wait_for_emission(self, message: ChatItem) -> None:
        """Waits until `message` has been relayed from its speaker through each enclosing team.

        A message that arrives after the timeout is not lost: it is part of the next commit.
        """
        await self._message_emitted.wait_until(
            lambda: self._last_emitted_ids.get(message.source) == message.id, _EMISSION_TIMEOUT
        )

    async def wait_for_input_request(self, source: str) -> None:
        """Waits until a tool has relayed the request of `source`, and so all that preceded it.

        The wait times out for a tool that doesn't stream its messages.
        """
        await self._message_emitted.wait_until(
            lambda: source in self._requesting_sources, _EMISSION_TIMEOUT
        )

    def add_event(self, message_id: str, event: Event) -> None:
        self._events.append((message_id, event))

    def withhold_message(self, message: ChatItem) -> None:
        self._withheld_ids.add(message.id)

    def release_messages(self, messages: Iterable[ChatItem]) -> None:
        self._withheld_ids.difference_update(message.id for message in messages)

    def release_messages_before_question(self, messages: Sequence[ChatItem]) -> None:
        """Releases a turn's `messages`, except the requests for input that have no answer yet."""
        finished_sources = set()
        for message in reversed(messages):
            if not isinstance(message, UserInputRequestedEvent):
                finished_sources.add(message.source)
            if message.source in finished_sources:
                self._withheld_ids.discard(message.id)

    def take_released_events(self) -> list[Event]:
        """Removes and returns the events that are not withheld, for a commit between barriers."""
        withheld_ids = self._withheld_ids
        events = [event for message_id, event in self._events if message_id not in withheld_ids]
        self._events = [entry for entry in self._events if entry[0] in withheld_ids]
        self.committed_counts.update(event.source for event in events)
        return events

    def take_all_events(self) -> list[Event]:
        """Removes and returns every event and resets the counts, for a commit at a barrier."""
        events = [event for _, event in self._events]
        self._events.clear()
        self._withheld_ids.clear()
        self.committed_counts.clear()
        self._duplicate_counts.clear()
        return events
