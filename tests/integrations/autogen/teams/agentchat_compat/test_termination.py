import time

import pytest
from autogen_agentchat.conditions import TimeoutTermination
from autogen_agentchat.teams import RoundRobinGroupChat

from farro_autogen import RunFailed


async def test_resumed_timeout_ignores_a_change_of_the_host_clock(
    start_cluster, script, monkeypatch
):
    def create_team(script):
        return RoundRobinGroupChat(
            [script.create_agent("ann")], termination_condition=TimeoutTermination(600), max_turns=3
        )

    team = (await start_cluster(create_team)).get_team(create_team)
    script.fail_at = 1
    with pytest.raises(RunFailed):
        await team.run(task="Begin")
    get_true_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_true_time() + 3600)
    assert len((await team.run()).messages) == 3
