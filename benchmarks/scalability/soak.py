"""Reports a silo's memory and the store's size under constant load.

Usage: ``python -m scalability.soak [MINUTES]``.
"""

import asyncio
import sys
from itertools import count
from time import perf_counter

from farro_cli.process_tuning import run_tuned
from farro_client import Client
from farro_client.cluster_status import fetch_silo_statuses
from farro_silo.system_grains.benchmark import Add, Echo, Relay
from process_memory import read_rss_bytes
from scalability.app import SetReminder
from scalability.cluster import create_cluster

KEY_COUNT = 10_000
KEYS_PER_SECOND = 1000
TICK_SECONDS = 0.02


def create_requests(client, key):
    return (
        client.call(f"echo/{key}", Echo("x" * 100)),
        client.call(f"echo/{key}", Relay(f"echo/next-{key}", "x")),
        client.call(f"counter/{key}", Add(1)),
        client.tell(f"counter/{key}", Add(1)),
        client.publish(f"sales/{key}", Add(1)),
        client.call(f"reminder/{key}", SetReminder(1)),
    )


async def generate_load(client):
    sequence, started_at = count(), perf_counter()
    for tick in count(1):
        keys = (next(sequence) % KEY_COUNT for _ in range(round(KEYS_PER_SECOND * TICK_SECONDS)))
        await asyncio.gather(*(request for key in keys for request in create_requests(client, key)))
        await asyncio.sleep(started_at + tick * TICK_SECONDS - perf_counter())


async def main(minutes):
    async with create_cluster() as cluster:
        silo = await cluster.start_silo()
        async with Client(silo.address) as client:
            load_task = asyncio.create_task(generate_load(client))
            print("| minute | memory, MiB | store, MiB | turns so far |")
            for minute in range(1, minutes + 1):
                await asyncio.wait([load_task], timeout=60)
                if load_task.done():
                    load_task.result()  # The task ends only by raising.
                store_files = cluster.directory.glob("state.db*")
                store_mib = sum(path.stat().st_size for path in store_files) / 2**20
                rss_mib = read_rss_bytes(silo.pid) / 2**20
                [status] = await fetch_silo_statuses(client)
                turn_count = sum(stats.turns for stats in status.figures.types.values())
                print(
                    f"| {minute} | {rss_mib:.0f} | {store_mib:.0f} | {turn_count:,} |", flush=True
                )
            load_task.cancel()


if __name__ == "__main__":
    run_tuned(main(int(sys.argv[1]) if sys.argv[1:] else 10))
