"""The time to build and run one three-agent team, on a runtime that has already run other teams."""

import asyncio

import pytest
from autogen_core import SingleThreadedAgentRuntime

from farro_autogen import FarroRuntime
from harness.autogen_teams import create_round_robin_team


@pytest.mark.parametrize(
    ("runtime_class", "earlier_team_count"),
    # AutoGen's runtime slows down too much to reach 1,000 teams.
    [
        (FarroRuntime, 0),
        (FarroRuntime, 1000),
        (SingleThreadedAgentRuntime, 0),
        (SingleThreadedAgentRuntime, 40),
    ],
)
def test_team_run_time(benchmark, runtime_class, earlier_team_count):
    async def start_runtime():
        (runtime := runtime_class()).start()
        for _ in range(earlier_team_count):
            await create_round_robin_team(runtime).run(task="Begin")
        return runtime

    with asyncio.Runner() as runner:
        runtime = runner.run(start_runtime())
        benchmark.group = "a team's run"
        benchmark.pedantic(
            lambda: runner.run(create_round_robin_team(runtime).run(task="Begin")), rounds=9
        )
        runner.run(runtime.close())
