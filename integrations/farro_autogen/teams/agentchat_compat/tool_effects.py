"""Records what a tool call changes in its team, because a replay doesn't call the tool.

Other calls may be running at the same time, so a call's record has only values that it is safe to
load twice, and leaves out the agents inside other tools. The keys are stored in step logs.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from autogen_agentchat.base import ChatAgent, Team

from farro_autogen.teams import json_diff
from farro_autogen.teams.agentchat_compat.agent_state import (
    add_missing_entries,
    get_list_memories,
    get_tools,
    load_tool_state,
    save_memory_entries,
    save_tool_state,
)
from farro_autogen.teams.agentchat_compat.termination import TerminationAdapter


def find_runners(runner: Any, path: str, visited_ids: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields the agent or team `runner`, and each one that it or its tools hold, with a path."""
    if id(runner) in visited_ids or not hasattr(runner, "__dict__"):
        return
    visited_ids.add(id(runner))
    yield path, runner
    for value in (
        *vars(runner).values(),
        *getattr(runner, "_participants", ()),
        *(getattr(tool, "_task_runner", None) for tool in get_tools(runner)),
    ):
        if isinstance(value, ChatAgent | Team):
            yield from find_runners(value, f"{path}/{value.name}", visited_ids)


@dataclass
class ToolVisibleState:
    """The saved state that one tool call may change."""

    memories: dict[str, list[Any]]
    tools: dict[str, Any]
    runner: Any
    """The state of the called tool, if that holds an agent or a team."""


class ToolEffects:
    """Compares the list memories and the tools of `runners` before and after a tool call."""

    def __init__(self, runners: dict[str, Any], termination: TerminationAdapter) -> None:
        self._termination = termination
        self._memories = {
            f"{path} {index}": memory
            for path, runner in runners.items()
            for index, memory in get_list_memories(runner)
        }
        self._tools = {
            f"{path} {tool.name}": tool
            for path, runner in runners.items()
            for tool in get_tools(runner)
            if not hasattr(tool, "_task_runner")
        }

    async def save_state(self, runner_tool: Any) -> ToolVisibleState:
        """`runner_tool` is the called tool if that holds an agent or a team, and otherwise None."""
        return ToolVisibleState(
            {key: save_memory_entries(memory) for key, memory in self._memories.items()},
            {key: await save_tool_state(tool) for key, tool in self._tools.items()},
            runner_tool and await save_tool_state(runner_tool),
        )

    async def compute_changes(self, before: ToolVisibleState, runner_tool: Any) -> dict[str, Any]:
        after = await self.save_state(runner_tool)
        changes = {
            "memories": {
                key: entries
                for key in after.memories
                if (entries := _select_added_entries(before.memories[key], after.memories[key]))
            },
            "tools": {
                key: state
                for key, state in after.tools.items()
                if state and json_diff.compute_changes(before.tools[key], state)
            },
            "runner": json_diff.compute_changes(before.runner, after.runner),
            "set_conditions": self._termination.list_set_conditions(),
        }
        return {name: value for name, value in changes.items() if value}

    async def apply_changes(
        self, before: ToolVisibleState, runner_tool: Any, changes: dict[str, Any]
    ) -> None:
        if runner_tool and "runner" in changes:
            state = json_diff.apply_changes(deepcopy(before.runner), changes["runner"])
            await load_tool_state(runner_tool, state)
        for key, entries in changes.get("memories", {}).items():
            if key in self._memories:
                add_missing_entries(self._memories[key], entries)
        for key, state in changes.get("tools", {}).items():
            if key in self._tools:
                await load_tool_state(self._tools[key], state)
        self._termination.set_conditions(changes.get("set_conditions", ()))


def _select_added_entries(old_entries: list[Any], new_entries: list[Any]) -> list[Any]:
    """Returns each entry that is new, as many times as `new_entries` has it."""
    old_ids = set(map(id, old_entries))
    added_entries = [entry for entry in new_entries if id(entry) not in old_ids]
    return [entry for entry in new_entries if entry in added_entries] if added_entries else []
