"""Dead letters: how messages become them, and their listing, replay and deletion."""

import asyncio
import random
import time

import pytest

from farro import RawMessage
from farro.errors import InvalidMessage, Overloaded, UnknownAgentType
from farro.limits import MIB
from farro.system_messages import MESSAGE_REGISTRY
from farro_silo.store import retention
from harness.log_agents import Entry, Read, create_log_app
from harness.polling import wait_until, wait_until_delivered

INCOMPRESSIBLE_TEXT = random.Random(0).randbytes(20_000).hex()


async def count_rows(store, table, where="true"):
    return (await store.database.fetch(f"SELECT count(*) FROM {table} WHERE {where}"))[0][0]


async def test_failing_tell_backs_off_and_becomes_a_dead_letter_before_the_next_is_delivered(
    start_cluster, shared_state
):
    client = (await start_cluster(create_log_app(), backoff=0.05)).client
    shared_state.has_outage, started_at = True, time.time()
    await client.tell("log/x", Entry(1, fails_in_outage=True))
    await client.tell("log/x", Entry(2))
    await wait_until_delivered(client)
    assert [delivery.message.number for delivery in shared_state.deliveries] == [1, 1, 1, 2]
    assert await client.call("log/x", Read()) == [2]
    [dead_letter] = await client.dead_letters()
    assert (dead_letter.target, dead_letter.message, dead_letter.attempts) == ("log/x", "Entry", 3)
    assert (dead_letter.reason, dead_letter.data["number"]) == ("ValueError: outage ", 1)
    assert dead_letter.message_id == shared_state.deliveries[0].message_id
    assert dead_letter.died_at >= started_at + 0.05 + 0.1


async def test_dead_letters_are_filtered_by_type_agent_or_number(start_cluster, shared_state):
    client = (await start_cluster(create_log_app("log", "log0", "log.x"), attempts=1)).client
    shared_state.has_outage = True
    for number, target in enumerate(["log/a", "log/ab", "log0/a", "log.x/a", "log/a"]):
        await client.tell(target, Entry(number, fails_in_outage=True))
        await wait_until_delivered(client)
    shared_state.has_outage = False

    async def list_entry_numbers(*target, **page):
        return [
            dead_letter.data["number"] for dead_letter in await client.dead_letters(*target, **page)
        ]

    first, second, *_ = await client.dead_letters()
    assert await list_entry_numbers("log") == [0, 1, 4]
    assert await list_entry_numbers("log/a") == [0, 4]
    assert await list_entry_numbers(after=first.number, limit=2) == [1, 2]
    assert await client.purge_dead_letters(numbers=[]) == 0
    assert await client.purge_dead_letters(numbers=[second.number, 999]) == 1
    assert await client.replay_dead_letters("log") == 2
    await wait_until_delivered(client)
    assert await client.call("log/a", Read()) == [0, 4]
    assert await list_entry_numbers() == [2, 3]
    assert await client.purge_dead_letters() == 2


async def test_replay_processes_each_dead_letter_once_even_if_it_fails_again(
    start_cluster, shared_state
):
    client = (await start_cluster(create_log_app(), attempts=1)).client
    shared_state.has_outage = True
    await asyncio.gather(
        *(client.tell("log/x", Entry(number, fails_in_outage=True)) for number in range(600))
    )
    await wait_until_delivered(client)
    assert await client.replay_dead_letters() == 600
    await wait_until_delivered(client)
    assert (await client.backlog()).dead_letters == 600
    shared_state.has_outage = False
    await client.replay_dead_letters()
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == list(range(600))


async def test_replay_into_a_full_inbox_is_rejected_and_loses_no_dead_letter(
    start_cluster, shared_state
):
    client = (await start_cluster(create_log_app(), attempts=1, inbox_messages=1)).client
    shared_state.has_outage = True
    for number in range(2):
        await client.tell("log/x", Entry(number, fails_in_outage=True))
        await wait_until_delivered(client)
    with pytest.raises(Overloaded):
        await client.replay_dead_letters()
    assert len(await client.dead_letters()) == 2


async def test_dead_letters_with_huge_messages_and_errors_can_be_listed(
    start_cluster, shared_state
):
    client = (await start_cluster(create_log_app(), attempts=1)).client
    shared_state.has_outage, text = True, "x" * 6 * MIB
    for number in range(3):
        await client.tell("log/x", Entry(number, text, fails_in_outage=True))
    await wait_until_delivered(client)
    assert [dead_letter.data for dead_letter in await client.dead_letters()] == [None] * 3
    assert (await client.dead_letters(limit=1))[0].data["text"] == text


async def test_large_event_is_stored_once_and_its_dead_letters_keep_its_body(
    start_cluster, store, shared_state
):
    cluster = await start_cluster(create_log_app("a", "b", topics=["news"]), attempts=1)
    client, shared_state.has_outage = cluster.client, True
    await client.publish(
        "news/x", Entry(1, INCOMPRESSIBLE_TEXT, fails_in_outage=True, gate="release")
    )
    assert await count_rows(store, "messages", "body IS NULL") == 2
    shared_state.gates["release"].set()
    await wait_until_delivered(client)
    await store.database.execute("DELETE FROM events")
    shared_state.has_outage = False
    assert await client.replay_dead_letters() == 2
    await wait_until_delivered(client)
    assert [
        (delivery.message.text, str(delivery.topic)) for delivery in shared_state.deliveries
    ] == [(INCOMPRESSIBLE_TEXT, "news/x")] * 4
    assert await client.call("b/x", Read()) == [1]


@pytest.mark.parametrize("text", ["", INCOMPRESSIBLE_TEXT], ids=["small", "large"])
async def test_event_for_a_full_inbox_becomes_a_dead_letter_and_reaches_other_subscribers(
    start_cluster, shared_state, text
):
    client = (
        await start_cluster(create_log_app("a", "b", topics=["news"]), inbox_messages=1)
    ).client
    await client.tell("a/x", Entry(0, gate="never"))
    await client.publish("news/x", Entry(1, text))
    assert await wait_until(lambda: client.call("b/x", Read())) == [1]
    [dead_letter] = await client.dead_letters(limit=1)
    assert (dead_letter.target, dead_letter.reason, dead_letter.data["text"]) == (
        "a/x",
        "its inbox was full",
        text,
    )


async def test_message_that_exceeds_the_retention_becomes_a_dead_letter(
    start_cluster, short_sweep_interval
):
    client = (await start_cluster(create_log_app(), retention=0.1)).client
    await client.subscribe("news", "absent")
    await client.publish("news/x", Entry(0, INCOMPRESSIBLE_TEXT))
    await asyncio.gather(*(client.tell("absent/x", Entry(number)) for number in range(600)))
    await wait_until_delivered(client)
    assert (await client.backlog()).dead_letters == 601
    [dead_letter] = await client.dead_letters(limit=1)
    assert (dead_letter.reason, dead_letter.data["text"]) == (
        "it was not delivered within 0.1 s",
        INCOMPRESSIBLE_TEXT,
    )


async def test_forget_removes_a_type_and_dead_letters_its_pending_messages(
    start_cluster, shared_state
):
    cluster = await start_cluster(create_log_app("old", topics=["news"]))
    client = cluster.client
    with pytest.raises(InvalidMessage, match="still hosted"):
        await client.forget("old")
    app = create_log_app("old0")
    app.provide("shared_state", shared_state)
    await cluster.add_silo(app)
    await cluster.stop_silo(cluster.silos[0])
    await client.tell("old/x", Entry(1))
    await client.publish("news/x", Entry(2, INCOMPRESSIBLE_TEXT))
    await client.forget("old")
    await wait_until_delivered(client)
    assert [agent_type.name for agent_type in await client.agent_types()] == ["old0"]
    assert await client.subscriptions() == []
    assert [dead_letter.reason for dead_letter in await client.dead_letters()] == [
        "the type old was forgotten"
    ] * 2
    with pytest.raises(UnknownAgentType):
        await client.forget("old")


async def test_forget_dead_letters_the_tells_to_a_misspelt_type(start_cluster):
    client = (await start_cluster(create_log_app())).client
    await client.tell("lgo/x", Entry(1))
    await client.forget("lgo")
    await wait_until_delivered(client)
    assert [dead_letter.target for dead_letter in await client.dead_letters()] == ["lgo/x"]


async def test_invalid_tell_to_the_message_registry_does_not_block_it(start_cluster):
    client = (await start_cluster(create_log_app())).client
    invalid_message = RawMessage("ListDeadLetters", {"after": 2**63})
    await client.tell(MESSAGE_REGISTRY, invalid_message)
    await wait_until_delivered(client)
    assert [dead_letter.target for dead_letter in await client.dead_letters()] == [MESSAGE_REGISTRY]


async def test_sweep_keeps_results_and_events_until_they_are_unneeded(
    start_cluster, store, shared_state, monkeypatch
):
    client = (await start_cluster(create_log_app(topics=["news"]))).client
    await client.publish("news/small", Entry(1), idempotency_key="k")
    await client.publish("news/large", Entry(2, INCOMPRESSIBLE_TEXT, gate="release"))
    tables = ("sequenced_results", "keyed_results", "events")
    await store.retention.delete_expired()
    assert all([await count_rows(store, table) for table in tables])

    monkeypatch.setattr(store.clock, "get_expiry_time", lambda: time.time() + 2 * 86400)
    monkeypatch.setattr(retention, "_BATCH_ROWS", 1)
    await store.retention.delete_expired()
    assert [await count_rows(store, table) for table in tables] == [0, 0, 1]
    shared_state.gates["release"].set()
    await wait_until_delivered(client)
    await store.retention.delete_expired()
    assert await count_rows(store, "events") == await count_rows(store, "inboxes") == 0
