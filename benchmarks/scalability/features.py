"""The cases that scale up one feature: a message, a state, a fan-out or a number of agents."""

import asyncio
import sqlite3
import time
from contextlib import AsyncExitStack
from importlib import import_module
from itertools import cycle
from time import perf_counter

from farro_cli.bench.timing import latency, rate
from farro_client import Client
from farro_silo.system_grains.benchmark import Add, Echo
from farro_silo.testing import LocalEtcd
from process_memory import read_rss_bytes
from scalability.app import (
    AppendText,
    CountTo,
    LineItem,
    Order,
    PydanticLineItem,
    PydanticOrder,
    SetReminder,
    Sleep,
)
from scalability.cases import generate_text, register_case, report_p50
from scalability.cluster import DEFAULT_APP


async def run_for_each_key(key_count, operation):
    """Run `operation` once for each of `key_count` keys, 256 at a time, for at most 600 s."""
    await rate(operation, map(str, range(key_count)), 600, 256)


async def wait_until_delivered(client):
    while (await client.backlog()).waiting:
        await asyncio.sleep(0.005)


@register_case("a call with nested dataclasses", 100, 1000)
async def measure_nested(item_count, cluster):
    order = Order([LineItem(str(index), index / 3) for index in range(item_count)])
    client = await cluster.connect_to_new_silo()
    return await report_p50(lambda: client.call("worker/a", order))


@register_case("the same with pydantic models", 100, 1000)
async def measure_pydantic(item_count, cluster):
    items = [PydanticLineItem(name=str(index), price=index / 3) for index in range(item_count)]
    order = PydanticOrder(items=items)
    client = await cluster.connect_to_new_silo()
    return await report_p50(lambda: client.call("worker/a", order))


@register_case("an echo of this many MiB", 1, 10)
async def measure_large(size_mib, cluster):
    client, message = await cluster.connect_to_new_silo(), Echo(generate_text(size_mib * 2**20))
    return await report_p50(lambda: client.call("echo/a", message))


async def report_peer_echo(module_name, size_mib, cluster):
    connect = import_module(module_name).connect
    target = await cluster.exit_stack.enter_async_context(connect(cluster.directory))
    text = generate_text(size_mib * 2**20)
    return await report_p50(lambda: target.echo("a", text))


@register_case("the same on xoscar", 1, 10)
async def measure_large_xoscar(size_mib, cluster):
    return await report_peer_echo("peers.xoscar_actors", size_mib, cluster)


@register_case("the same on casty, whose limit is 4 MiB", 1)
async def measure_large_casty(size_mib, cluster):
    return await report_peer_echo("peers.casty_actors", size_mib, cluster)


@register_case("a commit with this many KiB of state", 100, 1000)
async def measure_state(size_kib, cluster):
    client = await cluster.connect_to_new_silo()
    await client.call("worker/a", AppendText(generate_text(size_kib * 1024)))
    return await report_p50(lambda: client.call("worker/a", AppendText("")))


@register_case("an event for this many subscribed types, until all have handled it", 100, 1000)
async def measure_fan_out(type_count, cluster):
    client = await cluster.connect_to_new_silo("scalability.fanout_app:app")

    async def publish_and_wait():
        await client.publish(f"{type_count}/a", Add(1))
        await wait_until_delivered(client)

    await publish_and_wait()
    return await report_p50(publish_and_wait)


@register_case("reminders that fall due together", 10_000, 100_000)
async def measure_reminders(reminder_count, cluster):
    client = await cluster.connect_to_new_silo()
    due_at = time.time() + 1 + reminder_count / 5000
    await run_for_each_key(
        reminder_count,
        lambda key: client.call(f"reminder/{key}", SetReminder(max(due_at - time.time(), 0))),
    )
    await asyncio.sleep(due_at - time.time())
    with sqlite3.connect(cluster.store_path) as connection:
        while connection.execute("SELECT 1 FROM messages LIMIT 1").fetchall():
            await asyncio.sleep(0.02)
    return f"the last {time.time() - due_at:.1f} s late"


@register_case("turns that each wait 1 s, at once", 1000, 10_000)
async def measure_concurrent_turns(turn_count, cluster):
    client = await cluster.connect_to_new_silo()
    started_at = perf_counter()
    await asyncio.gather(*(client.call(f"worker/{key}", Sleep(1)) for key in range(turn_count)))
    return f"{perf_counter() - started_at:.2f} s"


@register_case("connections, each with one caller", 100, 1000)
async def measure_connections(connection_count, cluster):
    silo = await cluster.start_silo()
    async with AsyncExitStack() as stack:
        clients = cycle(
            [await stack.enter_async_context(Client(silo.address)) for _ in range(connection_count)]
        )

        def call_on_next_client(address):
            return next(clients).call(address, Echo(""))

        measurement = await rate(call_on_next_client, cycle(["echo/a"]), 1, connection_count)
    return f"{measurement.per_second:,.0f} calls/s"


@register_case("a stream of this many chunks", 10_000, 100_000)
async def measure_stream(chunk_count, cluster):
    client = await cluster.connect_to_new_silo()
    started_at = perf_counter()
    received_count = sum([1 async for _ in client.stream("worker/a", CountTo(chunk_count))])
    return f"{received_count / (perf_counter() - started_at):,.0f} chunks/s"


@register_case("idle activations", 100_000, 1_000_000)
async def measure_activations(activation_count, cluster):
    silo = await cluster.start_silo()
    async with Client(silo.address) as client:

        def call_echo(key):
            return client.call(f"echo/{key}", Echo(""))

        async def measure_p99_us(key_count):
            keys = [str(index * 7919 % key_count) for index in range(1000)]
            return (await latency(call_echo, cycle(keys), 1.5)).p99_us

        await run_for_each_key(1000, call_echo)
        baseline_p99_us, baseline_rss = await measure_p99_us(1000), read_rss_bytes(silo.pid)
        await run_for_each_key(activation_count, call_echo)
        bytes_per_activation = (read_rss_bytes(silo.pid) - baseline_rss) / activation_count
        p99_us = await measure_p99_us(activation_count)
    return (
        f"{bytes_per_activation:,.0f} bytes each; call p99 {p99_us:,.0f} µs,"
        f" compared with {baseline_p99_us:,.0f} µs at 1,000 activations"
    )


@register_case("a silo joining a cluster with this many active agents", 100_000, 1_000_000)
async def measure_handoff(agent_count, cluster):
    with LocalEtcd() as etcd:
        client = await cluster.connect_to_new_silo(DEFAULT_APP, "--etcd", etcd.url)
        await run_for_each_key(agent_count, lambda key: client.call(f"counter/{key}", Add(1)))
        join_task = asyncio.create_task(cluster.start_silo(DEFAULT_APP, "--etcd", etcd.url))
        max_latency, joined_at = 0, None
        for key in cycle(range(0, agent_count, 97)):
            started_at = perf_counter()
            await client.call(f"counter/{key}", Add(0))
            max_latency = max(max_latency, perf_counter() - started_at)
            if sum("counter" in member.types for member in client.view.members) < 2:
                continue
            # The first silo scans its activations after the view changes, so measure 10 s more.
            joined_at = joined_at or started_at
            if started_at > joined_at + 10:
                break
        await join_task
        await cluster.exit_stack.aclose()  # The silos must stop before etcd does.
    return f"the longest call {1000 * max_latency:,.0f} ms"


@register_case(
    "start-up of `farro silo` until it is ready, with this many stored agents", 100_000, 1_000_000
)
async def measure_restart(agent_count, cluster):
    app = "farro_cli.bench.app:app"
    first_silo = await cluster.start_silo(app)
    await first_silo.stop()
    with sqlite3.connect(cluster.store_path) as connection:
        rows = ((f"counter/{key}".encode(), b'{"value":1}') for key in range(agent_count))
        connection.executemany("INSERT INTO states (agent, version, body) VALUES (?, 1, ?)", rows)
    started_at = perf_counter()
    await cluster.start_silo(app)
    return f"{perf_counter() - started_at:.2f} s"
