"""The failure cases. Each takes a deployment of three silos and a client, and returns results."""

import asyncio
from collections import Counter
from time import perf_counter

from failures.app import RunJob, Scatter
from failures.background_load import BackgroundLoad
from farro import FarroError
from farro_silo.system_grains.benchmark import Add
from harness.deployment import Deployment
from process_memory import read_peak_rss_bytes

CASES = {}


def register_case(function):
    """Register the function ``measure_NAME`` as the case ``NAME``."""
    CASES[function.__name__.removeprefix("measure_")] = function
    return function


def read_peak_mib(silo):
    return read_peak_rss_bytes(silo.pid) // 2**20


@register_case
async def measure_killed_silo(deployment: Deployment, client):
    async with BackgroundLoad(client) as load:
        for machine in deployment.running_machines:
            await deployment.kill(machine)
            await asyncio.sleep(2)
            await deployment.start(machine)
    return load.compute_stats()


@register_case
async def measure_unreachable_host(deployment: Deployment, client):
    async with BackgroundLoad(client) as load:
        for machine in deployment.running_machines:
            with machine.host.disconnect():
                await asyncio.sleep(7)
            while sum("counter" in member.types for member in client.view.members) < 3:
                await asyncio.sleep(0.1)
            await asyncio.sleep(3)
    return load.compute_stats()


@register_case
async def measure_rolling_restart(deployment: Deployment, client):
    async with BackgroundLoad(client) as load:
        await deployment.start(deployment.spare_machines[0])
        for machine in deployment.running_machines:
            await deployment.stop(machine)
            await deployment.start(machine)
        await deployment.stop(deployment.running_machines[0])
    return load.compute_stats()


@register_case
async def measure_drain_during_long_turn(deployment: Deployment, client):
    async with BackgroundLoad(client) as load:
        started_at = perf_counter()
        slow_call = asyncio.create_task(client.call("worker/slow", RunJob(sleep_seconds=60)))
        await asyncio.sleep(1)
        await deployment.stop(deployment.get_owner_machine(client, "worker/slow"))
        commit_count = await slow_call
        seconds = round(perf_counter() - started_at)
    return {"turn seconds": seconds, "turn commits": commit_count, **load.compute_stats()}


@register_case
async def measure_etcd_outage(deployment: Deployment, client):
    async with BackgroundLoad(client) as load:
        deployment.etcd.kill()
        await asyncio.sleep(60)
        await deployment.etcd.start()
        await asyncio.sleep(5)
    return load.compute_stats()


@register_case
async def measure_blocked_loop(deployment: Deployment, client):
    initial_members = client.view.members
    silo = deployment.get_owner_machine(client, "worker/blocking").silo
    await client.call("worker/blocking", RunJob(blocking_seconds=20))
    await asyncio.sleep(1)
    return {
        "membership unchanged": client.view.members == initial_members,
        "log": [line for line in silo.log.splitlines() if "blocked" in line],
    }


@register_case
async def measure_overload(deployment: Deployment, client):
    """Offer one agent ten times the load that it can serve, for 20 s."""
    silo = deployment.get_owner_machine(client, "worker/hot").silo
    job, outcomes = RunJob(sleep_seconds=0.001), Counter()

    async def call_and_count_outcome():
        try:
            await client.call("worker/hot", job)
            outcomes["served"] += 1
        except FarroError as error:
            outcomes[type(error).__name__] += 1

    started_at = perf_counter()
    await asyncio.gather(*(client.call("worker/hot", job) for _ in range(1000)))
    capacity = 1000 / (perf_counter() - started_at)
    initial_peak_mib = read_peak_mib(silo)
    async with BackgroundLoad(client) as load, asyncio.TaskGroup() as task_group:
        started_at, sent_count = perf_counter(), 0
        while (elapsed := perf_counter() - started_at) < 20:
            batch_size = int(10 * capacity * elapsed) - sent_count
            for _ in range(batch_size):
                task_group.create_task(call_and_count_outcome())
            sent_count += batch_size
            await asyncio.sleep(0.01)
    return {
        "capacity/s": round(capacity),
        **outcomes,
        "seconds to recover": round(perf_counter() - started_at - 20),
        "peak MiB": {"before": initial_peak_mib, "after": read_peak_mib(silo)},
        "other agents": load.compute_stats(),
    }


@register_case
async def measure_million_buffered(deployment: Deployment, client):
    """Send 1,000 tells to each of 1,000 agents of an unhosted type, and then start a host."""
    sender_silo, peak_mib = deployment.get_owner_machine(client, "worker/sender").silo, {}
    async with BackgroundLoad(client) as enqueue_load:
        for round_number in range(1, 1001):
            await client.call("worker/sender", Scatter(1000))
            if round_number in (100, 1000):
                peak_mib[f"sender at {1000 * round_number:,}"] = read_peak_mib(sender_silo)
    deployment.app = "failures.app:app_with_consumer"
    consumer_machine = deployment.spare_machines[0]
    started_at = perf_counter()
    async with BackgroundLoad(client) as delivery_load:
        await deployment.start(consumer_machine)
        while (await client.backlog()).waiting:
            await asyncio.sleep(1)
    seconds = round(perf_counter() - started_at)
    totals = await asyncio.gather(*(client.call(f"consumer/{key}", Add(0)) for key in range(1000)))
    return {
        "delivered": sum(totals),
        "seconds to deliver": seconds,
        "peak MiB": {**peak_mib, "consumer": read_peak_mib(consumer_machine.silo)},
        "other agents during enqueue": enqueue_load.compute_stats(),
        "other agents during delivery": delivery_load.compute_stats(),
    }
