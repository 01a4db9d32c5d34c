"""The `farro demo` command."""

import asyncio
import signal
import sys
from contextlib import suppress

import typer


def demo() -> None:
    """Watch two agents count down, and outlive a restart."""
    from farro_cli.demo.scenario import run_scenario

    async def run_until_signalled() -> None:
        if sys.platform != "win32" and (task := asyncio.current_task()):
            # Cancelling unwinds the scenario, which stops etcd and deletes its directory.
            for signal_number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        await run_scenario()

    with suppress(asyncio.CancelledError):
        return asyncio.run(run_until_signalled())
    raise typer.Exit(1)
