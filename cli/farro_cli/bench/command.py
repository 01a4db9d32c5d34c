"""`farro bench`."""

import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import typer

from farro.system_messages import RESERVED_PREFIX
from farro_cli.bench.target import FarroTarget
from farro_cli.bench.temporary_cluster import start_temporary_cluster
from farro_cli.bench.timing import Measurement
from farro_cli.bench.workloads import WORKLOADS, WorkloadSize
from farro_cli.connection import AsJson
from farro_cli.env_file import EnvFile, load_env_file
from farro_cli.output import print_json, print_table
from farro_cli.process_tuning import run_tuned
from farro_client import Client

_HELP_SILO = "A live cluster to measure, instead of a temporary one."
_HELP_SILOS = "How many silos to start. More than one requires `etcd` on PATH."


def bench(
    silo: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=_HELP_SILO)] = None,
    silos: Annotated[int, typer.Option(min=1, help=_HELP_SILOS)] = 1,
    seconds: Annotated[float, typer.Option(min=0.01, help="Time for each workload.")] = 1.0,
    as_json: AsJson = False,
    env_file: EnvFile = None,
) -> None:
    """Measure routing and activation: latency, and rates with 256 callers."""
    if silo and silos > 1:
        raise typer.BadParameter("give --silo for a live cluster, or --silos for a temporary one")
    load_env_file(env_file)
    silo_count, results = run_tuned(_run_workloads(silo, silos, WorkloadSize(seconds)))
    if as_json:
        print_json({"silos": silo_count, "results": results})
        return
    print_table(
        f"{silo_count} silo{'s' * (silo_count != 1)}",
        ("workload", "p50 µs", "p99 µs", "per second"),
        (
            (
                name,
                *(
                    _format_number(value)
                    for value in (result.p50_us, result.p99_us, result.per_second)
                ),
            )
            for name, result in results.items()
        ),
    )


async def _run_workloads(
    seed: str | None, silos: int, size: WorkloadSize
) -> tuple[int, dict[str, Measurement]]:
    from rich.console import Console
    from rich.progress import Progress

    async with AsyncExitStack() as stack:
        if seed:
            client = await stack.enter_async_context(Client(seed))
        else:
            directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="farro-bench-"))
            )
            client = await stack.enter_async_context(start_temporary_cluster(directory, silos))
        target = FarroTarget(client, RESERVED_PREFIX if seed else "")
        if seed:
            stack.push_async_callback(target.erase, size.list_keys())
        console = Console(stderr=True)
        # Refreshed only between workloads, as a refresh thread would distort the timings.
        progress = stack.enter_context(
            Progress(
                console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
            )
        )
        progress_task = progress.add_task("", total=len(WORKLOADS))
        results = {}
        for index, workload in enumerate(WORKLOADS):
            progress.update(
                progress_task, description=f"{workload.name:32}", completed=index, refresh=True
            )
            results[workload.name] = await workload.run(target, size)
        return len(client.view.members), results


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}"
