"""Each incarnation has a row in `fences`, and can commit only while it exists and is unfenced."""

from dataclasses import dataclass

from farro_silo.store.database import Database


class Fenced(Exception):
    """Another silo has fenced this incarnation, which therefore can never commit again."""

    def __init__(self) -> None:
        super().__init__("another silo fenced this incarnation")


@dataclass(frozen=True)
class Registration:
    """The columns of a fence row that identify an incarnation."""

    incarnation: str
    cluster: str
    """The cluster's name, or an empty string for a standalone silo."""
    address: str


class Fence:
    """Operations on fence rows and liveness locks.

    No method retries during a store outage, because the callers have to detect the outage.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.acquire_liveness_lock = database.acquire_liveness_lock
        self.is_alive = database.is_alive

    async def register(self, registration: Registration) -> None:
        await self._database.execute(
            "UPDATE counters SET value = value + 1 WHERE name = 'silo_start_count'"
        )
        await self._database.execute(
            "INSERT INTO fences VALUES ($1, $2, $3, 0, 0) ON CONFLICT DO NOTHING",
            registration.incarnation,
            registration.cluster,
            registration.address,
        )

    async def list_registrations(self) -> list[Registration]:
        rows = await self._database.fetch("SELECT id, cluster, address FROM fences")
        return [Registration(*row) for row in rows]

    async def get_last_batch(self, incarnation: str) -> int | None:
        """Returns the number of the last batch that `incarnation` committed, or None if fenced."""
        sql = "SELECT batch FROM fences WHERE id = $1 AND fenced = 0"
        rows = await self._database.fetch(sql, incarnation)
        return rows[0][0] if rows else None

    async def resolve_in_doubt_commit(self, incarnation: str, batch: int) -> int | None:
        """Returns the same as `get_last_batch`, after ensuring that `batch` can't commit later.

        If `batch` has not committed, the stored number is advanced past it to ``batch + 1``.
        """
        sql = """UPDATE fences SET batch = CASE WHEN batch < $2 THEN $2 + 1 ELSE batch END
            WHERE id = $1 AND fenced = 0 RETURNING batch"""
        rows = await self._database.execute(sql, incarnation, batch)
        return rows[0][0] if rows else None

    async def fence(self, incarnation: str, requester: str) -> bool:
        """Fences `incarnation`, and returns whether it had a row.

        Raises `Fenced`, and changes nothing, if the incarnation `requester` is itself fenced.
        """
        sql = """UPDATE fences SET fenced = CASE
                WHEN EXISTS (SELECT 1 FROM fences WHERE id = $2 AND fenced = 0) THEN 1
                ELSE fenced END
            WHERE id = $1 RETURNING fenced"""
        rows = await self._database.execute(sql, incarnation, requester)
        if rows and not rows[0][0]:
            raise Fenced
        return bool(rows)

    async def unregister(self, incarnation: str) -> None:
        """Deletes the row of an incarnation that is known to have stopped serving."""
        await self._database.execute("DELETE FROM fences WHERE id = $1", incarnation)
