"""SDK messages and registered classes in the fields of an application's pydantic model."""

import json
from collections.abc import Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field, RootModel, field_serializer, field_validator

from farro import InvalidValue, register_converter
from farro.codec import UnknownFields, get_codec
from farro.codec.schema import SchemaGenerator
from harness.model_responses import assert_round_trip, create_chat_completion


class Vector:
    def __init__(self, items):
        self.items = items

    def __eq__(self, other):
        return self.items == other.items


register_converter(Vector, list[float], lambda vector: vector.items, Vector)


class Index(BaseModel, arbitrary_types_allowed=True):
    vectors: list[Vector] = Field([], max_length=2)
    children: list[Index] = []

    @field_validator("vectors")
    @classmethod
    def check_vectors(cls, vectors):
        if not all(vector.items for vector in vectors):
            raise ValueError("a vector is empty")
        return vectors


def test_model_holds_response_that_violates_its_types_and_mixed_history():
    from openai.types.chat import ChatCompletion, ChatCompletionMessageParam

    class Chat(BaseModel):
        messages: list[ChatCompletionMessageParam] = []
        last_completion: ChatCompletion | None = None
        started: datetime = datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Paris"))

    completion = create_chat_completion()
    message = completion.choices[0].message
    chat = Chat(last_completion=completion)
    chat.messages += [message, message.model_dump()]
    assert assert_round_trip(Chat, chat).started.tzinfo == chat.started.tzinfo
    codec, generator, unknown = get_codec(Chat), SchemaGenerator(), UnknownFields()
    body = codec.encode(chat)
    codec.decode(body, unknown)
    assert unknown.list_names() == []
    schema = generator.generate_schema(codec.converter) | {"$defs": generator.definitions}
    jsonschema_rs.validate(schema, json.loads(body))
    assert "last_completion" in str(schema) and len(json.dumps(schema)) < 2000


def test_model_keeps_subclasses_of_base_message_and_reads_untagged_json():
    from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage

    class Chat(BaseModel):
        messages: Sequence[BaseMessage]

    history = [HumanMessage("hello"), AIMessage("hi")]
    assert_round_trip(Chat, Chat(messages=history))
    history_class = RootModel[list[AnyMessage]]
    stored = history_class(history)
    assert_round_trip(history_class, stored)
    assert get_codec(history_class).decode(stored.model_dump_json().encode()) == stored


def test_registered_class_round_trips_in_nested_model():
    index = Index(children=[Index(vectors=[Vector([1.0])])])
    assert_round_trip(Index, index)
    assert json.loads(get_codec(Index).encode(index))["children"][0]["vectors"] == [[1.0]]


@pytest.mark.parametrize(
    ("vectors", "error"),
    [
        ([["a"]], r"\[0\]\[0\]: expected float"),
        ([[]], ": Value error, a vector is empty"),
        ([[1.0]] * 3, ": List should have at most 2 items"),
    ],
)
def test_invalid_field_is_rejected_with_its_path(vectors, error):
    with pytest.raises(InvalidValue, match=rf"Index\.children\[0\]\.vectors{error}"):
        get_codec(Index).decode(json.dumps({"children": [{"vectors": vectors}]}).encode())
    index = Index(children=[Index()])
    index.children[0].vectors = [Vector(items) for items in vectors]
    with pytest.raises(InvalidValue, match=r"Index\.children\[0\]\.vectors"):
        get_codec(Index).encode(index)


def test_field_with_own_serializer_is_left_to_pydantic():
    class Custom(BaseModel, arbitrary_types_allowed=True):
        vector: Vector

        @field_serializer("vector")
        def serialize_vector(self, vector):
            return len(vector.items)

        @field_validator("vector", mode="before")
        @classmethod
        def parse_vector(cls, data):
            return Vector([0.0] * data)

    assert get_codec(Custom).encode(Custom(vector=2)) == b'{"vector":2}'
