"""Tells are delivered once and in their sender's order."""

import asyncio
import math
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass

import pytest

from farro import Agent, AgentId, App, RawMessage, handler
from farro.errors import (
    AgentError,
    InvalidMessage,
    NoHandler,
    Overloaded,
    Unavailable,
    UnknownAgentType,
)
from farro.limits import MIB
from farro_silo import limits
from farro_silo.calls import admission
from farro_silo.delivery import inbox_reader, inbox_scanner
from harness.log_agents import Entry, Log, Read, Relay, create_log_app
from harness.polling import wait_until, wait_until_delivered, wait_until_draining


@dataclass
class OtherMessage:
    pass


def tell_all(client, target, entries):
    return asyncio.gather(*(client.tell(target, entry) for entry in entries))


async def test_tells_are_delivered_without_polling(start_cluster, monkeypatch):
    monkeypatch.setattr(inbox_scanner, "_PERIOD_SECONDS", 1e6)
    client = (await start_cluster(create_log_app(), 3)).client
    await asyncio.gather(*(client.call(f"log/{key}", Relay("log/x", [key])) for key in range(30)))
    await wait_until_delivered(client)
    assert sorted(await client.call("log/x", Read())) == list(range(30))


async def test_tell_is_delivered_even_if_its_notification_is_lost(start_cluster, monkeypatch):
    monkeypatch.setattr(inbox_scanner, "_PERIOD_SECONDS", 0.05)
    monkeypatch.setattr(inbox_reader.InboxReader, "on_commit", lambda *_: None)
    client = (await start_cluster(create_log_app())).client
    for number in range(3):
        await client.tell("log/x", Entry(number))
        await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [0, 1, 2]


async def test_senders_order_is_preserved_across_pages_and_retries(start_cluster, shared_state):
    client = (await start_cluster(create_log_app(), 2)).client
    failing_numbers = {0, 255, 256, 257, 511, 699}
    entries = [
        Entry(number, failure_count=2 * (number in failing_numbers), gate="release")
        for number in range(700)
    ]
    await tell_all(client, "log/x", entries)
    shared_state.gates["release"].set()
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == list(range(700))
    assert len(shared_state.deliveries) == 700 + 2 * len(failing_numbers)
    assert len({delivery.message_id for delivery in shared_state.deliveries}) == 700


@pytest.mark.parametrize("change", ["join", "drain", "crash"])
async def test_each_tell_is_delivered_once_and_in_order_across_membership_changes(
    start_cluster, shared_state, change
):
    cluster = await start_cluster(create_log_app(), 2)
    client, changed = cluster.client, asyncio.Event()

    async def send_until_changed(key):
        sent_count = 0
        while not changed.is_set():
            numbers = list(range(sent_count, sent_count := sent_count + 5))
            await client.tell(f"log/via-{key}", Relay(f"log/relayed-{key}", numbers))
            await tell_all(client, f"log/direct-{key}", map(Entry, numbers))
        return sent_count

    senders = asyncio.gather(*map(send_until_changed, range(8)))
    for _ in range(2):
        target_count = len(shared_state.deliveries) + 200
        await wait_until(
            lambda target_count=target_count: len(shared_state.deliveries) > target_count
        )
        oldest_silo = cluster.silos[0]
        if change == "join" or len(cluster.silos) == 1:
            await cluster.add_silo()
        if change != "join":
            await (cluster.stop_silo if change == "drain" else cluster.crash_silo)(oldest_silo)
    changed.set()
    counts = await senders
    await wait_until_delivered(client)
    for key, sent_count in enumerate(counts):
        assert await client.call(f"log/direct-{key}", Read()) == list(range(sent_count))
        assert await client.call(f"log/relayed-{key}", Read()) == list(range(sent_count))


@pytest.mark.parametrize("publish", [False, True])
@pytest.mark.parametrize(("checkpoint_at", "expected_numbers"), [(None, []), (3, [1, 2])])
async def test_failed_turn_sends_only_checkpointed_messages(
    start_cluster, publish, checkpoint_at, expected_numbers
):
    client = (await start_cluster(create_log_app(topics=["log"]))).client
    with pytest.raises(AgentError):
        relay = Relay("log/x", [1, 2, 3], publish, checkpoint_at=checkpoint_at, fail=True)
        await client.call("log/sender", relay)
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == expected_numbers


async def test_crashed_turn_of_a_tell_resumes_from_its_checkpoint(start_cluster, shared_state):
    cluster = await start_cluster(create_log_app(), 2)
    await cluster.client.tell("log/a", Relay("log/x", [1, 2, 3, 4], checkpoint_at=3, gate="end"))
    await wait_until(shared_state.gates["at end"].is_set)
    await cluster.crash_silo(cluster.silo_of("log/a"))
    shared_state.gates["end"].set()
    await wait_until_delivered(cluster.client)
    assert await cluster.client.call("log/x", Read()) == [1, 2, 3, 4]


@pytest.mark.parametrize("publish", [False, True])
async def test_idempotency_key_deduplicates_across_clients_and_agents(start_cluster, publish):
    cluster = await start_cluster(create_log_app(topics=["log"]), 2)
    clients = [cluster.client, *(silo.client for silo in cluster.silos)]
    for key, number in [("first", 1), ("second", 2), ("first", 1)]:
        await asyncio.gather(
            *(
                (client.publish if publish else client.tell)(
                    "log/x", Entry(number), idempotency_key=key
                )
                for client in clients * 2
            ),
            *(
                cluster.client.call(f"log/{index}", Relay("log/x", [number] * 2, publish, key))
                for index in range(4)
            ),
        )
    # The same key with a different body.
    await cluster.client.call("log/0", Relay("log/x", [3], publish, "first"))
    await wait_until_delivered(cluster.client)
    assert await cluster.client.call("log/x", Read()) == [1, 2]


async def test_idempotency_key_of_a_failed_turns_tell_stays_unused(start_cluster):
    client = (await start_cluster(create_log_app())).client
    with pytest.raises(AgentError):
        await client.call("log/a", Relay("log/x", [1], key="k", fail=True))
    await client.call("log/a", Relay("log/x", [2], key="k"))
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [2]


@pytest.mark.parametrize("limits", [{"inbox_messages": 3}, {"inbox_bytes": 3500}])
async def test_full_inbox_rejects_tells_until_it_has_capacity(start_cluster, shared_state, limits):
    client = (await start_cluster(create_log_app(), **limits)).client
    entries = [Entry(number, "x" * 1000, gate="release") for number in range(5)]
    outcomes = await asyncio.gather(
        *(client.tell("log/x", entry) for entry in entries),
        client.tell("log/other", Entry(9)),
        return_exceptions=True,
    )
    assert [type(outcome) is Overloaded for outcome in outcomes] == [0, 0, 0, 1, 1, 0]
    with pytest.raises(AgentError, match="the inbox of log/x is full"):
        await client.call("log/a", Relay("log/x", list(range(10))))
    shared_state.gates["release"].set()
    await wait_until_delivered(client)
    await client.tell("log/x", Entry(5))
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [0, 1, 2, 5]


async def test_backlog_of_large_tells_leaves_capacity_for_calls(
    start_cluster, shared_state, monkeypatch
):
    monkeypatch.setattr(admission, "MAX_IN_FLIGHT_BYTES", 4 * MIB)
    monkeypatch.setattr(limits, "RESERVED_BYTES", 0)
    cluster = await start_cluster(create_log_app("other"))
    text = random.Random(0).randbytes(MIB // 2).hex()
    for number in range(12):
        await cluster.client.tell("log/x", Entry(number, text, gate="release"))
    await cluster.silos[0].host(create_log_app().types["log"])
    await wait_until(lambda: shared_state.deliveries)
    assert await cluster.client.call("log/y", Read()) == []
    shared_state.gates["release"].set()
    await wait_until_delivered(cluster.client)
    assert await cluster.client.call("log/x", Read()) == list(range(12))


async def test_tell_waits_for_the_first_host_of_its_type_across_a_restart(
    start_cluster, shared_state
):
    cluster = await start_cluster(create_log_app())
    await tell_all(cluster.client, "later/x", map(Entry, range(3)))
    await cluster.restart()
    assert (await cluster.client.backlog()).waiting["later"] == 3
    app = create_log_app("later")
    app.provide("shared_state", shared_state)
    await cluster.add_silo(app)
    await wait_until_delivered(cluster.client)
    assert await cluster.client.call("later/x", Read()) == [0, 1, 2]


async def test_call_fails_for_an_unknown_type_and_waits_for_an_unhosted_type(start_cluster):
    cluster = await start_cluster(create_log_app())
    await cluster.add_silo(App())
    await cluster.stop_silo(cluster.silos[0])
    with pytest.raises(UnknownAgentType, match="known types are: log"):
        await cluster.client.call("lgo/x", Read())
    with pytest.raises(Unavailable):
        await cluster.client.call("log/x", Read(), timeout=0.1)
    pending_call = asyncio.create_task(cluster.client.call("log/x", Read()))
    await cluster.add_silo()
    assert await pending_call == []


async def test_every_silo_rejects_a_tell_that_the_type_cannot_handle(start_cluster, shared_state):
    cluster = await start_cluster(create_log_app(), 2)
    app = create_log_app("late")
    app.provide("shared_state", shared_state)
    await cluster.add_silo(app)
    for _ in range(12):
        async with await cluster.connect() as client:
            with pytest.raises(NoHandler):
                await client.tell("late/x", OtherMessage())


async def test_raw_message_with_a_misspelt_field_is_rejected(start_cluster):
    client = (await start_cluster(create_log_app())).client
    with pytest.raises(InvalidMessage, match="nmber"):
        await client.tell("log/x", RawMessage("Entry", {"number": 1, "nmber": 1}))


@pytest.mark.parametrize("key", ["a\0b", "/a//b/", "🌾 é", "é" * 512], ids=range(4))
async def test_agent_with_any_key_can_send_receive_and_have_dead_letters(
    start_cluster, shared_state, key
):
    client = (await start_cluster(create_log_app(topics=["news"]), attempts=1)).client
    target = AgentId("log", key)
    shared_state.has_outage = True
    await client.tell(target, Entry(0, key, fails_in_outage=True))
    await client.publish(f"news/{key}", Entry(1))
    await client.call(target, Relay(str(target), [2]))
    await wait_until_delivered(client)
    assert shared_state.deliveries[-1].sender == target
    assert [dead_letter.target for dead_letter in await client.dead_letters(str(target))] == [
        str(target)
    ]
    shared_state.has_outage = False
    assert await client.replay_dead_letters(str(target)) == 1
    await wait_until_delivered(client)
    assert await client.call(target, Read()) == [1, 2, 0]


async def test_tells_to_a_reentrant_agent_interleave_and_overtake_a_blocked_tell(
    start_cluster, shared_state, monkeypatch
):
    monkeypatch.setattr(inbox_reader, "_MAX_INTERLEAVED_MESSAGES", 100)
    client = (await start_cluster(create_log_app(reentrant=True))).client
    await client.tell("log/x", Entry(-1, gate="never"))
    await tell_all(client, "log/x", (Entry(number, gate="release") for number in range(600)))
    await wait_until(lambda: len(shared_state.deliveries) >= 100)
    shared_state.gates["release"].set()

    async def has_all_entries():
        return sorted(await client.call("log/x", Read())) == list(range(600))

    await wait_until(has_all_entries)


async def test_reentrant_agent_receives_a_tell_queued_behind_pages_of_failing_tells(
    start_cluster, shared_state
):
    client = (await start_cluster(create_log_app(reentrant=True), backoff=300)).client
    shared_state.has_outage = True
    await tell_all(client, "log/x", (Entry(number, fails_in_outage=True) for number in range(600)))
    await client.tell("log/x", Entry(600))
    assert await wait_until(lambda: client.call("log/x", Read())) == [600]


async def test_every_kind_of_handler_receives_tells_in_order(start_cluster):
    app, handled = App(), []

    @app.agent("any")
    class MixedHandlers(Agent):
        @handler(readonly=True)
        async def handle_readonly(self, message: Entry) -> None:
            handled.append("readonly")

        @handler
        def handle_on_thread(self, message: Read) -> list[int]:
            handled.append("threaded")
            return []

        @handler
        async def handle_stream(self, message: OtherMessage) -> AsyncIterator[int]:
            yield 1
            handled.append("streaming")

        @handler
        async def handle_raw(self, message: RawMessage) -> None:
            handled.append(message)

    client = (await start_cluster(app)).client
    raw_message = RawMessage("Unknown", {"a": 1})
    await tell_all(client, "any/x", [Entry(1), Read(), OtherMessage(), raw_message] * 2)
    await wait_until_delivered(client)
    assert handled == ["readonly", "threaded", "streaming", raw_message] * 2


async def test_turn_that_exceeds_turn_limit_becomes_a_dead_letter(start_cluster):
    app = App()
    app.agent("limited", turn_limit=0.05)(Log)
    client = (await start_cluster(app, attempts=1)).client
    await client.tell("limited/x", Entry(1, gate="never"))
    await wait_until_delivered(client)
    assert "deadline" in (await client.dead_letters())[0].reason


async def test_drain_finishes_the_running_tell_and_leaves_the_rest_stored(
    start_cluster, store, shared_state
):
    cluster = await start_cluster(create_log_app())
    await tell_all(cluster.client, "log/x", (Entry(number, gate="release") for number in range(3)))
    await wait_until(lambda: shared_state.deliveries)
    stop_task = asyncio.create_task(cluster.stop_silo(cluster.silos[0]))
    await wait_until_draining(cluster)
    shared_state.gates["release"].set()
    await stop_task
    assert len(await store.messages.list_inbox_pages({"log/x": math.inf}, 10)) == 2
