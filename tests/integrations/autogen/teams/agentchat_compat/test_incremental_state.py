"""The incremental state equals the result of AgentChat's `save_state`."""

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import UserMessage

from farro_autogen.teams.agentchat_compat import dump_cache, team_adapter
from farro_autogen.teams.agentchat_compat.incremental_state import save_state
from harness.hosted_teams import TEAM_FACTORIES, Script, create_assistant, get_texts


class SummarizingContext(UnboundedChatCompletionContext):
    """Replaces its older messages with a summary, and mutates the one that it keeps."""

    async def add_message(self, message):
        if len(self._messages) > 3:
            *older_messages, last_message = self._messages
            last_message.content += " (kept)"
            summary = " ".join(message.content[-4:] for message in older_messages)
            self._messages[:-1] = [UserMessage(source="summary", content=summary)]
        await super().add_message(message)


class CountingContext(UnboundedChatCompletionContext):
    async def save_state(self):
        return {**await super().save_state(), "message_count": len(self._messages)}


class CountingAgent(AssistantAgent):
    async def save_state(self):
        return {**await super().save_state(), "message_count": len(self._model_context._messages)}


def create_customized_team(script):
    speakers = [
        script.create_agent("ann", model_context=SummarizingContext()),
        script.create_agent("bob", model_context=CountingContext()),
        CountingAgent("cy", script.create_model("cy")),
    ]
    return RoundRobinGroupChat(speakers, max_turns=7)


@pytest.mark.parametrize("factory", [*TEAM_FACTORIES, create_assistant, create_customized_team])
async def test_state_at_each_barrier_equals_agentchats(start_cluster, monkeypatch, factory):
    saved_states, expected_states = [], []

    async def save_both_states(team):
        saved_states.append(await save_state(team))
        expected_states.append(repr(await team.save_state()))
        return saved_states[-1]

    monkeypatch.setattr(team_adapter, "save_state", save_both_states)
    team = (await start_cluster(factory)).get_team(factory)
    for task in ("Begin", "Continue"):
        await team.run(task=task)
    assert len(saved_states) >= 4
    assert list(map(repr, saved_states)) == expected_states


@pytest.mark.parametrize("factory", [*TEAM_FACTORIES, create_assistant])
async def test_saving_an_unchanged_team_serializes_no_message(monkeypatch, script, factory):
    team = factory(script)
    await team.run(task="Begin")
    serialized_messages = []
    create_entry = dump_cache._create_entry

    def record_entry(message, data):
        serialized_messages.append(message)
        return create_entry(message, data)

    monkeypatch.setattr(dump_cache, "_create_entry", record_entry)
    await save_state(team)
    assert serialized_messages
    serialized_messages.clear()
    await save_state(team)
    assert serialized_messages == []


async def test_summarized_context_is_restored_from_the_store(start_cluster):
    factory = create_customized_team
    cluster = await start_cluster(factory)
    unhosted_team = factory(Script())
    for task in ("Begin", "Continue", "Finish"):
        team = cluster.get_team(factory)
        expected_texts = get_texts((await unhosted_team.run(task=task)).messages)
        assert get_texts((await team.run(task=task)).messages) == expected_texts
        await cluster.restart()
