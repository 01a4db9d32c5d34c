"""Runs a peer's driver under another interpreter, for a peer with no build for Farro's Python.

The child reads one workload's name per line, and writes one measurement per line as JSON.
"""

import asyncio
import importlib
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path

import uvloop

from farro_cli.bench.timing import Measurement
from farro_cli.bench.workloads import SMALL_TEXT, WORKLOADS, Workload, WorkloadSize

ROUND_COUNT = 7
ROUND_SECONDS = 0.5

RunRound = Callable[[Workload], Awaitable[Measurement]]

_ROOT = Path(__file__).parents[2]


@asynccontextmanager
async def open_driver(
    module_name: str, connect_function: str, directory: str
) -> AsyncIterator[RunRound]:
    """Start a system, and yield a function that runs one round of a workload in this process."""
    module = importlib.import_module(module_name)
    async with getattr(module, connect_function)(Path(directory)) as target:
        assert await target.echo("0", SMALL_TEXT) == SMALL_TEXT
        size = WorkloadSize(
            ROUND_SECONDS, module.AGENT_COUNT, max(1, module.ACTIVATION_COUNT // ROUND_COUNT)
        )
        yield lambda workload: workload.run(target, size)


@asynccontextmanager
async def open_driver_process(python: Path, *arguments: str) -> AsyncIterator[RunRound]:
    """Run `open_driver(*arguments)` in a child process of the interpreter `python`."""
    process = await asyncio.create_subprocess_exec(
        python,
        "-m",
        __name__,
        *arguments,
        env={**os.environ, "PYTHONPATH": f"{_ROOT / 'benchmarks'}{os.pathsep}{_ROOT / 'cli'}"},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )

    async def run_round(workload: Workload) -> Measurement:
        process.stdin.write(f"{workload.name}\n".encode())
        return Measurement(**json.loads(await process.stdout.readline()))

    try:
        yield run_round
    finally:
        process.stdin.close()
        await process.wait()


async def _serve_workloads(*arguments: str) -> None:
    workloads = {workload.name: workload for workload in WORKLOADS}
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # Redirect the peer's own output to stderr, away from the results.
        async with open_driver(*arguments) as run_round:
            while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
                measurement = await run_round(workloads[name])
                print(json.dumps(asdict(measurement)), file=results, flush=True)


if __name__ == "__main__":
    uvloop.run(_serve_workloads(*sys.argv[1:]))
