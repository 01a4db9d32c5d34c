import aiohttp

from harness.hosted_teams import create_round_robin_team
from harness.sse import read_events


async def test_a_run_streams_as_server_sent_events_and_resumes_at_another_silo(
    start_cluster, script, stack
):
    script.wait_at = 2
    cluster = await start_cluster(create_round_robin_team, silos=2)
    address = f"{create_round_robin_team.__name__}/a"
    session = await stack.enter_async_context(aiohttp.ClientSession())
    first_url, second_url = (
        f"http://{silo.address}/v1/conversations/{address}" for silo in cluster.silos
    )
    async with session.post(f"{first_url}/runs", json={"task": "Begin"}) as response:
        first_events = await read_events(response, 1)
        while first_events[-1]["data"].get("text") != "bob":
            first_events += await read_events(response, 1)
    script.gate.set()
    async with session.post(
        f"{second_url}/runs", headers={"Last-Event-ID": first_events[-1]["id"]}
    ) as response:
        resumed_events = await read_events(response)
    stored_events = [
        event["data"] for event in first_events + resumed_events if event["data"].get("number")
    ]
    assert [event["number"] for event in stored_events] == list(range(1, 9))
    assert (resumed_events[0]["event"], resumed_events[-1]["event"], len(script.calls)) == (
        "retraction",
        "end",
        5,
    )
    async with session.get(f"{first_url}/events?after=6") as response:
        assert [event["id"] for event in await read_events(response, 3)] == ["6", "7", "8"]
    end_event_headers = {"Last-Event-ID": resumed_events[-1]["id"]}
    await cluster.get_team(create_round_robin_team).run(task="Again")
    assert (await session.post(f"{first_url}/runs", headers=end_event_headers)).status == 204
    await cluster.client.delete(address)
    async with session.get(f"{first_url}/events?after=6") as response:
        assert "may have been deleted" in (await read_events(response))[-1]["data"]["detail"]
    assert (await session.get(f"{first_url}/events", headers={"Last-Event-ID": "x"})).status == 400
