"""The rows of a batch for its writes' stored messages, events, reminders and registry entries."""

from collections import defaultdict
from dataclasses import dataclass

from farro.agent import RUN_REMINDER
from farro.effects import Effects
from farro.errors import Overloaded
from farro.ids import get_address_type
from farro.limits import IDEMPOTENCY_SECONDS, RECENT_EVENT_SECONDS
from farro.stored_message import StoredMessage
from farro.system_messages import RESERVED_PREFIX
from farro_silo.commits.conflicts import ConflictState
from farro_silo.commits.result_rows import ResultRows
from farro_silo.commits.write import Rejection
from farro_silo.store import statements as sql
from farro_silo.store.call_results import SUCCEEDED, CallResult, KeyedResult
from farro_silo.store.database import Row, Statement
from farro_silo.store.messages import MAX_INLINE_BODY_BYTES, encode_event_types, encode_metadata
from farro_silo.store.registry_cache import RegistryCache
from farro_silo.store.schema import DROPPED_MARKER
from farro_silo.store.unconfirmed import (
    DEAD_LETTER_UNCONFIRMED,
    DELETE_UNCONFIRMED,
    SAVE_UNCONFIRMED,
)

_UNLIMITED = (2**62, 2**62)
_ENQUEUED = CallResult(0, 0, SUCCEEDED, b"null")


@dataclass(frozen=True)
class MessageLimits:
    """The limits on one agent's inbox, and how long an event with no subscriber is retained."""

    max_inbox_messages: int
    max_inbox_bytes: int
    event_retention_seconds: float


class MessageRows:
    """Adds the messages of a batch's writes to `rows`, and their idempotency keys to `results`."""

    def __init__(
        self,
        rows: defaultdict[Statement, list[Row]],
        results: ResultRows,
        registry: RegistryCache,
        limits: MessageLimits,
        conflicts: ConflictState,
        now: float,
    ) -> None:
        self.events: list[StoredMessage] = []
        self.targets: dict[str, None] = {}
        """The agents that get a message, as an ordered set."""
        self.earliest_due_at: float | None = None
        self.due_run_ticks: list[StoredMessage] = []
        self.inbox_deltas: dict[str, list[int]] = {}
        """By agent, the change in its inbox's message count and bytes."""
        self.registry_entries: dict[str, bytes | None] = {}
        self.has_backfill = bool(registry.backfilling)
        self._has_catch_up = bool(registry.catching_up)
        self._rows = rows
        self._results = results
        self._registry = registry
        self._limits = limits
        self._conflicts = conflicts
        self._now = now
        self._reminders: dict[str, dict[str, StoredMessage | None]] = {}
        self._deleted_agents: set[str] = set()
        self._updated: dict[int, StoredMessage] = {}
        self._acknowledged_ids: set[int] = set()
        self._partial_ids: set[int] = set()
        self._depends_on_registry = False

    def must_wait_for_backfill(self, effects: Effects) -> bool:
        """Returns whether `effects` publish to a subscription in its last page of backfill."""
        backfilling = self._registry.backfilling
        topics = (event.topic for event in effects.outbox if event.topic and not event.target)
        return any(backfilling.match(get_address_type(topic)) for topic in topics)

    def add(self, agent: str, effects: Effects) -> Rejection | None:
        """Adds all of `effects`, or else none of them and returns the reason."""
        if self._is_outdated(effects):
            return Rejection()
        outbox = self._drop_duplicates(effects.outbox) if effects.outbox else effects.outbox
        if outbox and (target := self._find_overfilled_inbox(outbox)):
            return Rejection(self._create_overload_error(target))
        for message in effects.updated:
            self._updated[message.row_id] = message
            self._partial_ids.discard(message.row_id)
        for message in effects.acknowledged:
            self._acknowledged_ids.add(message.row_id)
            self._rows[sql.DELETE_MESSAGES].append((message.row_id,))
            if message.reminder is None:
                self._resize_inbox(message.target, -1, -message.size)
        if effects.deletes_agent:
            self._rows[sql.DELETE_ALL_REMINDERS].append((agent.encode(),))
            self._deleted_agents.add(agent)
            self._reminders.pop(agent, None)
        if effects.reminders:
            self._reminders.setdefault(agent, {}).update(effects.reminders)
        for message in outbox:
            self._add_outgoing(message)
        for entry in effects.dead_lettered:
            self._add_dead_letter(entry.message, entry.reason)
            if entry.message.target != agent:
                self.targets[entry.message.target] = None  # It may have blocked later messages.
        for row_id in effects.removed_dead_letters:
            self._rows[sql.DELETE_DEAD_LETTERS].append((row_id,))
        if effects.unconfirmed or effects.removed_unconfirmed:
            self._add_unconfirmed(effects)
        for event in effects.delivered_events:
            types = encode_event_types(event.delivered_types, event.pending_types)
            expires_at = self._get_event_expiry(True)
            self._rows[sql.UPDATE_EVENTS].append((event.message.row_id, types, expires_at))
        if effects.dropped_event_ids or effects.dropped_dead_letter_count:
            self._add_drops(effects)
        for scope in effects.closed_scopes:
            for statement in (sql.DELETE_SCOPE_RESULTS, sql.DELETE_SCOPE_LOGS):
                self._rows[statement].append((scope.encode(),))
        if effects.registry_entries:
            self.registry_entries.update(effects.registry_entries)
        return None

    def mark_partial(self, row_id: int) -> None:
        self._partial_ids.add(row_id)

    def finish(self) -> None:
        """Adds the rows that combine several writes."""
        rows, due_times = self._rows, []
        for message in self._updated.values():
            reminder = None if message.reminder is None else message.reminder.encode()
            row = (message.row_id, encode_metadata(message), reminder, message.due_at)
            rows[sql.UPDATE_MESSAGES].append(row)
            due_times.append(message.due_at)
        for row_id in self._partial_ids:
            rows[sql.MARK_MESSAGES_PARTIAL].append((row_id,))
        for target, reminders in self._reminders.items():
            for name, tick in reminders.items():
                rows[sql.DELETE_REMINDERS].append((target.encode(), name.encode()))
                if tick is not None:
                    rows[sql.SAVE_MESSAGES].append(
                        (*_get_columns(tick), name.encode(), tick.due_at)
                    )
                    due_times.append(tick.due_at)
                    if name == RUN_REMINDER and tick.sent_at <= self._now:
                        self.due_run_ticks.append(tick)
        self.earliest_due_at = min(filter(None, due_times), default=None)
        user_limits = (self._limits.max_inbox_messages, self._limits.max_inbox_bytes)
        # Every silo locks inboxes in the same order, so that two commits can't deadlock.
        for target in sorted(self.inbox_deltas):
            (count, size), inbox = self.inbox_deltas[target], target.encode()
            limits = _UNLIMITED if target.startswith(RESERVED_PREFIX) else user_limits
            rows[sql.UPDATE_INBOX_SIZES].append(
                (inbox, get_address_type(target), count, size, *limits)
            )
            if count <= 0:
                rows[sql.DELETE_EMPTY_INBOXES].append((inbox,))
        version, entries = self._registry.version, self.registry_entries
        if entries or self._depends_on_registry:
            rows[sql.CHECK_REGISTRY_VERSION].append((version, version + bool(entries)))
        for key, body in entries.items():
            rows[sql.SAVE_REGISTRY_ENTRIES].append((key, version + 1, body))

    def _add_unconfirmed(self, effects: Effects) -> None:
        for entry in effects.unconfirmed:
            key = entry.stream_id, entry.sequence, entry.message.row_id
            row = (*key, entry.incarnation, *_get_columns(entry.message))
            self._rows[SAVE_UNCONFIRMED].append(row)
        for removed in effects.removed_unconfirmed:
            bounds = removed.stream_id, removed.first, removed.last
            self._rows[DELETE_UNCONFIRMED].append(bounds)
            if removed.reason is not None:
                self._rows[DEAD_LETTER_UNCONFIRMED].append((*bounds, removed.reason, self._now))

    def _add_drops(self, effects: Effects) -> None:
        # A dropped event's row remains for as long as a delivered one's, for listeners to recover.
        expires_at = self._get_event_expiry(True)
        for row_id in effects.dropped_event_ids:
            self._rows[sql.UPDATE_EVENTS].append((row_id, DROPPED_MARKER, expires_at))
        self._rows[sql.INCREMENT_COUNTERS] += [
            ("dropped_events", len(effects.dropped_event_ids)),
            ("dropped_dead_letters", effects.dropped_dead_letter_count),
        ]

    def _is_outdated(self, effects: Effects) -> bool:
        """Returns whether `effects` refer to a row that no longer exists."""
        conflicts = self._conflicts
        for message in (*effects.acknowledged, *effects.updated):
            if (
                message.row_id in conflicts.missing_messages
                or message.row_id in self._acknowledged_ids
            ):
                return True
            # An interleaved turn's write, earlier in this batch, may have ended the reminder.
            if message.reminder is not None and (
                message.target in self._deleted_agents
                or message.reminder in self._reminders.get(message.target, ())
            ):
                return True
        missing_dead_letters, missing_events = (
            conflicts.missing_dead_letters,
            conflicts.missing_events,
        )
        if missing_dead_letters and missing_dead_letters.intersection(effects.removed_dead_letters):
            return True
        return bool(missing_events) and any(
            event.message.row_id in missing_events for event in effects.delivered_events
        )

    def _drop_duplicates(self, outbox: list[StoredMessage]) -> list[StoredMessage]:
        """Returns `outbox` without the messages whose idempotency keys have been used."""
        if len(outbox) == 1 and not outbox[0].idempotency_key:
            return outbox
        unique: dict[str | int, StoredMessage] = {}
        for message in outbox:
            if not (message.idempotency_key and self._results.find(message.idempotency_key)):
                unique.setdefault(message.idempotency_key or id(message), message)
        return list(unique.values())

    def _find_overfilled_inbox(self, outbox: list[StoredMessage]) -> str | None:
        """Returns the first target whose inbox has no capacity for its tells in `outbox`."""
        totals: dict[str, tuple[int, int]] = {}
        for message in outbox:
            if message.topic is None:
                count, size = totals.get(target := message.target, (0, 0))
                count, size = totals[target] = count + 1, size + message.size
                if not self._has_capacity(target, count, size):
                    return target
        return None

    def _create_overload_error(self, target: str) -> Overloaded:
        return Overloaded(
            f"the inbox of {target} is full: the limits are {self._limits.max_inbox_messages:,} "
            f"messages (inbox_messages) and {self._limits.max_inbox_bytes:,} bytes (inbox_bytes)"
        )

    def _has_capacity(self, target: str, count: int, size: int) -> bool:
        stored = self._conflicts.inbox_sizes.get(target, (0, 0))
        delta = self.inbox_deltas.get(target, (0, 0))
        return (
            stored[0] + delta[0] + count <= self._limits.max_inbox_messages
            and stored[1] + delta[1] + size <= self._limits.max_inbox_bytes
        ) or target.startswith(RESERVED_PREFIX)

    def _add_outgoing(self, message: StoredMessage) -> None:
        if not message.row_id:
            message.sent_at = self._now
        if key := message.idempotency_key:
            expires_at = int(self._now + IDEMPOTENCY_SECONDS)
            self._results.add(KeyedResult(key, _ENQUEUED, message.fingerprint, None, expires_at))
        if message.target:
            self._add_to_inbox(message)
        else:
            self._add_event(message)

    def _add_event(self, event: StoredMessage) -> None:
        self._depends_on_registry = True
        topic_type = get_address_type(event.topic or "")
        subscribers = sorted(self._registry.subscriptions.match(topic_type))
        expires_at = self._get_event_expiry(bool(subscribers))
        pending_types = []
        if self._has_catch_up:
            catching_up = self._registry.catching_up.match(topic_type)
            pending_types = [name for name in subscribers if name in catching_up]
            subscribers = [name for name in subscribers if name not in catching_up]
        self.events.append(event)
        self._rows[sql.SAVE_EVENTS].append(
            (
                event.id,
                topic_type,
                encode_metadata(event),
                event.sent_at,
                event.size,
                event.body,
                encode_event_types(subscribers, pending_types),
                expires_at,
            )
        )
        for copy in self._registry.create_event_copies(event, subscribers):
            self._add_to_inbox(copy)

    def _add_to_inbox(self, message: StoredMessage) -> None:
        if message.topic is not None and not self._has_capacity(message.target, 1, message.size):
            self._add_dead_letter(message, "its inbox was full")
            return
        self._resize_inbox(message.target, 1, message.size)
        self.targets[message.target] = None
        self._rows[sql.SAVE_MESSAGES].append((*_get_columns(message), None, None))

    def _add_dead_letter(self, message: StoredMessage, reason: str) -> None:
        self._rows[sql.SAVE_DEAD_LETTERS].append((*_get_columns(message), reason, self._now))

    def _resize_inbox(self, target: str, count: int, size: int) -> None:
        delta = self.inbox_deltas.setdefault(target, [0, 0])
        delta[0] += count
        delta[1] += size

    def _get_event_expiry(self, has_subscribers: bool) -> float:
        seconds = (
            2 * RECENT_EVENT_SECONDS if has_subscribers else self._limits.event_retention_seconds
        )
        return self._now + seconds


def _get_columns(message: StoredMessage) -> Row:
    """Returns the columns that the tables `messages` and `dead_letters` share."""
    is_shared = message.shares_event_body and message.size > MAX_INLINE_BODY_BYTES
    body, metadata = None if is_shared else message.body, encode_metadata(message)
    return message.target.encode(), message.id, metadata, message.sent_at, message.size, body
