"""Manages the process in `lease_keeper_process`."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
lazy import ctypes

from farro_silo.cluster import watchdog
from farro_silo.settings import Settings

_SCRIPT_PATH = Path(__file__).with_name("lease_keeper_process.py")

log = logging.getLogger("farro.cluster")


class LeaseKeeper:
    """Keeps an etcd lease alive while no thread of this process can run, up to the stall limit.

    Past that limit the lease expires, and if `kill_on_stall` is set, this process is killed.
    Any thread may call its methods.
    """

    def __init__(self, settings: Settings, *, kill_on_stall: bool) -> None:
        # The configuration is sent through the pipe, as a process listing would show a password.
        self._config = {
            "endpoints": settings.parse_etcd_endpoints(),
            "user": settings.etcd_user,
            "password": settings.etcd_password,
            "ca": os.fspath(settings.etcd_ca),
            "cert": os.fspath(settings.etcd_cert),
            "key": os.fspath(settings.etcd_key),
            "pid": os.getpid(),
            "stall_limit": watchdog.STALL_LIMIT_SECONDS,
            "kill_signal": _prepare_kill_signal() if kill_on_stall else None,
        }
        self._process: subprocess.Popen[bytes] | None = None
        self._has_warned = False
        self._is_closed = False
        self._lock = threading.Lock()

    def send_heartbeat(self, lease_id: int) -> None:
        """Reports that Python code still runs here. Starts the process if it isn't running."""
        with self._lock:
            if self._is_closed:
                return
            try:
                if self._process is None:
                    self._start_process()
                self._write_line(str(lease_id))
            except OSError as error:
                self._end_process()
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("the lease keeper process failed (%s); starting another", error)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end_process()

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()

    def _start_process(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", _SCRIPT_PATH],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Ctrl-C must not end it while the silo drains.
        )
        self._write_line(json.dumps(self._config))

    def _write_line(self, line: str) -> None:
        assert self._process is not None and self._process.stdin is not None
        pipe = self._process.stdin.fileno()
        os.set_blocking(pipe, False)
        with suppress(BlockingIOError):
            os.write(pipe, f"{line}\n".encode())


def _prepare_kill_signal() -> signal.Signals:
    """Returns a signal that ends this process, even while native code holds the GIL."""
    if os.getpid() != 1:
        return signal.SIGKILL
    # A container's first process receives only the signals that it handles, so never SIGKILL.
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGXCPU, libc["_exit"])
    return signal.SIGXCPU
