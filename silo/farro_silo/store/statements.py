"""The statements of a commit. `COMMIT` lists them in the order in which they run.

If a checked statement changes fewer rows than it was given, the whole commit is rolled back.
"""

from farro_silo.store.call_results import SUCCEEDED
from farro_silo.store.crashes import DELETE_TURN_MARKERS, SAVE_TURN_MARKERS
from farro_silo.store.database import Statement
from farro_silo.store.unconfirmed import (
    DEAD_LETTER_UNCONFIRMED,
    DELETE_UNCONFIRMED,
    SAVE_UNCONFIRMED,
)

CHECK_FENCE = Statement(
    "id text, batch int",
    """UPDATE fences SET batch = r.batch FROM r
    WHERE fences.id = r.id AND fenced = 0 AND fences.batch = r.batch - 1""",
    is_checked=True,
)
# A commit that only publishes rewrites the same version. That locks the row, so a concurrent change
# to the registry waits for the commit.
CHECK_REGISTRY_VERSION = Statement(
    "expected int, version int",
    "UPDATE counters SET value = r.version FROM r WHERE name = 'registry' AND value = r.expected",
    is_checked=True,
)
SAVE_REGISTRY_ENTRIES = Statement(
    "key text, version int, body blob",
    """INSERT INTO registry SELECT * FROM r WHERE true
    ON CONFLICT (key) DO UPDATE SET version = excluded.version, body = excluded.body""",
)
CREATE_STATES = Statement(
    "agent blob, body blob, migrations text",
    """INSERT INTO states SELECT agent, 1, body, migrations FROM r WHERE true
    ON CONFLICT (agent) DO NOTHING""",
    is_checked=True,
)
UPDATE_STATES = Statement(
    "agent blob, version int, body blob, migrations text",
    """UPDATE states SET version = r.version + 1, body = r.body, migrations = r.migrations FROM r
    WHERE states.agent = r.agent AND states.version = r.version""",
    is_checked=True,
)
DELETE_STATES = Statement(
    "agent blob, version int",
    "DELETE FROM states WHERE (agent, version) IN (SELECT agent, version FROM r)",
    is_checked=True,
)
DELETE_JOURNAL_ENTRIES, DELETE_JOURNALS = (
    Statement(
        "first blob, last blob",
        f"""DELETE FROM {table} WHERE {{physical_id}} {{in_subquery}}(
            SELECT t.{{physical_id}} FROM r
            JOIN {table} t ON t.journal BETWEEN r.first AND r.last))""",
        is_unbounded=True,
    )
    for table in ("journal_entries", "journals")
)
APPEND_JOURNAL_ENTRIES = Statement(
    "journal blob, relative_position int, body blob",
    """INSERT INTO journal_entries SELECT journal,
        relative_position
            + coalesce((SELECT length FROM journals j WHERE j.journal = r.journal), 0),
        body
    FROM r""",
)
UPDATE_JOURNAL_LENGTHS = Statement(
    "journal blob, agent blob, length int",
    """INSERT INTO journals SELECT * FROM r WHERE true
    ON CONFLICT (journal) DO UPDATE SET length = journals.length + excluded.length""",
)
SAVE_SEQUENCED_RESULTS = Statement(
    "expires_at int, sender text, min_sequence int, max_sequence int, body blob",
    "INSERT INTO sequenced_results SELECT * FROM r",
)
# The condition is that of `CallResult.can_overwrite`.
SAVE_KEYED_RESULTS = Statement(
    "key text, checkpoint_count int, status int, body blob, fingerprint blob, scope blob, "
    "expires_at int",
    f"""INSERT INTO keyed_results AS t SELECT * FROM r WHERE true
    ON CONFLICT (key) DO UPDATE SET checkpoint_count = excluded.checkpoint_count,
        status = excluded.status, body = excluded.body, scope = excluded.scope,
        expires_at = excluded.expires_at
    WHERE t.status < {SUCCEEDED}
        AND (t.checkpoint_count, t.status) < (excluded.checkpoint_count, excluded.status)""",
    is_checked=True,
)
SAVE_SENDER_SEQUENCES = Statement(
    "sender text, agent blob, sequence int, expires_at int",
    """INSERT INTO sender_sequences AS t SELECT * FROM r WHERE true
    ON CONFLICT (sender, agent) DO UPDATE SET
        sequence = CASE WHEN t.sequence > excluded.sequence THEN t.sequence
            ELSE excluded.sequence END,
        expires_at = CASE WHEN t.expires_at > excluded.expires_at THEN t.expires_at
            ELSE excluded.expires_at END""",
)
APPEND_STEP_LOGS = Statement(
    "log_id text, scope blob, expires_at int, body blob",
    "INSERT INTO step_logs (log_id, scope, expires_at, body) SELECT * FROM r",
)
DELETE_SCOPE_RESULTS, DELETE_SCOPE_LOGS = (
    Statement("scope blob", f"DELETE FROM {table} WHERE scope IN (SELECT scope FROM r)")
    for table in ("keyed_results", "step_logs")
)
SAVE_RUNS = Statement(
    "id text, agent blob, state text, created_at real, expires_at real, body blob",
    """INSERT INTO runs SELECT * FROM r WHERE true ON CONFLICT (id) DO UPDATE
    SET state = excluded.state, expires_at = excluded.expires_at, body = excluded.body""",
)
EXPIRE_UNFINISHED_RUNS = Statement(
    "agent blob",
    "UPDATE runs SET expires_at = 0 WHERE agent IN (SELECT agent FROM r) AND expires_at IS NULL",
)
DELETE_RUNS = Statement(
    "id text", "DELETE FROM runs WHERE id IN (SELECT id FROM r)", is_unbounded=True
)
UPDATE_MESSAGES = Statement(
    "row_id int, metadata blob, reminder blob, due_at real",
    """UPDATE messages
    SET metadata = r.metadata, reminder = r.reminder, due_at = r.due_at, is_partial = NULL
    FROM r WHERE messages.row_id = r.row_id""",
    is_checked=True,
)
MARK_MESSAGES_PARTIAL = Statement(
    "row_id int", "UPDATE messages SET is_partial = 1 WHERE row_id IN (SELECT row_id FROM r)"
)
DELETE_MESSAGES = Statement(
    "row_id int",
    "DELETE FROM messages WHERE row_id IN (SELECT row_id FROM r)",
    is_checked=True,
)
DELETE_ALL_REMINDERS = Statement(
    "target blob",
    "DELETE FROM messages WHERE target IN (SELECT target FROM r) AND reminder IS NOT NULL",
    is_unbounded=True,
)
DELETE_REMINDERS = Statement(
    "target blob, reminder blob",
    """DELETE FROM messages WHERE row_id IN (
        SELECT row_id FROM r JOIN messages m ON m.target = r.target AND m.reminder = r.reminder)""",
)
SAVE_EVENTS = Statement(
    "id text, topic_type text, metadata blob, sent_at real, size int, body blob, "
    "delivered_types text, expires_at real",
    """INSERT INTO events
        (id, topic_type, metadata, sent_at, size, body, delivered_types, expires_at)
    SELECT * FROM r""",
)
UPDATE_EVENTS = Statement(
    "row_id int, delivered_types text, expires_at real",
    """UPDATE events SET delivered_types = r.delivered_types, expires_at = r.expires_at FROM r
    WHERE events.row_id = r.row_id""",
    is_checked=True,
)
SAVE_MESSAGES = Statement(
    "target blob, id text, metadata blob, sent_at real, size int, body blob, reminder blob, "
    "due_at real",
    """INSERT INTO messages (target, id, metadata, sent_at, size, body, reminder, due_at)
    SELECT * FROM r""",
)
UPDATE_INBOX_SIZES = Statement(
    "target blob, type text, message_count int, byte_count int, max_messages int, max_bytes int",
    """INSERT INTO inboxes SELECT * FROM r WHERE true
    ON CONFLICT (target) DO UPDATE
    SET message_count = inboxes.message_count + excluded.message_count,
        byte_count = inboxes.byte_count + excluded.byte_count
    WHERE (excluded.message_count <= 0
            OR inboxes.message_count + excluded.message_count <= excluded.max_messages)
        AND (excluded.byte_count <= 0
            OR inboxes.byte_count + excluded.byte_count <= excluded.max_bytes)""",
    is_checked=True,
)
DELETE_EMPTY_INBOXES = Statement(
    "target blob",
    "DELETE FROM inboxes WHERE target IN (SELECT target FROM r) AND message_count = 0",
)
SAVE_DEAD_LETTERS = Statement(
    "target blob, id text, metadata blob, sent_at real, size int, body blob, reason text, "
    "dead_lettered_at real",
    """INSERT INTO dead_letters
        (target, id, metadata, sent_at, size, body, reason, dead_lettered_at)
    SELECT target, id, metadata, sent_at, size,
        coalesce(body, (SELECT body FROM events WHERE events.id = r.id)), reason, dead_lettered_at
    FROM r""",
    is_unbounded=True,
)
DELETE_DEAD_LETTERS = Statement(
    "row_id int",
    "DELETE FROM dead_letters WHERE row_id IN (SELECT row_id FROM r)",
    is_checked=True,
)
INCREMENT_COUNTERS = Statement(
    "name text, amount int",
    "UPDATE counters SET value = value + r.amount FROM r WHERE counters.name = r.name",
)

COMMIT = (
    CHECK_FENCE,
    CHECK_REGISTRY_VERSION,
    SAVE_REGISTRY_ENTRIES,
    CREATE_STATES,
    UPDATE_STATES,
    DELETE_STATES,
    DELETE_JOURNAL_ENTRIES,
    DELETE_JOURNALS,
    APPEND_JOURNAL_ENTRIES,
    UPDATE_JOURNAL_LENGTHS,
    SAVE_SEQUENCED_RESULTS,
    SAVE_KEYED_RESULTS,
    SAVE_SENDER_SEQUENCES,
    SAVE_TURN_MARKERS,
    DELETE_TURN_MARKERS,
    APPEND_STEP_LOGS,
    DELETE_SCOPE_RESULTS,
    DELETE_SCOPE_LOGS,
    SAVE_RUNS,
    EXPIRE_UNFINISHED_RUNS,
    DELETE_RUNS,
    UPDATE_MESSAGES,
    MARK_MESSAGES_PARTIAL,
    DELETE_MESSAGES,
    DELETE_ALL_REMINDERS,
    DELETE_REMINDERS,
    SAVE_EVENTS,
    UPDATE_EVENTS,
    SAVE_MESSAGES,
    UPDATE_INBOX_SIZES,
    DELETE_EMPTY_INBOXES,
    SAVE_DEAD_LETTERS,
    DELETE_DEAD_LETTERS,
    SAVE_UNCONFIRMED,
    DEAD_LETTER_UNCONFIRMED,
    DELETE_UNCONFIRMED,
    INCREMENT_COUNTERS,
)
