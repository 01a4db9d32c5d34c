"""Opens connections to the primary among a URL's hosts, and rejects a server that is unsafe."""

import asyncio

import asyncpg

from farro_silo.store.database import StoreUnavailable
from farro_silo.store.postgres_url import PostgresUrl

OUTAGE_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
_COMMAND_TIMEOUT = 30.0
_NEXT_HOST_DELAY_SECONDS = 0.25
_SESSION_SETTINGS = {
    "application_name": "farro",
    "search_path": "farro",
    "default_transaction_isolation": "read committed",
    # A server tuned for speed would acknowledge commits that a crash then loses.
    "synchronous_commit": "on",
    # Plans are cached, and a plan that was made for an empty table would keep scanning it.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    # With keepalives, the server releases the liveness lock of an unreachable host.
    "tcp_keepalives_idle": "5",
    "tcp_keepalives_interval": "2",
    "tcp_keepalives_count": "3",
}
_CONFIGURE_SESSION = ";".join(
    f"SET {name} = '{value}'" for name, value in _SESSION_SETTINGS.items()
)
# Neon runs with fsync off, and makes commits durable through a standby named "walproposer".
_DESCRIBE_SERVER = """SELECT pg_backend_pid(), current_setting('transaction_read_only'),
    current_setting('server_encoding'),
    current_setting('fsync')::bool
        OR current_setting('synchronous_standby_names') = 'walproposer'"""


class PostgresConnector:
    """Opens configured connections. With `is_writer`, only a durable, writable server qualifies."""

    def __init__(self, url: PostgresUrl, *, is_writer: bool) -> None:
        self._url = url
        self._is_writer = is_writer
        self._hosts = list(url.host_urls)
        """The host of the last successful connection is first."""
        self._hosts_with_sessions: set[str] = set()

    async def connect(self) -> asyncpg.Connection:
        """Returns a connection to the first host that qualifies, or raises `StoreUnavailable`.

        Attempts overlap, so that a silent host delays the next by `_NEXT_HOST_DELAY_SECONDS` only.
        """
        remaining_hosts = list(self._hosts)
        attempts: dict[asyncio.Task[asyncpg.Connection], str] = {}
        causes: dict[str, str] = {}
        try:
            while remaining_hosts or attempts:
                if remaining_hosts:
                    host = remaining_hosts.pop(0)
                    attempts[asyncio.create_task(self._connect_to_host(host))] = host
                done, _ = await asyncio.wait(
                    attempts,
                    timeout=_NEXT_HOST_DELAY_SECONDS if remaining_hosts else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for attempt in done:
                    host = attempts.pop(attempt)
                    try:
                        connection = attempt.result()
                    except StoreUnavailable as error:
                        causes[host] = str(error)
                    else:
                        self._hosts.remove(host)
                        self._hosts.insert(0, host)
                        return connection
        finally:
            for attempt in attempts:
                attempt.cancel()
                attempt.add_done_callback(_discard_attempt)
        if len(causes) == 1:
            raise StoreUnavailable(*causes.values())
        raise StoreUnavailable("; ".join(f"{host}: {cause}" for host, cause in causes.items()))

    async def _connect_to_host(self, host: str) -> asyncpg.Connection:
        try:
            async with asyncio.timeout(self._url.connect_timeout):
                connection = await self._open_connection(host)
                try:
                    await self._check_server(host, connection)
                    # These are not start-up parameters, because a pooler rejects or drops those.
                    await connection.execute(_CONFIGURE_SESSION)
                except BaseException:
                    connection.terminate()
                    raise
                return connection
        except OUTAGE_ERRORS as error:
            if isinstance(error, asyncpg.ClientConfigurationError):
                raise
            raise StoreUnavailable(str(error) or "timed out") from error

    async def _open_connection(self, host: str) -> asyncpg.Connection:
        return await asyncpg.connect(
            self._url.host_urls[host],
            timeout=self._url.connect_timeout,
            command_timeout=_COMMAND_TIMEOUT,
            target_session_attrs="any",
        )

    async def _check_server(self, host: str, connection: asyncpg.Connection) -> None:
        backend_pid, read_only, encoding, is_durable = await _describe_server(connection)
        if self._is_writer:
            if read_only == "on":
                raise StoreUnavailable("the database is read-only")
            if is_durable != "t":
                raise StoreUnavailable(
                    "the server has fsync=off, so a crash would lose commits; set fsync=on"
                )
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreUnavailable(
                    f"the database has the encoding {encoding}; create one with ENCODING 'UTF8'"
                )
        # A pooler reports a process id of its own when the connection starts.
        is_pooled = int(backend_pid) != connection.get_server_pid()
        if is_pooled and host not in self._hosts_with_sessions:
            await self._check_session_mode(host, connection, backend_pid)
            self._hosts_with_sessions.add(host)

    async def _check_session_mode(
        self, host: str, connection: asyncpg.Connection, backend_pid: str
    ) -> None:
        """Raises `StoreUnavailable` unless two connections each keep a backend of their own.

        A pooler that reuses its most recent backend gives both the same one, and a pooler that
        rotates its backends gives one connection several.
        """
        other_connection = await self._open_connection(host)
        try:
            pids, other_pids = {backend_pid}, set()
            for _ in range(2):
                pids.add((await _describe_server(connection))[0])
                other_pids.add((await _describe_server(other_connection))[0])
        finally:
            other_connection.terminate()
        if pids == other_pids or len(pids) > 1 or len(other_pids) > 1:
            raise StoreUnavailable(
                "the connection pooler is in transaction or statement mode, and Farro needs "
                "sessions; use pool_mode=session, or the database's direct address"
            )


async def _describe_server(connection: asyncpg.Connection) -> list[str]:
    """Uses COPY, because a prepared statement would remain on a backend that a pooler shares."""
    output = bytearray()

    async def append_chunk(chunk: bytes) -> None:
        output.extend(chunk)

    await connection.copy_from_query(_DESCRIBE_SERVER, output=append_chunk)
    return output.decode().split()


def _discard_attempt(attempt: asyncio.Task[asyncpg.Connection]) -> None:
    if not attempt.cancelled() and attempt.exception() is None:
        attempt.result().terminate()
