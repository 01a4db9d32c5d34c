"""Runs a real PgBouncer for tests."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from farro_silo.testing import find_free_port


@contextmanager
def run_pgbouncer(postgres, **settings):
    """Yields the port of a PgBouncer process in front of `postgres`."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("a+b") as log:
        directory = Path(name)
        settings |= {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": directory / "users",
        }
        if os.geteuid() == 0:
            settings["user"] = "nobody"  # PgBouncer does not run as root.
            directory.chmod(0o755)
        (directory / "users").write_text('"farro" ""\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={postgres.host} port={postgres.port}\n[pgbouncer]\n"
            + "".join(f"{key} = {value}\n" for key, value in settings.items())
        )
        process = subprocess.Popen(
            ["pgbouncer", directory / "pgbouncer.ini"], stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 30
            while b"process up" not in (output := os.pread(log.fileno(), 100_000, 0)):
                assert process.poll() is None and time.monotonic() < deadline, output.decode()
                time.sleep(0.02)
            yield port
        finally:
            process.kill()
            process.wait()
