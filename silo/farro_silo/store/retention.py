"""Deletes the results, step logs and events that no retry or subscriber can still need.

A *scope* is the outermost message of a chain of calls. For a stored message it is
``"<message id> <target>"``, and for a call with an idempotency key it is that key's hash. The
commit that completes the message deletes its scope's rows. The remaining rows are deleted on
expiry: those of other calls, and those that a nested call stored after its scope had closed.
"""

from farro.limits import IDEMPOTENCY_SECONDS
from farro_silo.store.call_results import SUCCEEDED
from farro_silo.store.clock import StoreClock
from farro_silo.store.database import Database
from farro_silo.store.retrying_reader import RetryingReader
from farro_silo.store.schema import IS_UNDELIVERED_EVENT, RUN_SCOPE_PREFIX

# Results are kept this long after they expire, to allow for clock skew.
_GRACE_SECONDS = 60
_BATCH_ROWS = 2000

_IS_EXPIRED = "expires_at <= $1"
_IS_EXPIRED_IDEMPOTENCY_KEY = f"{_IS_EXPIRED} AND scope IS NULL AND fingerprint IS NOT NULL"
_RESULT_CONDITIONS = {
    "sequenced_results": _IS_EXPIRED,
    "sender_sequences": _IS_EXPIRED,
    "keyed_results": f"{_IS_EXPIRED} AND scope IS NULL AND fingerprint IS NULL",
    "step_logs": f"{_IS_EXPIRED} AND scope IS NULL",
}
"""By table, selects the rows whose deletion `CallResults.check_not_expired` has to detect."""
_RAISE_DELETED_UNTIL = (
    "UPDATE counters SET value = $1 WHERE name = 'results_deleted_until' AND value < $1"
)

# The message registry drops and counts an expired retained event before it is deleted here.
_IS_UNUSED_EVENT = f"""expires_at < $1 AND NOT ({IS_UNDELIVERED_EVENT})
    AND NOT EXISTS (SELECT 1 FROM messages m WHERE m.id = events.id AND m.body IS NULL)"""
# A single statement, so that it finds a message that is being dead-lettered or replayed.
_FIND_MESSAGE = """SELECT 1 FROM messages WHERE target = $1 AND reminder IS NULL AND id = $2
    UNION ALL SELECT 1 FROM messages WHERE target = $1 AND reminder IS NOT NULL AND id = $2
    UNION ALL SELECT 1 FROM dead_letters WHERE id = $2 AND target = $1 LIMIT 1"""


class Retention:
    """Decides which scopes are open, and deletes expired rows in short transactions."""

    def __init__(self, database: Database, reader: RetryingReader, clock: StoreClock) -> None:
        self._clock = clock
        self._database = database
        self._reader = reader

    async def is_scope_open(self, scope: str) -> bool:
        """Returns whether the message of `scope` can still run again."""
        if scope.startswith(RUN_SCOPE_PREFIX):
            run_id = scope.removeprefix(RUN_SCOPE_PREFIX)
            return bool(await self._reader.fetch("SELECT 1 FROM runs WHERE id = $1", run_id))
        message_id, _, target = scope.partition(" ")
        if target:
            return bool(await self._reader.fetch_slow(_FIND_MESSAGE, target.encode(), message_id))
        sql = f"SELECT 1 FROM keyed_results WHERE key = $1 AND status = {SUCCEEDED}"
        return not await self._reader.fetch(sql, scope)

    async def delete_expired(self) -> None:
        now = self._clock.get_expiry_time()
        cutoff = int(now) - _GRACE_SECONDS
        for table, condition in _RESULT_CONDITIONS.items():
            await self._delete_results(table, condition, cutoff)
        await self._delete_rows("keyed_results", _IS_EXPIRED_IDEMPOTENCY_KEY, cutoff)
        await self._delete_rows("turn_markers", _IS_EXPIRED, cutoff)
        for table in ("keyed_results", "step_logs"):
            await self._expire_scopes(table, cutoff)
        await self._delete_rows("events", _IS_UNUSED_EVENT, now)

    async def _delete_results(self, table: str, condition: str, cutoff: int) -> None:
        """First raises `results_deleted_until` to the latest expiry among the rows to delete.

        Raising it to `cutoff` would fail every retry until then, after a clock had been ahead.
        """
        sql = f"SELECT expires_at FROM {table} WHERE {condition} ORDER BY expires_at DESC LIMIT 1"
        for (expires_at,) in await self._reader.fetch_slow(sql, cutoff):
            await self._database.execute(_RAISE_DELETED_UNTIL, expires_at)
            await self._delete_rows(table, condition, expires_at)

    async def _expire_scopes(self, table: str, cutoff: int) -> None:
        """Renews the expired rows that a stored message may still need, and deletes the others."""
        find_scopes = f"""SELECT scope FROM {table} WHERE expires_at <= $1 AND scope IS NOT NULL
            ORDER BY expires_at LIMIT {_BATCH_ROWS}"""
        where_expired = "WHERE scope = $1 AND expires_at <= $2"
        renew = f"UPDATE {table} SET expires_at = $2 + {int(IDEMPOTENCY_SECONDS)} {where_expired}"
        delete = f"DELETE FROM {table} {where_expired}"
        for scope in {row[0] for row in await self._reader.fetch(find_scopes, cutoff)}:
            sql = renew if await self._is_scope_needed(scope.decode()) else delete
            await self._database.execute(sql, scope, cutoff)

    async def _is_scope_needed(self, scope: str) -> bool:
        if " " in scope or scope.startswith(RUN_SCOPE_PREFIX):
            return await self.is_scope_open(scope)
        # A keyed call that failed leaves this row in the scope of the turn that made it.
        sql = "SELECT 1 FROM step_logs WHERE log_id = $1 LIMIT 1"
        return bool(await self._reader.fetch(sql, scope))

    async def _delete_rows(self, table: str, condition: str, cutoff: float) -> None:
        # The condition appears twice, as a row may change while the delete waits for its lock.
        sql = f"""DELETE FROM {table} WHERE {{physical_id}} {{in_subquery}}(
            SELECT {{physical_id}} FROM {table} WHERE {condition} ORDER BY expires_at
            LIMIT {_BATCH_ROWS}
        )) AND ({condition}) IS TRUE RETURNING 1"""
        while len(await self._database.execute(sql, cutoff)) >= _BATCH_ROWS:
            pass
