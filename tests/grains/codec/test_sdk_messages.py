"""The message types of model SDKs. Each test imports its SDK, so that collection stays fast."""

import enum
import json
import sys
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import jsonschema_rs
import pytest
from pydantic import BaseModel, PrivateAttr, RootModel

from farro import Agent, App, InvalidValue, handler, migration
from farro.codec import UnknownFields, get_codec
from farro.codec.schema import SchemaGenerator
from farro_silo.http.openapi import build_document
from farro_silo.testing import LocalCluster
from harness.model_responses import (
    ANTHROPIC_MESSAGE,
    CHAT_COMPLETION,
    RESPONSE,
    Invoice,
    assert_round_trip,
    create_chat_completion,
    create_client,
)

PNG_BYTES = b"\x89PNG\xff"


class Priority(enum.Enum):
    HIGH = 1


@dataclass
class Receipt:
    amount: Decimal
    priority: Priority = Priority.HIGH

    def __post_init__(self):
        self.summary = f"paid {self.amount}"

    @migration
    @staticmethod
    def rename_total(fields):
        return {"amount" if name == "total" else name: item for name, item in fields.items()}


class Connection(BaseModel):
    _socket: Any = PrivateAttr(None)


class Numbers(RootModel[list[int]]):
    pass


def decode_external(annotation, data):
    body = json.dumps(data).encode()
    return get_codec(annotation).decode(body, UnknownFields(rejects_unknown=True))


def assert_matches_schema(annotation, value):
    codec, generator = get_codec(annotation), SchemaGenerator()
    schema = generator.generate_schema(codec.converter) | {"$defs": generator.definitions}
    jsonschema_rs.validate(schema, json.loads(codec.encode(value)))
    assert len(json.dumps(schema)) < 2000


def test_chat_completion_that_violates_its_types_round_trips():
    completion = create_chat_completion()
    decoded = assert_round_trip(type(completion), completion)
    assert decoded.to_dict(warnings=False) == CHAT_COMPLETION
    assert decoded._request_id == "1"
    assert_matches_schema(type(completion), completion)


def test_chat_history_with_response_objects_produces_same_request_after_round_trip():
    from openai.types.chat import ChatCompletionMessageParam

    message = create_chat_completion().choices[0].message
    history = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        message,
        message.model_dump(),
        {"role": "assistant", "content": None, "tool_calls": message.tool_calls},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    decoded = assert_round_trip(list[ChatCompletionMessageParam], history)
    requests = []
    client = create_client("openai.OpenAI", CHAT_COMPLETION, requests)
    for messages in (history, decoded):
        client.chat.completions.create(model="test", messages=messages)
    assert requests[0] == requests[1]
    assert json.loads(get_codec(ChatCompletionMessageParam).encode(history[0])) == history[0]
    assert_matches_schema(list[ChatCompletionMessageParam], history)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_response_and_its_output_in_input_list_round_trip():
    from openai.types.responses import Response, ResponseInputItemParam

    response = create_client("openai.OpenAI", RESPONSE).responses.create(model="test", input="")
    assert assert_round_trip(Response, response).to_dict() == response.to_dict()
    history = [{"role": "user", "content": "hello"}, *response.output]
    assert_round_trip(list[ResponseInputItemParam], history)
    assert_matches_schema(Response, response)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_structured_output_keeps_its_parsed_model():
    from openai.types.chat import ChatCompletion, ParsedChatCompletion

    completion = create_client("openai.OpenAI", CHAT_COMPLETION).chat.completions.parse(
        model="test", messages=[], response_format=Invoice
    )
    for annotation in (type(completion), ChatCompletion, ParsedChatCompletion[Invoice]):
        decoded = assert_round_trip(annotation, completion)
        assert decoded.choices[0].message.parsed == Invoice(total=3)
    response = create_client("openai.OpenAI", RESPONSE).responses.parse(
        model="test", input="", text_format=Invoice
    )
    assert assert_round_trip(type(response), response).output_parsed == Invoice(total=3)


def test_anthropic_message_and_history_with_its_blocks_round_trip():
    from anthropic.types import ContentBlock, Message, MessageParam

    requests = []
    client = create_client("anthropic.Anthropic", ANTHROPIC_MESSAGE, requests)
    message = client.messages.create(model="test", max_tokens=1, messages=[])
    assert assert_round_trip(Message, message).to_dict(warnings=False) == ANTHROPIC_MESSAGE
    assert_round_trip(list[ContentBlock], message.content)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    history = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": message.content[1:3]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
    ]
    for messages in (history, assert_round_trip(list[MessageParam], history)):
        client.messages.create(model="test", max_tokens=1, messages=messages)
    assert requests[1] == requests[2]
    assert_matches_schema(list[MessageParam], history)


async def test_pydantic_ai_history_round_trips_and_continues_run():
    import pydantic_ai
    from pydantic_ai.messages import BinaryContent, ImageUrl, ModelMessage, ModelMessagesTypeAdapter
    from pydantic_ai.models.test import TestModel
    from pydantic_ai.usage import RequestUsage

    agent = pydantic_ai.Agent(TestModel(), instructions="Be brief.", output_type=Invoice)

    @agent.tool_plain
    async def refund(order: int) -> Receipt:
        return Receipt(Decimal("1.50"))

    prompt = ["hello", BinaryContent(PNG_BYTES, media_type="image/png"), ImageUrl("data:,a.png")]
    history = (await agent.run(prompt)).all_messages()
    history[1].usage = RequestUsage(input_tokens=1, undeclared_tokens=2)
    decoded = assert_round_trip(list[ModelMessage], history)
    assert_round_trip(type(history[1]), history[1])
    assert_matches_schema(list[ModelMessage], history)
    result = await agent.run("again", message_history=decoded)
    assert len(result.all_messages()) > len(history)
    sdk_json = json.loads(ModelMessagesTypeAdapter.dump_json(history[:2]))
    assert decode_external(list[ModelMessage], sdk_json)[1] == history[1]


@pytest.mark.filterwarnings("ignore:`RetryPromptPart` is deprecated")
def test_deprecated_pydantic_ai_part_round_trips():
    from pydantic_ai.messages import RetryPromptPart

    error = {"type": "missing", "loc": ("order", 0), "msg": "Field required", "input": {}}
    assert_round_trip(RetryPromptPart, RetryPromptPart([error]))


def test_langchain_history_keeps_classes_and_generated_ids():
    from langchain_core import messages
    from langchain_core.documents import Document

    history = [
        messages.SystemMessage("Be brief."),
        messages.HumanMessage([{"type": "image", "data": PNG_BYTES}], source="web"),
        messages.AIMessage(
            "",
            tool_calls=[{"name": "refund", "args": {"order": 1}, "id": "1"}],
            usage_metadata={"input_tokens": 1, "output_tokens": 1, "total_tokens": 2},
            additional_kwargs={"parsed": Invoice(total=3)},
        ),
        messages.ToolMessage("done", tool_call_id="1", artifact=[Document("text")]),
        messages.AIMessageChunk("a") + messages.AIMessageChunk("b"),
    ]
    for annotation in (list[messages.AnyMessage], list[messages.BaseMessage]):
        decoded = assert_round_trip(annotation, history)
        assert [message.id for message in decoded] == [message.id for message in history]
        assert_matches_schema(annotation, history)
    for message in history:
        assert_round_trip(type(message), message)


@pytest.mark.parametrize(
    "artifact",
    [
        (1, {2}, frozenset({b"3"})),
        {1: "a", (2, 3): "b", "\ud800": "c"},
        {"$type": "builtins:tuple", "$value": [1]},
        [float("inf"), -(2**70), "\ud800", bytearray(b"a")],
        datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
        Numbers([1]),
    ],
    ids=ascii,
)
def test_untyped_field_keeps_value_that_is_not_plain_json(artifact):
    from langchain_core.messages import ToolMessage

    assert_round_trip(ToolMessage, ToolMessage("", tool_call_id="1", artifact=artifact))


def test_application_dataclass_in_untyped_field_keeps_attributes_and_is_migrated():
    from langchain_core.messages import ToolMessage

    codec, receipt = get_codec(ToolMessage), Receipt(Decimal(2))
    body = codec.encode(ToolMessage("", tool_call_id="1", artifact=receipt))
    assert vars(codec.decode(body.replace(b'"amount"', b'"total"')).artifact) == vars(receipt)


def test_value_that_cannot_be_restored_is_rejected_with_its_path():
    from openai.types.chat import ChatCompletionMessageParam

    @dataclass
    class Local:
        pass

    codec = get_codec(list[ChatCompletionMessageParam])
    for content in (iter([]), Local(), Connection(), object()):
        with pytest.raises(InvalidValue) as raised:
            codec.encode([{"role": "user", "content": [content]}])
        assert raised.value.path == "[0]['content'][0]"
    for item in ("hello", Invoice(total=3)):
        with pytest.raises(InvalidValue, match=r"\[0\]: expected openai type, got"):
            codec.encode([item])


def test_union_distinguishes_sdk_members_from_other_members():
    from openai.types.chat import ChatCompletionMessage, ChatCompletionMessageParam

    message = create_chat_completion().choices[0].message
    values = [Invoice(total=3), {"total": 3}, message, "text", b"text", None]
    for sdk_type in (ChatCompletionMessageParam, ChatCompletionMessage | dict[str, int]):
        for annotation in (sdk_type | Invoice, Invoice | sdk_type):
            assert_round_trip(list[annotation | str | bytes | None], values)
            assert_matches_schema(list[annotation | str | bytes | None], values)


def test_untagged_json_is_validated_and_decoded_as_declared_class():
    from langchain_core.messages import AnyMessage, HumanMessage
    from openai.types.chat import ChatCompletionMessageParam

    expected = HumanMessage("hello", id="1")
    assert decode_external(AnyMessage, expected.model_dump()) == expected
    with pytest.raises(InvalidValue, match=r"HumanMessage\.content"):
        decode_external(HumanMessage, {"content": 1})
    param = {"role": "user", "content": "hello"}
    assert decode_external(ChatCompletionMessageParam, param) == param
    for invalid in ({"role": "user"}, {"role": "usr", "content": "hello"}):
        with pytest.raises(InvalidValue):
            decode_external(ChatCompletionMessageParam, invalid)


def test_json_as_store_format_1_wrote_it_decodes_to_same_message():
    from langchain_core.messages import AIMessage, AnyMessage

    expected = AIMessage("hello", id="1")
    body = json.dumps({"$type": "AIMessage"} | expected.model_dump()).encode()
    assert get_codec(AnyMessage).decode(body, UnknownFields()) == expected
    tagged_list = b'{"$type": "list[AIMessage | HumanMessage]", "$value": [%b]}' % body
    assert get_codec(list[AnyMessage] | list[str]).decode(tagged_list) == [expected]


def test_class_that_sdk_has_moved_is_found_in_parent_package():
    completion = create_chat_completion()
    codec = get_codec(type(completion))
    body = codec.encode(completion)
    moved_body = body.replace(b"chat_completion:ChatCompletion", b"removed:ChatCompletion")
    assert moved_body != body and codec.decode(moved_body) == completion


@pytest.mark.parametrize(
    ("tag", "reason"),
    [
        ("this:Unknown", "not defined in any imported module"),
        ("collections:OrderedDict", "can't be restored"),
        ("harness.model_responses:Invoice", "hand-written JSON can't name"),
        ("builtins:int", "invalid builtins:int"),
    ],
)
def test_hand_written_json_cannot_name_other_classes(tag, reason):
    from openai.types.chat import ChatCompletionUserMessageParam

    with pytest.raises(InvalidValue, match=reason):
        decode_external(ChatCompletionUserMessageParam, {"role": "user", "content": {"$type": tag}})
    assert "this" not in sys.modules


def test_tag_of_undeclared_class_is_rejected():
    from langchain_core.messages import AIMessage, HumanMessage

    with pytest.raises(InvalidValue, match="expected AIMessage, got HumanMessage"):
        get_codec(AIMessage).decode(get_codec(HumanMessage).encode(HumanMessage("hello")))


async def test_sdk_types_work_as_message_reply_and_state_across_restart():
    from openai.types.chat import ChatCompletionMessage, ChatCompletionMessageParam

    @dataclass
    class History:
        messages: list[ChatCompletionMessageParam] = field(default_factory=list)

    app = App()

    @app.agent("chat")
    class Chat(Agent[History]):
        @handler
        async def append(self, message: ChatCompletionMessage) -> History:
            self.state.messages += [{"role": "user", "content": "hello"}, message]
            return self.state

    message = create_chat_completion().choices[0].message
    async with LocalCluster(app, silos=1) as cluster:
        await cluster.client.call("chat/1", message, reply=History)
        await cluster.restart()
        history = await cluster.client.call("chat/1", message, reply=History)
    assert history.messages == [{"role": "user", "content": "hello"}, message] * 2
    assert "chat.History" in str(build_document([app.types["chat"].record], requires_token=False))
