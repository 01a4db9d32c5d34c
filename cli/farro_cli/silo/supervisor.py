"""``--processes N``: keeps several silos running on one host."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence

from farro.errors import ConfigurationError
from farro_cli.processes import SiloProcess
from farro_cli.silo.flags import format_flags
from farro_cli.silo.shutdown import Shutdown
from farro_client.addresses import join_address, split_address
from farro_silo import Settings

_MIN_RESTART_DELAY_SECONDS = 0.5
_MAX_RESTART_DELAY_SECONDS = 10.0

log = logging.getLogger("farro.supervisor")


def create_child_flags(settings: Settings, index: int) -> list[str]:
    """Returns the flags specific to child `index`: its ports and, if one is set, its name."""
    overrides = {"listen": _offset_port(settings.listen, index)}
    if settings.advertise:
        overrides["advertise"] = _offset_port(settings.advertise, index)
    if settings.name:
        overrides["name"] = f"{settings.name}-{index + 1}"
    return format_flags(overrides)


def _offset_port(address: str, index: int) -> str:
    host, port = split_address(address)
    if port + index > 65535:
        raise ConfigurationError(
            f"too few ports follow {address}: process {index + 1} needs port {port + index}, "
            "and the limit is 65535; start from a lower port"
        )
    return join_address(host, port and port + index)


class Supervisor:
    """Runs a child silo for each entry of `flags_per_child`, and restarts any child that exits."""

    def __init__(self, app_spec: str, flags_per_child: Sequence[Sequence[str]]) -> None:
        self._app_spec = app_spec
        self._flags_per_child = flags_per_child
        self._children: dict[int, SiloProcess] = {}

    async def run(self, shutdown: Shutdown, on_ready: Callable[[str], None]) -> None:
        supervision_task = asyncio.create_task(self._supervise_children(on_ready))
        supervision_task.add_done_callback(lambda _: shutdown.stop_requested.set())
        await shutdown.stop_requested.wait()
        supervision_task.cancel()
        self._request_stop(drain=True)
        force_stop_task = asyncio.create_task(self._forward_force_stop(shutdown))
        await asyncio.wait([supervision_task])
        await asyncio.gather(*(child.wait() for child in self._children.values()))
        force_stop_task.cancel()
        if not supervision_task.cancelled() and (error := supervision_task.exception()):
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error

    async def _supervise_children(self, on_ready: Callable[[str], None]) -> None:
        # The first child starts alone, so that an error common to all is reported only once.
        await self._start_child(0)
        async with asyncio.TaskGroup() as start_tasks:
            for index in range(1, len(self._flags_per_child)):
                start_tasks.create_task(self._start_child(index))
        on_ready(self._children[0].address)
        async with asyncio.TaskGroup() as child_tasks:
            for index in self._children:
                child_tasks.create_task(self._supervise_child(index))

    async def _start_child(self, index: int) -> None:
        child = self._children[index] = await SiloProcess.start(
            self._app_spec, *self._flags_per_child[index], env=os.environ, capture=False
        )
        log.info("process %d serves %s", child.pid, child.address)

    async def _supervise_child(self, index: int) -> None:
        while True:
            child = self._children[index]
            exit_code = await child.wait()
            log.warning("process %d ended with code %d; starting another", child.pid, exit_code)
            await self._restart_child(index)

    async def _restart_child(self, index: int) -> None:
        """Retries without limit, as the failure may be transient and other children are serving."""
        delay = _MIN_RESTART_DELAY_SECONDS
        while True:
            await asyncio.sleep(delay)
            try:
                return await self._start_child(index)
            except (ConfigurationError, OSError) as error:
                delay = min(delay * 2, _MAX_RESTART_DELAY_SECONDS)
                log.warning("silo %d can't start: %s; retrying in %g s", index + 1, error, delay)

    async def _forward_force_stop(self, shutdown: Shutdown) -> None:
        await shutdown.force_stop_requested.wait()
        self._request_stop(drain=False)

    def _request_stop(self, *, drain: bool) -> None:
        for child in self._children.values():
            child.request_stop(drain=drain)
