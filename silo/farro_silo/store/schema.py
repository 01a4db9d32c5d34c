"""The store's tables and indexes. Agent ids are UTF-8 blobs, as a key may contain any character."""

FORMAT = 2

RUN_SCOPE_PREFIX = "run:"
"""With a run's id, names the scope of its step logs and of its nested calls' results."""

PENDING_PREFIX = "?"
DROPPED_MARKER = "!"
IS_UNDELIVERED_EVENT = f"substr(delivered_types, 1, 1) IN ('', '{PENDING_PREFIX}')"
"""Selects retained and pending events. A query must repeat this text to use their index."""

TABLES = {
    "meta": "name TEXT PRIMARY KEY, value TEXT NOT NULL",
    "counters": "name TEXT PRIMARY KEY, value BIGINT NOT NULL",
    "fences": """
        id TEXT PRIMARY KEY, cluster TEXT NOT NULL, address TEXT NOT NULL,
        fenced BIGINT NOT NULL, batch BIGINT NOT NULL""",
    "states": """
        agent {blob} PRIMARY KEY, version BIGINT NOT NULL, body {blob} NOT NULL,
        migrations TEXT""",
    "journals": "journal {blob} PRIMARY KEY, agent {blob} NOT NULL, length BIGINT NOT NULL",
    "journal_entries": """
        journal {blob} NOT NULL, position BIGINT NOT NULL,
        body {blob} NOT NULL, PRIMARY KEY (journal, position)""",
    # One row holds the results of all of a sender's calls in one commit.
    "sequenced_results": """
        expires_at BIGINT NOT NULL, sender TEXT NOT NULL, min_sequence BIGINT NOT NULL,
        max_sequence BIGINT NOT NULL, body {blob} NOT NULL""",
    "keyed_results": """
        key TEXT PRIMARY KEY, checkpoint_count BIGINT NOT NULL, status BIGINT NOT NULL,
        body {blob}, fingerprint {blob}, scope {blob}, expires_at BIGINT NOT NULL""",
    # A sender's last commit at an agent, while one of its earlier calls may have left no result.
    "sender_sequences": """
        sender TEXT NOT NULL, agent {blob} NOT NULL, sequence BIGINT NOT NULL,
        expires_at BIGINT NOT NULL, PRIMARY KEY (sender, agent)""",
    # The turns that are running again after a crash.
    "turn_markers": """
        key TEXT PRIMARY KEY, crash_count BIGINT NOT NULL, started_at {real} NOT NULL,
        crash_delay {real} NOT NULL, expires_at BIGINT NOT NULL""",
    "step_logs": """
        row_id {serial}, log_id TEXT NOT NULL, scope {blob}, expires_at BIGINT NOT NULL,
        body {blob} NOT NULL""",
    # `expires_at` is NULL until the run has finished.
    "runs": """
        id TEXT PRIMARY KEY, agent {blob} NOT NULL, state TEXT NOT NULL,
        created_at {real} NOT NULL, expires_at {real}, body {blob} NOT NULL""",
    # Tells, subscribers' copies of events, and reminders. A NULL body is stored in `events`.
    "messages": """
        row_id {serial}, target {blob} NOT NULL, id TEXT NOT NULL, metadata {blob} NOT NULL,
        sent_at {real} NOT NULL, size BIGINT NOT NULL, body {blob}, reminder {blob},
        due_at {real}, is_partial BIGINT""",
    "inboxes": """
        target {blob} PRIMARY KEY, type TEXT NOT NULL, message_count BIGINT NOT NULL,
        byte_count BIGINT NOT NULL, max_messages BIGINT NOT NULL, max_bytes BIGINT NOT NULL""",
    # `delivered_types` lists the agent types that the event was delivered to, separated by spaces.
    # It starts with the types that have yet to get it, each with PENDING_PREFIX. While it is empty,
    # the event is retained for a future subscriber. DROPPED_MARKER ends that retention.
    "events": """
        row_id {serial}, id TEXT NOT NULL UNIQUE, topic_type TEXT NOT NULL,
        metadata {blob} NOT NULL, sent_at {real} NOT NULL, size BIGINT NOT NULL,
        body {blob} NOT NULL, delivered_types TEXT NOT NULL, expires_at {real} NOT NULL""",
    "dead_letters": """
        row_id {serial}, target {blob} NOT NULL, id TEXT NOT NULL, metadata {blob} NOT NULL,
        sent_at {real} NOT NULL, size BIGINT NOT NULL, body {blob} NOT NULL,
        reason TEXT NOT NULL, dead_lettered_at {real} NOT NULL""",
    # The messages that were written to a stream of another process, which may yet lose them.
    "unconfirmed_messages": """
        stream TEXT NOT NULL, sequence BIGINT NOT NULL, row_id BIGINT NOT NULL,
        incarnation TEXT NOT NULL, target {blob} NOT NULL, id TEXT NOT NULL,
        metadata {blob} NOT NULL, sent_at {real} NOT NULL, size BIGINT NOT NULL,
        body {blob} NOT NULL, PRIMARY KEY (stream, sequence, row_id)""",
    "registry": "key TEXT PRIMARY KEY, version BIGINT NOT NULL, body {blob}",
}

_INDEXES = [
    "INDEX journals_by_agent ON journals (agent)",
    "INDEX sequenced_results_by_expiry ON sequenced_results (expires_at, sender)",
    "INDEX keyed_results_by_expiry ON keyed_results (expires_at)",
    "INDEX keyed_results_by_scope ON keyed_results (scope) WHERE scope IS NOT NULL",
    "INDEX sender_sequences_by_expiry ON sender_sequences (expires_at)",
    "INDEX turn_markers_by_expiry ON turn_markers (expires_at)",
    "INDEX step_logs_by_id ON step_logs (log_id, row_id)",
    "INDEX step_logs_by_expiry ON step_logs (expires_at)",
    "INDEX step_logs_by_scope ON step_logs (scope, row_id) WHERE scope IS NOT NULL",
    "INDEX unfinished_runs ON runs (agent) WHERE expires_at IS NULL",
    "INDEX runs_by_expiry ON runs (expires_at) WHERE expires_at IS NOT NULL",
    "INDEX runs_by_state ON runs (state, created_at, id)",
    "INDEX dead_letters_by_id ON dead_letters (id)",
    "INDEX messages_by_target ON messages (target, row_id) WHERE reminder IS NULL",
    "INDEX messages_by_age ON messages (sent_at, row_id) WHERE reminder IS NULL",
    "UNIQUE INDEX reminders_by_name ON messages (target, reminder) WHERE reminder IS NOT NULL",
    "INDEX messages_by_due ON messages (due_at, row_id) WHERE due_at IS NOT NULL",
    "INDEX messages_by_event ON messages (id) WHERE body IS NULL",
    "INDEX events_by_topic ON events (topic_type, row_id)",
    f"INDEX undelivered_events ON events (topic_type, row_id) WHERE {IS_UNDELIVERED_EVENT}",
    "INDEX events_by_expiry ON events (expires_at)",
    "INDEX registry_by_version ON registry (version)",
]


CREATE_DROP_COUNTERS = (
    "INSERT INTO counters VALUES ('dropped_events', 0), ('dropped_dead_letters', 0)"
)


def list_columns(table: str) -> list[str]:
    return [part.split()[0] for part in TABLES[table].partition(", PRIMARY KEY")[0].split(",")]


def format_create_table(table: str) -> str:
    return f"CREATE TABLE {table} ({TABLES[table]})"


def list_create_indexes() -> list[str]:
    return [f"CREATE {index.replace('INDEX', 'INDEX IF NOT EXISTS')}" for index in _INDEXES]


def list_creation_statements(identity: str) -> list[str]:
    """Returns the SQL that initializes an empty database as the store `identity`."""
    return [
        *map(format_create_table, TABLES),
        *list_create_indexes(),
        """INSERT INTO counters VALUES
        ('epoch', 0), ('registry', 0), ('results_deleted_until', 0), ('silo_start_count', 0)""",
        CREATE_DROP_COUNTERS,
        f"INSERT INTO meta VALUES ('format', '{FORMAT}'), ('identity', '{identity}')",
    ]
