"""Lists the agents that have stored data, and deletes the data of an agent that no silo hosts."""

from farro_silo.store import statements as sql
from farro_silo.store.database import Database
from farro_silo.store.journals import get_journal_key_range
from farro_silo.store.messages import get_key_range
from farro_silo.store.retrying_reader import RetryingReader


class StoredAgents:
    """Operations that span an agent's state, journals and reminders."""

    def __init__(self, database: Database, reader: RetryingReader) -> None:
        self._database = database
        self._reader = reader

    async def list_keys(self, agent_type: str, after: str, limit: int) -> list[str]:
        """Returns the keys of the agents that have a state or a journal, in UTF-8 byte order."""
        prefix, end = get_key_range(agent_type)
        start = prefix + after.encode()
        query = "SELECT agent FROM states WHERE agent > $1 AND agent < $2 ORDER BY agent LIMIT $3"
        agents = {bytes(row[0]) for row in await self._reader.fetch(query, start, end, limit)}
        query = """SELECT DISTINCT agent FROM journals WHERE agent > $1 AND agent < $2
            ORDER BY agent LIMIT $3"""
        agents |= {bytes(row[0]) for row in await self._reader.fetch(query, start, end, limit)}
        return [agent[len(prefix) :].decode() for agent in sorted(agents)[:limit]]

    async def exists(self, agent: str) -> bool:
        """Returns whether `agent` has a state, a journal, a reminder or an unfinished run."""
        query = """SELECT 1 FROM states WHERE agent = $1
            UNION ALL SELECT 1 FROM journals WHERE agent = $1
            UNION ALL SELECT 1 FROM runs WHERE agent = $1 AND expires_at IS NULL
            UNION ALL SELECT 1 FROM messages WHERE target = $1 AND reminder IS NOT NULL LIMIT 1"""
        return bool(await self._reader.fetch(query, agent.encode()))

    async def delete(self, agent: str) -> None:
        """Deletes the state, journals, reminders and unfinished runs of `agent`, atomically."""
        rows = await self._reader.fetch(
            "SELECT version FROM states WHERE agent = $1", agent.encode()
        )
        delete_state = [(sql.DELETE_STATES, [(agent.encode(), rows[0][0])])] if rows else []
        await self._database.transact(
            [
                *delete_state,
                (sql.DELETE_JOURNAL_ENTRIES, [get_journal_key_range(agent)]),
                (sql.DELETE_JOURNALS, [get_journal_key_range(agent)]),
                (sql.EXPIRE_UNFINISHED_RUNS, [(agent.encode(),)]),
                (sql.DELETE_ALL_REMINDERS, [(agent.encode(),)]),
            ]
        )
