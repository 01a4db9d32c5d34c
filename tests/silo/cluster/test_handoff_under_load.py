"""Calls take effect once and in order while the membership changes under continuous load."""

import asyncio
import random

import pytest

from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Read,
    create_inline_message,
    create_ledger_app,
    drop_connections,
    send_all,
)
from harness.polling import wait_until


class LoadGenerator:
    """Appends 0, 1, 2, ... to each ledger, several calls at a time, and reads between them."""

    def __init__(self, client, targets, create_message=Append):
        self._client, self._create_message = client, create_message
        self._is_stopping = False
        self._counts = dict.fromkeys(targets, 0)
        self._tasks = [asyncio.create_task(self._append(target)) for target in self._counts]

    async def wait_for_progress(self):
        initial_counts = dict(self._counts)
        await wait_until(
            lambda: (
                any(task.done() and task.result() for task in self._tasks)
                or all(self._counts[target] > count for target, count in initial_counts.items())
            )
        )

    async def stop(self):
        self._is_stopping = True
        await asyncio.gather(*self._tasks)
        return self._counts

    async def _append(self, target):
        while not self._is_stopping:
            numbers = range(self._counts[target], self._counts[target] + 4)
            calls = []
            for number in numbers:
                calls += send_all(self._client, target, [self._create_message(number)])
                await asyncio.sleep(0.001)
            assert await asyncio.gather(*calls) == [number + 1 for number in numbers]
            assert await self._client.call(target, Read()) == list(range(numbers.stop))
            self._counts[target] = numbers.stop


def create_relayed_append(number):
    async def handle(agent, ctx):
        agent.state.values.append(number)
        return await agent.call(f"ledger/copy of {agent.id.key}", Append(number))

    return create_inline_message(handle)


@pytest.mark.parametrize("options", [{}, {"pinned": True}, {"idle": 0.002}], ids=str)
async def test_joins_and_drains_under_load_fail_no_call_and_keep_order(store_url, etcd, options):
    async with LocalCluster(create_ledger_app(**options), 2, store=store_url, etcd=etcd) as cluster:
        load = LoadGenerator(cluster.client, [f"ledger/{key}" for key in range(12)])
        for _ in range(2):
            await load.wait_for_progress()
            await cluster.add_silo()
            await load.wait_for_progress()
            await cluster.stop_silo(cluster.silos[0])
        await load.wait_for_progress()
        await load.stop()


@pytest.mark.parametrize("seed", [1, 2])
async def test_appends_apply_once_and_in_order_under_random_faults(store_url, seed):
    generator = random.Random(seed)
    async with LocalCluster(create_ledger_app(), 3, store=store_url) as cluster:
        client = cluster.client
        direct_load = LoadGenerator(client, [f"ledger/{key}" for key in range(6)])
        nested_load = LoadGenerator(
            client, [f"ledger/{key}" for key in range(6, 12)], create_relayed_append
        )
        faults = ["join", "drain", "drop"] * 3 + ["crash"] * 2
        generator.shuffle(faults)
        fault_tasks = []
        for fault in faults:
            await asyncio.sleep(generator.random() / 20)
            if fault == "join" or len(cluster.silos) == 1:
                await cluster.add_silo()
            elif fault == "drop":
                drop_connections(client)
            else:
                remove_silo = cluster.stop_silo if fault == "drain" else cluster.crash_silo
                fault_tasks.append(
                    asyncio.create_task(remove_silo(generator.choice(cluster.silos)))
                )
        await asyncio.gather(
            *fault_tasks, direct_load.wait_for_progress(), nested_load.wait_for_progress()
        )
        await direct_load.stop()
        for target, count in (await nested_load.stop()).items():
            copy_address = target.replace("/", "/copy of ")
            assert await client.call(copy_address, Read()) == list(range(count))


async def test_call_order_is_preserved_when_a_pinned_agents_silo_crashes(store_url):
    async with LocalCluster(create_ledger_app(pinned=True), 1, store=store_url) as cluster:
        load = LoadGenerator(cluster.client, [f"ledger/{key}" for key in range(16)])
        await load.wait_for_progress()
        await cluster.add_silo()
        await load.wait_for_progress()
        await cluster.crash_silo(cluster.silos[0])
        await load.wait_for_progress()
        await load.stop()


async def test_call_order_is_preserved_when_the_connection_to_a_pinned_agents_silo_drops(store_url):
    async with LocalCluster(create_ledger_app(pinned=True), 1, store=store_url) as cluster:
        load = LoadGenerator(cluster.client, [f"ledger/{key}" for key in range(16)])
        await load.wait_for_progress()
        await cluster.add_silo()
        for _ in range(25):
            await load.wait_for_progress()
            drop_connections(cluster.client, to=cluster.silos[0])
        await load.stop()
