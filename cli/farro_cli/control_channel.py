"""The control socket between a `farro silo` process and the Farro process that started it.

The socket is the child's standard input. The child sends one `StartupStatus`. The parent may send
`DRAIN` and `FORCE_STOP`. If the parent dies, the socket closes, which the child treats as `DRAIN`.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import msgspec

ENVIRONMENT_VARIABLE = "FARRO_CONTROL_CHANNEL"
"""Set by the parent, to tell the child that its standard input is a control socket."""
DRAIN = b"d"
FORCE_STOP = b"f"


class StartupStatus(msgspec.Struct):
    """The address that the child serves, or the error that prevented its start."""

    address: str = ""
    error: str = ""


class ControlChannel:
    """The child's end of the control socket."""

    def __init__(self, parent_socket: socket.socket) -> None:
        self._socket = parent_socket

    @classmethod
    def from_stdin(cls) -> Self | None:
        """Returns the channel, or None if no Farro process started this process.

        Standard input becomes the null device, so no handler's subprocess inherits the socket.
        """
        if os.environ.pop(ENVIRONMENT_VARIABLE, None) is None:
            return None
        parent_socket = socket.socket(fileno=os.dup(0))
        parent_socket.setblocking(True)
        with open(os.devnull) as null_device:
            os.dup2(null_device.fileno(), 0)
        return cls(parent_socket)

    def send_status(self, status: StartupStatus) -> None:
        with suppress(OSError):
            self._socket.sendall(msgspec.json.encode(status) + b"\n")

    def start_reader(self, on_drain: Callable[[], None], on_force_stop: Callable[[], None]) -> None:
        """Starts a thread that calls `on_drain` or `on_force_stop` for each command received."""

        def read_commands() -> None:
            with suppress(OSError):
                while command := self._socket.recv(1):
                    (on_force_stop if command == FORCE_STOP else on_drain)()
            on_drain()

        threading.Thread(target=read_commands, name="farro-control-channel", daemon=True).start()
