"""A real etcd on loopback, run from the `etcd` executable on PATH."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from farro.errors import ConfigurationError

_START_TIMEOUT_SECONDS = 30.0
# Above the ports of well-known services, and below the kernel's ephemeral port range.
_PORTS = range(20_000, 32_000)
# Processes that start together, as a test run's workers do, begin far apart in the range.
_port_counter = os.getpid() * 919


def find_free_port() -> int:
    """Returns an unused port that is not ephemeral, so it stays free while its server restarts."""
    global _port_counter
    while True:
        _port_counter += 1
        port = _PORTS[_port_counter % len(_PORTS)]
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class LocalEtcd:
    """A single-member etcd with temporary data: ``with LocalEtcd() as etcd``, then ``etcd.url``.

    `flags` are appended to etcd's command line, and override the default flags.
    """

    process: subprocess.Popen[bytes]

    def __init__(self, *flags: str, host: str = "127.0.0.1", scheme: str = "http") -> None:
        program = shutil.which("etcd")
        if program is None:
            raise ConfigurationError("there is no `etcd` on PATH; install etcd 3.4 or newer")
        self.port = find_free_port()
        self.url = f"{scheme}://{host}:{self.port}"
        peer_url = f"http://127.0.0.1:{find_free_port()}"
        options = {
            "data-dir": "data",
            "initial-cluster": f"default={peer_url}",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": peer_url,
            "initial-advertise-peer-urls": peer_url,
            "heartbeat-interval": "10",
            "election-timeout": "100",
        }
        self._command = [program, *(f"--{name}={value}" for name, value in options.items()), *flags]

    def __enter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="farro-etcd-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()
        shutil.rmtree(self._directory)

    def start(self, *, empty: bool = False) -> None:
        """Starts etcd, and waits until it serves. If `empty` is True, deletes its data first."""
        if empty:
            shutil.rmtree(self._directory / "data")
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("ETCD_")
        }
        with (self._directory / "log").open("wb") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self._directory,
                env={**environment, "ETCD_UNSUPPORTED_ARCH": "arm64"},
                stdout=log,
                stderr=log,
                # Ctrl-C must not stop etcd, because silos need it while they drain.
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while b"serving" not in (output := (self._directory / "log").read_bytes()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                output_tail = output[-500:].decode(errors="replace")
                raise ConfigurationError(f"etcd didn't start: {output_tail}")
            time.sleep(0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
