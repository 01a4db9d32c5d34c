"""The input and the output of the commit layer, which knows nothing of turns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from farro.effects import Effects
from farro.errors import FarroError
from farro.stored_message import StoredMessage
from farro_silo.store.call_results import CallResult, KeyedResult
from farro_silo.store.crashes import MarkerDeletion, TurnMarker
from farro_silo.store.runs import RunRow
from farro_silo.store.step_logs import LogRow


class AgentRow(msgspec.Struct, eq=False, gc=False):
    """An agent's row in the table `states`. All writes of one activation share one instance."""

    address: str
    has_state: bool = False
    migrations: str | None = None
    """The names of the state's migrations, which are stored with it."""
    isolates_writes: bool = False
    """If True, a rejected write does not abort the agent's later writes."""
    version: int = 0
    """The version that the next commit expects to find; 0 if the agent has no row."""

    def set_version(self, version: int) -> None:
        self.version = version


class SequencedResult(msgspec.Struct, gc=False):
    """A call's result, to be stored under its sender's sequence number."""

    sender: str
    expires_at: int
    result: CallResult


class SenderSequence(msgspec.Struct, gc=False):
    """The sequence number of a committed call. A retry with a lower one can take no effect."""

    sender: str
    sequence: int
    expires_at: int


class PartialMessage(msgspec.Struct, gc=False):
    """Marks the row of a stored message, part of whose changes another turn has committed."""

    row_id: int


class JournalEntry(msgspec.Struct, gc=False):
    """An entry to append to a journal of `owner`, which need not be the write's agent."""

    owner: str
    name: str
    body: bytes


type Progress = SequencedResult | KeyedResult | PartialMessage
type Record = (
    Progress | SenderSequence | LogRow | TurnMarker | MarkerDeletion | RunRow | JournalEntry
)


class Write(msgspec.Struct, eq=False):
    """Changes of one agent that commit atomically, and after that agent's earlier writes.

    A write with nothing to store is a barrier: it is reported once the earlier ones have been.
    """

    agent: AgentRow
    state: bytes | None = None
    """The encoded state; None if it did not change."""
    effects: Effects | None = None
    result: SequencedResult | KeyedResult | None = None
    records: list[Record] | None = None
    """Step log rows, and other rows that few writes have."""
    reply: bytes = b""
    """The reply that waits for this write. It isn't stored, but counts as queued memory."""
    is_aborted: bool = False
    """Whether an earlier write of its agent was rejected, so that this one is skipped."""

    def get_effects(self) -> Effects:
        if self.effects is None:
            self.effects = Effects()
        return self.effects

    def add_record(self, record: Record) -> None:
        self.records = self.records or []
        self.records.append(record)


class Rejection(msgspec.Struct):
    """The reason why a write can't commit."""

    error: FarroError | None = None
    """None if the write is merely outdated, and would succeed if it were computed again."""
    has_stale_state: bool = False
    """Whether the store has another version of the agent's state."""


@dataclass(slots=True)
class CommitReport[W: Write]:
    """What one transaction did."""

    outcomes: Sequence[tuple[W, Rejection | None]]
    """The writes in their order, each with None if it committed."""
    states: Mapping[AgentRow, bytes | None] = field(default_factory=dict)
    """The states that were stored; None for one that was deleted."""
    events: Sequence[StoredMessage] = ()
    message_targets: Iterable[str] = ()
    """The agents whose inboxes have new messages."""
    earliest_due_at: float | None = None
    """When the first of the reminders and retries that it stored is due."""
    due_run_ticks: Sequence[StoredMessage] = ()
    """The ticks of the runs that it made due at once."""
