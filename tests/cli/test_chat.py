import asyncio
import json
import re
import shutil
from contextlib import asynccontextmanager
from functools import partial

import pytest

from farro.conversation import StartRun
from farro_autogen import host
from farro_silo.testing import LocalCluster
from harness.hosted_teams import Script, create_round_robin_team, create_team_with_user_proxy
from harness.runs import wait_for_request
from harness.support_desk import create_support_app


@pytest.fixture
def script():
    return Script()


@pytest.fixture
async def cluster(script):
    app = create_support_app()
    host(app, "trio", lambda key: create_round_robin_team(script))
    host(app, "asking", lambda key: create_team_with_user_proxy(script))
    async with LocalCluster(app, silos=1) as cluster:
        yield cluster


@pytest.fixture
def chat(farro, cluster):
    return partial(farro, "chat", FARRO_SILO=cluster.silos[0].address)


@asynccontextmanager
async def open_chat(cluster):
    """Yields a `farro chat` process whose input stays open."""
    process = await asyncio.create_subprocess_exec(
        *(shutil.which("farro"), "chat", "bot/a", "--silo", cluster.silos[0].address),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


def normalize_lines(result):
    return [re.sub(r" saw \d+ as \d+$", " ...", line) for line in result.stdout.splitlines()]


async def test_streamed_turns_show_once_and_a_failed_run_resumes_on_an_empty_line(chat, script):
    script.fail_at = 2
    failed = await chat("trio/a", stdin=b"Begin\x1b[2J\n")
    assert "the last run failed" in failed.error_line and "rate limited" in failed.error_line
    assert normalize_lines(failed)[:2] == [r"user: Begin\x1b[2J", "ann: ann ..."]
    resumed = await chat("trio/a", "--history", "0", stdin=b"\n")
    assert normalize_lines(resumed)[:-1] == [
        "[an empty line resumes the run]",
        *(f"{name}: {name} ..." for name in ("bob", "cy", "ann", "bob")),
    ]
    assert resumed.text.splitlines()[-1].startswith("[Maximum number of messages")


async def test_later_chat_answers_a_pending_question_with_bom_and_crlf_input(chat):
    asked = await chat("asking/a", stdin=b"Begin\n")
    assert normalize_lines(asked)[-1].startswith("[human is asked]")
    answered = await chat("asking/a", "--json", stdin="Größe 日本\r\n".encode("utf-8-sig"))
    events = [json.loads(line) for line in answered.text.splitlines()]
    assert [event["text"] for event in events if event["kind"] == "answer"] == ["Größe 日本"]
    assert events[0]["number"] == 1


async def test_unknown_conversation_type_prints_one_error_line(chat):
    assert "trio" in (await chat("tiro/a")).error_line


async def test_native_conversation_streams_asks_again_and_shows_custom_events(chat):
    result = await chat("bot/a", stdin=b"hi\nrefund 7\nperhaps\ny\ncount\n41\n")
    assert result.text.splitlines() == [
        "user: hi",
        "bot: Thinking",
        "bot: Hello there",
        "[done]",
        "user: refund 7",
        "bot: Checking",
        "[bot asks] Sure?",
        "[answer yes or no]",
        "[the answer must be yes or no, not 'perhaps']",
        "[bot asks] Sure?",
        "[answer yes or no]",
        "user: y",
        '[Refunded {"order": "7"}]',
        "bot: yes",
        "[done]",
        "user: count",
        "[bot asks] How many?",
        "[answer with an integer]",
        "user: 41",
        "bot: 42",
        "[done]",
    ]


async def test_answer_after_timeout_is_reported_and_does_not_start_a_run(cluster):
    started = await cluster.client.call("bot/a", StartRun("hurry 100"))
    handle = cluster.client.get_run(started.run)
    await wait_for_request(handle)
    async with open_chat(cluster) as process:
        await process.stdout.readuntil(b"[answer by ")
        cluster.silos[0]._get_runtime()._store.clock._offset += 100
        output, _ = await process.communicate(b"Ann\n")
    _, warning, *lines = output.decode().splitlines()
    assert "was not used" in warning
    assert (lines, process.returncode) == (["bot: got None", "[done]"], 0)


async def test_answer_to_closed_question_is_not_applied_to_the_next_one(cluster):
    runs = [await cluster.client.call("bot/a", StartRun("count")) for _ in range(2)]
    first, second = [cluster.client.get_run(started.run) for started in runs]
    await wait_for_request(first)
    async with open_chat(cluster) as process:
        await process.stdout.readuntil(b"[answer with an integer]\n")
        await first.send_input(1)
        await wait_for_request(second)
        output, _ = await process.communicate(b"5\n")
    assert "was not used" in output.decode().splitlines()[0]
    assert (await second.get_status()).state == "waiting"


async def test_sleeping_run_is_announced_and_followed(cluster):
    started = await cluster.client.call("bot/a", StartRun("sleep 3600"))
    async with open_chat(cluster) as process:
        await process.stdout.readuntil(b"[the run continues at ")
        await cluster.client.get_run(started.run).cancel()
        output, _ = await process.communicate(b"")
    assert output.decode().splitlines()[1:] == ["[The run was cancelled.]"]
