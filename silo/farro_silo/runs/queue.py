"""One agent's unfinished runs, with every transition of their states.

A transition changes memory at once, so of two that compete, the first wins. Its caller must pass
the result of `take_changes` to the committer before it yields to the event loop. If a write of the
agent is rejected, the queue is closed, and the next one is loaded from the store.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from farro.agent import RUN_REMINDER
from farro.codec import compress, get_codec
from farro.conversation_agent import EVENT_JOURNAL, Reset
from farro.events import Event
from farro.run_messages import RunFinished
from farro.runs import ErrorDetails, InputRequest, RunState
from farro.stored_message import StoredMessage
from farro_silo.commits.write import JournalEntry, Record, Write
from farro_silo.runs.feed import Feed
from farro_silo.store.runs import PendingInput, RunRecord

CANCELLED_TEXT = "The run was cancelled."

EVENT_CODEC = get_codec(Event)
_FINISHED_CODEC = get_codec(RunFinished)


@dataclass(frozen=True)
class RunConfig:
    """What all of a silo's runs share."""

    retention_seconds: float
    get_time: Callable[[], float]
    create_message_id: Callable[[], str]


class Execution(Protocol):
    """The turn that is executing the first run."""

    def notify(self, awaited_id: str) -> None:
        """Tells the handler that a question has been closed, or that a signal has arrived."""

    def stop(self) -> None:
        """Cancels the turn, whose run has been cancelled."""


class RunQueue:
    """The unfinished runs of the agent `address`. Only the first of them executes."""

    def __init__(
        self, address: str, config: RunConfig, records: list[RunRecord], last_event: int
    ) -> None:
        self.address = address
        self.records = {record.id: record for record in records}
        self.last_event = last_event
        """For a conversation, the number of its last event."""
        self.feed = Feed()
        self.execution: Execution | None = None
        self.is_closed = False
        self.resume_count = 0
        self._config = config
        self._changed_records: dict[str, RunRecord] = {}
        self._new_rows: list[Record] = []
        self._notifications: list[StoredMessage] = []
        self._stored_tick = self._get_tick_identity()

    # Queries.

    def get_first(self) -> RunRecord | None:
        return next(iter(self.records.values()), None)

    def list_visible(self) -> list[RunRecord]:
        return [record for record in self.records.values() if record.message != Reset.__name__]

    def create_tick(self) -> StoredMessage | None:
        """Returns the reminder's tick that executes the first run, if that has a due time."""
        first = self.get_first()
        if first is None or first.due_at is None:
            return None
        return StoredMessage(
            first.id,
            self.address,
            first.message,
            b"{}",
            sent_at=first.due_at,
            reminder=RUN_REMINDER,
            due_at=first.due_at,
        )

    # Transitions.

    def enqueue(self, record: RunRecord) -> None:
        last = next(reversed(self.records.values()), None)
        record.position = last.position + 1 if last else 0
        record.state, record.expires_at, record.due_at = "queued", None, None
        self.records[record.id] = record
        self.mark_changed(record)
        self._promote_first()

    def resume(self, record: RunRecord) -> None:
        """Adds a failed run again, with all of its attempts."""
        self.resume_count += 1
        record.attempt = record.first_attempt = record.attempt + 1
        self.enqueue(record)
        if record.error is not None:
            record.resumed_at = record.updated_at
            record.resumed_error = (record.error.type, record.error.text)

    def suspend(self, record: RunRecord, due_at: float | None) -> None:
        """Ends an execution, after which the run continues at `due_at`, or else when woken."""
        self.mark_changed(record)
        is_due = due_at is not None and due_at <= record.updated_at
        record.state = "running" if is_due and not record.list_requests() else "waiting"
        record.due_at = record.updated_at if is_due else due_at

    def mark_executing(self, record: RunRecord) -> None:
        if record.state == "waiting" and not record.list_requests():
            record.state = "running"
            self.mark_changed(record)

    def finish(self, record: RunRecord, state: RunState, final_event: Event | None) -> None:
        del self.records[record.id]
        self.mark_changed(record)
        record.state, record.due_at = state, None
        record.expires_at = record.updated_at + self._config.retention_seconds
        # A failed run that is resumed still has the answers that it got.
        record.inputs = {
            request_id: pending
            for request_id, pending in record.inputs.items()
            if pending.is_closed and state == "failed"
        }
        if record.message == Reset.__name__:
            record.expires_at = record.updated_at
        elif final_event is not None:
            self.add_event(record, final_event)
        body = _FINISHED_CODEC.encode(RunFinished(record.id))
        for subscriber in record.subscribers:
            message_id = self._config.create_message_id()
            self._notifications.append(
                StoredMessage(message_id, subscriber, RunFinished.__name__, body, size=len(body))
            )
        record.subscribers = set()
        self._promote_first()

    def fail(self, record: RunRecord, error: ErrorDetails) -> None:
        record.error, text = error, str(error.to_error())
        self.finish(record, "failed", Event("failure", record.id, text=text, data=error.type))

    def cancel(self, record: RunRecord, has_event: bool = True) -> None:
        execution = self.execution if record is self.get_first() else None
        event = Event("end", record.id, text=CANCELLED_TEXT, data="cancelled", name="cancelled")
        self.finish(record, "cancelled", event if has_event else None)
        if execution is not None:
            self.execution = None
            self.feed.discard_all_provisional_events()
            execution.stop()

    def ask(self, record: RunRecord, request: InputRequest, event: Event) -> PendingInput:
        self.add_event(record, event)
        pending = record.inputs[request.id] = PendingInput(request)
        record.state = "waiting"
        return pending

    def close_input(self, record: RunRecord, request_id: str, answer: str | None) -> None:
        """Records the JSON `answer` to a question, or with None its timeout."""
        pending = record.inputs[request_id]
        pending.is_closed, pending.answer = True, answer
        self._wake(record, request_id)

    def signal(self, record: RunRecord, signal_id: str) -> None:
        record.signals.add(signal_id)
        self._wake(record, signal_id)

    def add_event(self, record: RunRecord | None, event: Event) -> None:
        """Numbers and stores `event`. One with no `record` belongs to the conversation."""
        is_shared = record is None or record.is_in_conversation
        number = (self.last_event if record is None or is_shared else record.last_event) + 1
        event = replace(event, number=number)
        body = compress(EVENT_CODEC.encode(event))
        owner = self.address if record is None else record.journal_owner
        self._new_rows.append(JournalEntry(owner, EVENT_JOURNAL, body))
        if is_shared:
            self.last_event = number
        if record is not None:
            record.last_event = number
            self.mark_changed(record)
        self.feed.add_event(event)

    def add_row(self, row: Record) -> None:
        self._new_rows.append(row)

    def mark_changed(self, record: RunRecord) -> None:
        record.updated_at = self._config.get_time()
        self._changed_records[record.id] = record

    def take_changes(self, write: Write) -> None:
        """Moves all that the transitions have changed into `write`."""
        if not (self._changed_records or self._new_rows):
            return
        for row in (*self._new_rows, *map(RunRecord.build_row, self._changed_records.values())):
            write.add_record(row)
        self._new_rows, self._changed_records = [], {}
        if self._notifications:
            write.get_effects().outbox += self._notifications
            self._notifications = []
        if (tick_identity := self._get_tick_identity()) != self._stored_tick:
            self._stored_tick = tick_identity
            write.get_effects().reminders[RUN_REMINDER] = self.create_tick()

    # The methods of `ActivationRuns`.

    def on_agent_deleted(self, write: Write, deleting_message_id: str) -> None:
        for record in reversed(list(self.records.values())):
            if record.id != deleting_message_id:
                self.cancel(record, has_event=not record.is_in_conversation)
            elif record.is_in_conversation:
                record.after_event = record.last_event = 0
        self.last_event = 0
        self._stored_tick = None  # the deletion includes the reminder
        if first := self.get_first():
            self.mark_changed(first)
        self.take_changes(write)

    def close(self) -> None:
        self.is_closed = True
        self.feed.wake_watchers()

    def _wake(self, record: RunRecord, awaited_id: str) -> None:
        self.mark_changed(record)
        if self.execution is not None:
            self.execution.notify(awaited_id)
        elif record.due_at is None or record.due_at > record.updated_at:
            record.due_at = record.updated_at
        self.mark_executing(record)

    def _promote_first(self) -> None:
        if (first := self.get_first()) and first.state == "queued":
            self.mark_changed(first)
            first.state, first.due_at = "running", first.updated_at

    def _get_tick_identity(self) -> tuple[str, float] | None:
        first = self.get_first()
        return (first.id, first.due_at) if first and first.due_at is not None else None
