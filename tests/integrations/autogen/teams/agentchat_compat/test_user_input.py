import gc

import pytest
from autogen_agentchat.messages import TextMessage, UserInputRequestedEvent

from farro import AgentError
from farro_autogen.teams.run_attempt import RunAttempt
from harness.hosted_teams import (
    create_agent_with_nested_user_proxy,
    create_team_with_user_proxy,
    get_last_item,
    get_texts,
    wait_for_state,
)
from harness.polling import wait_until


async def test_a_question_suspends_the_run_until_it_is_answered(start_cluster, script):
    cluster = await start_cluster(create_team_with_user_proxy)
    team = cluster.get_team(create_team_with_user_proxy)
    started = await team.start("Begin")
    await wait_for_state(team, "waiting")

    def is_attempt_freed():
        """The team refers to its last attempt, so the team is then freed too."""
        gc.collect()
        return not any(
            isinstance(instance, RunAttempt) and instance.run_id == started.run
            for instance in gc.get_objects()
        )

    await wait_until(is_attempt_freed)
    await cluster.restart()
    with pytest.raises(AgentError, match="no pending question 'another'"):
        await team.answer("stale", request_id="another")
    answers = iter(("More, please", "DONE"))
    async for item in team.join(started):
        if isinstance(item, UserInputRequestedEvent):
            await team.answer(next(answers), request_id=item.request_id)
    human_texts = [
        message.content for message in item.messages if isinstance(message, TextMessage)
    ][2::2]
    assert (human_texts, len(script.calls)) == (["More, please", "DONE"], 2)


async def test_a_user_proxy_nested_in_an_agent_suspends_the_run(start_cluster, script):
    team = (await start_cluster(create_agent_with_nested_user_proxy)).get_team(
        create_agent_with_nested_user_proxy
    )
    started = await team.start("Begin")
    await wait_for_state(team, "waiting")
    assert (await team.transcript())[-1].source == "writer"
    await team.answer("from within")
    assert "from within" in get_texts((await get_last_item(team.join(started))).messages)
    assert [name for name, _ in script.calls] == ["writer", "mind"]
