"""Publishing, subscriptions and retained events."""

import asyncio
from dataclasses import dataclass

import pytest

from farro import Agent, AgentId, App, TopicId, handler
from farro.errors import InvalidMessage
from farro.subscriptions import Subscription
from harness.log_agents import Entry, Log, Read, Relay, create_log_app
from harness.polling import wait_until, wait_until_delivered, wait_until_draining


@dataclass
class OtherMessage:
    pass


async def test_event_that_matches_two_subscriptions_is_delivered_once(start_cluster, shared_state):
    client = (
        await start_cluster(create_log_app(topics=["news.eu"], topic_prefixes=["news", ""]))
    ).client
    await client.publish("news.eu/x", Entry(1))
    await client.publish("other", Entry(2))
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [1]
    assert await client.call("log/default", Read()) == [2]
    contexts = {(delivery.sender, delivery.topic) for delivery in shared_state.deliveries}
    assert contexts == {(None, TopicId("news.eu", "x")), (None, TopicId("other"))}


async def test_publisher_does_not_receive_its_own_event(start_cluster, shared_state):
    client = (await start_cluster(create_log_app("a", "b", topics=["news"]))).client
    await client.call("a/x", Relay("news/x", [1], publish=True))
    await wait_until_delivered(client)
    assert [delivery.sender for delivery in shared_state.deliveries] == [AgentId("a", "x")]
    assert await client.call("b/x", Read()) == [1]


async def test_subscriber_without_a_handler_is_not_activated(start_cluster):
    cluster = await start_cluster(create_log_app(topics=["news"]))
    await cluster.client.subscribe("news", "late")
    await cluster.client.publish("news/x", OtherMessage())
    await cluster.silos[0].host(create_log_app("late").types["late"])
    await wait_until_delivered(cluster.client)
    await wait_until(lambda: cluster.silos[0].activations == 0)
    assert await cluster.client.dead_letters() == []


async def test_every_silo_applies_a_subscription_change_before_the_change_returns(start_cluster):
    cluster = await start_cluster(create_log_app("log", "other"), 3)
    client = cluster.client
    await client.subscribe("news", "other")

    def publish_from_agents(number):
        relay = Relay("news/x", [number], publish=True)
        return asyncio.gather(*(client.call(f"other/{key}", relay) for key in range(10)))

    await publish_from_agents(1)
    await client.subscribe("ne", "log", prefix=True)
    await publish_from_agents(2)
    assert await client.unsubscribe("ne", "log", prefix=True)
    await publish_from_agents(3)
    assert not await client.unsubscribe("ne", "log", prefix=True)
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [2] * 10


async def test_retained_events_go_only_to_the_first_subscriber(start_cluster):
    cluster = await start_cluster(create_log_app("a", "b"))
    client = cluster.client
    await asyncio.gather(*(client.publish("news.eu/x", Entry(number)) for number in range(600)))
    await client.publish("newt/x", Entry(-1))
    await cluster.restart()
    assert (await client.backlog()).held_events == 601
    await client.subscribe("news", "a", prefix=True)
    await wait_until_delivered(client)
    await client.subscribe("news.eu", "b")
    await wait_until_delivered(client)
    assert await client.call("a/x", Read()) == list(range(600))
    assert await client.call("b/x", Read()) == []
    assert (await client.backlog()).held_events == 1


async def test_retained_event_is_deleted_after_hold_events_seconds(
    start_cluster, short_sweep_interval
):
    client = (await start_cluster(create_log_app(), hold_events=0.05)).client
    await client.publish("news/x", Entry(1))

    async def is_deleted():
        return (await client.backlog()).held_events == 0

    await wait_until(is_deleted)
    assert (await client.backlog()).dropped_events == 1
    assert await client.dead_letters() == []


async def test_subscribe_with_last_backfills_only_recent_events_and_only_once(start_cluster, store):
    client = (await start_cluster(create_log_app("a", "b"))).client
    await client.subscribe("news", "a")
    await client.publish("news/x", Entry(1))
    await store.database.execute("UPDATE events SET sent_at = sent_at - 61")
    await client.publish("news/x", Entry(2))
    for agent_type in "abb":
        await client.subscribe("news", agent_type, last=60)
    await wait_until_delivered(client)
    assert await client.call("a/x", Read()) == [1, 2]
    assert await client.call("b/x", Read()) == [2]
    with pytest.raises(InvalidMessage, match="last="):
        await client.subscribe("news", "b", last=61)


@pytest.mark.parametrize("is_retained", [True, False])
async def test_subscribing_concurrently_with_publishers_misses_no_event(start_cluster, is_retained):
    cluster = await start_cluster(create_log_app("log", "other"), 3)
    client, sent_counts, subscribed = cluster.client, [0] * 6, asyncio.Event()
    if not is_retained:
        await client.subscribe("news", "other")

    async def publish_batches(key):
        remaining_batches = 10
        while remaining_batches := remaining_batches - subscribed.is_set():
            numbers = list(range(sent_counts[key], sent_counts[key] + 5))
            await client.call(f"other/from-{key}", Relay(f"news/{key}", numbers, publish=True))
            sent_counts[key] += 5

    publishers = asyncio.gather(*map(publish_batches, range(6)))
    await wait_until(lambda: sum(sent_counts) > 600)
    await client.subscribe("news", "log", last=0 if is_retained else 60)
    subscribed.set()
    await publishers
    await wait_until_delivered(client)
    for key, count in enumerate(sent_counts):
        assert await client.call(f"log/{key}", Read()) == list(range(count))


async def test_redeployment_replaces_only_declared_subscriptions(start_cluster, shared_state):
    cluster = await start_cluster(create_log_app(topics=["dropped", "kept", "ended"]))
    await cluster.client.subscribe("added", "log")
    await cluster.client.unsubscribe("ended", "log")
    app = create_log_app(topics=["kept", "ended"], topic_prefixes=["new"])
    app.provide("shared_state", shared_state)
    await cluster.add_silo(app)
    await cluster.stop_silo(cluster.silos[0])
    await cluster.restart()
    assert await cluster.client.subscriptions() == [
        Subscription("added", "log"),
        Subscription("kept", "log"),
        Subscription("new", "log", prefix=True),
    ]
    [record] = await cluster.client.agent_types()
    assert (record.description, record.messages) == (Log.__doc__, ["Entry", "Read", "Relay"])


async def test_ten_thousand_subscriptions_can_be_declared(start_cluster):
    client = (
        await start_cluster(create_log_app(topics=[f"t{number}" for number in range(10_000)]))
    ).client
    await client.publish("t9999/x", Entry(1))
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [1]


async def test_turn_can_subscribe_and_publish_while_its_silo_drains(start_cluster, shared_state):
    app = App()

    @app.agent("late")
    class LatePublisher(Agent):
        @handler
        async def subscribe_and_publish(self, message: OtherMessage) -> None:
            shared_state.gates["started"].set()
            await shared_state.gates["release"].wait()
            await self.subscribe("news", "log")
            await self.publish("news", Entry(1))

    cluster = await start_cluster(app)
    call = asyncio.create_task(cluster.client.call("late/x", OtherMessage(), timeout=20))
    await wait_until(shared_state.gates["started"].is_set)
    stop_task = asyncio.create_task(cluster.stop_silo(cluster.silos[0]))
    await wait_until_draining(cluster)
    shared_state.gates["release"].set()
    await call
    await stop_task
