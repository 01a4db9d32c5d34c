"""Opens a store, and reads its agent states, registry entries and cluster metadata."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from farro.errors import ConfigurationError
from farro_silo.store import schema
from farro_silo.store.agents import StoredAgents
from farro_silo.store.call_results import CallResults
from farro_silo.store.clock import StoreClock
from farro_silo.store.crashes import Crashes
from farro_silo.store.database import Database, Statement, StoreUnavailable
from farro_silo.store.fence import Fence
from farro_silo.store.journals import Journals
from farro_silo.store.messages import Messages
from farro_silo.store.migrations import upgrade_store
from farro_silo.store.readiness import Readiness
from farro_silo.store.registry_cache import RegistryEntry
from farro_silo.store.retention import Retention
from farro_silo.store.retrying_reader import RetryingReader
from farro_silo.store.runs import Runs
from farro_silo.store.sqlite import Sqlite
from farro_silo.store.step_logs import StepLogs
from farro_silo.store.unconfirmed import UnconfirmedRows

_GET_STATE = Statement(
    "agent blob",
    "SELECT s.agent, version, body, migrations FROM r JOIN states s ON s.agent = r.agent",
)
_GET_VERSIONS = Statement(
    "agent blob", "SELECT s.agent, version FROM r JOIN states s ON s.agent = r.agent"
)


class StoredState(NamedTuple):
    """An agent's row in the table `states`."""

    version: int
    body: bytes
    migrations: str | None
    """The names of the migrations that its writer had, separated by spaces."""


class Store:
    """An open store, with one attribute for each group of queries.

    `identity` is a random id that is assigned when the store is created.
    """

    def __init__(self, database: Database, identity: str) -> None:
        self.database = database
        self.identity = identity
        self.reader = RetryingReader(database)
        self.clock = StoreClock(database)
        self.fence = Fence(database)
        self.readiness = Readiness(database)
        self.agents = StoredAgents(database, self.reader)
        self.journals = Journals(self.reader)
        self.messages = Messages(self.reader)
        self.unconfirmed = UnconfirmedRows(self.reader)
        self.results = CallResults(self.reader)
        self.crashes = Crashes(database, self.reader)
        self.step_logs = StepLogs(self.reader)
        self.runs = Runs(database, self.reader)
        self.retention = Retention(database, self.reader, self.clock)

    async def load_state(self, agent: str) -> StoredState | None:
        row = await self.reader.lookup(_GET_STATE, agent.encode())
        return StoredState(row[1], row[2], row[3]) if row else None

    async def get_versions(self, agents: Iterable[str]) -> dict[str, int]:
        rows = await self.reader.fetch_for_rows(
            _GET_VERSIONS, [(agent.encode(),) for agent in agents]
        )
        return {row[0].decode(): row[1] for row in rows}

    async def list_registry_changes(self, version: int) -> list[RegistryEntry]:
        sql = "SELECT key, version, body FROM registry WHERE version > $1"
        return [(row[0], row[1], row[2]) for row in await self.reader.fetch(sql, version)]

    async def get_epoch(self) -> int:
        rows = await self.database.fetch("SELECT value FROM counters WHERE name = 'epoch'")
        return int(rows[0][0])

    async def increment_epoch(self) -> int:
        sql = "UPDATE counters SET value = value + 1 WHERE name = 'epoch' RETURNING value"
        return int((await self.database.execute(sql))[0][0])

    async def claim_for_cluster(self, cluster: str) -> None:
        """Records the cluster that this store belongs to, or raises if it belongs to another."""
        rows = await self.database.execute(
            """INSERT INTO meta VALUES ('cluster', $1)
            ON CONFLICT (name) DO UPDATE SET value = meta.value RETURNING value""",
            cluster,
        )
        if rows[0][0] != cluster:
            raise ConfigurationError(
                f"the store {self.database.location} belongs to the cluster {rows[0][0]!r}; "
                f"pass --cluster {rows[0][0]}, or give {cluster!r} a --store of its own"
            )

    async def close(self) -> None:
        await self.database.close()


async def open_store(url: str, *, create: bool = True) -> Store:
    """Opens the store at `url`.

    If `create` is True, an empty database is initialized and an older format is upgraded. Any other
    database that is not a current store raises `ConfigurationError`, and is not modified.
    """
    if not create and (path := get_sqlite_path(url)) and not path.exists():
        raise ConfigurationError(f"there is no store at {path}")
    database = await _connect(url, is_writer=create)
    try:
        if create:
            await database.check_writable()
        if not await _list_tables(database):
            if not create:
                raise ConfigurationError(f"there is no store in {database.location}")
            await _create_tables(database)
        identity, stored_format = await _read_metadata(database)
        if stored_format < schema.FORMAT:
            if not create:
                raise ConfigurationError(
                    f"the store {database.location} has format {stored_format}; start a silo on "
                    f"it once, which upgrades it to format {schema.FORMAT}"
                )
            await upgrade_store(database)
        if missing_tables := sorted(schema.TABLES.keys() - await _list_tables(database)):
            raise ConfigurationError(
                f"the store {database.location} is damaged: it has no table {missing_tables[0]}"
            )
        store = Store(database, identity)
        await store.clock.synchronize()
        return store
    except BaseException as error:
        await database.close()
        if isinstance(error, StoreUnavailable):
            raise ConfigurationError(f"can't open the store {database.location}: {error}") from None
        raise


async def _list_tables(database: Database) -> set[str]:
    return {row[0] for row in await database.fetch(database.list_tables_sql)}


async def _create_tables(database: Database) -> None:
    async with database.change_schema() as execute:
        if not await execute(database.list_tables_sql):  # Another process may have created them.
            for statement in schema.list_creation_statements(secrets.token_hex(8)):
                await execute(statement)


async def _read_metadata(database: Database) -> tuple[str, int]:
    """Returns the store's identity and format."""
    tables = await _list_tables(database)
    # A newer format may have changed anything but the first two columns of this table.
    rows = await database.fetch("SELECT * FROM meta") if "meta" in tables else []
    meta = {row[0]: str(row[1]) for row in rows if len(row) > 1}
    is_farro_store = "identity" in meta and meta.get("format", "").isdecimal()
    if is_farro_store and int(meta["format"]) > schema.FORMAT:
        raise ConfigurationError(
            f"the store {database.location} has format {meta['format']}, and this Farro reads "
            f"up to format {schema.FORMAT}; upgrade Farro"
        )
    if not is_farro_store:
        raise ConfigurationError(f"{database.location} contains something other than Farro's data")
    # Format 1 named this key "copying". The check precedes the upgrade, so it needs both names.
    if "copy_in_progress" in meta or "copying" in meta:
        raise ConfigurationError(
            f"the store {database.location} is a copy that never finished; "
            "delete it, and copy again"
        )
    return meta["identity"], int(meta["format"])


def get_sqlite_path(url: str) -> Path | None:
    return Path(url.removeprefix("sqlite:///")) if url.startswith("sqlite:///") else None


async def _connect(url: str, *, is_writer: bool = True) -> Database:
    if path := get_sqlite_path(url):
        if path.name in ("", ":memory:"):
            raise ConfigurationError("a SQLite store needs a file, as in sqlite:///.farro/state.db")
        return Sqlite(path)
    if url.startswith(("postgresql://", "postgres://")):
        try:
            from farro_silo.store.postgres import Postgres
        except ModuleNotFoundError:
            raise ConfigurationError(
                "a PostgreSQL store needs Farro's `postgres` extra, which installs asyncpg"
            ) from None
        return await Postgres.open(url, is_writer=is_writer)
    raise ConfigurationError(
        "a store's URL must be sqlite:///FILE or postgresql://USER@HOST/DATABASE"
    )
