"""The durability of AutoGen's agents in a cluster."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from autogen_core import AgentId, TopicId, TypeSubscription

from farro import AgentError
from farro_client import Client
from harness.autogen_agents import Add, DurableCounter
from harness.polling import wait_until

KEYS = [str(index) for index in range(40)]


async def increment_all(runtime, agent_type):
    replies = (runtime.send_message(Add(1), AgentId(agent_type, key)) for key in KEYS)
    return await asyncio.gather(*replies)


async def test_only_durable_agents_are_evicted_or_moved(start_silo_runtime):
    first = await start_silo_runtime(idle=0.05, max_activations=10)
    for agent_type in ("counter", "volatile"):
        await increment_all(first, agent_type)
    await wait_until(lambda: all(agent.type != "counter" for agent in first._agents.instances))
    second = await start_silo_runtime()
    for agent_type in ("counter", "volatile"):
        assert {total.value for total in await increment_all(second, agent_type)} == {2}
    assert {agent.type for agent in second._agents.instances} == {"counter"}


async def test_durable_agent_survives_killed_process(
    cluster_settings, start_client_runtime, start_silo_runtime, stack
):
    program = (
        "import asyncio, json, sys; from harness.autogen_agents import DurableCounter\n"
        "from farro_autogen import FarroRuntime\n"
        "async def main():\n"
        "    runtime = FarroRuntime(**json.loads(sys.argv[1]))\n"
        "    await DurableCounter.register(runtime, 'counter', DurableCounter)\n"
        "    await runtime.start()\n"
        "    print(flush=True)\n"
        "    await runtime.stop_when_signal()\n"
        "asyncio.run(main())"
    )
    client = start_client_runtime(await start_silo_runtime())
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        program,
        json.dumps(cluster_settings),
        cwd=Path(__file__).parents[3],
        stdout=asyncio.subprocess.PIPE,
    )
    stack.push_async_callback(process.wait)
    stack.callback(lambda: process.returncode is None and process.kill())
    await process.stdout.readline()

    async def subprocess_hosts_agents():
        nonlocal round_count
        round_count += 1
        return process.pid in {total.process_id for total in await increment_all(client, "counter")}

    round_count = 0
    await wait_until(subprocess_hosts_agents)
    in_flight_calls = asyncio.ensure_future(increment_all(client, "counter"))
    await asyncio.sleep(0.001)
    process.kill()
    assert {total.value for total in await in_flight_calls} == {round_count + 1}
    assert {total.value for total in await increment_all(client, "counter")} == {round_count + 2}


async def test_unstorable_state_fails_call_and_names_field(start_silo_runtime):
    class UnstorableCounter(DurableCounter):
        async def save_state(self):
            return {"total": self.total, "tags": {1, 2}}

    await UnstorableCounter.register(
        runtime := await start_silo_runtime(), "unstorable", UnstorableCounter
    )
    with pytest.raises(AgentError, match="tags"):
        await runtime.send_message(Add(1), AgentId("unstorable", "a"))


async def test_failed_event_is_attempted_once_and_dead_lettered(start_silo_runtime):
    runtime = await start_silo_runtime()
    await runtime.add_subscription(TypeSubscription("sums", "counter"))
    await runtime.publish_message(Add(-5), TopicId("sums", "a"))
    async with Client(runtime.address) as client:
        [dead_letter] = await wait_until(client.dead_letters)
    assert (dead_letter.attempts, dead_letter.data, dead_letter.reason) == (
        1,
        {"amount": -5},
        "ValueError: the amount is negative",
    )
    await runtime._transport.session.silo.crash()
    successor = await start_silo_runtime()
    assert (await successor.send_message(Add(0), AgentId("counter", "a"))).value == -5
    async with Client(successor.address) as client:
        await client.replay_dead_letters()
        await wait_until(client.dead_letters)
    assert (await successor.send_message(Add(0), AgentId("counter", "a"))).value == -10
