"""An operator's removal of one waiting message."""

import aiohttp
import pytest

from farro.errors import InvalidMessage
from farro.system_messages import MESSAGE_REGISTRY
from harness.log_agents import Entry, Read, create_log_app
from harness.polling import wait_until, wait_until_delivered


async def test_message_of_unhosted_type_becomes_a_replayable_dead_letter(start_cluster):
    cluster = await start_cluster(create_log_app())
    client = cluster.client
    for number in range(3):
        await client.tell("late/x", Entry(number))
    first, second, third = await client.list_waiting_messages("late/x")
    assert await client.list_waiting_messages("late/x", after=first.number, limit=1) == [second]
    assert not await client.remove_waiting_message("late/other", second.number)
    assert await client.remove_waiting_message("late/x", second.number)
    assert not await client.remove_waiting_message("late/x", second.number)
    with pytest.raises(InvalidMessage, match="system grain"):
        await client.remove_waiting_message(MESSAGE_REGISTRY, 1)
    report = await client.inspect("late/x")
    assert (report.waiting_count, report.waiting) == (2, [first, third])
    [dead_letter] = await client.dead_letters()
    assert dead_letter.reason == "an operator removed it from its inbox"
    await client.replay_dead_letters()
    await cluster.silos[0].host(create_log_app("late").types["late"])
    await wait_until_delivered(client)
    assert await client.call("late/x", Read()) == [0, 2, 1]


async def test_turn_of_a_removed_message_does_not_commit(start_cluster, shared_state):
    client = (await start_cluster(create_log_app(), 2)).client
    await client.tell("log/x", Entry(1, gate="release"))
    await client.tell("log/x", Entry(2))
    await wait_until(lambda: shared_state.deliveries)
    running, _ = await client.list_waiting_messages("log/x")
    assert await client.remove_waiting_message("log/x", running.number)
    shared_state.gates["release"].set()
    await wait_until_delivered(client)
    assert await client.call("log/x", Read()) == [2]
    assert len(await client.dead_letters()) == 1


async def test_removal_over_http_unblocks_an_inbox_in_backoff(start_cluster, shared_state):
    cluster = await start_cluster(create_log_app(), backoff=300)
    await cluster.client.tell("log/x", Entry(1, failure_count=1))
    await cluster.client.tell("log/x", Entry(2))
    await wait_until(lambda: shared_state.deliveries)
    url = f"http://{cluster.silos[0].address}/v1/inboxes/log/x"
    async with aiohttp.ClientSession() as session:
        async with session.get(url) as response:
            failing, _ = await response.json()
        for number, expected_status in (
            (failing["number"], 204),
            (failing["number"], 404),
            ("9" * 19, 404),
        ):
            async with session.delete(f"{url}/{number}") as response:
                assert response.status == expected_status
    await wait_until_delivered(cluster.client)
    assert await cluster.client.call("log/x", Read()) == [2]
