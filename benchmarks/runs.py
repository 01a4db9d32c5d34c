"""Measures steps and runs: `python benchmarks/runs.py [CASE ...]`.

Run it on an idle machine. Each case has a silo process of its own, on SQLite in the temporary
directory unless `--store` names another.
"""

import argparse
import asyncio
import random
import sqlite3
import tempfile
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import uvloop

from farro import Agent, App, Run, RunContext, handler
from farro_cli.processes import SiloProcess
from farro_client import Client
from process_memory import read_rss_bytes

CALLER_COUNT = 256

app = App()


@dataclass
class RunSteps(Run[float]):
    """Its result is the seconds that its steps took."""

    step_count: int


@dataclass
class CallTools(Run[int]):
    """Its result is the total size of its steps' results."""

    call_count: int
    transcript_bytes: int


@dataclass
class AskOnce(Run[str]):
    pass


async def return_number(number: int) -> int:
    return number


async def call_tool(transcript: list[str]) -> str:
    """Returns 2,000 characters, which is below the size from which a result is compressed."""
    return random.Random(len(transcript)).randbytes(1000).hex()


@app.agent("worker")
class Worker(Agent):
    @handler
    async def run_steps(self, message: RunSteps) -> float:
        started_at = perf_counter()
        for number in range(message.step_count):
            await self.run_step("step", return_number, number)
        return perf_counter() - started_at

    @handler
    async def call_tools(self, message: CallTools) -> int:
        transcript = [random.Random(0).randbytes(message.transcript_bytes // 2).hex()]
        for _ in range(message.call_count):
            transcript.append(await self.run_step("tool", call_tool, transcript))
        return sum(map(len, transcript[1:]))

    @handler
    async def ask_once(self, message: AskOnce, run: RunContext) -> str:
        return await run.wait_for_input("Approve?")


@asynccontextmanager
async def start_silo(store):
    """Yields a client, the silo's process, and a function that returns the SQLite file's size."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "state.db")

        def get_store_bytes():
            with closing(sqlite3.connect(path)) as connection:
                pages, free_pages, page_size = (
                    connection.execute(f"PRAGMA {name}").fetchone()[0]
                    for name in ("page_count", "freelist_count", "page_size")
                )
            return (pages - free_pages) * page_size

        flags = ("--store", store or f"sqlite:///{path}")
        silo = await SiloProcess.start("runs:app", *flags, cwd=Path(__file__).parent)
        try:
            async with Client(silo.address) as client:
                yield client, silo, get_store_bytes
        finally:
            await silo.kill()


async def execute_run(client, key, message):
    return await (await client.start_run(f"worker/{key}", message)).get_result()


async def measure_step_cost(store):
    for step_count, run_count in ((10, 1000), (10_000, 1)):
        async with start_silo(store) as (client, _, get_store_bytes):
            await execute_run(client, "warm", RunSteps(10))
            initial_bytes = get_store_bytes()
            durations = [
                await execute_run(client, key, RunSteps(step_count)) for key in range(run_count)
            ]
            step_bytes = (get_store_bytes() - initial_bytes) / (step_count * run_count)
        print(
            f"a run of {step_count:,} steps: {median(durations) / step_count * 1e6:,.0f} µs and "
            f"{step_bytes:,.0f} bytes a step"
        )


async def measure_tool_storage(store):
    async with start_silo(store) as (client, _, get_store_bytes):
        initial_bytes = get_store_bytes()
        result_bytes = await execute_run(client, "tools", CallTools(100, 1_000_000))
        stored_bytes = get_store_bytes() - initial_bytes
    print(
        f"100 tool calls over a 1 MB transcript: {stored_bytes:,} bytes stored for "
        f"{result_bytes:,} of results ({stored_bytes / result_bytes:.2f}×)"
    )


async def measure_throughput(store):
    async with start_silo(store) as (client, _, _):
        for step_count in (0, 10):

            async def execute_runs(key, step_count=step_count):
                for _ in range(10):
                    await execute_run(client, key, RunSteps(step_count))

            started_at = perf_counter()
            await asyncio.gather(*map(execute_runs, range(CALLER_COUNT)))
            rate = 10 * CALLER_COUNT / (perf_counter() - started_at)
            durations = []
            for key in range(200):
                started_at = perf_counter()
                await execute_run(client, key, RunSteps(step_count))
                durations.append(perf_counter() - started_at)
            print(
                f"runs of {step_count} steps: {rate:,.0f} runs/s and {rate * step_count:,.0f} "
                f"steps/s with {CALLER_COUNT} callers; {median(durations) * 1000:.1f} ms alone"
            )


async def measure_waiting_runs(store, run_count):
    async with start_silo(store) as (client, silo, get_store_bytes):
        for first, last in ((0, run_count // 10), (run_count // 10, run_count)):
            keys = iter(range(first, last))

            async def start_runs(keys=keys):
                for key in keys:
                    await client.start_run(f"worker/{key}", AskOnce())

            await asyncio.gather(*(start_runs() for _ in range(CALLER_COUNT)))
            while await client.list_runs(state="running", limit=1):
                await asyncio.sleep(0.1)
            print(
                f"{last:,} waiting runs: the silo has {read_rss_bytes(silo.pid) / 2**20:.0f} MiB; "
                f"{get_store_bytes() / last:,.0f} bytes each in the store"
            )
        durations = []
        for status in await client.list_runs(state="waiting"):
            handle, started_at = client.get_run(status.id), perf_counter()
            await handle.send_input("yes")
            await handle.get_result()
            durations.append(perf_counter() - started_at)
        print(f"from an answer to the result: {median(durations) * 1000:.1f} ms")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=["steps", "tools", "throughput", "waiting"])
    parser.add_argument("--store", help="a PostgreSQL URL; sizes in the store are then 0")
    parser.add_argument("--waiting-runs", type=int, default=100_000)
    options = parser.parse_args()
    cases = {
        "steps": measure_step_cost,
        "tools": measure_tool_storage,
        "throughput": measure_throughput,
        "waiting": lambda store: measure_waiting_runs(store, options.waiting_runs),
    }
    for name in options.cases or cases:
        await cases[name](options.store)


if __name__ == "__main__":
    uvloop.run(main())
