"""A finished model call is never repeated, unless its result is what failed the run."""

import asyncio

import pytest
from autogen_agentchat.agents import BaseChatAgent, UserProxyAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow
from autogen_core.models import ChatCompletionClient, UserMessage

from farro_autogen import RunFailed
from harness.hosted_teams import Verdict, get_last_item, wait_for_state
from harness.polling import wait_until


class TwoCallAgent(BaseChatAgent):
    """Joins the tokens of one model call, and passes them to another."""

    produced_message_types = (TextMessage,)

    def __init__(self, name, model):
        super().__init__(name, "")
        self.model = model

    async def on_messages(self, messages, cancellation_token):
        assert isinstance(self.model, ChatCompletionClient)
        chunks = [chunk async for chunk in self.model.create_stream([])]
        draft = "".join(chunks[:-1])
        try:
            await self.model.create([UserMessage(content=draft, source=self.name)])
        except ConnectionError as error:
            raise LookupError(f"caught {error}") from None
        return Response(chat_message=TextMessage(source=self.name, content=draft))

    async def on_reset(self, cancellation_token):
        pass


async def test_custom_agent_gets_original_exception_and_replays_its_stream(start_cluster, script):
    def create_agent(script):
        return TwoCallAgent("ann", script.create_model("ann", lambda *_: "a long draft"))

    script.fail_at = 2
    team = (await start_cluster(create_agent)).get_team(create_agent)
    with pytest.raises(RunFailed, match="LookupError: caught rate limited"):
        await team.run(task="Begin")
    assert ((await team.run()).messages[-1].content, len(script.calls)) == ("a long draft", 3)


def create_judge(script):
    return script.create_agent(
        "judge",
        lambda *_: '{"score": 1}' if len(script.calls) > 1 else "?",
        output_content_type=Verdict,
    )


def create_graph_with_edge_condition(script):
    first = script.create_agent("first", lambda *_: "1" if len(script.calls) > 1 else "?")
    last = script.create_agent("last")
    graph = DiGraphBuilder().add_node(first).add_node(last)
    graph.add_edge(first, last, condition=lambda message: int(message.content) > 0)
    return GraphFlow([first, last], graph.build())


@pytest.mark.parametrize("factory", [create_judge, create_graph_with_edge_condition])
async def test_result_that_failed_the_run_is_not_replayed(start_cluster, script, factory):
    team = (await start_cluster(factory)).get_team(factory)
    with pytest.raises(RunFailed):
        await team.run(task="Begin")
    script.calls.append(("", 0))
    assert "1" in (await team.run()).messages[0].to_text()


def create_concurrent_team(script, other):
    members = [TwoCallAgent("ann", script.create_model("ann")), other]
    graph = DiGraphBuilder()
    for member in members:
        graph.add_node(member)
    return GraphFlow(members, graph.build())


async def test_failed_call_is_repeated_although_a_concurrent_speaker_went_on(start_cluster, script):
    def create_team(script):
        return create_concurrent_team(script, TwoCallAgent("bob", script.create_model("bob")))

    script.fail_at = 1
    team = (await start_cluster(create_team)).get_team(create_team)
    with pytest.raises(RunFailed, match="rate limited"):
        await team.run(task="Begin")
    await team.run()
    assert (len(await team.transcript()), len(script.calls)) == (3, 5)


async def test_drain_hands_off_between_calls_while_another_speaker_waits_to_ask(
    start_cluster, script
):
    def create_team(script):
        return create_concurrent_team(script, UserProxyAgent("human"))

    script.wait_at = 1
    cluster = await start_cluster(create_team, silos=2)
    team = cluster.get_team(create_team)
    started = await team.start("Begin")
    await script.call_blocked.wait()
    stop_task = asyncio.create_task(cluster.stop_silo(cluster.get_team_silo(create_team)))
    await wait_until(lambda: any(member.draining for member in cluster.client.view.members))
    first_gate, script.gate, script.wait_at = script.gate, asyncio.Event(), 2
    first_gate.set()
    await asyncio.wait_for(stop_task, 10)
    script.gate.set()
    await wait_for_state(team, "waiting")
    await team.answer("mine")
    result = await get_last_item(team.join(started))
    assert (result.messages[-1].content, len(script.calls)) == ("mine", 2)
