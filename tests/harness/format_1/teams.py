"""The hosted teams of `app`. A reply starts with "old" if release 0.1.0 made its model call."""

import asyncio

from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.tools import TeamTool
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

from harness.autogen_teams import MODEL_INFO


class _Model(ReplayChatCompletionClient):
    def __init__(self, make_reply):
        super().__init__([], model_info=MODEL_INFO)
        self._make_reply = make_reply

    async def create(self, messages, **options):
        content = await self._make_reply([str(message.content) for message in messages[1:]])
        return CreateResult(
            finish_reason="stop", content=content, usage=RequestUsage(0, 0), cached=False
        )


def create_team(key, is_failing):
    async def echo_context(texts):
        return f"{'old' if is_failing else 'new'}({', '.join(texts)})"

    async def fail_or_echo(texts):
        if is_failing and key == "failed":
            raise ConnectionError("rate limited")
        if is_failing:
            await asyncio.Event().wait()
        return await echo_context(texts)

    async def select_speaker(texts):
        return "desk" if is_failing else "other"

    async def call_tool(texts):
        return [FunctionCall("1", '{"task": "Approve?"}', "ask")]

    if key in ("idle", "reset"):
        return AssistantAgent("writer", _Model(echo_context))
    if key in ("running", "failed"):
        members = [
            AssistantAgent("writer", _Model(echo_context)),
            AssistantAgent("editor", _Model(fail_or_echo)),
        ]
        desk = RoundRobinGroupChat(members, name="desk", max_turns=2)
        other = AssistantAgent("other", _Model(echo_context))
        return SelectorGroupChat([desk, other], _Model(select_speaker), max_turns=1)
    if key == "tool":
        people = RoundRobinGroupChat([UserProxyAgent("ann"), UserProxyAgent("bob")], max_turns=2)
        return AssistantAgent("clerk", _Model(call_tool), tools=[TeamTool(people, "ask", "Asks.")])
    writer = AssistantAgent("writer", ReplayChatCompletionClient(["Draft"] * 5))
    return RoundRobinGroupChat(
        [writer, UserProxyAgent("editor")], termination_condition=TextMentionTermination("APPROVE")
    )
