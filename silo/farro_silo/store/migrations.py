"""Upgrades a store that an earlier release wrote, in one transaction."""

import logging

from farro.errors import ConfigurationError
from farro.limits import IDEMPOTENCY_SECONDS
from farro_silo.store import schema
from farro_silo.store.call_results import CHECKPOINTED, PARTIAL, SUCCEEDED
from farro_silo.store.conversation_migration import convert_conversations
from farro_silo.store.database import Database

# Format 1 didn't record which message a nested call's result belongs to, so such a result expires
# after a fixed time.
_NESTED_RESULT_SECONDS = 30 * 24 * 3600

# For each table, by its name in format 2, the columns that format 2 renames.
_RENAMED_COLUMNS = {
    "journal_entries": {"number": "position"},
    "messages": {"number": "row_id", "head": "metadata", "due": "due_at"},
    "inboxes": {
        "letters": "message_count",
        "bytes": "byte_count",
        "most_letters": "max_messages",
        "most_bytes": "max_bytes",
    },
    "events": {
        "number": "row_id",
        "head": "metadata",
        "reached": "delivered_types",
        "keep_until": "expires_at",
    },
    "dead_letters": {"number": "row_id", "head": "metadata", "died_at": "dead_lettered_at"},
}
# SQLite can't rename an index, so these are dropped, and created again under their new names.
_RENAMED_INDEXES = ("letters_by_target", "letters_by_age", "held_events", "events_by_age")

log = logging.getLogger("farro.store")


async def upgrade_store(database: Database) -> None:
    """Upgrades a store from format 1, unless another process has already done so.

    Raises `ConfigurationError`, and changes nothing, while a silo of the earlier release is alive.
    """
    async with database.change_schema() as execute:
        if (await execute("SELECT value FROM meta WHERE name = 'format'"))[0][0] != "1":
            return
        # The rename blocks an old silo's registration now, and its commits after this transaction.
        await execute("ALTER TABLE incarnations RENAME TO fences")
        for incarnation, address in await execute("SELECT id, address FROM fences"):
            if await database.is_alive(incarnation):
                raise ConfigurationError(
                    f"the store {database.location} has format 1, and the silo at {address} is "
                    "still using it; stop every silo of the earlier release, and then this one "
                    f"upgrades the store to format {schema.FORMAT}"
                )
        [(now,)] = await execute(database.current_time_sql)
        for statement in _list_statements_for_format_2(now):
            await execute(statement)
        await convert_conversations(execute, float(now))
    log.info("upgraded the store %s from format 1 to format %d", database.location, schema.FORMAT)


def _list_statements_for_format_2(now: float) -> list[str]:
    new_tables = (
        "sequenced_results",
        "keyed_results",
        "sender_sequences",
        "turn_markers",
        "step_logs",
        "runs",
        "unconfirmed_messages",
    )
    # In `receipts`, a `step` above 0 counted a call's commits. Any other value marked a nested call
    # that changed nothing. Such a call keeps its reply if it has one. Otherwise it becomes PARTIAL,
    # because it must not run after the calls that followed it.
    has_reply = "reply IS NOT NULL AND substr(reply, 1, 1) <> CAST('!' AS {blob})"
    convert_results = f"""INSERT INTO keyed_results SELECT
        id,
        CASE WHEN step <= 0 THEN -step WHEN reply IS NULL THEN step ELSE step - 1 END,
        CASE WHEN {has_reply} THEN {SUCCEEDED} WHEN step > 0 THEN {CHECKPOINTED} ELSE {PARTIAL} END,
        CASE WHEN {has_reply} THEN reply END,
        NULL,
        NULL,
        CASE WHEN id LIKE '%-%' THEN {int(now) + _NESTED_RESULT_SECONDS}
            ELSE CAST(written AS BIGINT) + {int(IDEMPOTENCY_SECONDS)} END
        FROM receipts WHERE slot = 0"""
    return [
        *map(schema.format_create_table, new_tables),
        convert_results,
        # The other results answer only retries by clients and silos of the earlier protocol.
        "DROP TABLE receipts",
        "DROP TABLE replies",
        "ALTER TABLE states ADD COLUMN migrations TEXT",
        "ALTER TABLE messages ADD COLUMN is_partial BIGINT",
        *_list_rename_statements(),
        *schema.list_create_indexes(),
        schema.CREATE_DROP_COUNTERS,
        "UPDATE meta SET value = '2' WHERE name = 'format'",
    ]


def _list_rename_statements() -> list[str]:
    return [
        *(f"DROP INDEX {index}" for index in _RENAMED_INDEXES),
        "ALTER TABLE entries RENAME TO journal_entries",
        *(
            f"ALTER TABLE {table} RENAME COLUMN {old_name} TO {new_name}"
            for table, columns in _RENAMED_COLUMNS.items()
            for old_name, new_name in columns.items()
        ),
        "UPDATE counters SET name = 'results_deleted_until' WHERE name = 'swept'",
        "UPDATE counters SET name = 'silo_start_count' WHERE name = 'starts'",
        """UPDATE registry SET key = 'backfill/' || substr(key, length('catching-up/') + 1)
        WHERE key LIKE 'catching-up/%'""",
    ]
