import asyncio
import sqlite3

import pytest
from yarl import URL

from farro import App
from harness.http_responses import fetch_json
from harness.ledgers import Append, create_ledger_app, start_blocked_turn
from harness.polling import wait_until
from harness.web_shop import Add, GetTotal, RunAction, ScriptedAgent


async def test_cluster_status_includes_stats_of_every_silo(cluster, session):
    client = cluster.client
    keys = [index if index % 3 == 0 else "hot" for index in range(2000)]
    await asyncio.gather(*(client.call(f"counter/{key}", Add(1)) for key in keys))
    slow_call = asyncio.ensure_future(client.call("scripted/slow", RunAction("sleep", 60)))

    async def is_slow_agent_active():
        return (await client.inspect("scripted/slow")).is_active

    await wait_until(is_slow_agent_active)
    silos = (await fetch_json(session.get("/v1/cluster")))["silos"]
    slow_call.cancel()
    silo_stats = [silo["figures"] for silo in silos]
    assert sum(silo["share"] for silo in silos) == pytest.approx(1)
    assert sum(stats["types"]["counter"]["turns"] for stats in silo_stats) == 2000
    hot_agents = [agent for stats in silo_stats for agent in stats["hottest"]]
    assert max(hot_agents, key=lambda agent: agent["per_second"])["agent"] == "counter/hot"
    [longest_turn] = [turn for stats in silo_stats for turn in stats["longest"]]
    assert (longest_turn["agent"], longest_turn["handler"]) == ("scripted/slow", "run_action")


async def test_agent_is_listed_inspected_and_deleted(start_cluster, open_session, store_url):
    cluster = await start_cluster(silos=2, store=store_url)
    session, client = open_session(cluster.silos[0]), cluster.client

    def get_agents(path):
        return fetch_json(session.get(f"/v1/agents/{path}"))

    for key in ("b", "a", "ab"):
        await client.call(f"counter/{key}", Add(2))
        await client.call(f"scripted/{key}", RunAction("remind"))
    await client.tell("unhosted/a", Add(3))
    for agent_type in ("counter", "scripted"):
        assert await get_agents(f"{agent_type}?limit=2") == ["a", "ab"]
        assert await get_agents(f"{agent_type}?after=ab") == ["b"]

    counter = await get_agents("counter/a")
    assert (counter["state"], counter["is_active"]) == ({"total": 2}, True)
    assert counter["owner"] == cluster.silo_of("counter/a").address
    scripted = await get_agents("scripted/a")
    assert (scripted["journals"], scripted["reminders"][0]["every"]) == ({"history": 1}, 3600)
    unhosted = await get_agents("unhosted/a")
    assert (unhosted["owner"], unhosted["waiting"][0]["data"]) == (None, {"amount": 3})

    for agent_type in ("counter", "scripted"):
        assert (await session.delete(f"/v1/agents/{agent_type}/a")).status == 204
        assert await get_agents(agent_type) == ["ab", "b"]
    assert await client.call("counter/a", Add(1)) == 1
    assert (await get_agents("scripted/a"))["reminders"] == []


async def test_agent_with_unreadable_state_or_no_host_can_be_deleted(start_cluster, tmp_path):
    cluster = await start_cluster(store=f"sqlite:///{tmp_path}/state.db")
    for key in "ab":
        await cluster.client.call(f"counter/{key}", Add(2))
    with sqlite3.connect(tmp_path / "state.db") as connection:
        connection.execute("UPDATE states SET body = ?", [b'{"total":"many"}'])
    await cluster.restart()
    await cluster.client.delete("counter/a")
    assert await cluster.client.call("counter/a", GetTotal()) == 0
    await cluster.add_silo(App())
    await cluster.stop_silo(cluster.silos[0])
    await wait_until(lambda: "counter" not in cluster.client.view.placements)
    await cluster.client.delete("counter/b")
    assert await cluster.client.agents("counter") == []


async def test_dead_letters_are_listed_and_replayed(start_cluster, open_session):
    cluster = await start_cluster(attempts=1)
    session = open_session(cluster.silos[0])
    await cluster.client.tell("scripted/a", RunAction("raise"))
    [dead_letter] = await wait_until(
        lambda: fetch_json(session.get("/v1/dead-letters?target=scripted"))
    )
    assert dead_letter["data"] == {"action": "raise", "seconds": 0}
    selection = {"numbers": [dead_letter["number"]]}
    assert await fetch_json(session.post("/v1/dead-letters/replay", json=selection)) == 1


async def test_delete_waits_for_reentrant_turn_that_would_rewrite_state(start_cluster):
    client = (await start_cluster(create_ledger_app(reentrant=True))).client
    await client.call("ledger/a", Append("old"))
    gate, blocked_call = await start_blocked_turn(client, "ledger/a", "new")
    delete_task = asyncio.create_task(client.delete("ledger/a"))
    done, _ = await asyncio.wait([delete_task], timeout=0.1)
    assert not done
    gate.open()
    assert (await blocked_call, await delete_task) == (["old", "new"], True)
    assert (await client.agents("ledger"), await client.delete("ledger/a")) == ([], False)


async def test_delete_erases_state_of_type_that_has_become_stateless(start_cluster):
    cluster = await start_cluster()
    await cluster.client.call("counter/a", Add(2))
    stateless_app = App()
    stateless_app.agent("counter")(ScriptedAgent)
    await cluster.add_silo(stateless_app)
    await cluster.stop_silo(cluster.silos[0])
    assert await cluster.client.delete("counter/a")
    assert await cluster.client.agents("counter") == []


async def test_out_of_range_numbers_and_invalid_percent_encoding_are_rejected(session):
    assert (await session.post("/v1/dead-letters/replay", json={"numbers": [2**63]})).status == 400
    for path in ("counter?limit=0", "counter/%FF", "counter/a?key=%FE"):
        assert (await session.get(URL(f"/v1/agents/{path}", encoded=True))).status == 400
