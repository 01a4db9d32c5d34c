"""The calls that run during a failure, to measure its effect on callers."""

import asyncio
from time import perf_counter

from farro import FarroError
from farro_silo.system_grains.benchmark import Add

AGENT_COUNT = 100
CALL_INTERVAL = 0.1


class BackgroundLoad:
    """While entered, sends each agent a committing call every 100 ms, and checks each reply."""

    def __init__(self, client):
        self._client = client
        self._latencies = []
        self._failed_count = self._incorrect_count = 0
        self._is_running = True
        self._tasks = []

    async def __aenter__(self):
        addresses = [f"counter/{key}" for key in range(AGENT_COUNT)]
        totals = await asyncio.gather(
            *(self._client.call(address, Add(1)) for address in addresses)
        )
        for index, (address, total) in enumerate(zip(addresses, totals, strict=True)):
            start_delay = CALL_INTERVAL * index / AGENT_COUNT
            self._tasks.append(asyncio.create_task(self._run_caller(address, total, start_delay)))
        await asyncio.sleep(0.5)
        return self

    async def __aexit__(self, *exc_info):
        await asyncio.sleep(0.5)
        self._is_running = False
        await asyncio.gather(*self._tasks)

    def compute_stats(self):
        latencies = sorted(self._latencies)
        return {
            "calls": len(latencies),
            "failed": self._failed_count,
            "incorrect": self._incorrect_count,
            "p99 ms": round(1000 * latencies[int(0.99 * len(latencies))]),
            "max ms": round(1000 * latencies[-1]),
        }

    async def _run_caller(self, address, total, start_delay):
        await asyncio.sleep(start_delay)
        while self._is_running:
            started_at = perf_counter()
            try:
                expected_total = total + 1
                total = await self._client.call(address, Add(1))
                self._incorrect_count += total != expected_total
            except FarroError:
                self._failed_count += 1
            self._latencies.append(perf_counter() - started_at)
            await asyncio.sleep(CALL_INTERVAL)
