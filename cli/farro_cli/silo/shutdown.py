"""How a silo's process ends: the first signal drains, and the second stops at once."""

import asyncio
import atexit
import os
import signal
import sys
import threading
from contextlib import suppress

from farro_cli.control_channel import ControlChannel

# Stopping takes less than this, unless an agent blocks the event loop.
_STOP_TIMEOUT_SECONDS = 10.0


class Shutdown:
    """Turns signals and the commands of `parent` into two events, and sets a deadline to exit."""

    def __init__(self, parent: ControlChannel | None, drain_timeout: float) -> None:
        self.stop_requested = asyncio.Event()
        self.force_stop_requested = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._was_signalled = False
        self._drain_timeout = drain_timeout
        # Not the loop's own handlers, which never run while an agent blocks the loop.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._on_signal)
        if parent:
            parent.start_reader(self._request_drain, self._request_force_stop)

    def _on_signal(self, *_: object) -> None:
        is_second_signal, self._was_signalled = self._was_signalled, True
        (self._request_force_stop if is_second_signal else self._request_drain)()

    def _request_drain(self) -> None:
        self._set_threadsafe(self.stop_requested)
        exit_within(self._drain_timeout + _STOP_TIMEOUT_SECONDS, 1)

    def _request_force_stop(self) -> None:
        self._set_threadsafe(self.stop_requested)
        self._set_threadsafe(self.force_stop_requested)
        exit_within(_STOP_TIMEOUT_SECONDS, 1)

    def _set_threadsafe(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(event.set)


def exit_within(seconds: float, exit_code: int) -> None:
    """Forces an exit after `seconds`, as Python would wait forever on a hung thread or task."""

    def force_exit() -> None:
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), force_exit)
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)
