"""Workers that follow .NET's rules. No test runs a real .NET worker."""

import grpc
import pytest
from autogen_core import PROTOBUF_DATA_CONTENT_TYPE, TopicId
from google.protobuf.wrappers_pb2 import StringValue

from harness.autogen_agents import NEWS_TOPIC, SCRIPTED_A, Text
from harness.dotnet_worker import DOTNET_USER_AGENT, DotnetWorker
from harness.polling import wait_until


@pytest.fixture
def start_dotnet_worker(stack):
    async def start_dotnet_worker(host, user_agent=DOTNET_USER_AGENT):
        worker = await stack.enter_async_context(DotnetWorker(host.address, user_agent))
        await worker.register_type("dotnet")
        await worker.add_subscription("first", "news", "dotnet")
        return worker

    return start_dotnet_worker


@pytest.fixture
def start_publisher(start_worker):
    return lambda host: start_worker(host, payload_serialization_format=PROTOBUF_DATA_CONTENT_TYPE)


@pytest.mark.parametrize("exclusive", [False, True])
async def test_worker_keeps_registrations_after_each_reconnection(
    start_gateway, start_dotnet_worker, start_publisher, exclusive
):
    host = await start_gateway(exclusive=exclusive)
    # With another user agent, the worker is sent the frames that it can't decode.
    worker, publisher = await start_dotnet_worker(host, "proxy"), await start_publisher(host)
    failures = [
        lambda: worker.send_request("unknown"),
        lambda: host.silo.client.publish("news/a", Text("JSON")),
        lambda: publisher.publish_message(StringValue(value="raise"), NEWS_TOPIC),
    ]
    for count, cause_failure in enumerate(failures, 1):
        await cause_failure()
        await wait_until(lambda count=count: len(worker.errors) == count)
        await worker.wait_for_stream()
        await publisher.publish_message(StringValue(value=str(count)), NEWS_TOPIC)
        await wait_until(lambda count=count: len(worker.events) == count)
    assert [text for text, _ in worker.events] == ["1", "2", "3"]


async def test_worker_of_stopped_gateway_keeps_registrations_on_another(
    start_gateway, start_dotnet_worker, start_publisher
):
    worker = await start_dotnet_worker(first := await start_gateway())
    await (await start_publisher(first)).publish_message(StringValue(value="1"), NEWS_TOPIC)
    await wait_until(lambda: worker.events)
    worker.set_address((second := await start_gateway()).address)
    await first.stop(0)
    await (await start_publisher(second)).publish_message(StringValue(value="2"), NEWS_TOPIC)
    await wait_until(lambda: len(worker.events) == 2)
    [error] = worker.errors
    assert (error.code(), error.details()) == (
        grpc.StatusCode.UNAVAILABLE,
        "the gateway is stopping",
    )


async def test_response_confirms_earlier_events(
    start_gateway, start_dotnet_worker, start_publisher
):
    worker = await start_dotnet_worker(host := await start_gateway())
    client, publisher = host.silo.client, await start_publisher(host)
    await publisher.publish_message(StringValue(value="confirmed"), NEWS_TOPIC)
    await wait_until(lambda: worker.events)
    await worker.send_request("dotnet", "round trip")
    await wait_until(lambda: worker.replies)
    await publisher.publish_message(StringValue(value="raise"), TopicId("news", "failing"))
    dead_letters = await wait_until(client.dead_letters)
    assert [dead_letter.target for dead_letter in dead_letters] == ["dotnet/failing"]


async def test_worker_is_sent_only_protobuf_payloads(
    start_gateway, start_dotnet_worker, start_publisher, caplog
):
    worker = await start_dotnet_worker(host := await start_gateway())
    client = host.silo.client
    await worker.send_request("unknown")
    await wait_until(lambda: "UnknownAgentType" in caplog.text)
    with pytest.raises(Exception, match="only Protobuf payloads"):
        await client.call("dotnet/a", Text("JSON"))
    await client.publish("news/a", Text("JSON"))
    [dead_letter] = await wait_until(client.dead_letters)
    assert "only Protobuf payloads" in dead_letter.reason
    await (await start_publisher(host)).publish_message(StringValue(value="1"), NEWS_TOPIC)
    await wait_until(lambda: worker.events)
    assert worker.errors == []


async def test_equal_subscription_outlives_removal_and_absent_sender_is_omitted(
    start_gateway, start_dotnet_worker, start_publisher
):
    worker = await start_dotnet_worker(host := await start_gateway())
    await worker.add_subscription("second", "news", "dotnet")
    with pytest.raises(grpc.RpcError, match="already exists"):
        await worker.add_subscription("second", "sport", "dotnet")
    await worker.remove_subscription("first")
    publisher = await start_publisher(host)
    await publisher.publish_message(StringValue(value="1"), NEWS_TOPIC)
    await publisher.publish_message(StringValue(value="2"), NEWS_TOPIC, sender=SCRIPTED_A)
    await wait_until(lambda: len(worker.events) == 2)
    assert worker.events == [("1", None), ("2", "scripted")]
    await worker.remove_subscription("second")
    assert await host.silo.client.subscriptions() == []
