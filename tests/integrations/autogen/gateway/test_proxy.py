"""Calls, tells and events that reach a worker through its agents' proxies."""

import asyncio

import pytest
from autogen_core import PROTOBUF_DATA_CONTENT_TYPE, AgentId, TopicId, TypeSubscription
from google.protobuf.wrappers_pb2 import StringValue

from farro import Agent, AgentError, App, handler
from farro_autogen.gateway import proxy
from harness.autogen_agents import (
    NEWS_TOPIC,
    SCRIPTED_A,
    Add,
    Command,
    DurableCounter,
    ScriptedAgent,
    Text,
    Total,
)
from harness.autogen_gateway import KEYS, wait_until_unhosted
from harness.polling import wait_until


async def is_backlog_empty(host):
    return not (await host.silo.client.backlog()).waiting


async def test_event_reaches_each_agent_once_and_in_order(start_gateway, start_worker, recorder):
    first, second = await start_gateway(), await start_gateway()
    for host in (first, first, second):
        runtime = await start_worker(host, "scripted", "other")
        await runtime.add_subscription(TypeSubscription("sport", "other"))
    client, texts = await start_worker(second), [str(index) for index in range(12)]
    await asyncio.sleep(0.2)
    for text in texts:
        for key in KEYS[:8]:
            await client.publish_message(Text(text), TopicId(("news", "sport")[int(text) % 2], key))
    await wait_until(lambda: len(recorder.messages) >= 8 * 18)
    await wait_until(lambda: is_backlog_empty(first))
    for key in KEYS[:8]:
        assert (recorder.get_texts(f"scripted/{key}"), recorder.get_texts(f"other/{key}")) == (
            texts[::2],
            texts,
        )


async def test_events_are_stored_while_worker_is_disconnected(
    start_gateway, start_worker, recorder
):
    host = await start_gateway()
    await (await start_worker(host, "scripted")).stop()
    await wait_until_unhosted(host, "scripted")
    client = await start_worker(host)
    for index in range(50):
        await client.publish_message(Text(str(index)), NEWS_TOPIC, message_id=f"id-{index}")

    async def are_all_events_stored():
        return (await host.silo.client.backlog()).waiting == {"scripted": 50}

    await wait_until(are_all_events_stored)
    await start_worker(host, "scripted")
    await wait_until(lambda: len(recorder.messages) == 50)
    assert recorder.get_texts("scripted/a") == [str(index) for index in range(50)]
    assert recorder.contexts[-1].message_id == "id-49"


async def test_event_with_no_worker_subscription_is_dead_lettered(
    start_gateway, start_worker, monkeypatch
):
    monkeypatch.setattr(proxy, "_REGISTRATION_TIMEOUT_SECONDS", 0.5)
    host = await start_gateway()
    await host.silo.client.subscribe("news", "scripted")
    runtime = await start_worker(host, "scripted", topics=())
    await runtime.publish_message(Text("unmatched"), NEWS_TOPIC)
    [dead_letter] = await wait_until(host.silo.client.dead_letters)
    assert "has no subscription to news/a" in dead_letter.reason


class NativeAgent(Agent):
    @handler
    async def add_amount(self, message: Add) -> Total:
        await self.publish("news/a", Text("from a native agent"))
        return Total(len((await self.call("scripted/b", Text("abc"), reply=Text)).text), 0)


async def test_workers_native_agents_and_runtimes_exchange_messages(
    start_gateway, start_worker, recorder, create_runtime, cluster_settings
):
    (app := App()).agent("native")(NativeAgent)
    host, runtime = await start_gateway(app=app), create_runtime(**cluster_settings)
    await DurableCounter.register(runtime, "counter", DurableCounter)
    await ScriptedAgent.register(runtime, "in_runtime", lambda: ScriptedAgent(recorder))
    await runtime.add_subscription(TypeSubscription("news", "in_runtime"))
    await runtime.start()
    json_worker = await start_worker(host, "scripted")
    protobuf_worker = await start_worker(
        host, payload_serialization_format=PROTOBUF_DATA_CONTENT_TYPE
    )
    assert (await json_worker.send_message(Add(2), AgentId("counter", "a"))).value == 2
    assert await json_worker.send_message(Add(0), AgentId("native", "a")) == Total(3, 0)
    assert await runtime.send_message(Command("relay_text", "in_runtime/b"), SCRIPTED_A) == Text(
        "relayed"
    )
    await protobuf_worker.publish_message(StringValue(value="from a worker"), NEWS_TOPIC)
    await runtime.publish_message(StringValue(value="from a runtime"), NEWS_TOPIC)
    await host.silo.client.tell("scripted/c", Text("told"))
    await wait_until(lambda: len(recorder.messages) == 9)
    for agent in ("scripted/a", "in_runtime/a"):
        received = [message for address, message in recorder.messages if address == agent]
        assert Text("from a native agent") in received
        assert {message.value for message in received if isinstance(message, StringValue)} == {
            "from a worker",
            "from a runtime",
        }
    with pytest.raises(AgentError, match="invalid value"):
        await runtime.send_message(Command("raise_error", "value"), SCRIPTED_A)
