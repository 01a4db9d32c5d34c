"""Starts and controls a `farro silo` child process."""

import asyncio
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Self

import msgspec

from farro.errors import ConfigurationError
from farro_cli import control_channel

_STOP_TIMEOUT_SECONDS = 20.0
_FAILED_START_TIMEOUT_SECONDS = 3.0


class SiloProcess:
    """A silo in a child process, which drains and exits if this process dies.

    Use ``async with await SiloProcess.start("shop:app") as silo``, and then ``silo.address``.
    """

    address: str

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        control_socket: socket.socket,
        output: IO[bytes] | None,
    ) -> None:
        self.pid = process.pid
        self._process = process
        self._control_socket = control_socket
        self._output = output
        self._log = ""

    @classmethod
    async def start(
        cls,
        app_spec: str,
        *flags: str,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
        capture: bool = True,
    ) -> Self:
        """Returns once the silo serves, or raises ConfigurationError with the cause.

        Args:
            env: Added to this process's environment, from which ``FARRO_*`` is not inherited.
                By default, the silo listens on a free port.
            prefix: A wrapper command that runs the silo's command.
            capture: Records the silo's output for `log`. If False, the silo inherits this
                process's stdout and stderr.
        """
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("FARRO_")
        }
        presets = {
            "FARRO_LISTEN": "127.0.0.1:0",
            "PYTHONUNBUFFERED": "1",
            control_channel.ENVIRONMENT_VARIABLE: "1",
        }
        # Unlike a pipe, a file never fills, and outlives its reader.
        output = tempfile.TemporaryFile("a+b") if capture else None  # noqa: SIM115
        parent_socket, child_socket = socket.socketpair()
        parent_socket.setblocking(False)
        command = (*prefix, sys.executable, "-m", "farro_cli", "silo", app_spec, *flags)
        with child_socket:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=cwd,
                env={**inherited, **presets, **(env or {})},
                stdin=child_socket.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,  # only the parent gets Ctrl-C, and stops the child
            )
        silo = cls(process, parent_socket, output)
        try:
            await silo._wait_until_ready()
        except BaseException:
            await silo._stop_or_kill(_FAILED_START_TIMEOUT_SECONDS)
            raise
        return silo

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stop_or_kill(_STOP_TIMEOUT_SECONDS)

    @property
    def log(self) -> str:
        """The silo's captured output so far."""
        if self._output is not None and not self._output.closed:
            descriptor = self._output.fileno()
            self._log = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(
                errors="replace"
            )
        return self._log

    async def stop(self) -> int:
        """Sends SIGTERM, and returns the exit code once the silo has drained."""
        self.send_signal(signal.SIGTERM)
        return await self.wait()

    async def kill(self) -> int:
        self.send_signal(signal.SIGKILL)
        return await self.wait()

    async def wait(self) -> int:
        exit_code = await self._process.wait()
        self._control_socket.close()
        if self._output is not None:
            self._log = self.log
            self._output.close()
        return exit_code

    def send_signal(self, signal_number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def request_stop(self, *, drain: bool = True) -> None:
        """Sends a stop command. Unlike a second signal, a repeated request never aborts a drain."""
        with suppress(OSError):
            self._control_socket.send(
                control_channel.DRAIN if drain else control_channel.FORCE_STOP
            )

    async def _stop_or_kill(self, drain_timeout: float) -> None:
        self.request_stop()
        self.send_signal(signal.SIGCONT)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_timeout):
                    await self.wait()
        finally:
            await self.kill()

    async def _wait_until_ready(self) -> None:
        loop, received = asyncio.get_running_loop(), b""
        with suppress(ConnectionError):
            while not received.endswith(b"\n") and (
                data := await loop.sock_recv(self._control_socket, 4096)
            ):
                received += data
        if not received.endswith(b"\n"):
            cause = f"the silo ended with code {await self.wait()} as it started"
            raise ConfigurationError(": ".join([cause, *self.log.splitlines()[-1:]]))
        status = msgspec.json.decode(received, type=control_channel.StartupStatus)
        if status.error:
            raise ConfigurationError(status.error)
        self.address = status.address
