"""Teams whose replies depend on the model's context, so that lost context changes a transcript."""

import asyncio
import json
import zlib
from collections import Counter

from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.base import TerminationCondition
from autogen_agentchat.conditions import (
    FunctionalTermination,
    MaxMessageTermination,
    SourceMatchTermination,
    TextMentionTermination,
    TokenUsageTermination,
)
from autogen_agentchat.messages import StopMessage, StructuredMessage
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient
from pydantic import BaseModel

from harness.autogen_teams import MODEL_INFO
from harness.polling import wait_until


class Script:
    """Creates fake model clients, logs their calls, and makes one chosen call fail or block."""

    def __init__(self):
        self.calls = []
        """The model's name and the context's checksum, for each call."""
        self.fail_at = None
        """The number of the call that raises, counting from 1."""
        self.wait_at = None
        """The number of the call that sets `call_blocked`, and then blocks until `gate` is set."""
        self.call_blocked, self.gate = asyncio.Event(), asyncio.Event()

    def create_model(self, name, make_reply=None):
        """`make_reply` takes the context's texts and their checksum, and returns the content."""

        def describe_context(context, checksum):
            return f"{name} saw {len(context)} as {checksum}"

        return _FakeModelClient(self, name, make_reply or describe_context)

    def create_agent(self, name, make_reply=None, **options):
        return AssistantAgent(name, self.create_model(name, make_reply), **options)

    async def record_call(self, name, checksum):
        self.calls.append((name, checksum))
        if len(self.calls) == self.fail_at:
            raise ConnectionError("rate limited")
        if len(self.calls) == self.wait_at:
            self.call_blocked.set()
            await self.gate.wait()

    def count_repeated_calls(self):
        return sum(count - 1 for count in Counter(self.calls).values())


class _FakeModelClient(ReplayChatCompletionClient):
    """Streams its reply's first word, and only then reports the call to its `Script`."""

    def __init__(self, script, name, make_reply):
        super().__init__([], model_info=MODEL_INFO)
        self._script, self._name, self._make_reply = script, name, make_reply

    async def create(self, messages, **options):
        *_, result = [chunk async for chunk in self.create_stream(messages)]
        return result

    async def create_stream(self, messages, **options):
        context = [str(message.content) for message in messages]
        checksum = zlib.crc32(repr(context).encode())
        content = self._make_reply(context, checksum)
        words = content.split(" ") if isinstance(content, str) else []
        for word in words[:1]:
            yield word
        await self._script.record_call(self._name, checksum)
        for word in words[1:]:
            yield f" {word}"
        usage = RequestUsage(prompt_tokens=10, completion_tokens=5)
        yield CreateResult(finish_reason="stop", content=content, usage=usage, cached=False)


def create_assistant(script):
    return script.create_agent("helper", model_client_stream=True)


def create_round_robin_team(script):
    speakers = [
        script.create_agent(name, model_client_stream=True) for name in ("ann", "bob", "cy")
    ]
    return RoundRobinGroupChat(speakers, termination_condition=MaxMessageTermination(6))


def create_selector_team(script):
    names = ("ann", "bob", "cy")
    return SelectorGroupChat(
        [script.create_agent(name) for name in names],
        script.create_model("selector", lambda context, checksum: names[checksum % 3]),
        allow_repeated_speaker=True,
        emit_team_events=True,
        max_turns=4,
    )


def create_swarm_team(script):
    def create_handoff_replier(target):
        def make_reply(context, checksum):
            is_after_handoff = "Transferred" in context[-1]
            return (
                f"thinking {checksum}"
                if is_after_handoff
                else [FunctionCall("1", "{}", f"transfer_to_{target}")]
            )

        return make_reply

    ann = script.create_agent("ann", create_handoff_replier("bob"), handoffs=["bob"])
    bob = script.create_agent("bob", create_handoff_replier("ann"), handoffs=["ann"])
    return Swarm([ann, bob], termination_condition=TokenUsageTermination(75))


def create_magentic_one_team(script):
    def make_orchestrator_reply(context, checksum):
        if "is_request_satisfied" not in context[-1]:
            return f"noted {checksum}"
        ledger = {
            "is_request_satisfied": len(context) > 5,
            "is_progress_being_made": True,
            "is_in_loop": False,
            "instruction_or_question": f"go on from {checksum}",
            "next_speaker": ("ann", "bob")[len(context) // 2 % 2],
        }
        return json.dumps(
            {name: {"answer": answer, "reason": "test"} for name, answer in ledger.items()}
        )

    speakers = [script.create_agent("ann"), script.create_agent("bob")]
    return MagenticOneGroupChat(speakers, script.create_model("lead", make_orchestrator_reply))


def create_graph_flow_team(script):
    # Concurrent speakers can finish in either order, so these replies depend only on a count.
    names = ("ann", "bob", "cy", "dee", "end")
    ann, bob, cy, dee, end = speakers = [
        script.create_agent(name, lambda context, _: f"saw {len(context)}") for name in names
    ]
    graph = DiGraphBuilder()
    for agent in speakers:
        graph.add_node(agent)
    for edge in ((ann, bob), (ann, cy), (bob, dee), (cy, dee)):
        graph.add_edge(*edge)
    graph.add_edge(dee, ann, condition=lambda message: message.content == "saw 5")
    graph.add_edge(dee, end, condition=lambda message: message.content != "saw 5")
    return GraphFlow(speakers, graph.set_entry_point(ann).build(), max_turns=9)


def create_nested_team(script):
    inner_speakers = [script.create_agent("writer"), script.create_agent("editor")]
    inner_team = RoundRobinGroupChat(
        inner_speakers, name="desk", termination_condition=MaxMessageTermination(4)
    )
    return RoundRobinGroupChat([script.create_agent("boss"), inner_team], max_turns=4)


class Verdict(BaseModel):
    score: int


def create_team_with_memory_and_structured_output(script):
    memory = ListMemory()

    async def remember(fact: str) -> str:
        await memory.add(MemoryContent(content=fact, mime_type="text/plain"))
        return "noted"

    def call_remember_tool(context, checksum):
        return [FunctionCall("1", json.dumps({"fact": str(checksum)}), "remember")]

    judge = script.create_agent(
        "judge", lambda _, checksum: f'{{"score":{checksum}}}', output_content_type=Verdict
    )
    clerk = script.create_agent("clerk", call_remember_tool, tools=[remember], memory=[memory])
    return RoundRobinGroupChat(
        [clerk, judge], max_turns=5, custom_message_types=CUSTOM_MESSAGE_TYPES
    )


class ThirdMessageTermination(TerminationCondition):
    """A user-defined condition, whose state Farro can restore only by replaying its inputs."""

    def __init__(self):
        self.sources = []

    @property
    def terminated(self):
        return self.sources.count("bob") >= 3

    async def __call__(self, messages):
        self.sources += (message.source for message in messages)
        return StopMessage(content="Third", source="third") if self.terminated else None

    async def reset(self):
        self.sources = []


def create_team_with_composite_termination(script):
    met_by_first_turn = SourceMatchTermination(["ann"]) & FunctionalTermination(
        lambda messages: True
    )
    termination = (met_by_first_turn & ThirdMessageTermination()) | TextMentionTermination("never")
    speakers = [script.create_agent("ann"), script.create_agent("bob")]
    return RoundRobinGroupChat(speakers, termination_condition=termination)


def create_agent_with_agent_tool(script):
    def call_expert_tool(context, checksum):
        return [FunctionCall("1", json.dumps({"task": str(checksum)}), "expert")]

    return script.create_agent(
        "boss", call_expert_tool, tools=[AgentTool(script.create_agent("expert"))]
    )


def create_society_of_mind_team(script):
    inner_team = RoundRobinGroupChat(
        [script.create_agent("writer"), script.create_agent("editor")], max_turns=2
    )
    society_agent = SocietyOfMindAgent("mind", inner_team, script.create_model("mind"))
    return RoundRobinGroupChat([society_agent, script.create_agent("boss")], max_turns=3)


def create_team_with_user_proxy(script):
    speakers = [script.create_agent("ann"), UserProxyAgent("human", input_func=input)]
    return RoundRobinGroupChat(speakers, termination_condition=TextMentionTermination("DONE"))


def create_agent_with_nested_user_proxy(script):
    inner_team = RoundRobinGroupChat(
        [script.create_agent("writer"), UserProxyAgent("human")], max_turns=2
    )
    return SocietyOfMindAgent(
        "mind", inner_team, script.create_model("mind", lambda context, _: context[1])
    )


TEAM_FACTORIES = (
    create_round_robin_team,
    create_selector_team,
    create_swarm_team,
    create_magentic_one_team,
    create_graph_flow_team,
    create_nested_team,
    create_team_with_memory_and_structured_output,
    create_team_with_composite_termination,
    create_society_of_mind_team,
)
CUSTOM_MESSAGE_TYPES = [StructuredMessage[Verdict]]


async def get_last_item(stream):
    """Returns the last item of a run's stream, which is its `TaskResult`."""
    return [item async for item in stream][-1]


def get_texts(messages):
    return [message.to_text() for message in messages]


async def wait_for_state(team, expected_state):
    async def has_expected_state():
        return (await team.status()).state == expected_state

    await wait_until(has_expected_state)
