"""The client side of Jupyter's messaging protocol, for one running kernel."""

import asyncio
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.connect import write_connection_file

from farro.limits import MAX_VALUE_BYTES
from farro_kernel.launcher import KernelLauncher
from farro_kernel.messages import TIME_LIMIT, CodeError
from farro_kernel.outputs import OutputCollector, parse_error
from farro_kernel.process import KernelProcess

START_TIMEOUT = 60.0
INTERRUPT_TIMEOUT = 2.0
MAX_QUEUED_MESSAGES = 10_000
"""The capacity of a socket's receive queue. A kernel drops its output while that queue is full."""
_REPLY_READ_TIMEOUT = 0.05
_OUTPUT_READ_TIMEOUT = 30.0


class _Request:
    """A request in flight. It is done when both its reply and the `idle` status have arrived.

    The reply and the output, which the status ends, arrive on separate sockets in either order.
    """

    def __init__(self, message_id: str, collector: OutputCollector) -> None:
        self.id = message_id
        self.collector = collector
        self.is_exit_requested = False
        self.probe_id: str | None = None
        """A later request, whose `idle` status stands for this one's if that was dropped."""
        self._pending_parts = {"reply", "idle"}
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def has_reply(self) -> bool:
        return "reply" not in self._pending_parts

    def mark_received(self, part: str) -> None:
        self._pending_parts.discard(part)
        if not self._pending_parts and not self.done.done():
            self.done.set_result(None)


def _rearm_socket(channel: Any) -> None:
    """Makes the reader of `channel` check for messages. Call this after each send.

    jupyter_client sends without going through asyncio, which can consume the socket's
    edge-triggered notification, so that the reader would never wake.
    """
    channel.socket.get(zmq.EVENTS)


class Kernel:
    """A Jupyter kernel's process and the connection to it, which runs one block at a time."""

    def __init__(self, launcher: KernelLauncher) -> None:
        self.id = secrets.token_hex(8)
        self._launcher = launcher
        self._client = AsyncKernelClient()
        self._client.context.setsockopt(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
        self._process: KernelProcess | None = None
        self._request: _Request | None = None
        self._readers: list[asyncio.Task[None]] = []

    @property
    def is_alive(self) -> bool:
        return bool(self._readers and self._process and not self._process.exit_task.done())

    async def start(self, key: str) -> None:
        # A Unix socket's connections stay open after its path is removed. The directory is deleted
        # before any code runs, so the code can't write there or redirect a socket, and a killed
        # silo leaves no files behind.
        with tempfile.TemporaryDirectory(
            prefix="farro-", ignore_cleanup_errors=True
        ) as socket_directory:
            connection_file, connection_info = write_connection_file(
                f"{socket_directory}/kernel.json",
                ip=f"{socket_directory}/k",
                transport="ipc",
                key=secrets.token_hex(16).encode(),
            )
            self._client.load_connection_info(connection_info)
            try:
                self._process = await self._launcher.launch_process(key, Path(connection_file))
                await self._connect_channels(self._process)
            except BaseException:
                await self.stop()
                raise

    async def run_block(self, code: str, collector: OutputCollector, deadline: float) -> None:
        """Runs `code` until `deadline`, on the loop's clock. Any error is put in `collector`."""
        assert self._process is not None
        message_id = self._client.execute(
            code, store_history=False, allow_stdin=False, stop_on_error=False
        )
        _rearm_socket(self._client.shell_channel)
        request = self._request = _Request(message_id, collector)
        try:
            finished_in_time = await self._wait_for_request(
                request, deadline - asyncio.get_running_loop().time()
            ) or await self._read_queued_messages(request)
        except asyncio.CancelledError:
            await self._interrupt_request(request)
            raise
        if not finished_in_time:
            await self._interrupt_request(request)
            collector.result.error = CodeError(TIME_LIMIT, "the code exceeded its time_limit")
        elif self._process.exit_task.done():
            collector.result.error = self._process.exit_task.result()
        elif request.is_exit_requested:
            # IPython's exit() ends the kernel a little later, which might be in the next call.
            await self.stop()
        self._request = None

    async def stop(self) -> None:
        readers, self._readers = self._readers, []
        for reader in readers:
            reader.cancel()
        # Every socket is in this client's own context.
        self._client.context.destroy(linger=0)
        if self._process is not None:
            self._process.kill()
            await asyncio.wait([self._process.exit_task, *readers])

    async def _connect_channels(self, process: KernelProcess) -> None:
        client = self._client
        channels = (client.shell_channel, client.iopub_channel, client.control_channel)
        self._readers = [
            asyncio.create_task(self._read_socket(channel.socket)) for channel in channels
        ]
        unverified_channels = [client.shell_channel]
        if self._launcher.spec.interrupt_mode == "message":
            unverified_channels.append(client.control_channel)
        probe_timeout, deadline = 0.25, asyncio.get_running_loop().time() + START_TIMEOUT
        # Messages that the kernel publishes before it has the subscription are lost, so retry.
        while asyncio.get_running_loop().time() < deadline and not process.exit_task.done():
            probe = client.session.msg("kernel_info_request")
            self._request = _Request(
                probe["msg_id"], OutputCollector(output_limit=0, image_limit=0)
            )
            unverified_channels[0].send(probe)
            _rearm_socket(unverified_channels[0])
            if (
                await self._wait_for_request(self._request, probe_timeout)
                and not process.exit_task.done()
            ):
                del unverified_channels[0]
                if not unverified_channels:
                    return
            probe_timeout *= 1.1
        stderr = process.stderr_tail.decode(errors="replace").strip()
        cause = (
            process.exit_task.result().text
            if process.exit_task.done()
            else f"it sent no reply in {START_TIMEOUT:g} s"
        )
        raise RuntimeError(f"the kernel didn't start: {stderr or cause}")

    async def _wait_for_request(self, request: _Request, timeout: float) -> bool:
        """Returns whether `request` completed, or the process exited, within `timeout` seconds."""
        assert self._process is not None
        futures: list[asyncio.Future[Any]] = [request.done, self._process.exit_task]
        done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        return bool(done)

    async def _read_queued_messages(self, request: _Request) -> bool:
        """At the deadline, returns whether the code has finished and only its messages are late.

        They are still queued if the silo's event loop has been blocked or busy.
        """
        if await self._wait_for_request(request, _REPLY_READ_TIMEOUT):
            return True
        if request.has_reply and not await self._wait_for_request(request, _OUTPUT_READ_TIMEOUT):
            request.collector.result.truncated = True
            return True
        return request.has_reply

    async def _interrupt_request(self, request: _Request) -> None:
        """Interrupts `request`, and kills the kernel if it isn't idle in `INTERRUPT_TIMEOUT`."""
        assert self._process is not None
        has_stopped = False
        try:
            if self._launcher.spec.interrupt_mode == "message" and self.is_alive:
                self._client.control_channel.send(self._client.session.msg("interrupt_request"))
                _rearm_socket(self._client.control_channel)
            elif self.is_alive:
                self._process.interrupt()
            has_stopped = await self._wait_for_request(request, INTERRUPT_TIMEOUT)
        finally:
            if not has_stopped:
                await self.stop()

    async def _read_socket(self, socket: Any) -> None:
        """Reads `socket` even between calls, so that background output doesn't accumulate."""
        backlog_count = 0  # The number of messages since the queue was last empty.
        while True:
            frames = await socket.recv_multipart(copy=False)
            # The code in the kernel can send malformed messages, which must not end this task.
            with suppress(Exception):
                self._handle_message(frames)
            del frames
            backlog_count += 1
            is_queue_empty = not socket.get(zmq.EVENTS) & zmq.POLLIN
            if backlog_count >= MAX_QUEUED_MESSAGES:
                self._handle_overflow(is_queue_empty)
            if is_queue_empty:
                backlog_count = 0
            # Yield to the event loop, which `recv_multipart` doesn't do while messages are queued.
            await asyncio.sleep(0)

    def _handle_overflow(self, is_queue_empty: bool) -> None:
        """The queue may have been full, so output and the `idle` status may have been dropped."""
        if (request := self._request) is not None:
            request.collector.result.truncated = True
            if is_queue_empty:
                request.probe_id = self._client.kernel_info()
                _rearm_socket(self._client.shell_channel)

    def _handle_message(self, frames: list[Any]) -> None:
        if (request := self._request) is None:
            return
        session, result = self._client.session, request.collector.result
        _, frames = session.feed_identities(frames, copy=False)
        _, header, parent, _, body = frames[:5]
        parent_id = session.unpack(parent.bytes).get("msg_id", "")
        if parent_id not in (request.id, request.probe_id):
            return
        message_type = session.unpack(header.bytes)["msg_type"]
        if parent_id == request.probe_id and message_type != "status":
            return
        if len(body) <= MAX_VALUE_BYTES:
            content = session.deserialize(frames, copy=False)["content"]
        else:
            # Parsing it would block the silo's event loop.
            result.truncated |= message_type != "execute_input"
            content = {"status": "error", "evalue": "too large to show", "text": "", "data": {}}
        if message_type.endswith("_reply"):
            request.mark_received("reply")
            request.is_exit_requested = any(
                payload.get("source") == "ask_exit" for payload in content.get("payload", ())
            )
            if content["status"] != "ok" and result.error is None:
                result.error = parse_error(content)
        elif message_type == "status" and content["execution_state"] == "idle":
            request.mark_received("idle")
        else:
            request.collector.add_message(message_type, content)
