"""The tokens and events that one execution of a run emits."""

import secrets
from collections import Counter
from dataclasses import replace

from farro.codec import PLAIN_CODEC, get_codec
from farro.errors import TooLarge
from farro.events import Event, Message
from farro.limits import MIB
from farro_silo.activations.step_attempt import PendingOutput, StepAttempt
from farro_silo.runs.queue import EVENT_CODEC, RunQueue
from farro_silo.store.runs import RunRecord

# At six bytes of JSON for each character, the stored message is still within the limit on a value.
MAX_STREAMED_TEXT_LENGTH = 2 * MIB


def create_event(run_id: str, value: object) -> Event:
    """Raises `InvalidValue` or `TooLarge` now, so that storing the event can't fail."""
    if isinstance(value, Event):
        event = replace(value, run=run_id)
    elif isinstance(value, Message):
        event = Event("message", run_id, source=value.source, text=value.text, data=value.data)
    else:
        data = PLAIN_CODEC.decode(get_codec(type(value)).encode(value))
        event = Event("event", run_id, name=type(value).__name__, value=data)
    # The copy doesn't change when the handler changes `value`. The margin is for its number.
    stored: Event = EVENT_CODEC.decode(EVENT_CODEC.encode(replace(event, number=2**62)))
    return stored


class RunOutput:
    """Streams tokens at once, and stores each event exactly once however often the run replays."""

    def __init__(self, queue: RunQueue, record: RunRecord) -> None:
        self._queue = queue
        self._record = record
        self.attempt_id = secrets.token_hex(6)
        self._positions: Counter[str] = Counter()
        self._emitted_counts: Counter[str] = Counter()
        self._own_output = PendingOutput()
        self._staged_events: list[Event] = []

    def add_provisional_event(self, event: Event) -> Event:
        """Streams `event`, and returns it with its attempt and position."""
        event.run, event.attempt = self._record.id, self.attempt_id
        event.position = self.skip_position(event.source)
        self._queue.feed.add_event(event)
        return event

    def skip_position(self, source: str) -> int:
        """A position that no event has makes watchers retract the tokens of `source`."""
        self._positions[source] += 1
        return self._positions[source]

    def add_token(self, step: StepAttempt | None, source: str, text: str) -> None:
        token = self.add_provisional_event(Event("token", "", source=source, text=text))
        self._get_pending(step).tokens.setdefault(source, []).append(token)

    def count_text(self, step: StepAttempt | None, text: str) -> None:
        pending = self._get_pending(step)
        pending.text_length += len(text)
        if pending.text_length > MAX_STREAMED_TEXT_LENGTH:
            raise TooLarge(
                f"one step of the run {self._record.id} has streamed {pending.text_length:,} "
                f"characters; the limit is {MAX_STREAMED_TEXT_LENGTH:,}"
            )

    def add_event(self, step: StepAttempt | None, event: Event) -> None:
        pending = self._get_pending(step)
        if event.kind == "message" and (tokens := pending.tokens.pop(event.source, None)):
            event.attempt, event.position = self.attempt_id, tokens[-1].position
        if step is not None:
            return pending.events.append(event)
        name, stored_counts = event.name or event.kind, self._record.emitted_counts
        self._emitted_counts[name] += 1
        if self._emitted_counts[name] > stored_counts.get(name, 0):
            stored_counts[name] = self._emitted_counts[name]
            self._queue.add_event(self._record, event)

    def stage_event(self, event: Event) -> None:
        """Keeps `event` for the next write that has the turn's own changes."""
        self._staged_events.append(event)

    def store_staged_events(self) -> None:
        events, self._staged_events = self._staged_events, []
        for event in events:
            self._queue.add_event(self._record, event)

    def store_pending(self, step: StepAttempt | None) -> None:
        """Stores the output of a step, or else of the run itself, which has succeeded."""
        if step is None:
            self.store_staged_events()
        pending = self._get_pending(step)
        for tokens in pending.tokens.values():
            text = "".join(token.text for token in tokens)
            self._queue.add_event(self._record, replace(tokens[-1], kind="message", text=text))
        for event in pending.events:
            self._queue.add_event(self._record, event)

    def discard_pending(self, step: StepAttempt) -> None:
        for source in self._get_pending(step).tokens:
            self._queue.feed.discard_provisional_events(source, self.skip_position(source))
        step.output = None

    def on_checkpoint(self) -> None:
        self.store_staged_events()
        self._emitted_counts.clear()
        self._record.emitted_counts = {}

    def _get_pending(self, step: StepAttempt | None) -> PendingOutput:
        if step is None:
            return self._own_output
        step.output = step.output or PendingOutput()
        return step.output
