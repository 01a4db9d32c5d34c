"""AgentChat teams that are given a `FarroRuntime` as `runtime=`."""

import sys

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

from farro_client import Client
from harness.autogen_teams import (
    TEAM_FACTORIES,
    create_model,
    create_round_robin_team,
    create_speaker,
    get_transcript,
)

MODES = ("memory", "silo", "client")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("create_team", TEAM_FACTORIES)
async def test_team_produces_same_transcript_as_on_autogen_runtime(
    create_runtime_in_mode, mode, create_team
):
    expected = get_transcript(await create_team(None).run(task="Begin"))
    (runtime := await create_runtime_in_mode(mode)).start()
    assert get_transcript(await create_team(runtime).run(task="Begin")) == expected
    assert len(expected[0]) >= 5


@pytest.mark.parametrize("mode", MODES)
async def test_team_can_be_saved_loaded_and_reset(create_runtime_in_mode, mode):
    (runtime := await create_runtime_in_mode(mode)).start()
    first, second = create_round_robin_team(runtime), create_round_robin_team(runtime)
    await first.run(task="Begin")
    await second.load_state(await first.save_state())
    assert (await second.run()).messages[0].source == "cy"
    await first.reset()
    assert (await first.run(task="Again")).messages[1].source == "ann"


@pytest.mark.parametrize("mode", MODES)
async def test_model_failure_reaches_caller(create_runtime_in_mode, mode):
    (runtime := await create_runtime_in_mode(mode)).start()
    team = RoundRobinGroupChat(
        [create_speaker("ann"), AssistantAgent("exhausted", create_model())], runtime=runtime
    )
    with pytest.raises(RuntimeError, match="No more mock responses"):
        await team.run(task="Begin")


async def test_team_adds_no_types_subscriptions_or_events_to_cluster(create_runtime_in_mode):
    await (runtime := await create_runtime_in_mode("silo")).start()
    async with Client(runtime.address) as client:
        view = client.view
        await create_round_robin_team(runtime).run(task="Begin")
        assert (await client.agent_types(), await client.subscriptions()) == ([], [])
        assert ((await client.backlog()).held_events, client.view) == (0, view)


async def test_cost_of_team_run_does_not_grow_with_earlier_teams(create_runtime_in_mode):
    async def count_profiler_events():
        count = 0

        def count_event(frame, event, argument):
            nonlocal count
            count += 1

        team = create_round_robin_team(runtime)
        sys.setprofile(count_event)
        try:
            await team.run(task="Begin")
        finally:
            sys.setprofile(None)
        return count

    (runtime := await create_runtime_in_mode("memory")).start()
    await create_round_robin_team(runtime).run(task="Begin")
    early_count = await count_profiler_events()
    for _ in range(100):
        await create_round_robin_team(runtime).run(task="Begin")
    assert await count_profiler_events() < 1.02 * early_count
