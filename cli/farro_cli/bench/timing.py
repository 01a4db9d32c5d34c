"""Times an operation over keys, until the keys or the seconds run out."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

Operation = Callable[[str], Awaitable[object]]


@dataclass(frozen=True)
class Measurement:
    """The result of a workload. Only latency workloads have the percentiles, in microseconds."""

    count: int
    per_second: float
    p50_us: float | None = None
    p99_us: float | None = None


async def measure_latency(operation: Operation, keys: Iterator[str], seconds: float) -> Measurement:
    """Measures the latency of `operation` with one caller, which awaits each result in turn."""
    durations_us = []
    started_at = perf_counter()
    for key in keys:
        call_start = perf_counter()
        await operation(key)
        call_end = perf_counter()
        durations_us.append(1e6 * (call_end - call_start))
        if call_end - started_at > seconds:
            break
    p99 = sorted(durations_us)[int(0.99 * len(durations_us))]
    return Measurement(
        len(durations_us),
        1e6 * len(durations_us) / sum(durations_us),
        statistics.median(durations_us),
        p99,
    )


async def measure_throughput(
    operation: Operation, keys: Iterator[str], seconds: float, caller_count: int
) -> Measurement:
    """Measures the throughput of `operation` with `caller_count` concurrent callers."""
    count = 0
    is_running = True

    async def run_caller() -> None:
        nonlocal count
        for key in keys:
            await operation(key)
            count += 1
            if not is_running:
                return

    started_at = perf_counter()
    tasks = [asyncio.create_task(run_caller()) for _ in range(caller_count)]
    try:
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        is_running = False
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return Measurement(count, count / (perf_counter() - started_at))
