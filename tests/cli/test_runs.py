import asyncio
import json
from functools import partial

import pytest

from farro_silo.testing import LocalCluster
from harness.runs import wait_for_request, wait_for_state
from harness.support_desk import ChoosePet, Controls, Refund, create_support_app
from harness.terminal_text import ESCAPED_TEXT, UNSAFE_TEXT


@pytest.fixture
def controls():
    return Controls()


@pytest.fixture
async def cluster(controls):
    async with LocalCluster(create_support_app(controls), 1) as cluster:
        yield cluster


@pytest.fixture
def runs(farro, cluster):
    return partial(farro, "runs", FARRO_SILO=cluster.silos[0].address)


async def test_run_is_followed_shown_and_answered(runs, cluster):
    body = json.dumps({"order": UNSAFE_TEXT, "needs_approval": True})
    start = partial(runs, "start", "desk/a", "Refund", body, "--idempotency-key", "k")
    run_id = (await start()).text.strip()
    request = await wait_for_request(cluster.client.get_run(run_id))
    shown, rejected, busy = await asyncio.gather(
        runs("show", run_id),
        runs("answer", run_id, "-1"),
        runs("start", "desk/a", "Refund", body, "--if-busy", "reject"),
    )
    assert request.id in shown.text and '{"type": "boolean"}' in shown.text
    assert "\x1b" not in shown.text
    assert "boolean" in rejected.error_line and run_id in busy.error_line
    answered = await runs("answer", run_id, "true", "--request-id", request.id, "--json")
    assert answered.json == {"answered": run_id}

    followed, watched = await asyncio.gather(
        start("--follow"), runs("watch", run_id, "--after", "3", "--json")
    )
    receipt = {"order": UNSAFE_TEXT, "is_approved": True}
    assert followed.text.splitlines() == [
        run_id,
        "desk: Checking",
        f"[desk asks] Refund {ESCAPED_TEXT}?",
        "user: true",
        f"[Refunded {json.dumps({'order': UNSAFE_TEXT})}]",
        "[done]",
        json.dumps(receipt),
    ]
    *events, last_line = map(json.loads, watched.text.splitlines())
    assert ([event["number"] for event in events], last_line) == ([4, 5], {"result": receipt})


async def test_failed_run_shows_its_traceback_and_resumes(runs, cluster, controls):
    controls.payment_errors.append(UNSAFE_TEXT)
    handle = await cluster.client.start_run("desk/a", Refund("7"))
    await wait_for_state(handle, "failed")
    watched, shown = await asyncio.gather(runs("watch", handle.id), runs("show", handle.id))
    assert watched.exit_code == 1 and ESCAPED_TEXT in watched.error_line
    assert "Attempt 1 of the step pay failed:" in shown.text and "support_desk.py" in shown.text
    assert ESCAPED_TEXT in shown.text and "\x1b" not in shown.text + watched.stdout
    assert (await runs("resume", handle.id)).text == f"resumed {handle.id}\n"
    assert (await handle.get_result()).is_approved


async def test_runs_are_listed_in_pages_and_cancelled(runs, cluster):
    first, second, third = [
        (await cluster.client.start_run(f"desk/{key}", ChoosePet())).id
        for key in ("a", "ab", UNSAFE_TEXT)
    ]
    assert (await runs("cancel", first)).text == f"cancelled {first}\n"
    listed, page, filtered, cancelled, repeated = await asyncio.gather(
        runs(),
        runs("--limit", "1", "--before", third, "--since", "1h"),
        runs("list", "--type", "desk", "--key-prefix", "a", "--json"),
        runs("list", "--state", "cancelled", "--json"),
        runs("cancel", first),
    )
    assert [line.split()[0] for line in listed.text.splitlines()[2:]] == [third, second, first]
    assert ESCAPED_TEXT in listed.text
    assert page.text.splitlines()[3:] == [f"There are more: add --before {second}"]
    assert [status["id"] for status in filtered.json] == [second, first]
    assert [status["id"] for status in cancelled.json] == [first]
    assert "already finished" in repeated.error_line


async def test_delete_reports_an_agent_that_has_only_a_waiting_run(farro, cluster):
    handle = await cluster.client.start_run("desk/a", ChoosePet())
    await wait_for_request(handle)
    deleted = await farro("delete", "desk/a", FARRO_SILO=cluster.silos[0].address)
    assert (deleted.text, (await handle.get_status()).state) == ("deleted desk/a\n", "cancelled")
