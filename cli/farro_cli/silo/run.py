"""The main coroutine of a silo's process, from its start to its drain."""

import asyncio
import gc
from collections.abc import Awaitable, Callable

from farro.errors import FarroError
from farro_cli.control_channel import ControlChannel
from farro_cli.silo.shutdown import Shutdown, exit_within
from farro_silo import Settings, Silo

EXIT_TIMEOUT_SECONDS = 1.0


async def run_silo(
    start: Callable[[], Awaitable[Silo]],
    drain: Callable[[], Awaitable[None]],
    settings: Settings,
    parent: ControlChannel | None,
) -> None:
    """Calls `start`, waits for a stop signal or a command from `parent`, and calls `drain`."""
    shutdown = Shutdown(parent, settings.drain_timeout)
    stop_request = asyncio.create_task(shutdown.stop_requested.wait())
    start_task = asyncio.ensure_future(start())
    await asyncio.wait([start_task, stop_request], return_when=asyncio.FIRST_COMPLETED)
    if start_task.cancel():
        await asyncio.wait([start_task])
    if not start_task.cancelled():
        silo = start_task.result()
        gc.freeze()  # the app's resources are now open, and live as long as the process
        silo_exit = asyncio.create_task(silo.wait_stopped())
        await asyncio.wait([silo_exit, stop_request], return_when=asyncio.FIRST_COMPLETED)
        if not stop_request.done():
            raise FarroError("the silo stopped without a stop request")
        drain_task = asyncio.ensure_future(drain())
        force_stop_request = asyncio.create_task(shutdown.force_stop_requested.wait())
        await asyncio.wait([drain_task, force_stop_request], return_when=asyncio.FIRST_COMPLETED)
        await silo.stop(drain=False)
    exit_within(EXIT_TIMEOUT_SECONDS, 0)
