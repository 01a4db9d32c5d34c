"""``--reload``: runs the silo in a child, and replaces it when a Python file changes."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import watchfiles

from farro.errors import ConfigurationError
from farro_cli.processes import SiloProcess
from farro_cli.silo.shutdown import Shutdown

# A turn that takes longer is cancelled, and runs again on the new code.
_DRAIN_TIMEOUT_SECONDS = 2.0

log = logging.getLogger("farro.reloader")


class _SourceFilter(watchfiles.PythonFilter):
    """Selects Python files, except those in a silo's data directory."""

    ignore_dirs = (*watchfiles.PythonFilter.ignore_dirs, ".farro")


class Reloader:
    """Runs the app `app_spec` in a child silo, and restarts that child after each source change."""

    def __init__(self, app_spec: str, flags: Sequence[str]) -> None:
        self._app_spec = app_spec
        self._flags = flags
        self._changed = asyncio.Event()

    async def run(self, shutdown: Shutdown, on_ready: Callable[[str], None]) -> None:
        watch_task = asyncio.create_task(self._watch_sources(shutdown.stop_requested))
        while not shutdown.stop_requested.is_set():
            self._changed.clear()
            child_task = asyncio.create_task(self._run_child(on_ready))
            await self._changed.wait()
            child_task.cancel()
            with suppress(asyncio.CancelledError):
                await child_task
        await watch_task

    async def _run_child(self, on_ready: Callable[[str], None]) -> None:
        """Runs one child process until this task is cancelled."""
        # Cached bytecode would hide a second edit within one second.
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        try:
            child = await SiloProcess.start(self._app_spec, *self._flags, env=env, capture=False)
        except ConfigurationError as error:
            return log.error("%s; waiting for a change", error)
        async with child:
            on_ready(child.address)
            try:
                log.error("the silo ended with code %d; waiting for a change", await child.wait())
            finally:
                child.request_stop()
                with suppress(TimeoutError):
                    await asyncio.wait_for(child.wait(), _DRAIN_TIMEOUT_SECONDS)
                child.request_stop(drain=False)

    async def _watch_sources(self, stop: asyncio.Event) -> None:
        source = Path(self._app_spec.rpartition(":")[0])
        directories = {Path.cwd(), *([source.resolve().parent] if source.is_file() else [])}
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        try:
            async for changes in watchfiles.awatch(
                *directories,
                watch_filter=_SourceFilter(),
                stop_event=stop,
                ignore_permission_denied=True,
            ):
                log.info("%s has changed; reloading", min(path for _, path in changes))
                self._changed.set()
        except OSError as error:
            raise ConfigurationError(f"--reload can't watch {Path.cwd()}: {error}") from None
        finally:
            stop.set()
            self._changed.set()
