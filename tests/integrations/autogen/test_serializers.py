"""Messages and replies survive the round trip between processes."""

import json
import math

import pytest
from autogen_agentchat.messages import MultiModalMessage
from autogen_core import AgentId, Image, UnknownPayload, try_get_known_serializers_for_type
from google.protobuf.wrappers_pb2 import StringValue
from PIL import Image as PilImage

from farro import AgentError, InvalidMessage, TooLarge, UnknownAgentType
from harness.autogen_agents import NEWS_TOPIC, SCRIPTED_A, Command, Item, Order, Text


@pytest.mark.parametrize(
    "message",
    [
        Text("é\0"),
        Order(items=[Item(name="tea")]),
        StringValue(value="proto"),
        UnknownPayload("Foreign", "application/octet-stream", b"\xff\0"),
        UnknownPayload("Foreign", "application/json", b'{"$content_type":"a","$bytes":""}'),
        UnknownPayload("Foreign", "application/json", json.dumps({"x": math.nan}).encode()),
        "plain",
        {"a": [1, None]},
        None,
    ],
)
async def test_each_message_kind_survives_round_trip(
    start_silo_runtime, start_client_runtime, message
):
    assert (
        await start_client_runtime(await start_silo_runtime()).send_message(
            message, AgentId("echo", "a")
        )
        == message
    )


async def test_image_in_message_survives_round_trip(start_silo_runtime, start_client_runtime):
    (silo := await start_silo_runtime()).add_message_serializer(
        try_get_known_serializers_for_type(MultiModalMessage)
    )
    image = Image(PilImage.new("RGB", (2, 2), "red"))
    message = MultiModalMessage(source="user", content=["look", image])
    reply = await start_client_runtime(silo).send_message(message, AgentId("echo", "a"))
    assert reply.content[1].to_base64() == image.to_base64()


async def test_custom_serializer_takes_precedence(start_silo_runtime, start_client_runtime):
    class UppercaseSerializer:
        data_content_type, type_name = "text/plain", "Text"

        def serialize(self, message):
            return message.text.upper().encode()

        def deserialize(self, payload):
            return Text(payload.decode())

    client = start_client_runtime(silo := await start_silo_runtime())
    for runtime in (client, silo):
        runtime.add_message_serializer(UppercaseSerializer())
    assert await client.send_message(Text("quiet"), SCRIPTED_A) == Text("QUIET")


async def test_invalid_messages_are_rejected_and_later_calls_succeed(
    start_silo_runtime, start_client_runtime
):
    client = start_client_runtime(await start_silo_runtime())
    with pytest.raises(InvalidMessage, match=r"Text\.text"):
        await client.send_message(Text(5), SCRIPTED_A)
    with pytest.raises(TooLarge):
        await client.publish_message(Text("x" * 17_000_000), NEWS_TOPIC)
    with pytest.raises(InvalidMessage, match="message_id"):
        await client.send_message(Text(""), SCRIPTED_A, message_id="x" * 5000)
    with pytest.raises(AgentError, match="TooLarge"):
        await client.send_message(Command("create_text", "17000000"), SCRIPTED_A)
    with pytest.raises(UnknownAgentType, match="counter"):
        await client.send_message(Text(""), AgentId("unknown", "a"))
    assert (
        len((await client.send_message(Command("create_text", "5000000"), SCRIPTED_A)).text)
        == 5_000_000
    )
