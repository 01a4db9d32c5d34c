"""Long backfills, and the limits on retained events and dead letters."""

import asyncio
import random

import pytest

from farro import Overloaded
from farro.system_messages import MESSAGE_REGISTRY, ExpireMessages
from farro_silo.system_grains import backfill
from harness.log_agents import Entry, Read, Relay, create_log_app
from harness.polling import wait_until, wait_until_delivered


@pytest.fixture
def backfill_gate(monkeypatch):
    """Makes a backfill of over 4 events a long one, which waits for the returned event."""
    gate, run = asyncio.Event(), backfill.BackfillRunner.run

    async def run_after_gate(self):
        await gate.wait()
        await run(self)

    monkeypatch.setattr(backfill.BackfillRunner, "run", run_after_gate)
    monkeypatch.setattr(backfill, "MAX_BLOCKING_EVENTS", 4)
    monkeypatch.setattr(backfill, "_PAGE_SIZE", 7)
    return gate


async def publish_numbers(client, topic, numbers):
    await client.call("source/x", Relay(topic, list(numbers), publish=True), timeout=10)


async def test_publisher_commits_during_long_backfill_and_order_is_kept(
    start_cluster, backfill_gate, store
):
    client = (await start_cluster(create_log_app("a", "b", "source"), 2)).client
    await publish_numbers(client, "news/x", range(20))
    await client.subscribe("news", "a")
    await publish_numbers(client, "news/x", range(20, 30))
    await client.subscribe("ne", "b", prefix=True)
    await publish_numbers(client, "news/x", range(30, 40))
    await client.unsubscribe("ne", "b", prefix=True)
    await store.database.execute("UPDATE events SET expires_at = 0")
    await store.retention.delete_expired()
    backfill_gate.set()
    for number in range(40, 60):
        await publish_numbers(client, "news/x", [number])
    await wait_until_delivered(client)
    assert await client.call("a/x", Read()) == list(range(60))
    assert await client.call("b/x", Read()) == list(range(30, 40))


async def test_backfill_larger_than_an_inbox_makes_no_dead_letters(start_cluster, backfill_gate):
    backfill_gate.set()
    client = (await start_cluster(create_log_app("log", "source"), inbox_messages=20)).client
    await publish_numbers(client, "quiet/y", [-1])
    await publish_numbers(client, "noisy/x", range(50))
    await client.subscribe("", "log", prefix=True)
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == list(range(41, 50))
    assert await client.call("log/y", Read()) == [-1]
    backlog = await client.backlog()
    assert (backlog.held_events, backlog.dropped_events, backlog.dead_letters) == (0, 41, 0)


@pytest.mark.parametrize("limit", [{"inbox_messages": 10}, {"inbox_bytes": 700}])
async def test_subscription_whose_recent_events_would_overfill_an_inbox_is_rejected(
    start_cluster, backfill_gate, limit
):
    backfill_gate.set()
    client = (await start_cluster(create_log_app("early", "late", "source"), **limit)).client
    await client.subscribe("", "early", prefix=True)
    for number in range(12):
        for topic in ("single/x", f"spread/{number}"):
            await publish_numbers(client, topic, [number])
        await wait_until_delivered(client)
    with pytest.raises(Overloaded, match="inbox of late/x"):
        await client.subscribe("single", "late", last=60)
    assert len(await client.subscriptions()) == 1
    await client.subscribe("spread", "late", last=60)
    await client.subscribe("single", "early", last=60)
    await wait_until_delivered(client)
    assert await client.call("late/11", Read()) == [11]
    assert await client.dead_letters() == []


async def test_sweep_limits_retained_bytes_and_keeps_rows_for_listeners(start_cluster, store):
    client = (await start_cluster(create_log_app(), inbox_bytes=5000)).client
    await client.publish("small/x", Entry(0))
    for number in range(1, 5):
        await client.publish("large/x", Entry(number, "x" * 1000))
    await client.call(MESSAGE_REGISTRY, ExpireMessages())
    await store.retention.delete_expired()
    assert (await client.backlog()).dropped_events == 2
    assert len(await store.messages.list_recent_events("large", 0, 0, 10)) == 4
    await client.subscribe("", "log", prefix=True)
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [0, 3, 4]


@pytest.mark.parametrize("limit", [{"max_dead_letters": 3}, {"max_dead_letter_bytes": 3500}])
async def test_oldest_dead_letters_of_the_largest_agent_are_dropped_and_counted(
    start_cluster, shared_state, caplog, limit
):
    client = (await start_cluster(create_log_app(), attempts=1, **limit)).client
    shared_state.has_outage, text = True, random.Random(0).randbytes(500).hex()
    for number, key in enumerate("abbbbb"):
        await client.tell(f"log/{key}", Entry(number, text, fails_in_outage=True))
        await wait_until_delivered(client)
    await client.call(MESSAGE_REGISTRY, ExpireMessages())
    assert [record.data["number"] for record in await client.dead_letters()] == [0, 4, 5]
    assert (await client.backlog()).dropped_dead_letters == 3
    await wait_until(lambda: "(max_dead_letters)" in caplog.text)
