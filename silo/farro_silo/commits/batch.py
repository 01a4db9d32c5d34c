"""Converts writes into the rows of one transaction. It does no I/O.

A batch is optimistic, and the store checks its assumptions. If a check fails, the batch is built
again with a `ConflictState`, and then rejects only the writes that are at fault.
"""

from collections import defaultdict
from collections.abc import Iterable

from farro.codec.compression import COMPRESSION_THRESHOLD_BYTES, compress
from farro.effects import Effects
from farro_silo.commits.conflicts import ConflictState
from farro_silo.commits.journal_rows import JournalRows
from farro_silo.commits.message_rows import MessageLimits, MessageRows
from farro_silo.commits.result_rows import ResultRows
from farro_silo.commits.write import (
    AgentRow,
    CommitReport,
    JournalEntry,
    PartialMessage,
    Record,
    Rejection,
    SenderSequence,
    SequencedResult,
    Write,
)
from farro_silo.store import statements as sql
from farro_silo.store.call_results import KeyedResult
from farro_silo.store.crashes import (
    DELETE_TURN_MARKERS,
    SAVE_TURN_MARKERS,
    MarkerDeletion,
    TurnMarker,
)
from farro_silo.store.database import BoundStatement, Row, Statement
from farro_silo.store.registry_cache import RegistryCache
from farro_silo.store.runs import RunRow
from farro_silo.store.step_logs import LogRow


class Batch[W: Write]:
    """The writes of one transaction, each of which is accepted, rejected or deferred."""

    def __init__(
        self,
        writes: Iterable[W],
        registry: RegistryCache,
        limits: MessageLimits,
        conflicts: ConflictState,
        now: float,
    ) -> None:
        self.outcomes: list[tuple[W, Rejection | None]] = []
        self.deferred: list[W] = []
        """Writes that wait for a new subscription's backfill, and their agents' later writes."""
        self.states: dict[AgentRow, bytes | None] = {}
        """Each agent's last state in this batch; None deletes the state."""
        self._conflicts = conflicts
        self._rows: defaultdict[Statement, list[Row]] = defaultdict(list)
        self.results = ResultRows(self._rows, conflicts.results)
        self.messages = MessageRows(self._rows, self.results, registry, limits, conflicts, now)
        self._journals = JournalRows(self._rows)
        self._markers: dict[str, TurnMarker | MarkerDeletion] = {}
        self._runs: dict[str, RunRow] = {}
        self._has_effects = False
        self._add_writes(writes)

    def build_statements(self) -> list[BoundStatement]:
        """Returns nothing if there is nothing to store. The caller adds the fence's check."""
        rows, updated_states = self._rows, list[Row]()
        for agent, body in self.states.items():
            address, version = agent.address.encode(), agent.version
            if body is None:
                if version:
                    rows[sql.DELETE_STATES].append((address, version))
                continue
            if len(body) > COMPRESSION_THRESHOLD_BYTES:
                body = compress(body)
            if version:
                updated_states.append((address, version, body, agent.migrations))
            else:
                rows[sql.CREATE_STATES].append((address, body, agent.migrations))
        if updated_states:
            rows[sql.UPDATE_STATES] = updated_states
        for marker in self._markers.values():
            rows[SAVE_TURN_MARKERS if type(marker) is TurnMarker else DELETE_TURN_MARKERS].append(
                marker
            )
        if self._runs:
            rows[sql.SAVE_RUNS] += self._runs.values()
        self.results.finish()
        if self._has_effects:
            self.messages.finish()
            self._journals.finish()
        return [(statement, rows[statement]) for statement in sql.COMMIT if statement in rows]

    def build_report(self) -> CommitReport[W]:
        messages = self.messages
        return CommitReport(
            self.outcomes,
            self.states,
            messages.events,
            messages.targets,
            messages.earliest_due_at,
            messages.due_run_ticks,
        )

    def _add_writes(self, writes: Iterable[W]) -> None:
        blocked_agents: set[AgentRow] = set()
        stale_agents, results = self._conflicts.stale_agents, self.results
        has_backfill = self.messages.has_backfill
        for write in writes:
            agent, effects, result = write.agent, write.effects, write.result
            if write.is_aborted:
                continue
            if agent in blocked_agents or (
                has_backfill and effects and self.messages.must_wait_for_backfill(effects)
            ):
                blocked_agents.add(agent)
                self.deferred.append(write)
                continue
            rejection = None
            if stale_agents and agent.address in stale_agents:
                rejection = Rejection(has_stale_state=True)
            elif type(result) is KeyedResult and not results.can_add(result):
                rejection = Rejection()
            elif effects is not None:
                rejection = self._add_effects(agent, effects)
            self.outcomes.append((write, rejection))
            if rejection is not None:
                if not agent.isolates_writes:
                    blocked_agents.add(agent)
                continue
            if write.state is not None:
                self.states[agent] = write.state
            if type(result) is SequencedResult:
                results.by_sender[result.expires_at, result.sender].append(result.result)
            elif result is not None:
                results.add(result)
            if write.records:
                for record in write.records:
                    self._add_record(agent, record)

    def _add_record(self, agent: AgentRow, record: Record) -> None:
        match record:
            case LogRow():
                self._rows[sql.APPEND_STEP_LOGS].append(record)
            case RunRow():
                self._runs[record.id] = record
            case JournalEntry():
                self._has_effects = True
                self._journals.append(record.owner, record.name, [record.body])
            case SenderSequence():
                self.results.add_sequence(agent.address, record)
            case TurnMarker() | MarkerDeletion():
                self._markers[record.key] = record
            case PartialMessage():
                self._has_effects = True
                self.messages.mark_partial(record.row_id)
            case KeyedResult() if not self.results.can_add(record):
                pass  # the call is marked as partial already
            case _:
                self.results.add(record)

    def _add_effects(self, agent: AgentRow, effects: Effects) -> Rejection | None:
        self._has_effects = True
        rejection = self.messages.add(agent.address, effects)
        if rejection is None and (effects.deletes_agent or effects.journals):
            self._journals.add(agent.address, effects)
            # A type that has no state may have had one in an earlier version.
            if effects.deletes_agent and (agent.has_state or agent.version):
                self.states[agent] = None
        return rejection
