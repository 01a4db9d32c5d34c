"""A child process that renews a silo's etcd lease, even while native code holds the silo's GIL.

It runs as a script and imports only the standard library, so that it is small and starts quickly.
Its standard input has one line of JSON configuration, and then one line for each heartbeat of the
silo, which holds the current lease's id. It exits when the silo's process does.
"""

import http.client
import io
import json
import os
import select
import signal
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

_RENEWAL_INTERVAL_SECONDS = 0.5
_REQUEST_TIMEOUT_SECONDS = 1.0


class _LeaseRenewer:
    """A blocking etcd client that only renews leases, and changes endpoint after a failure."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._endpoints = [urlsplit(endpoint) for endpoint in config["endpoints"]]
        self._connection: http.client.HTTPConnection | None = None
        self._token = ""
        self._tls: ssl.SSLContext | None = None
        if any(endpoint.scheme == "https" for endpoint in self._endpoints):
            self._tls = ssl.create_default_context(cafile=config["ca"] or None)
            if config["cert"]:
                self._tls.load_cert_chain(config["cert"], config["key"] or None)

    def renew_lease(self, lease_id: int) -> None:
        with suppress(OSError, ValueError, http.client.HTTPException):
            if self._connection is None:
                self._connect()
            if "result" in self._post_request("lease/keepalive", {"ID": str(lease_id)}):
                return
        if self._connection is not None:
            self._connection.close()
        self._connection, self._token = None, ""
        self._endpoints.append(self._endpoints.pop(0))

    def _connect(self) -> None:
        endpoint, timeout = self._endpoints[0], _REQUEST_TIMEOUT_SECONDS
        self._connection = (
            http.client.HTTPSConnection(endpoint.netloc, timeout=timeout, context=self._tls)
            if endpoint.scheme == "https"
            else http.client.HTTPConnection(endpoint.netloc, timeout=timeout)
        )
        if self._config["user"]:
            login = {"name": self._config["user"], "password": self._config["password"]}
            self._token = self._post_request("auth/authenticate", login).get("token", "")

    def _post_request(self, path: str, request: dict[str, str]) -> dict[str, Any]:
        assert self._connection is not None
        headers = {"Authorization": self._token} if self._token else {}
        url = f"{self._endpoints[0].path}/v3/{path}"
        self._connection.request("POST", url, json.dumps(request).encode(), headers)
        return dict(json.loads(self._connection.getresponse().read()))


def _is_process_stopped(pid: int) -> bool:
    """Returns whether a signal or a debugger has stopped the process `pid`."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state = file.read().rpartition(b")")[2]
    except OSError:  # macOS has no /proc.
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip().startswith((b"T", b"t"))


def _keep_lease() -> None:
    stdin = io.FileIO(sys.stdin.fileno(), closefd=False)
    config = json.loads(stdin.readline())
    renewer, silo_pid = _LeaseRenewer(config), config["pid"]
    lease_id, stalled_seconds = 0, 0.0
    # A process that the silo forked may keep the pipe open, so the parent's id is checked too.
    while os.getppid() == silo_pid:
        started_at = time.monotonic()
        if select.select([stdin], [], [], 0)[0]:
            if not (heartbeats := stdin.read(1 << 20)):
                return
            lease_id, stalled_seconds = int(heartbeats.split()[-1]), 0.0
        if stalled_seconds >= config["stall_limit"]:
            if config["kill_signal"]:
                # The message comes first, as this process ends with a container's first one.
                with suppress(OSError):
                    print(
                        f"farro: killing process {silo_pid}, in which native code held the GIL for "
                        f"{stalled_seconds:.0f} s; the limit is {config['stall_limit']:g} s",
                        file=sys.stderr,
                    )
                os.kill(silo_pid, config["kill_signal"])
                return
        elif _is_process_stopped(silo_pid):
            stalled_seconds = 0.0
        elif lease_id:
            renewer.renew_lease(lease_id)
        time.sleep(_RENEWAL_INTERVAL_SECONDS)
        # The cap keeps a pause of the whole host or container from counting as a stall.
        stalled_seconds += min(time.monotonic() - started_at, 2 * _REQUEST_TIMEOUT_SECONDS)


if __name__ == "__main__":
    # A service manager signals every process of a service, and a draining silo needs its lease.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _keep_lease()
