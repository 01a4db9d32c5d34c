"""A cached serialization always equals a new one, and covers only the messages that changed."""

import copy
from collections import deque
from typing import Any

import PIL.Image
import pytest
from autogen_agentchat.messages import MultiModalMessage, StructuredMessage, TextMessage
from autogen_core import FunctionCall, Image
from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    RequestUsage,
    UserMessage,
)
from pydantic import BaseModel

from farro_autogen.teams.agentchat_compat.dump_cache import dump_list


class Report(BaseModel, extra="allow"):
    value: Any


class ValidatedMessage(TextMessage, validate_assignment=True):
    pass


class MessageList:
    """Owns messages, and records which of them are serialized."""

    def __init__(self, *messages):
        self.messages = list(messages)
        self.serialized_messages = []

    def dump(self):
        self.serialized_messages = []
        dumps = dump_list(self, self.messages, self._serialize_messages)
        assert dumps == [message.model_dump(mode="json") for message in self.messages]
        return dumps

    def _serialize_messages(self, messages):
        self.serialized_messages += messages
        return [message.model_dump(mode="json") for message in messages]


def create_text(content="text", **fields):
    return TextMessage(source="ann", content=content, **fields)


def create_report(value):
    return StructuredMessage[Report](source="ann", content=Report(value=value))


MUTATIONS = {
    "field": (create_text(), lambda message: setattr(message, "content", "new")),
    "model_message_field": (
        UserMessage(source="ann", content="text"),
        lambda message: setattr(message, "content", "new"),
    ),
    "validated_field": (
        ValidatedMessage(source="ann", content="text"),
        lambda message: setattr(message, "content", "new"),
    ),
    "metadata": (create_text(), lambda message: message.metadata.update(key="new")),
    "usage": (
        create_text(models_usage=RequestUsage(1, 2)),
        lambda message: setattr(message.models_usage, "prompt_tokens", 3),
    ),
    "tool_call": (
        AssistantMessage(source="ann", content=[FunctionCall("1", "{}", "search")]),
        lambda message: setattr(message.content[0], "arguments", "[]"),
    ),
    "tool_result": (
        FunctionExecutionResultMessage(
            content=[FunctionExecutionResult(content="long", name="search", call_id="1")]
        ),
        lambda message: setattr(message.content[0], "content", "truncated"),
    ),
    "nested_list": (
        create_report({"rows": ([1],)}),
        lambda message: message.content.value["rows"][0].append(2),
    ),
    "extra_field": (create_report(1), lambda message: setattr(message.content, "note", "new")),
    "unknown_type": (create_report(bytearray(b"a")), lambda message: message.content.value.pop()),
    "image_size": (
        MultiModalMessage(source="ann", content=[Image(PIL.Image.new("RGB", (8, 8)))]),
        lambda message: message.content[0].image.thumbnail((4, 4)),
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_only_a_message_that_was_mutated_in_place_is_serialized_again(name):
    message, mutate_message = MUTATIONS[name]
    owner = MessageList(create_text(), message, create_text())
    first_dumps = owner.dump()
    expected_first_dumps = copy.deepcopy(first_dumps)
    mutate_message(message)
    assert owner.dump() != first_dumps == expected_first_dumps
    assert owner.serialized_messages == [message]


@pytest.mark.parametrize(
    "edit_list",
    [
        lambda messages, new: [*messages, new],
        lambda messages, new: [*messages[1:], new],
        lambda messages, new: [new, messages[-1]],
        lambda messages, new: [messages[0], new, messages[2]],
        lambda messages, new: deque([new, *reversed(messages), messages[0]]),
    ],
    ids=["append", "trim", "summarize", "replace", "reorder"],
)
def test_only_the_new_message_of_an_edited_list_is_serialized(edit_list):
    owner = MessageList(*map(create_text, "abc"))
    owner.dump()
    new_message = create_text("new")
    owner.messages = edit_list(owner.messages, new_message)
    owner.dump()
    assert owner.serialized_messages == [new_message]
    owner.dump()
    assert owner.serialized_messages == []


def test_mutation_of_an_equal_replacement_is_detected():
    owner = MessageList(create_text())
    owner.dump()
    owner.messages[0] = copy.deepcopy(owner.messages[0])
    owner.dump()
    owner.messages[0].metadata = {}
    owner.dump()
    owner.messages[0].metadata["key"] = "new"
    assert owner.dump()[0]["metadata"] == {"key": "new"}


def test_mutation_in_a_deep_copy_of_the_owner_is_detected():
    owner = MessageList(create_text())
    owner.dump()
    copied_owner = copy.deepcopy(owner)
    copied_owner.messages[0].content = "new"
    assert copied_owner.dump() != owner.dump()
