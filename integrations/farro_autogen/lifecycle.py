"""Starts and stops a runtime, any number of times."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from farro_autogen.cluster.transport import ClusterTransport
from farro_autogen.local.dispatcher import LocalDispatcher
from farro_autogen.local.in_flight_tracker import InFlightTracker

log = logging.getLogger("farro.autogen")


class RuntimeLifecycle:
    """Opens and closes a runtime's dispatcher, and joins and leaves its cluster in step.

    `transport` is None for a runtime that has no cluster.
    """

    def __init__(
        self,
        dispatcher: LocalDispatcher,
        in_flight: InFlightTracker,
        transport: ClusterTransport | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._in_flight = in_flight
        self._transport = transport
        self._startup: asyncio.Future[None] | None = None
        """The outcome of the last `start`, or None if the runtime is stopped."""
        self._leave_task: asyncio.Task[None] | None = None

    @property
    def is_started(self) -> bool:
        return self._startup is not None

    def start(self) -> Awaitable[None]:
        if self._startup is not None and not self._has_start_failed():
            raise RuntimeError("Runtime is already started")
        self._dispatcher.activate_grains()
        if self._transport is None:
            self._dispatcher.open()
            self._startup = asyncio.get_running_loop().create_future()
            self._startup.set_result(None)
        else:
            self._startup = asyncio.create_task(self._join_cluster(self._transport))
            # Mark the error as retrieved. A caller that does not await the task gets the error
            # from its next message.
            self._startup.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._startup

    async def wait_until_started(self) -> None:
        if self._startup is None:
            raise RuntimeError("Runtime is not started")
        await asyncio.shield(self._startup)

    async def wait_for_pending_start(self) -> None:
        """Waits for a start that is in progress. Returns at once if there is none."""
        if self._startup is not None and not self._startup.done():
            await self.wait_until_started()

    def raise_if_start_failed(self) -> None:
        if self._startup is not None and self._startup.done():
            self._startup.result()

    async def process_next(self) -> None:
        if self._transport is not None:
            raise RuntimeError("process_next requires a runtime with no cluster; use start")
        self._in_flight.raise_if_failed()
        await self._dispatcher.process_next()

    async def stop(self, *, when_idle: bool = False) -> None:
        startup = self._startup
        if startup is None or self._transport is not None:
            await self.wait_until_started()
        try:
            if when_idle:
                await (self._transport or self._in_flight).wait_until_idle()
        finally:
            if self._startup is startup:
                self._startup = None
                self._dispatcher.close()
                if self._transport is not None:
                    self._dispatcher.begin_drain()
                    self._leave_task = asyncio.create_task(self._leave_cluster(self._transport))
        await self._wait_for_pending_leave()
        self._in_flight.raise_if_failed()

    async def ensure_stopped(self) -> None:
        """Stops the runtime if it is running. A failed start is not an error here."""
        if self._startup is not None:
            with suppress(Exception):
                await self.wait_until_started()
            if not self._has_start_failed():
                await self.stop()
        await self._wait_for_pending_leave()

    def _has_start_failed(self) -> bool:
        startup = self._startup
        return bool(startup and startup.done() and (startup.cancelled() or startup.exception()))

    async def _join_cluster(self, transport: ClusterTransport) -> None:
        try:
            await self._wait_for_pending_leave()
            await transport.session.start()
        except Exception as error:
            log.error("the runtime can't start: %s", error)
            self._dispatcher.fail_buffered_messages(error)
            raise
        self._dispatcher.open()

    async def _leave_cluster(self, transport: ClusterTransport) -> None:
        try:
            await transport.flush_events()
            await transport.session.stop()
        finally:
            self._dispatcher.end_drain()

    async def _wait_for_pending_leave(self) -> None:
        # A handler that stops its own silo must not wait: the drain is waiting for that handler.
        if self._leave_task and self._transport and self._transport.find_sender_context() is None:
            await asyncio.shield(self._leave_task)


async def wait_for_signal(signals: Sequence[signal.Signals], startup: Awaitable[None]) -> None:
    """Waits for `startup` and for one of `signals`, which may arrive during the startup."""
    loop, signal_received = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in signals:
        loop.add_signal_handler(signal_number, signal_received.set)
    try:
        await startup
        await signal_received.wait()
    finally:
        for signal_number in signals:
            loop.remove_signal_handler(signal_number)
