"""Reads runs, and deletes those whose history has expired.

A run is a row of `runs`, the step logs of its scope, and a journal of events.
"""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import msgspec

from farro.run_messages import RUNS_TYPE
from farro.runs import FINISHED_STATES, ErrorDetails, InputRequest, RunState, RunStatus
from farro_silo.store import statements as sql
from farro_silo.store.database import Database, Statement
from farro_silo.store.journals import get_journal_key_range
from farro_silo.store.retrying_reader import RetryingReader
from farro_silo.store.schema import RUN_SCOPE_PREFIX

_EXPIRY_BATCH_RUNS = 100
_FIND_RUN = Statement("id text", "SELECT t.id, body FROM r JOIN runs t ON t.id = r.id")
_LIST_UNFINISHED = Statement(
    "agent blob",
    "SELECT t.agent, body FROM r JOIN runs t ON t.agent = r.agent WHERE expires_at IS NULL",
)
_HAS_UNFINISHED = Statement(
    "agent blob",
    """SELECT r.agent FROM r
    WHERE EXISTS (SELECT 1 FROM runs t WHERE t.agent = r.agent AND expires_at IS NULL)""",
)


class PendingInput(msgspec.Struct):
    """A question, until the run has logged its answer."""

    request: InputRequest
    is_closed: bool = False
    answer: str | None = None
    """The answer's JSON. A closed question with None has timed out."""


class RunRecord(msgspec.Struct, omit_defaults=True):
    """The column `body` of a run's row."""

    id: str
    agent: str
    message: str
    state: RunState
    created_at: float
    updated_at: float
    position: int = 0
    """Orders the unfinished runs of one agent."""
    due_at: float | None = None
    """When the run executes next; None while it is queued, or waits with no timeout."""
    expires_at: float | None = None
    """When the run is deleted; None until it has finished."""
    sender: str | None = None
    headers: dict[str, str] | None = None
    attempt: int = 1
    first_attempt: int = 1
    """The first attempt since the run was last resumed."""
    checkpoint_count: int = 0
    is_partial: bool = False
    inputs: dict[str, PendingInput] = {}
    """By request id."""
    signals: set[str] = set()
    """The ids of the runs that have finished since this one subscribed to them."""
    subscribers: set[str] = set()
    """The agents that are told when this run finishes."""
    is_in_conversation: bool = False
    """Whether its events are in its agent's journal, and are numbered across runs."""
    after_event: int = 0
    """The number that precedes its first event."""
    last_event: int = 0
    emitted_counts: dict[str, int] = {}
    """By class, the events that it has emitted outside steps since its last checkpoint."""
    error: ErrorDetails | None = None
    resumed_at: float = 0.0
    resumed_error: tuple[str, str] | None = None
    """The type and the text of the error from which it was last resumed."""

    @property
    def is_finished(self) -> bool:
        return self.state in FINISHED_STATES

    @property
    def scope(self) -> str:
        return RUN_SCOPE_PREFIX + self.id

    @property
    def journal_owner(self) -> str:
        """The address under which its events are stored."""
        return self.agent if self.is_in_conversation else _format_journal_owner(self.id)

    def list_requests(self) -> list[InputRequest]:
        return [pending.request for pending in self.inputs.values() if not pending.is_closed]

    def build_status(self) -> RunStatus:
        return RunStatus(
            self.id,
            self.agent,
            self.message,
            self.state,
            self.created_at,
            self.updated_at,
            self.attempt,
            self.last_event,
            self.list_requests(),
            self.due_at if self.due_at and self.due_at > self.updated_at else None,
            self.error,
        )

    def build_row(self) -> RunRow:
        return RunRow(
            self.id,
            self.agent.encode(),
            self.state,
            self.created_at,
            self.expires_at,
            _encode(self),
        )


class RunRow(NamedTuple):
    """A row of the table `runs`."""

    id: str
    agent: bytes
    state: str
    created_at: float
    expires_at: float | None
    body: bytes


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(RunRecord).decode


class Runs:
    """Queries on stored runs."""

    def __init__(self, database: Database, reader: RetryingReader) -> None:
        self._database = database
        self._reader = reader

    async def find(self, run_id: str) -> RunRecord | None:
        row = await self._reader.lookup(_FIND_RUN, run_id) if run_id.isprintable() else None
        return _decode(row[1]) if row else None

    async def list_unfinished(self, agent: str) -> list[RunRecord]:
        """Returns the unfinished runs of `agent`, in the order in which they execute."""
        # Unlike a fetch, the lookups of many agents share one round trip.
        if not await self._reader.lookup(_HAS_UNFINISHED, agent.encode()):
            return []
        rows = await self._reader.fetch_for_rows(_LIST_UNFINISHED, [(agent.encode(),)])
        return sorted((_decode(row[1]) for row in rows), key=lambda record: record.position)

    async def list_newest(
        self,
        agent_range: tuple[bytes, bytes],
        state: RunState | None,
        since: float,
        before: tuple[float, str],
        limit: int,
    ) -> list[RunRecord]:
        """Returns runs with ``since <= created_at`` and ``(created_at, id) < before``."""
        query = """SELECT body FROM runs WHERE state = $1 AND created_at >= $2
            AND (created_at, id) < ($3, $4) AND agent >= $5 AND agent < $6
            ORDER BY created_at DESC, id DESC LIMIT $7"""
        states: Sequence[str] = [state] if state else get_args(RunState)
        records = [
            _decode(row[0])
            for name in states
            for row in await self._reader.fetch_slow(
                query, name, since, *before, *agent_range, limit
            )
        ]
        records.sort(key=lambda record: (record.created_at, record.id), reverse=True)
        return records[:limit]

    async def delete_expired(self, cutoff: float) -> None:
        query = "SELECT id FROM runs WHERE expires_at <= $1 ORDER BY expires_at LIMIT $2"
        while rows := await self._reader.fetch(query, cutoff, _EXPIRY_BATCH_RUNS):
            journals = [get_journal_key_range(_format_journal_owner(row[0])) for row in rows]
            scopes = [((RUN_SCOPE_PREFIX + row[0]).encode(),) for row in rows]
            await self._database.transact(
                [
                    (sql.DELETE_JOURNAL_ENTRIES, journals),
                    (sql.DELETE_JOURNALS, journals),
                    (sql.DELETE_SCOPE_RESULTS, scopes),
                    (sql.DELETE_SCOPE_LOGS, scopes),
                    (sql.DELETE_RUNS, [(row[0],) for row in rows]),
                ]
            )


def _format_journal_owner(run_id: str) -> str:
    return f"{RUNS_TYPE}/{run_id}"
