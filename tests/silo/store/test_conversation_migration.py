"""The hosted conversations that release 0.1.0 stored continue as runs."""

import pytest
from autogen_agentchat.messages import BaseChatMessage

from farro_autogen import RemoteTeam
from farro_silo.testing import LocalCluster
from harness.format_1.app import create_app
from harness.format_1.dumps import load_dump
from harness.hosted_teams import wait_for_state


@pytest.fixture
async def client(store_url):
    await (await load_dump(store_url)).close()
    async with LocalCluster(create_app(is_failing=False), 1, store=store_url) as cluster:
        yield cluster.client


async def fetch_texts(team):
    messages = await team.transcript()
    return [message.to_text() for message in messages if isinstance(message, BaseChatMessage)]


async def test_idle_reset_and_failed_conversations_continue(client):
    idle, reset, failed = (RemoteTeam(client, f"team/{key}") for key in ("idle", "reset", "failed"))
    for team in (idle, reset):
        assert (await team.status()).state == "idle"
        await team.run(task="More")
        assert await fetch_texts(team) == ["Go", "old(Go)", "More", "new(Go, old(Go), More)"]
    status = await failed.status()
    assert (status.state, status.failure) == ("failed", "ConnectionError: rate limited")
    await failed.run()
    assert await fetch_texts(failed) == ["Go", "old(Go)", "new(Go, old(Go))"]


async def test_interrupted_run_replays_its_steps_and_then_queued_runs_execute(client):
    team = RemoteTeam(client, "team/running")
    await wait_for_state(team, "idle")
    texts = await fetch_texts(team)
    assert texts[:4] == ["Go", "old(Go)", "new(Go, old(Go))", "Next"]
    sources = [message.source for message in await team.transcript()]
    assert sources == ["user", "writer", "editor", "user", "other", "writer", "editor"]
    assert "team" not in (await client.backlog()).waiting
    assert [letter.target for letter in await client.dead_letters()] == ["account/dead"]


async def test_answers_reach_their_askers_under_the_stored_question_ids(client):
    team = RemoteTeam(client, "team/tool")
    question = (await team.status()).question
    assert (question.source, question.id.partition(" ")[2]) == ("bob", "clerk#1?1")
    await team.answer("second", request_id=question.id)
    await wait_for_state(team, "idle")
    assert (await fetch_texts(team))[-1] == "ann: first\n\nbob: second"
    # One event started these two runs, so they had the same id.
    for address in ("team/published", "other_team/published"):
        team = RemoteTeam(client, address)
        await team.answer("APPROVE", request_id=(await team.status()).question.id)
        await wait_for_state(team, "idle")
        assert await fetch_texts(team) == ["Go", "Draft", "APPROVE"]
