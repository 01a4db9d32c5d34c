"""Saves and loads an agent, including the *extra state* that its `save_state` omits.

The extra state is the content of list memories, the state of tools, and the model context of some
agent classes. The dictionary keys in this module are stored in snapshots, so they must not change.
"""

import json
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from autogen_agentchat.agents import CodeExecutorAgent, SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.tools import StaticWorkbench

from farro_autogen.teams.agentchat_compat.dump_cache import dump_list
from farro_autogen.teams.agentchat_compat.incremental_state import (
    save_builtin_state,
    save_builtin_tool_state,
    save_state,
)
from farro_autogen.teams.agentchat_compat.team_changes import MemberMatcher
from farro_autogen.teams.value_escaping import convert_object, escape_value, unescape_value

_BASE_STATE_KEY = "own"
"""The key of what an agent's `save_state` or a tool's `save_state_json` returned."""
_EXTRA_STATE_KEY = "extras"
_MODEL_CONTEXT_KEY = "context"


async def save_agent_state(agent: ChatAgent) -> dict[str, Any]:
    """Returns a copy of the result of `agent.save_state`, with the agent's extra state.

    Successive results share their serialized messages, which must not be mutated.
    """
    base_state = await save_builtin_state(agent) or deepcopy(dict(await agent.save_state()))
    return {_BASE_STATE_KEY: base_state, _EXTRA_STATE_KEY: await save_extra_state(agent)}


async def load_agent_state(agent: ChatAgent, state: dict[str, Any]) -> None:
    # This is a deep copy, because agents keep references into the state that they load.
    state = deepcopy(state)
    await agent.load_state(state[_BASE_STATE_KEY])
    await load_extra_state(agent, state[_EXTRA_STATE_KEY])


async def save_extra_state(agent: Any) -> dict[str, Any]:
    extra_state: dict[str, Any] = {
        f"memory {index}": save_memory_entries(memory) for index, memory in get_list_memories(agent)
    }
    for tool in get_tools(agent):
        if tool_state := await save_tool_state(tool):
            extra_state[f"tool {tool.name}"] = tool_state
    if isinstance(agent, CodeExecutorAgent | SocietyOfMindAgent):
        extra_state[_MODEL_CONTEXT_KEY] = await save_state(agent._model_context)
    return extra_state


async def load_extra_state(
    agent: Any, extra_state: dict[str, Any], matcher: MemberMatcher | None = None
) -> None:
    """Pass `matcher` if `extra_state` may have been saved by a team with other members."""
    if _MODEL_CONTEXT_KEY in extra_state and isinstance(
        agent, CodeExecutorAgent | SocietyOfMindAgent
    ):
        await agent._model_context.load_state(extra_state[_MODEL_CONTEXT_KEY])
    for tool in get_tools(agent):
        if tool_state := extra_state.get(f"tool {tool.name}"):
            await load_tool_state(tool, tool_state, matcher)
    for index, memory in get_list_memories(agent):
        add_missing_entries(memory, extra_state.get(f"memory {index}", []))


async def save_tool_state(tool: Any) -> dict[str, Any] | None:
    """Returns None if `tool` has no state."""
    state = await save_builtin_tool_state(tool) or deepcopy(
        dict(await tool.save_state_json() or {})
    )
    if not state:
        return None
    runner_state = await save_extra_state(getattr(tool, "_task_runner", None))
    return {_BASE_STATE_KEY: state, _EXTRA_STATE_KEY: runner_state}


async def load_tool_state(
    tool: Any, state: dict[str, Any], matcher: MemberMatcher | None = None
) -> None:
    base_state = state[_BASE_STATE_KEY]
    if matcher is not None:
        base_state = matcher.adapt_state(base_state, await tool.save_state_json())
    await tool.load_state_json(base_state)
    await load_extra_state(getattr(tool, "_task_runner", None), state[_EXTRA_STATE_KEY], matcher)


def save_memory_entries(memory: ListMemory) -> list[Any]:
    return dump_list(memory, memory.content, _serialize_entries)


def add_missing_entries(memory: ListMemory, saved_entries: list[Any]) -> None:
    """No entry is removed from `memory`, because other conversations may share it."""
    unmatched_counts = Counter(json.dumps(_serialize_entry(entry)) for entry in memory.content)
    for saved_entry in saved_entries:
        entry_json = json.dumps(saved_entry)
        unmatched_counts[entry_json] -= 1
        if unmatched_counts[entry_json] < 0:
            memory.content.append(MemoryContent.model_validate(unescape_value(saved_entry)))


def _serialize_entries(entries: list[MemoryContent]) -> list[Any]:
    return list(map(_serialize_entry, entries))


def _serialize_entry(entry: MemoryContent) -> Any:
    mime_type = entry.serialize_mime_type(entry.mime_type)
    return escape_value({**dict(entry), "mime_type": mime_type}, convert_object)


def get_tools(agent: Any) -> list[Any]:
    """Tools can have state: an `AgentTool` or a `TeamTool` contains a conversation."""
    return get_workbench_tools(getattr(agent, "_workbench", None) or ())


def get_workbench_tools(workbenches: Iterable[Any]) -> list[Any]:
    return [
        tool
        for workbench in workbenches
        if isinstance(workbench, StaticWorkbench)
        for tool in workbench._tools
    ]


def get_list_memories(agent: Any) -> list[tuple[int, ListMemory]]:
    """Returns each `ListMemory` with its index. Other memory classes persist their own content."""
    memories = enumerate(getattr(agent, "_memory", None) or ())
    return [(index, memory) for index, memory in memories if isinstance(memory, ListMemory)]
