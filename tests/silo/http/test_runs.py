import asyncio

import aiohttp
import pytest

from farro.conversation import ResetConversation, StartRun
from farro_client.credentials import derive_client_token
from harness.http_responses import fetch_json
from harness.polling import wait_until
from harness.runs import wait_for_request, wait_for_state
from harness.sse import read_events
from harness.support_desk import Controls, create_support_app

START_PATH = "/v1/runs/desk/a/Refund"
APPROVAL_BODY = {"order": "7", "needs_approval": True}
ACCEPT_EVENTS = {"Accept": "text/event-stream"}


@pytest.fixture
def controls():
    return Controls()


@pytest.fixture
async def cluster(start_cluster, controls):
    return await start_cluster(create_support_app(controls), silos=2)


@pytest.fixture
def start_run(cluster, session):
    async def start_run(body=APPROVAL_BODY, path=START_PATH, **options):
        started = await fetch_json(session.post(path, json=body, **options), 202)
        return cluster.client.get_run(started["id"])

    return start_run


def list_stored_kinds(events):
    return [event["event"] for event in events if event["data"].get("number")]


async def test_run_is_started_answered_and_read(cluster, session):
    response = await session.post(START_PATH, json=APPROVAL_BODY)
    path, run_id = response.headers["Location"], (await response.json())["id"]
    assert (response.status, path) == (202, f"/v1/runs/{run_id}")
    request = await wait_for_request(cluster.client.get_run(run_id))
    status = await fetch_json(session.get(f"{path}/result?timeout=0.01"), 202)
    assert (status["state"], status["requests"][0]["prompt"]) == ("waiting", "Refund 7?")
    assert (await fetch_json(session.get(path)))["requests"] == status["requests"]
    long_poll = asyncio.create_task(fetch_json(session.get(f"{path}/result")))

    await fetch_json(session.post(f"{path}/input", json={"value": "yes"}), 400)
    await fetch_json(session.post(f"{path}/input", json={"value": True, "requestId": "x"}), 400)
    await fetch_json(session.post(f"{path}/input", json={"value": True, "request_id": "x"}), 409)
    answer, headers = {"value": True, "request_id": request.id}, {"Idempotency-Key": "answer"}
    for _ in range(2):
        assert (await session.post(f"{path}/input", json=answer, headers=headers)).status == 204
    await fetch_json(session.post(f"{path}/input", json=answer), 409)

    receipt = {"order": "7", "is_approved": True}
    assert await long_poll == receipt
    assert await fetch_json(session.get(f"{path}/result/desk/Refund?timeout=0")) == receipt
    await fetch_json(session.get(f"{path}/result/desk/ChoosePet"), 404)
    history = await fetch_json(session.get(f"{path}/history"))
    assert [entry["kind"] for entry in history] == ["message", "step", "input", "step", "result"]
    assert history[2]["value"] is True


async def test_answer_selects_union_member_by_type_tag(session, start_run):
    handle = await start_run({}, "/v1/runs/desk/a/ChoosePet")
    await wait_for_request(handle)
    answer = {"value": {"$type": "Dog", "barks": True}}
    assert (await session.post(f"/v1/runs/{handle.id}/input", json=answer)).status == 204
    assert await handle.get_result() == "Dog(barks=True)"


async def test_idempotency_key_ignores_key_order_and_rejects_other_body(session, start_run):
    headers = {"Idempotency-Key": "k"}
    first = await start_run(headers=headers)
    second = await start_run(dict(reversed(APPROVAL_BODY.items())), headers=headers)
    assert first.id == second.id
    await fetch_json(session.post(START_PATH, json={"order": "8"}, headers=headers), 422)


async def test_busy_policies_cancellation_and_listing(session, start_run):
    first = await start_run()
    await fetch_json(session.post(f"{START_PATH}?if_busy=reject", json=APPROVAL_BODY), 409)
    second = await start_run(params={"if_busy": "interrupt"})
    other = await start_run(path="/v1/runs/desk/b/Refund")
    problem = await fetch_json(session.get(f"/v1/runs/{first.id}/result"), 409)
    assert problem["title"] == "RunCancelled"

    async def list_ids(query):
        return [status["id"] for status in await fetch_json(session.get(f"/v1/runs?{query}"))]

    assert await list_ids("state=cancelled") == [first.id]
    assert await list_ids("agent_type=desk&key_prefix=b") == [other.id]
    assert await list_ids(f"limit=1&before={other.id}") == [second.id]
    assert await list_ids("since=99999999999") == []
    cancel_path = f"/v1/runs/{second.id}/cancel"
    assert [await fetch_json(session.post(cancel_path)) for _ in range(2)] == [True, False]


async def test_no_response_has_a_traceback_and_failed_run_resumes(session, start_run, controls):
    controls.payment_errors.append("card declined")
    path = f"/v1/runs/{(await start_run({'order': '7'})).id}"
    problem = await fetch_json(session.get(f"{path}/result"), 500)
    assert problem["error"] == "NonRetryableError"
    for other_path in (path, f"{path}/result", f"{path}/events", "/v1/runs", f"{path}/history"):
        text = await (await session.get(other_path)).text()
        assert "card declined" in text
        assert "support_desk.py" not in text
    assert (await session.post(f"{path}/resume")).status == 204
    assert (await fetch_json(session.get(f"{path}/result")))["is_approved"]
    await fetch_json(session.post(f"{path}/resume"), 409)
    events = await read_events(await session.get(f"{path}/events?after=1"))
    assert list_stored_kinds(events) == ["failure", "event", "end"]


async def test_invalid_requests_get_problem_details(session, start_run):
    run_id = (await start_run()).id
    assert (await fetch_json(session.post(START_PATH, json={"order": 7}), 400))["path"] == "order"
    for method, path, last_event_id, expected_status in [
        ("POST", f"{START_PATH}?if_busy=wait", None, 400),
        ("POST", "/v1/agents/desk/a/Refund", None, 400),
        ("POST", "/v1/runs/desk/a/Unknown", None, 404),
        ("POST", "/v1/runs/bot/a/$respond", None, 404),
        ("POST", "/v1/runs/farro.runs/0/GetRun", None, 404),
        ("POST", "/v1/runs/desk/b/Refund", f"1:{run_id}", 400),
        ("POST", START_PATH, "1", 400),
        ("POST", "/v1/runs/unknown/cancel", None, 404),
        ("GET", "/v1/runs/unknown/events", None, 404),
        ("GET", f"/v1/runs/{run_id}/events", "1:other", 400),
        ("GET", f"/v1/runs/{run_id}/result?timeout=301", None, 400),
        ("GET", "/v1/runs?state=done", None, 400),
    ]:
        headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
        request = session.request(method, path, json=APPROVAL_BODY, headers=headers)
        await fetch_json(request, expected_status)


async def test_run_routes_require_token(start_cluster, open_session):
    secret = "a-secret-of-some-length"
    session = open_session((await start_cluster(create_support_app(), secret=secret)).silos[0])
    await fetch_json(session.post(START_PATH, json=APPROVAL_BODY), 401)
    await fetch_json(session.get("/v1/runs"), 401)
    headers = {"Authorization": f"Bearer {derive_client_token(secret)}"}
    assert await fetch_json(session.get("/v1/runs", headers=headers)) == []


@pytest.mark.parametrize("is_served_by_owner", [True, False])
async def test_stream_has_each_stored_event_once_when_owner_crashes(
    cluster, open_session, controls, is_served_by_owner
):
    controls.may_finish_reply = asyncio.Event()
    owner = cluster.silo_of("desk/a")
    [survivor] = [open_session(silo) for silo in cluster.silos if silo is not owner]
    session = open_session(owner) if is_served_by_owner else survivor
    response = await session.post(START_PATH, json={"order": "7"}, headers=ACCEPT_EVENTS)
    path = response.headers["Location"]
    events = await read_events(response, 2)
    assert [event["event"] for event in events] == ["open", "token"]
    await cluster.crash_silo(owner)
    controls.may_finish_reply.set()
    if is_served_by_owner:
        response.close()
        response = await survivor.post(START_PATH, headers={"Last-Event-ID": events[-1]["id"]})
    events += await read_events(response)

    assert events[2]["event"] == "retraction"
    stored = [event["data"] for event in events if event["data"].get("number")]
    assert [(event["number"], event["text"], event["value"]) for event in stored] == [
        (1, "Checking", None),
        (2, "", {"order": "7"}),
        (3, "", {"order": "7", "is_approved": True}),
    ]
    headers = {"Last-Event-ID": events[-2]["id"]}
    last_events = await read_events(await survivor.get(f"{path}/events", headers=headers))
    assert list_stored_kinds(last_events) == ["end"]
    headers = {"Last-Event-ID": events[-1]["id"]}
    assert (await survivor.get(f"{path}/events", headers=headers)).status == 204
    assert (await survivor.post(START_PATH, headers=headers)).status == 204
    assert len(await fetch_json(survivor.get("/v1/runs"))) == 1


async def test_drain_ends_long_poll_and_does_not_wait_for_streams(cluster, session, start_run):
    silo = cluster.silos[0]
    handle = await start_run()
    await wait_for_state(handle, "waiting")
    streams = [
        await session.get(f"/v1/runs/{handle.id}/events"),
        await session.post("/v1/runs/desk/b/Refund", json=APPROVAL_BODY, headers=ACCEPT_EVENTS),
    ]
    async with aiohttp.ClientSession(f"http://{silo.address}") as poll_session:
        request = poll_session.get(f"/v1/runs/{handle.id}/result?timeout=300")
        long_poll = asyncio.create_task(fetch_json(request, 202))
        dispatcher = cluster.silo_of("desk/a")._get_runtime().dispatcher
        await wait_until(
            lambda: any(
                turn.handler.function.__name__ == "wait_for_run"
                for activation in dispatcher.busy_activations
                for turn in activation.iterate_running_turns()
            )
        )
        silos = (await fetch_json(session.get("/v1/cluster")))["silos"]
        assert "wait_for_run" not in str([report["figures"]["longest"] for report in silos])
        await cluster.stop_silo(silo)
        assert (await long_poll)["state"] == "waiting"
    for stream in streams:
        stream.close()


async def test_agent_report_omits_reserved_reminder_and_journal(cluster, session):
    await cluster.client.call("bot/a", ResetConversation())
    started = await cluster.client.call("bot/a", StartRun("sleep 3600"))
    await wait_for_state(cluster.client.get_run(started.run), "waiting")
    report = await fetch_json(session.get("/v1/agents/bot/a"))
    assert (report["reminders"], list(report["journals"])) == ([], ["events"])
