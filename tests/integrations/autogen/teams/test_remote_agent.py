import pytest
from autogen_agentchat.teams import RoundRobinGroupChat

from farro import Agent, App, handler
from farro.conversation import Message, YourTurn
from farro_autogen import RemoteAgent, RunFailed
from harness.hosted_teams import (
    create_assistant,
)


class NativeParticipant(Agent[list[str]]):
    @handler
    async def take_turn(self, message: YourTurn) -> Message:
        self.state += (entry.text for entry in message.messages)
        return Message("anyone", f"{message.conversation} sent {len(self.state)} messages")


@pytest.mark.parametrize(
    "address", ["create_assistant", "create_assistant/shared", "native/shared"]
)
async def test_a_replayed_turn_does_not_run_a_remote_participant_again(
    start_cluster, script, address
):
    class FailingRemoteAgent(RemoteAgent):
        """Can fail after the remote agent has replied."""

        async def on_messages_stream(self, messages, cancellation_token):
            items = [
                item async for item in super().on_messages_stream(messages, cancellation_token)
            ]
            await script.record_call("proxy", len(script.calls))
            yield items[-1]

    def create_team(script):
        return RoundRobinGroupChat([FailingRemoteAgent("guest", address)], max_turns=1)

    (app := App()).agent("native")(NativeParticipant)
    cluster = await start_cluster(create_assistant, create_team, app=app, silos=2)
    script.fail_at = 1 if "native" in address else 2
    with pytest.raises(RunFailed):
        await cluster.get_team(create_team).run(task="one")
    [first] = (await cluster.get_team(create_team).run()).messages
    _, second = (await cluster.get_team(create_team, "b").run(task="two")).messages
    assert first.source == "guest"
    assert first.content.startswith(("helper saw 2", "create_team/a sent 1"))
    expected = {"create_assistant": "helper saw 2", "create_assistant/shared": "helper saw 4"}
    assert second.content.startswith(expected.get(address, "create_team/b sent 2"))
    assert script.count_repeated_calls() == 0


async def test_resuming_a_team_resumes_its_remote_participants_failed_run(start_cluster, script):
    def create_team(script):
        return RoundRobinGroupChat([RemoteAgent("guest", "create_assistant")], max_turns=1)

    team = (await start_cluster(create_assistant, create_team)).get_team(create_team)
    for call_number, task in ((1, "one"), (2, None)):
        script.fail_at = call_number
        with pytest.raises(RunFailed, match="rate limited"):
            await team.run(task=task)
    assert (await team.run()).messages[0].content.startswith("helper saw 2")
