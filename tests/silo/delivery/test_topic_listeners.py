"""Clients that listen to a topic's live events."""

import asyncio
import random

import pytest

from farro import AgentId, RawMessage, TopicId
from farro.errors import AgentError, Overloaded
from farro_client import topic_listener
from harness.log_agents import Entry, Read, Relay, create_log_app
from harness.polling import wait_until


async def receive_events(listener, count):
    async with asyncio.timeout(20):
        return [await anext(listener) for _ in range(count)]


async def test_listener_receives_only_new_events_of_its_topic_and_classes(start_cluster):
    client = (await start_cluster(create_log_app(), 2)).client
    await client.publish("news/a", Entry(0))
    async with (
        client.listen("news/a", Entry) as filtered_listener,
        client.listen("news") as unfiltered_listener,
    ):
        await client.publish("other/a", Entry(1))
        await client.publish("news/b", Entry(2))
        await client.publish("news/a", Read())
        await client.call("log/x", Relay("news/a", [3], publish=True))
        [event] = await receive_events(filtered_listener, 1)
        assert (event.message, event.topic) == (Entry(3), TopicId("news", "a"))
        assert event.sender == AgentId("log", "x")
        messages = [event.message for event in await receive_events(unfiltered_listener, 3)]
        assert RawMessage("Read", {}) in messages
        assert {message.data.get("number") for message in messages} == {2, None, 3}


async def test_listener_receives_no_rolled_back_or_duplicate_event(start_cluster):
    client = (await start_cluster(create_log_app())).client
    async with client.listen("news", Entry) as events:
        with pytest.raises(AgentError):
            await client.call("log/x", Relay("news", [1, 2], True, checkpoint_at=2, fail=True))
        for _ in range(2):
            await client.publish("news", Entry(3), idempotency_key="k")
        await client.publish("news", Entry(5))
        assert [event.message.number for event in await receive_events(events, 3)] == [1, 3, 5]


async def test_listener_receives_each_event_once_across_membership_changes(start_cluster):
    cluster = await start_cluster(create_log_app(), 2)
    client, sent_numbers, done = cluster.client, [], asyncio.Event()

    async def publish_until_done(key):
        number = key
        while not done.is_set():
            await client.call(f"log/{key}", Relay("news", [number], publish=True))
            sent_numbers.append(number)
            number += 8

    async with (
        await cluster.connect() as other_client,
        other_client.listen("news", Entry) as events,
    ):
        publishers = asyncio.gather(*map(publish_until_done, range(8)))
        for remove_silo in (cluster.crash_silo, cluster.stop_silo):
            await cluster.add_silo()
            target_count = len(sent_numbers) + 50
            await wait_until(lambda target_count=target_count: len(sent_numbers) > target_count)
            await remove_silo(cluster.silos[0])
        done.set()
        await publishers
        received_numbers = [
            event.message.number for event in await receive_events(events, len(sent_numbers))
        ]
        assert sorted(received_numbers) == sorted(sent_numbers)


async def test_listener_receives_the_events_that_it_missed_while_disconnected(start_cluster):
    cluster = await start_cluster(create_log_app())
    text = random.Random(0).randbytes(20_000).hex()
    async with cluster.client.listen("news/x", Entry) as events:
        [silo] = cluster.silos
        await silo.client.publish("news/x", Entry(0))
        await receive_events(events, 1)
        await cluster.stop_silo(silo)
        undiscovered_silo = await cluster.add_silo()
        await undiscovered_silo.client.publish("news/y", Entry(-1))
        for number in (1, 2):
            await undiscovered_silo.client.publish("news/x", Entry(number, text))
        await cluster.stop_silo(undiscovered_silo)
        await cluster.add_silo(listen=silo.address)
        assert [event.message for event in await receive_events(events, 2)] == [
            Entry(1, text),
            Entry(2, text),
        ]


async def test_slow_listener_gets_its_buffered_events_and_then_overloaded(
    start_cluster, monkeypatch
):
    monkeypatch.setattr(topic_listener, "MAX_UNREAD_EVENTS", 2)
    client = (await start_cluster(create_log_app())).client
    async with client.listen("news", Entry) as events:
        for number in range(5):
            await client.publish("news", Entry(number))
        assert [event.message.number for event in await receive_events(events, 3)] == [0, 1, 2]
        with pytest.raises(Overloaded):
            await receive_events(events, 1)


async def test_closing_the_client_ends_its_listeners(start_cluster):
    client = await (await start_cluster(create_log_app())).connect()
    async with client.listen("news") as events:
        next_event = asyncio.create_task(anext(events, "ended"))
        await client.close()
        assert await next_event == "ended"
