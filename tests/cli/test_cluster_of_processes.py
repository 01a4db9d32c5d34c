import asyncio
import itertools
from collections import Counter

import pytest

from farro import RawMessage
from farro_client import Client
from harness.polling import wait_until

AGENTS = [f"counter/{key}" for key in range(10_000)]
ADD = RawMessage("Add", {"amount": 1})
TOTAL = RawMessage("GetTotal")


async def call_all_agents(client, message):
    replies = []
    for start in range(0, len(AGENTS), 500):
        replies += await asyncio.gather(
            *(client.call(agent, message) for agent in AGENTS[start:][:500])
        )
    return replies


@pytest.mark.timeout(300)
async def test_cluster_grows_shrinks_and_restarts_without_losing_a_count(start_silo, cluster_flags):
    silos = await asyncio.gather(*(start_silo(*cluster_flags) for _ in range(3)))
    counts = Counter(AGENTS)

    async with Client([silo.address for silo in silos]) as client:
        await wait_until(
            lambda: sum("counter" in member.types for member in client.view.members) == 3
        )
        assert set(await call_all_agents(client, ADD)) == {1}
        agent_counts_by_pid = Counter(await call_all_agents(client, RawMessage("GetPid")))
        assert agent_counts_by_pid.keys() == {silo.pid for silo in silos}
        assert min(agent_counts_by_pid.values()) > 2_500

        await client.tell("ledger/a", RawMessage("Add", {"amount": 7}))
        assert (await client.backlog()).waiting["ledger"] == 1

        stop = asyncio.Event()

        async def add_until_stopped(agents):
            for agent in itertools.cycle(agents):
                assert await client.call(agent, ADD) == counts[agent] + 1
                counts[agent] += 1
                if stop.is_set():
                    return

        async def wait_for_more_calls():
            target = counts.total() + 1_000
            await wait_until(lambda: counts.total() > target, timeout=60)

        async with asyncio.TaskGroup() as load:
            for caller_index in range(32):
                load.create_task(add_until_stopped(AGENTS[caller_index::32]))
            await wait_for_more_calls()
            silos.append(await start_silo(*cluster_flags, app="shop:app_with_ledger"))
            await wait_for_more_calls()
            assert await silos.pop(0).stop() == 0
            await wait_for_more_calls()
            stop.set()

        assert set(await call_all_agents(client, RawMessage("GetPid"))) == {
            silo.pid for silo in silos
        }
        assert await wait_until(lambda: client.call("ledger/a", TOTAL)) == 7

    assert await asyncio.gather(*(silo.stop() for silo in silos)) == [0, 0, 0]
    assert not [silo.log for silo in silos if "Traceback" in silo.log]
    silos = await asyncio.gather(
        *(start_silo(*cluster_flags, app="shop:app_with_ledger") for _ in range(3))
    )
    async with Client(silos[0].address) as client:
        assert await call_all_agents(client, TOTAL) == [counts[agent] for agent in AGENTS]
        assert await client.call("ledger/a", TOTAL) == 7
