"""The stored result of a speaker's turn: its changes to the speaker's state, and its output."""

from typing import Any

from autogen_agentchat.base import Response
from autogen_agentchat.messages import MessageFactory

from farro_autogen.teams import json_diff
from farro_autogen.teams.agentchat_compat.agent_state import load_agent_state, save_agent_state
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.agentchat_compat.team_adapter import Speaker


async def replay_turn(speaker: Speaker, result: dict[str, Any]) -> list[ChatItem | Response]:
    """Applies a recorded turn's state changes to `speaker`, and returns the turn's output."""
    state = json_diff.apply_changes(await save_agent_state(speaker.agent), result["state"])
    await load_agent_state(speaker.agent, state)
    return [_deserialize_item(data, speaker.message_factory) for data in result["items"]]


async def build_turn_result(
    speaker: Speaker, state_before: dict[str, Any], items: list[ChatItem | Response]
) -> dict[str, Any]:
    """Returns the step result of a turn in which `speaker` has just produced `items`."""
    return {
        "state": json_diff.compute_changes(state_before, await save_agent_state(speaker.agent)),
        "items": list(map(_serialize_item, items)),
    }


def _serialize_item(item: ChatItem | Response) -> Any:
    """A `Response` becomes the list `[chat_message, inner_messages]`, and any other item a dict."""
    if not isinstance(item, Response):
        return item.dump()
    if item.inner_messages is None:
        return [item.chat_message.dump(), None]
    return [item.chat_message.dump(), [message.dump() for message in item.inner_messages]]


def _deserialize_item(data: Any, message_factory: MessageFactory) -> ChatItem | Response:
    if not isinstance(data, list):
        return message_factory.create(data)
    chat_message: Any = message_factory.create(data[0])
    inner_messages = data[1] and list(map(message_factory.create, data[1]))
    return Response(chat_message=chat_message, inner_messages=inner_messages)
