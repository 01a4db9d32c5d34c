"""Reads stored messages: inboxes, reminders, events and dead letters."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

import msgspec

from farro.agent import RUN_REMINDER
from farro.stored_message import StoredEvent, StoredMessage
from farro.subscriptions import Subscription
from farro.system_messages import Backlog
from farro_silo.store.database import Row, Statement
from farro_silo.store.retrying_reader import RetryingReader
from farro_silo.store.schema import DROPPED_MARKER, IS_UNDELIVERED_EVENT, PENDING_PREFIX

MAX_INLINE_BODY_BYTES = 4096
"""A larger body is omitted from list queries, and is stored once for all an event's subscribers."""


class DeadLetterRecord(msgspec.Struct):
    """A row of `dead_letters`. Its `message.row_id` is the dead letter's public number."""

    message: StoredMessage
    reason: str
    dead_lettered_at: float


class _Metadata(msgspec.Struct, array_like=True, gc=False):
    """The `metadata` column: the fields of a stored message that no query filters on."""

    name: str
    sender: str | None
    topic: str | None
    period: float | None
    attempt_count: int
    checkpoint_count: int
    headers: dict[str, str] | None
    generation: int = 0
    compression_savings: int = 0


_encode_json = msgspec.json.Encoder().encode
_decode_metadata = msgspec.json.Decoder(_Metadata).decode

# The columns that the tables `messages`, `events` and `dead_letters` have in common.
_COMMON_COLUMNS = f"""m.row_id, m.id, m.metadata, m.sent_at, m.size,
    CASE WHEN m.size <= {MAX_INLINE_BODY_BYTES} THEN m.body END"""
_MESSAGE_COLUMNS = f"{_COMMON_COLUMNS}, m.target, m.reminder, m.due_at, m.is_partial"
_IS_RETAINED_EVENT = f"{IS_UNDELIVERED_EVENT} AND delivered_types = ''"

# In a statement, the table `r` holds the rows that are passed to it.
_LIST_INBOX_PAGES = Statement(
    "target blob, due_by real, max_rows int",
    f"""SELECT {_MESSAGE_COLUMNS} FROM r JOIN messages m ON m.row_id {{in_subquery}}(
        SELECT row_id FROM messages WHERE target = r.target AND reminder IS NULL
        AND coalesce(due_at, 0) <= r.due_by ORDER BY row_id
        LIMIT (SELECT max(max_rows) FROM r)))""",
)
_GET_MESSAGE = Statement(
    "row_id int",
    """SELECT m.row_id, m.id, m.metadata, m.sent_at, m.size,
        coalesce(m.body, (SELECT body FROM events WHERE id = m.id)), m.target, m.reminder,
        m.due_at, m.is_partial
    FROM r JOIN messages m ON m.row_id = r.row_id""",
)
_GET_INBOX_SIZES = Statement(
    "target blob",
    "SELECT i.target, message_count, byte_count FROM r JOIN inboxes i ON i.target = r.target",
)
_FIND_ROW_IDS = {
    table: Statement("row_id int", f"SELECT t.row_id FROM r JOIN {table} t ON t.row_id = r.row_id")
    for table in ("messages", "events", "dead_letters")
}


def encode_metadata(message: StoredMessage) -> bytes:
    """Returns the `metadata` column of `message`, in the field order of `_Metadata`."""
    return _encode_json(
        (
            message.name,
            message.sender,
            message.topic,
            message.period,
            message.attempt_count,
            message.checkpoint_count,
            message.headers,
            message.generation,
            message.compression_savings,
        )
    )


def encode_event_types(delivered_types: list[str], pending_types: list[str]) -> str:
    """Returns the `delivered_types` column of an event."""
    if not pending_types:
        return " ".join(delivered_types)
    return " ".join([*(PENDING_PREFIX + name for name in pending_types), *delivered_types])


def _decode_event(row: Row) -> StoredEvent:
    event = StoredEvent(_decode_common_columns(row), [])
    for name in row[6].split():
        if name == DROPPED_MARKER:
            event.is_dropped = True
        elif name.startswith(PENDING_PREFIX):
            event.pending_types.append(name.removeprefix(PENDING_PREFIX))
        else:
            event.delivered_types.append(name)
    return event


def _decode_common_columns(
    row: Row, target: bytes = b"", reminder: bytes | None = None
) -> StoredMessage:
    metadata = _decode_metadata(row[2])
    return StoredMessage(
        row[1],
        target.decode(),
        metadata.name,
        row[5] or b"",
        metadata.sender,
        metadata.topic,
        sent_at=row[3],
        size=row[4],
        reminder=None if reminder is None else reminder.decode(),
        period=metadata.period,
        attempt_count=metadata.attempt_count,
        checkpoint_count=metadata.checkpoint_count,
        row_id=row[0],
        headers=metadata.headers,
        generation=metadata.generation,
        compression_savings=metadata.compression_savings,
    )


def _decode_message(row: Row) -> StoredMessage:
    message = _decode_common_columns(row, row[6], row[7])
    message.due_at, message.is_partial = row[8], bool(row[9])
    return message


def get_key_range(target: str | None) -> tuple[bytes, bytes]:
    """Returns the half-open range of the stored agent ids that `target` selects.

    `target` is an agent id, an agent type, or None for every agent.
    """
    if target is None:
        return b"", b"\xff"
    if "/" in target:
        return target.encode(), target.encode() + b"\0"
    return f"{target}/".encode(), f"{target}0".encode()


class Messages:
    """Queries on stored messages, events and dead letters.

    A ``list_`` method returns an empty body in place of one above `MAX_INLINE_BODY_BYTES`, which
    the matching ``get_`` method reads.
    """

    def __init__(self, reader: RetryingReader) -> None:
        self._reader = reader

    async def list_inbox_pages(
        self, due_by: Mapping[str, float], limit: int
    ) -> list[StoredMessage]:
        """Returns the first `limit` due messages of each inbox, in row id order.

        `due_by` maps each agent to the latest due time to include.
        """
        inputs = [(target.encode(), until, limit) for target, until in due_by.items()]
        rows = await self._reader.fetch_for_rows(_LIST_INBOX_PAGES, inputs)
        return [_decode_message(row) for row in sorted(rows, key=itemgetter(0))]

    async def list_inbox(self, agent: str, after: int, limit: int) -> list[StoredMessage]:
        """Returns the messages in the inbox of `agent` with ``row_id > after``, in row id order."""
        sql = f"""SELECT {_MESSAGE_COLUMNS} FROM messages m
            WHERE target = $1 AND reminder IS NULL AND row_id > $2 ORDER BY row_id LIMIT $3"""
        rows = await self._reader.fetch(sql, agent.encode(), after, limit)
        return [_decode_message(row) for row in rows]

    async def list_due_row_ids(
        self, agent: str, until: int, due_by: float, limit: int
    ) -> list[int]:
        """Returns the ids of the due messages in the inbox of `agent` with ``row_id <= until``."""
        sql = """SELECT row_id FROM messages WHERE target = $1 AND reminder IS NULL
            AND row_id <= $2 AND coalesce(due_at, 0) <= $3 ORDER BY row_id LIMIT $4"""
        rows = await self._reader.fetch(sql, agent.encode(), until, due_by, limit)
        return [row[0] for row in rows]

    async def get_message(self, row_id: int) -> StoredMessage | None:
        row = await self._reader.lookup(_GET_MESSAGE, row_id)
        return None if row is None else _decode_message(row)

    async def get_message_body(self, row_id: int) -> bytes | None:
        message = await self.get_message(row_id)
        return message.body if message else None

    async def list_due_messages(
        self,
        after: tuple[float, int],
        until: float,
        limit: int,
        *,
        agent_type: str | None = None,
        excluded_types: Sequence[str] = (),
    ) -> list[StoredMessage]:
        """Returns the reminders and retries that are due by `until`.

        They are ordered by ``(due_at, row_id)``, and `after` is an exclusive bound on that pair.
        Only those of `agent_type` are returned if it is given, and none of `excluded_types`.
        """
        parameters: list[object] = [*after, until, limit]
        cases = []
        for name in (*excluded_types, agent_type):
            parameters += get_key_range(name)
            in_range = f"target >= ${len(parameters) - 1} AND target < ${len(parameters)}"
            cases.append(f"WHEN {in_range} THEN {int(name == agent_type)}")
        sql = f"""SELECT {_MESSAGE_COLUMNS} FROM messages m
            WHERE (due_at, row_id) > ($1, $2) AND due_at <= $3 AND CASE {" ".join(cases)} END <> 0
            ORDER BY due_at, row_id LIMIT $4"""
        # A filter on the type may skip any number of rows.
        fetch = self._reader.fetch_slow if agent_type or excluded_types else self._reader.fetch
        return [_decode_message(row) for row in await fetch(sql, *parameters)]

    async def list_reminders(self, agent: str) -> list[StoredMessage]:
        sql = f"""SELECT {_MESSAGE_COLUMNS} FROM messages m
            WHERE target = $1 AND reminder IS NOT NULL"""
        return [_decode_message(row) for row in await self._reader.fetch(sql, agent.encode())]

    async def list_older_than(self, sent_at: float, limit: int) -> list[StoredMessage]:
        """Returns the inbox messages that were sent before `sent_at`, oldest first."""
        sql = f"""SELECT {_MESSAGE_COLUMNS} FROM messages m WHERE reminder IS NULL AND sent_at < $1
            ORDER BY sent_at, row_id LIMIT $2"""
        return [_decode_message(row) for row in await self._reader.fetch(sql, sent_at, limit)]

    async def list_for_type(self, agent_type: str, limit: int) -> list[StoredMessage]:
        """Returns the inbox messages of `agent_type`, or else its reminders other than runs'."""
        start, end = get_key_range(agent_type)
        for null_test, order in (("NULL", "row_id"), ("NOT NULL", "reminder")):
            sql = f"""SELECT {_MESSAGE_COLUMNS} FROM messages m WHERE target >= $1 AND target < $2
                AND reminder IS {null_test} AND (reminder IS NULL OR reminder <> $4)
                ORDER BY target, {order} LIMIT $3"""
            if rows := await self._reader.fetch(sql, start, end, limit, RUN_REMINDER.encode()):
                return [_decode_message(row) for row in rows]
        return []

    async def list_inboxes(self, after: str, limit: int) -> list[str]:
        """Returns the ids of the agents whose inboxes are not empty, in order."""
        sql = "SELECT target FROM inboxes WHERE target > $1 ORDER BY target LIMIT $2"
        return [row[0].decode() for row in await self._reader.fetch(sql, after.encode(), limit)]

    async def get_inbox_sizes(self, targets: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Returns the message count and byte count of each non-empty inbox among `targets`."""
        inputs = [(target.encode(),) for target in targets]
        rows = await self._reader.fetch_for_rows(_GET_INBOX_SIZES, inputs)
        return {row[0].decode(): (row[1], row[2]) for row in rows}

    async def find_missing_ids(self, table: str, row_ids: Sequence[int]) -> set[int]:
        """Returns the `row_ids` that have no row in `table`."""
        inputs = [(row_id,) for row_id in row_ids]
        rows = await self._reader.fetch_for_rows(_FIND_ROW_IDS[table], inputs)
        return set(row_ids) - {row[0] for row in rows}

    async def list_recent_events(
        self, topic_type: str, since: float, after: int, limit: int
    ) -> list[StoredMessage]:
        """Returns the events with ``sent_at >= since`` and ``row_id > after``, in row id order."""
        sql = f"""SELECT {_COMMON_COLUMNS} FROM events m WHERE topic_type = $1 AND row_id > $2
            AND sent_at >= $3 ORDER BY row_id LIMIT $4"""
        rows = await self._reader.fetch_slow(sql, topic_type, after, since, limit)
        return [_decode_common_columns(row) for row in rows]

    async def list_backfill_events(
        self, subscription: Subscription, since: float | None, after: int, limit: int
    ) -> list[StoredEvent]:
        """Returns the events with ``row_id > after`` that a new `subscription` should receive.

        These are the retained events, the pending events, and those with ``sent_at >= since``.
        """
        matches_topic = (
            "substr(topic_type, 1, length($1)) = $1" if subscription.prefix else "topic_type = $1"
        )
        is_eligible = IS_UNDELIVERED_EVENT
        parameters: list[object] = [subscription.topic_type, after, limit]
        if since is not None:
            is_eligible = f"({is_eligible} OR sent_at >= $4)"
            parameters.append(since)
        is_slow = subscription.prefix or since is not None
        fetch = self._reader.fetch_slow if is_slow else self._reader.fetch
        sql = f"""SELECT {_COMMON_COLUMNS}, delivered_types FROM events m
            WHERE {matches_topic} AND row_id > $2 AND {is_eligible} ORDER BY row_id LIMIT $3"""
        rows = await fetch(sql, *parameters)
        return [_decode_event(row) for row in rows]

    async def get_last_event_id(self) -> int:
        return await self._get_last_row_id("events")

    async def list_expired_event_ids(self, now: float, limit: int) -> list[int]:
        """Returns the row ids of the retained events that expired before `now`."""
        sql = """SELECT row_id FROM events WHERE expires_at < $1 AND delivered_types = ''
            ORDER BY expires_at LIMIT $2"""
        return [row[0] for row in await self._reader.fetch_slow(sql, now, limit)]

    async def list_excess_event_ids(self, max_count: int, max_bytes: int) -> list[int]:
        """Returns the retained events over the limits: the oldest of the largest topic types."""
        source = f"events WHERE {_IS_RETAINED_EVENT}"
        return await self._list_excess_ids(source, "topic_type", max_count, max_bytes)

    async def list_excess_dead_letter_ids(self, max_count: int, max_bytes: int) -> list[int]:
        """Returns the dead letters over the limits: the oldest of the agents that have the most."""
        return await self._list_excess_ids("dead_letters", "target", max_count, max_bytes)

    async def get_event_body(self, row_id: int) -> bytes:
        return await self._get_body("events", row_id)

    async def list_dead_letters(
        self, target: str | None, after: int, limit: int
    ) -> list[DeadLetterRecord]:
        """Returns the dead letters with ``row_id > after``. `target` is as in `get_key_range`."""
        start, end = get_key_range(target)
        sql = f"""SELECT {_COMMON_COLUMNS}, target, reason, dead_lettered_at FROM dead_letters m
            WHERE row_id > $1 AND target >= $2 AND target < $3 ORDER BY row_id LIMIT $4"""
        return [
            DeadLetterRecord(_decode_common_columns(row, row[6]), row[7], row[8])
            for row in await self._reader.fetch_slow(sql, after, start, end, limit)
        ]

    async def get_last_dead_letter_id(self) -> int:
        return await self._get_last_row_id("dead_letters")

    async def get_dead_letter_body(self, row_id: int) -> bytes:
        return await self._get_body("dead_letters", row_id)

    async def count_backlog(self) -> Backlog:
        counts_by_type = await self._reader.fetch_slow(
            "SELECT type, sum(message_count) FROM inboxes GROUP BY type"
        )
        [counts] = await self._reader.fetch_slow(
            f"""SELECT (SELECT count(*) FROM events WHERE {_IS_RETAINED_EVENT}),
            (SELECT count(*) FROM dead_letters),
            (SELECT value FROM counters WHERE name = 'dropped_events'),
            (SELECT value FROM counters WHERE name = 'dropped_dead_letters')"""
        )
        return Backlog({row[0]: int(row[1]) for row in counts_by_type}, *counts)

    async def _get_last_row_id(self, table: str) -> int:
        # With stale statistics, PostgreSQL computes max(row_id) from the whole index.
        sql = f"SELECT row_id FROM {table} WHERE row_id > 0 ORDER BY row_id DESC LIMIT 1"
        rows = await self._reader.fetch(sql)
        return int(rows[0][0]) if rows else 0

    async def _list_excess_ids(
        self, source: str, group_column: str, max_count: int, max_bytes: int
    ) -> list[int]:
        """Returns the ids, in order, of the rows to remove so that `source` is within the limits.

        Each group keeps its newest rows up to an equal share, so a large group evicts no small one.
        """
        [(row_count, byte_count)] = await self._reader.fetch_slow(
            f"SELECT count(*), coalesce(sum(size), 0) FROM {source}"
        )
        row_ids: set[int] = set()
        for weight, total, limit in (("1", row_count, max_count), ("size", byte_count, max_bytes)):
            if total > limit:
                sql = f"""SELECT row_id FROM (
                    SELECT row_id, sum(weight) OVER (ORDER BY group_total, row_id DESC) AS total
                    FROM (
                        SELECT row_id, {weight} AS weight, sum({weight}) OVER (
                            PARTITION BY {group_column} ORDER BY row_id DESC) AS group_total
                        FROM {source}
                    ) AS grouped
                ) AS ranked WHERE total > CAST($1 AS BIGINT)"""
                row_ids.update(row[0] for row in await self._reader.fetch_slow(sql, int(limit)))
        return sorted(row_ids)

    async def _get_body(self, table: str, row_id: int) -> bytes:
        rows = await self._reader.fetch(f"SELECT body FROM {table} WHERE row_id = $1", row_id)
        return rows[0][0] if rows else b""
