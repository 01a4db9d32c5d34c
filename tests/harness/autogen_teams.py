"""Factories for AgentChat's five kinds of team, with scripted models."""

import json

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, ModelInfo, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

MODEL_INFO = ModelInfo(
    vision=False, function_calling=True, json_output=True, family="unknown", structured_output=False
)


def create_model(*replies):
    return ReplayChatCompletionClient(replies, model_info=MODEL_INFO)


def create_speaker(name, turn_count=4):
    return AssistantAgent(
        name, create_model(*(f"{name} says {index}" for index in range(turn_count)))
    )


def create_round_robin_team(runtime):
    speakers = [create_speaker("ann"), create_speaker("bob"), create_speaker("cy")]
    termination = MaxMessageTermination(6)
    return RoundRobinGroupChat(speakers, termination_condition=termination, runtime=runtime)


def create_selector_team(runtime):
    return SelectorGroupChat(
        [create_speaker("ann"), create_speaker("bob"), create_speaker("cy")],
        create_model("cy", "ann", "cy", "bob"),
        termination_condition=TextMentionTermination("bob says"),
        runtime=runtime,
    )


def create_swarm_team(runtime):
    handoff = CreateResult(
        finish_reason="function_calls",
        content=[FunctionCall("1", "{}", "transfer_to_bob")],
        usage=RequestUsage(0, 0),
        cached=False,
    )
    ann = AssistantAgent("ann", create_model(handoff), handoffs=["bob"])
    termination = TextMentionTermination("bob says 1")
    return Swarm([ann, create_speaker("bob")], termination_condition=termination, runtime=runtime)


def create_magentic_one_team(runtime):
    def format_ledger(is_done, next_speaker):
        answers = {
            "is_request_satisfied": is_done,
            "is_progress_being_made": True,
            "is_in_loop": False,
            "instruction_or_question": "Go on",
            "next_speaker": next_speaker,
        }
        return json.dumps(
            {name: {"answer": answer, "reason": "scripted"} for name, answer in answers.items()}
        )

    steps = (format_ledger(False, "bob"), format_ledger(False, "ann"), format_ledger(True, "ann"))
    orchestrator = create_model("facts", "plan", *steps, "the answer")
    return MagenticOneGroupChat(
        [create_speaker("ann"), create_speaker("bob")], orchestrator, runtime=runtime
    )


def create_graph_flow_team(runtime):
    ann, bob, cy, dee = speakers = [create_speaker(name) for name in ("ann", "bob", "cy", "dee")]
    graph = DiGraphBuilder()
    for participant in speakers:
        graph.add_node(participant)
    for edge in ((ann, bob), (ann, cy), (bob, dee), (cy, dee)):
        graph.add_edge(*edge)
    return GraphFlow(speakers, graph.build(), runtime=runtime)


TEAM_FACTORIES = (
    create_round_robin_team,
    create_selector_team,
    create_swarm_team,
    create_magentic_one_team,
    create_graph_flow_team,
)


def get_transcript(result):
    entries = [
        (type(message).__name__, message.source, message.to_text()) for message in result.messages
    ]
    return entries, result.stop_reason
