import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest
from autogen_agentchat.agents import SocietyOfMindAgent
from autogen_agentchat.base import Response
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from autogen_core import CancellationToken

from farro import AgentError, App, InvalidMessage, RawMessage
from farro_autogen import RunFailed
from harness.hosted_teams import (
    create_assistant,
    create_round_robin_team,
    get_last_item,
    get_texts,
    wait_for_state,
)
from harness.polling import wait_until


async def test_a_single_agent_keeps_one_conversation_for_each_key(start_cluster, capsys):
    cluster = await start_cluster(create_assistant)
    first = await Console(cluster.get_team(create_assistant).run_stream(task="Hello"))
    assert capsys.readouterr().out.count(first.messages[1].content) == 1
    second = await cluster.get_team(create_assistant).run(task="Again", output_task_messages=False)
    other_key_result = await cluster.get_team(create_assistant, "b").run(task="Hello")
    assert (first.stop_reason, get_texts(other_key_result.messages)) == (
        None,
        get_texts(first.messages),
    )
    assert [message.content[:12] for message in second.messages] == ["helper saw 4"]


async def test_tokens_status_and_transcript_are_available_during_a_run(start_cluster, script):
    script.wait_at = 2
    team = (await start_cluster(create_round_robin_team)).get_team(create_round_robin_team)
    async with aclosing(team.run_stream(task="Begin")) as stream:
        while (await anext(stream)).to_text() != "bob":
            pass
    status = await team.status()
    assert (status.state, len(status.runs)) == ("running", 1)
    assert [message.source for message in await team.transcript()] == ["user", "ann"]
    script.gate.set()
    await wait_for_state(team, "idle")
    assert len(await team.transcript()) == 6


async def test_queued_runs_can_be_joined_and_rejoined_by_several_callers(start_cluster, script):
    script.wait_at = 1
    team = (await start_cluster(create_round_robin_team, silos=2)).get_team(create_round_robin_team)
    runs = [await team.start(task) for task in ("first", "second", "third")]
    assert await team.start("once", idempotency_key="k") == await team.start(
        "once", idempotency_key="k"
    )
    join_results = asyncio.gather(*(get_last_item(team.join(run)) for run in (*runs, *runs)))
    script.gate.set()
    results = await join_results
    assert [result.messages[0].content for result in results] == ["first", "second", "third"] * 2
    assert results[:3] == results[3:]
    async with aclosing(team.events()) as events:
        first_events = [await anext(events) for _ in range(12)]
    assert [event.number for event in first_events] == list(range(1, 13))
    third_message = [event for event in first_events if event.kind == "message"][2]
    rejoined_result = await get_last_item(team.join(replace(runs[0], after=third_message.number)))
    assert rejoined_result.messages == results[0].messages[3:]


async def test_a_cancelled_run_keeps_its_messages_and_the_next_run_starts(start_cluster, script):
    script.wait_at = 3
    team = (await start_cluster(create_round_robin_team)).get_team(create_round_robin_team)
    token = CancellationToken()
    run_task = asyncio.create_task(team.run(task="first", cancellation_token=token))
    await script.call_blocked.wait()
    cancelled_run, next_run = await team.start("dropped"), await team.start("kept")
    assert await team.cancel(cancelled_run)
    with pytest.raises(AgentError, match="unfinished run"):
        await team.reset()
    token.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run_task
    assert len((await get_last_item(team.join(next_run))).messages) == 6
    assert "cancelled" in (await get_last_item(team.join(cancelled_run))).stop_reason
    assert [message.source for message in await team.transcript()][:5] == [
        "user",
        "ann",
        "bob",
        "user",
        "cy",
    ]
    assert not await team.cancel()


async def test_the_task_of_a_failed_run_is_in_the_context_of_the_next_run(start_cluster, script):
    script.fail_at = 1
    team = (await start_cluster(create_assistant)).get_team(create_assistant)
    with pytest.raises(RunFailed, match="ConnectionError: rate limited"):
        await team.run(task="first")
    assert (await team.run(task="second")).messages[-1].content.startswith("helper saw 3")


async def test_events_stay_in_order_when_middleware_yields(start_cluster):
    @(app := App()).incoming
    async def delay_reply(message, ctx, proceed):
        reply = await proceed(message)
        await asyncio.sleep(0.02)
        return reply

    team = (await start_cluster(create_round_robin_team, app=app)).get_team(create_round_robin_team)
    runs = [await team.start(str(number)) for number in range(6)]
    results = [await get_last_item(team.join(run)) for run in runs]
    assert [result.messages[0].content for result in results] == list("012345")
    with pytest.raises(InvalidMessage, match="no run 'unknown'"):
        await get_last_item(team.join(replace(runs[0], run="unknown")))


async def test_any_client_can_start_a_run_with_plain_json(start_cluster):
    cluster = await start_cluster(create_assistant)
    await cluster.client.tell("create_assistant/a", RawMessage("StartRun", {"task": "Hello"}))
    team = cluster.get_team(create_assistant)

    async def fetch_transcript_with_reply():
        messages = await team.transcript()
        return messages if len(messages) > 1 else None

    assert len(await wait_until(fetch_transcript_with_reply)) == 2


async def test_a_run_ends_if_an_agent_suppresses_its_nested_speakers_messages(start_cluster):
    class SilentSocietyAgent(SocietyOfMindAgent):
        async def on_messages_stream(self, messages, cancellation_token):
            async for item in super().on_messages_stream(messages, cancellation_token):
                if isinstance(item, Response):
                    yield item

    def create_agent(script):
        inner_team = RoundRobinGroupChat([script.create_agent("writer")], max_turns=1)
        return SilentSocietyAgent("society", inner_team, script.create_model("society"))

    team = (await start_cluster(create_agent)).get_team(create_agent)
    result = await team.run(task="Begin")
    assert [message.source for message in result.messages] == ["user", "society"]
