from farro import App
from farro_silo.http import resumable_streams
from harness.http_responses import fetch_json
from harness.sse import read_events
from harness.web_shop import ScriptedAgent

STREAM_PATH = "/v1/agents/scripted/a/CountTo"


async def test_stream_resumes_on_any_silo_without_losing_or_repeating_chunks(cluster, open_session):
    body, events = {"limit": 3000, "fail_at_end": True}, []
    for silo, event_limit in zip(cluster.silos * 2, (5, 700, 1, None), strict=True):
        headers = {"Last-Event-ID": events[-1]["id"]} if events else {}
        async with open_session(silo).post(STREAM_PATH, json=body, headers=headers) as response:
            events += await read_events(response, event_limit)
    *chunks, last_event = events
    assert [chunk["data"] for chunk in chunks] == list(range(3000))
    assert (last_event["event"], last_event["data"]["error"]) == ("error", "ValueError")


async def test_stream_is_cancelled_and_removed_after_resume_timeout(
    start_cluster, open_session, monkeypatch
):
    monkeypatch.setattr(resumable_streams, "_RESUME_TIMEOUT", 0.05)
    remote_app = App()
    remote_app.agent("scripted")(ScriptedAgent)
    cluster = await start_cluster(App())
    await cluster.add_silo(remote_app)
    session = open_session(cluster.silos[0])
    async with session.post(STREAM_PATH, json={"limit": 10**9}) as response:
        [first_event] = await read_events(response, 1)
    # The agent runs this call only after the stream's turn has been cancelled.
    queued_call = session.post("/v1/agents/scripted/a/RunAction", json={"action": "none"})
    assert await fetch_json(queued_call) == "a"
    await fetch_json(session.post(STREAM_PATH, headers={"Last-Event-ID": first_event["id"]}), 410)
    problem = await fetch_json(session.post(STREAM_PATH, json={"limit": "many"}), 400)
    assert problem["path"] == "limit"


async def test_completed_streams_do_not_evict_interrupted_stream(
    start_cluster, open_session, monkeypatch
):
    monkeypatch.setattr(resumable_streams, "_MAX_DETACHED_STREAMS", 2)
    session = open_session((await start_cluster()).silos[0])
    async with session.post(STREAM_PATH, json={"limit": 10**9}) as response:
        await read_events(response, 1)
    for _ in range(20):
        async with session.post("/v1/agents/scripted/b/CountTo", json={"limit": 1}) as response:
            await read_events(response)
    [silo] = (await fetch_json(session.get("/v1/cluster")))["silos"]
    assert "scripted/a" in [turn["agent"] for turn in silo["figures"]["longest"]]
