"""Converts between AgentChat's messages and a conversation's events and messages."""

from collections.abc import Sequence
from typing import Any

import msgspec
from autogen_agentchat.messages import (
    BaseChatMessage,
    MessageFactory,
    ModelClientStreamingChunkEvent,
    StructuredMessage,
    TextMessage,
)
from pydantic import BaseModel

from farro import InvalidMessage
from farro.conversation import Event, Message
from farro.limits import MAX_VALUE_BYTES, MIB
from farro_autogen.teams.agentchat_compat.message_types import ChatItem, is_type_name_registered
from farro_autogen.teams.value_escaping import escape_value, replace_surrogates, unescape_value

Task = str | BaseChatMessage | Sequence[BaseChatMessage] | None

_GENERATED_FIELDS = frozenset({"id", "created_at"})
_MAX_EVENT_BYTES = MAX_VALUE_BYTES - MIB
_TRUNCATED_TEXT_LENGTH = 100_000


class UntypedContent(BaseModel, extra="allow"):
    """The content of a structured message whose class is not in `custom_message_types`."""


def create_item_event(item: ChatItem, run_id: str) -> Event:
    source, text = replace_surrogates(item.source), _format_text(item)
    if isinstance(item, ModelClientStreamingChunkEvent):
        return Event("token", run_id, source=source, text=text, data=item.full_message_id)
    data = escape_value(item.dump())
    data_size = len(msgspec.json.encode(data))
    if data_size + len(msgspec.json.encode(text)) > _MAX_EVENT_BYTES:
        text = (
            f"{text[:_TRUNCATED_TEXT_LENGTH]}\n[Truncated: this {type(item).__name__} has "
            f"{data_size:,} bytes, and an event's limit is {_MAX_EVENT_BYTES:,} with its text.]"
        )
        if data_size + len(msgspec.json.encode(text)) > _MAX_EVENT_BYTES:
            data = TextMessage(id=item.id, source=source, content=text).dump()
    return Event("message", run_id, source=source, text=text, data=data)


def _format_text(item: ChatItem) -> str:
    try:
        return replace_surrogates(item.to_text())
    except ValueError:  # Pydantic can't write this structured message as JSON.
        return replace_surrogates(str(getattr(item, "content", item)))


def convert_task(task: Task, *, omit_generated_fields: bool = False) -> list[Message] | None:
    """Returns `task` as the messages of a `StartRun`.

    With `omit_generated_fields`, the ids and timestamps that AgentChat generated are left out.
    Equal tasks then give equal messages, which an idempotency key requires.
    """
    if task is None:
        return None
    if isinstance(task, str):
        task = TextMessage(source="user", content=task)
    chat_messages = [task] if isinstance(task, BaseChatMessage) else task
    if not isinstance(chat_messages, Sequence) or not all(
        isinstance(message, BaseChatMessage) for message in chat_messages
    ):
        raise InvalidMessage(
            f"task must be a str, a BaseChatMessage or a list of BaseChatMessage, not {task!r:.100}"
        )
    messages = []
    for message in chat_messages:
        omitted = _GENERATED_FIELDS - message.model_fields_set if omit_generated_fields else ()
        data = {name: value for name, value in message.dump().items() if name not in omitted}
        messages.append(
            Message(replace_surrogates(message.source), _format_text(message), escape_value(data))
        )
    return messages


def serialize_message(message: Message) -> Any:
    """Returns `message` in AgentChat's JSON form, with an id and a timestamp if it has none."""
    default_data = TextMessage(source=message.source, content=message.text).dump()
    if not message.data:
        return default_data
    return {name: default_data[name] for name in sorted(_GENERATED_FIELDS)} | message.data


class MessageDecoder:
    """Rebuilds AgentChat's message objects from events and from their JSON form."""

    def __init__(self, custom_message_types: Sequence[type[ChatItem]] | None) -> None:
        self._message_factory = MessageFactory()
        for message_type in custom_message_types or ():
            self._message_factory.register(message_type)

    def decode_event(self, event: Event) -> ChatItem:
        """Decodes a `token` or a `message` event."""
        if event.kind == "token":
            return ModelClientStreamingChunkEvent(
                source=event.source, content=event.text, full_message_id=event.data
            )
        return self.decode_message(event.data)

    def decode_message(self, data: Any) -> ChatItem:
        data = unescape_value(data)
        type_name = str(data.get("type"))
        if is_type_name_registered(self._message_factory, type_name):
            return self._message_factory.create(data)
        if type_name.startswith("StructuredMessage["):
            return StructuredMessage[UntypedContent].load(data)
        raise InvalidMessage(
            f"the conversation has a message of the unknown type {type_name}; "
            "list its class in custom_message_types"
        )
