"""Equivalents of AgentChat's `save_state` methods that serialize only new and changed messages.

An object that overrides `save_state` is always saved by that method. The results of successive
calls share their serialized messages, so they must not be mutated.
"""

from copy import copy
from typing import Any

from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.state import (
    AssistantAgentState,
    BaseGroupChatManagerState,
    ChatAgentContainerState,
    SocietyOfMindAgentState,
    TeamState,
)
from autogen_agentchat.teams import BaseGroupChat
from autogen_agentchat.tools._task_runner_tool import TaskRunnerTool
from autogen_core import AgentId
from autogen_core.model_context import ChatCompletionContext, ChatCompletionContextState

from farro_autogen.teams.agentchat_compat.dump_cache import dump_list
from farro_autogen.teams.agentchat_compat.team_runtime import TeamRuntime


async def save_state(source: Any) -> dict[str, Any]:
    """Returns a team's or an agent's state as it appears in the state of an enclosing team."""
    return await save_builtin_state(source) or _copy_state(await source.save_state())


async def save_builtin_state(source: Any) -> dict[str, Any] | None:
    """Returns the result of `source.save_state`, or None if that method has to be called."""
    method = _get_function(source.save_state)
    if method is ChatCompletionContext.save_state:
        return {"messages": dump_list(source, source._messages, _dump_model_messages)}
    if method is AssistantAgent.save_state:
        context_state = await save_state(source._model_context)
        return AssistantAgentState().model_dump() | {"llm_context": context_state}
    if method is SocietyOfMindAgent.save_state:
        team_state = await save_state(source._team)
        return SocietyOfMindAgentState().model_dump() | {"inner_team_state": team_state}
    if method is BaseGroupChat.save_state and source._initialized:
        # On any other runtime, the team's members may be in another process.
        is_local = source._embedded_runtime or isinstance(source._runtime, TeamRuntime)
        return await _save_team(source) if is_local else None
    return None


async def save_builtin_tool_state(tool: Any) -> dict[str, Any] | None:
    """Returns the result of `tool.save_state_json`, or None if that method has to be called."""
    if _get_function(tool.save_state_json) is TaskRunnerTool.save_state_json:
        return await save_builtin_state(tool._task_runner)
    return None


async def _save_team(team: Any) -> dict[str, Any]:
    async def get_instance(agent_type: str) -> Any:
        agent_id = AgentId(agent_type, team._team_id)
        return await team._runtime.try_get_underlying_agent_instance(agent_id)

    states = {}
    for name, topic in zip(team._participant_names, team._participant_topic_types, strict=True):
        states[name] = await _save_container(await get_instance(topic))
    manager = await get_instance(team._group_chat_manager_topic_type)
    states[team._group_chat_manager_name] = await _save_manager(manager)
    return TeamState().model_dump() | {"agent_states": states}


async def _save_container(container: Any) -> dict[str, Any]:
    if not _has_agentchat_save_state(container):
        return _copy_state(await container.save_state())
    return ChatAgentContainerState().model_dump() | {
        "agent_state": await save_state(container._agent),
        "message_buffer": dump_list(container, container._message_buffer, _dump_chat_messages),
    }


async def _save_manager(manager: Any) -> dict[str, Any]:
    if not _has_agentchat_save_state(manager):
        return _copy_state(await manager.save_state())
    manager_without_thread = copy(manager)
    manager_without_thread._message_thread = []
    thread = dump_list(manager, manager._message_thread, _dump_chat_messages)
    return _copy_state(await manager_without_thread.save_state()) | {"message_thread": thread}


def _has_agentchat_save_state(source: Any) -> bool:
    module_name = getattr(_get_function(source.save_state), "__module__", "")
    return module_name.startswith("autogen_agentchat.")


def _get_function(method: Any) -> Any:
    return getattr(method, "__func__", None)


def _copy_state(state: Any) -> dict[str, Any]:
    """Converts `state` as AgentChat does when it nests one state in another."""
    copied_state: dict[str, Any] = TeamState(agent_states=state).model_dump()["agent_states"]
    return copied_state


def _dump_model_messages(messages: list[Any]) -> list[Any]:
    dumps: list[Any] = ChatCompletionContextState(messages=messages).model_dump()["messages"]
    return dumps


def _dump_chat_messages(messages: list[Any]) -> list[Any]:
    state = BaseGroupChatManagerState(message_thread=[message.dump() for message in messages])
    dumps: list[Any] = state.model_dump()["message_thread"]
    return dumps
