"""Runs a real PostgreSQL server for tests."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import asyncpg

from farro_silo.testing import find_free_port
from harness.polling import wait_until

# PostgreSQL does not run as root, so root starts it as `nobody`.
_PROCESS_CREDENTIALS = (
    {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
)
_HBA_CONFIG = """
host all farro 127.0.0.1/32 trust
host all farro samenet trust
host replication farro samenet trust
host all all 127.0.0.1/32 scram-sha-256
"""


class Postgres:
    """A PostgreSQL server process with a temporary data directory. Use it as a context manager.

    The data directory is created in `parent_directory`. `settings` are server parameters, and
    `wal_segment` is the size of a WAL segment in MiB.
    """

    def __init__(self, host="127.0.0.1", parent_directory=None, settings=None, wal_segment=1):
        self._wal_segment_mib = str(wal_segment)
        self.host, self.port = host, find_free_port()
        self._parent_directory = parent_directory
        self._settings = {"max_connections": 200, **(settings or {})}
        self._bin_directory = Path(shutil.which("initdb")).resolve().parent

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="farro-pg-", dir=self._parent_directory))
        if _PROCESS_CREDENTIALS:
            os.chown(self.directory, _PROCESS_CREDENTIALS["user"], _PROCESS_CREDENTIALS["group"])
        self._create_data_directory()
        self.start()
        return self

    def _create_data_directory(self):
        options = ("-U", "farro", "-A", "trust", "-E", "UTF8", "--locale", "C", "--no-sync")
        subprocess.run(
            [
                self._bin_directory / "initdb",
                "-D",
                "data",
                "--wal-segsize",
                self._wal_segment_mib,
                *options,
            ],
            cwd=self.directory,
            check=True,
            stdout=subprocess.DEVNULL,
            **_PROCESS_CREDENTIALS,
        )
        (self.directory / "data" / "pg_hba.conf").write_text(_HBA_CONFIG)

    def __exit__(self, *exc_info):
        self.stop(crash=True)
        shutil.rmtree(self.directory)

    def get_url(self, database="postgres"):
        return f"postgresql://farro@{self.host}:{self.port}/{database}"

    async def create_database(self):
        name = f"db_{secrets.token_hex(6)}"
        await self.run_sql(f"CREATE DATABASE {name} TEMPLATE template0")
        return self.get_url(name)

    async def run_sql(self, sql, url=None):
        connection = await asyncpg.connect(url or self.get_url())
        try:
            return await connection.fetch(sql)
        finally:
            await connection.close()

    async def set_parameter(self, name, value):
        """Changes a server parameter, and waits until new sessions have `value`."""
        url = f"{self.get_url()}?default_transaction_read_only=off"
        await self.run_sql(f"ALTER SYSTEM SET {name} = '{value}'", url)
        await self.run_sql("SELECT pg_reload_conf()")
        await wait_until(
            lambda: self.run_sql(f"SELECT WHERE current_setting('{name}') = '{value}'")
        )

    async def promote(self):
        await self.run_sql("SELECT pg_promote()")

    def start_as_standby(self, primary):
        """Starts this stopped server as a streaming replica of `primary`."""
        (self.directory / "data" / "standby.signal").touch()
        self._settings["primary_conninfo"] = f"host={primary.host} port={primary.port} user=farro"
        self.start()

    def is_running(self):
        return self._process.poll() is None

    def start(self):
        options = ["-h", self.host, "-p", str(self.port), "-k", ""]
        options += (f"--{name}={value}" for name, value in self._settings.items())
        with tempfile.TemporaryFile("a+b") as log:
            self._process = subprocess.Popen(
                [self._bin_directory / "postgres", "-D", "data", *options],
                cwd=self.directory,
                stdout=log,
                stderr=log,
                **_PROCESS_CREDENTIALS,
            )
            deadline = time.monotonic() + 60
            while b"ready to accept" not in (output := os.pread(log.fileno(), 100_000, 0)):
                assert self.is_running() and time.monotonic() < deadline, output.decode()
                time.sleep(0.02)

    def stop(self, crash=False):
        """Stops the server. With `crash`, it skips the shutdown checkpoint and must recover."""
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait()


class Standby(Postgres):
    """A streaming replica of the running server `primary`."""

    def __init__(self, primary, port=None):
        super().__init__(primary.host, primary.directory.parent)
        self.port = port or self.port
        self._primary = primary

    async def wait_for_replay(self):
        """Waits until this server has everything that the primary has committed so far."""
        [(position,)] = await self._primary.run_sql("SELECT pg_current_wal_flush_lsn()::text")
        sql = f"SELECT WHERE pg_last_wal_replay_lsn() >= '{position}'"
        await wait_until(lambda: self.run_sql(sql))

    def _create_data_directory(self):
        options = ("-D", "data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        subprocess.run(
            [self._bin_directory / "pg_basebackup", "-d", self._primary.get_url(), *options],
            cwd=self.directory,
            check=True,
            **_PROCESS_CREDENTIALS,
        )
