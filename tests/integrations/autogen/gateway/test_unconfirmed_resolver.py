"""The tells and events that a worker had been sent when its stream or its gateway ended."""

import asyncio
import base64
import secrets

import grpc
import pytest
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import AgentRpcStub

from farro.limits import MIB
from farro_autogen.gateway import unconfirmed_resolver
from harness.autogen_agents import Command, Text
from harness.autogen_gateway import count_unconfirmed, wait_until_unhosted
from harness.polling import wait_until, wait_until_delivered


@pytest.fixture(autouse=True)
def shorten_sweep_period(monkeypatch):
    monkeypatch.setattr(unconfirmed_resolver, "_SWEEP_SECONDS", 0.1)


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, standalone_settings):
    is_sqlite = request.param == "sqlite"
    return standalone_settings["store"] if is_sqlite else request.getfixturevalue("postgres_url")


async def wait_for_dead_letter_count(client, expected_count):
    async def has_expected_count():
        return (await client.backlog()).dead_letters == expected_count

    await wait_until(has_expected_count)


async def test_unconfirmed_messages_of_lost_worker_are_dead_letters_that_replay_once(
    store_url, start_gateway, start_worker, recorder, monkeypatch
):
    monkeypatch.setattr(unconfirmed_resolver, "_PAGE_SIZE", 7)
    client = (host := await start_gateway(store=store_url)).silo.client
    texts = [*map(str, range(20)), secrets.token_hex(50_000)]
    async with grpc.aio.insecure_channel(host.address) as channel:
        stub, metadata = AgentRpcStub(channel), [("client-id", "crashing")]
        stream = stub.OpenChannel(metadata=metadata)
        for name in ("scripted", "other"):
            await stub.RegisterAgent(pb.RegisterAgentTypeRequest(type=name), metadata=metadata)
            subscription = pb.Subscription(
                id=name, typeSubscription=pb.TypeSubscription(topic_type="news", agent_type=name)
            )
            request = pb.AddSubscriptionRequest(subscription=subscription)
            await stub.AddSubscription(request, metadata=metadata)
        await client.tell("scripted/b", Text("confirmed"))
        request = (await stream.read()).request
        response = pb.RpcResponse(request_id=request.request_id, payload=request.payload)
        await stream.write(pb.Message(response=response))
        await client.tell("scripted/b", Text("unconfirmed"))
        await stream.read()
        for text in texts:
            await client.publish("news/a", Text(text))
            await stream.read()
        await wait_until_delivered(client)
    await wait_for_dead_letter_count(client, 2 * len(texts) + 1)
    assert "'crashing' disconnected" in (await client.dead_letters())[0].reason
    await wait_until_unhosted(host, "scripted")
    await start_worker(host, "scripted", "other")
    await client.replay_dead_letters()
    await wait_until(lambda: len(recorder.messages) == 2 * len(texts) + 1)
    assert recorder.get_texts("scripted/b") == ["unconfirmed"]
    assert recorder.get_texts("scripted/a") == recorder.get_texts("other/a") == texts


async def test_tell_whose_handler_fails_is_dead_letter(start_gateway, start_worker):
    await start_worker(host := await start_gateway(), "scripted")
    await host.silo.client.tell("scripted/a", Command("raise_error", "value"))
    [dead_letter] = await wait_until(host.silo.client.dead_letters)
    assert dead_letter.reason == "the handler in the gRPC worker failed: invalid value"


async def test_unconfirmed_events_of_crashed_gateway_are_dead_letters(
    store_url, start_gateway, start_worker, recorder
):
    crashing = await start_gateway(store=store_url, drain_timeout=0.1)
    await start_worker(crashing, "scripted")
    await start_worker(surviving := await start_gateway(store=store_url), "other", topics=["sport"])
    client = surviving.silo.client
    await client.publish("sport/a", Text("on the surviving gateway"))
    for index in range(3):
        await client.publish("news/a", Command("wait_at_gate", str(index)))
    await wait_until_delivered(client)
    await crashing.silo.crash()
    await wait_for_dead_letter_count(client, 3)
    dead_letters = await client.dead_letters()
    assert [dead_letter.data["argument"] for dead_letter in dead_letters] == ["0", "1", "2"]
    assert "its gateway stopped" in dead_letters[0].reason
    assert await count_unconfirmed(store_url) == 1


async def test_unconfirmed_event_of_stopped_gateway_is_dead_letter(start_gateway, start_worker):
    await start_worker(host := await start_gateway(), "scripted")
    await host.silo.client.publish("news/a", Command("wait_at_gate", "unfinished"))
    await wait_until_delivered(host.silo.client)
    await host.stop(0)
    await wait_for_dead_letter_count((await start_gateway()).silo.client, 1)


async def test_events_that_stopping_worker_discards_are_dead_letters(
    start_gateway, start_worker, recorder
):
    runtime = await start_worker(host := await start_gateway(), "scripted")
    client = host.silo.client
    await client.publish("news/a", Command("wait_at_gate", "slow"))
    await wait_until(lambda: recorder.messages)
    stopping = asyncio.create_task(runtime.stop())
    for text in ("last", "discarded"):
        await client.publish("news/a", Text(text))
    await wait_until_delivered(client)
    recorder.gate.set()
    await stopping
    await wait_for_dead_letter_count(client, 3)
    assert "discarded" not in recorder.get_texts("scripted/a")


async def test_event_older_than_timeout_is_deleted(
    start_gateway, start_worker, recorder, cluster_settings
):
    await start_worker(host := await start_gateway(timeout=0.3), "scripted")
    await host.silo.client.publish("news/a", Text("handled"))
    await wait_until_delivered(host.silo.client)

    async def is_deleted():
        return not await count_unconfirmed(cluster_settings["store"])

    await wait_until(is_deleted)
    assert await host.silo.client.dead_letters() == []


async def test_event_of_maximum_size_becomes_dead_letter(start_gateway, start_worker):
    size_options = [(f"grpc.max_{side}_message_length", 32 * MIB) for side in ("send", "receive")]
    host = await start_gateway(extra_grpc_config=size_options)
    runtime = await start_worker(host, "scripted", extra_grpc_config=size_options)
    # Random text, which stays above 12 MiB when it is compressed.
    text = base64.b85encode(secrets.token_bytes(25 * MIB // 2)).decode()
    await host.silo.client.publish("news/a", Text(text))
    await wait_until_delivered(host.silo.client)
    await runtime.stop()
    [dead_letter] = await wait_until(lambda: host.silo.client.dead_letters(limit=1))
    assert dead_letter.data == {"text": text}
