"""A run that is interrupted in any way ends with the transcript that unhosted AgentChat gives."""

import asyncio
import sqlite3

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.conditions import FunctionalTermination, TimeoutTermination
from autogen_agentchat.messages import UserInputRequestedEvent
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    RoundRobinGroupChat,
    SelectorGroupChat,
)

from farro_autogen import RetractionEvent, RunFailed
from farro_silo.cluster import failover
from harness.autogen_teams import get_transcript
from harness.hosted_teams import (
    TEAM_FACTORIES,
    Script,
    create_agent_with_agent_tool,
    create_graph_flow_team,
    create_round_robin_team,
    wait_for_state,
)
from harness.polling import wait_until


async def run_unhosted(factory, *tasks):
    """Returns each task's transcript in unhosted AgentChat, and the number of model calls."""
    team = factory(script := Script())
    return [get_transcript(await team.run(task=task)) for task in tasks], len(script.calls)


def normalize_order(messages, factory):
    """Sorts the messages of a team whose concurrent speakers can finish in any order."""
    return sorted(messages) if factory is create_graph_flow_team else messages


async def fetch_transcript(team):
    return get_transcript(TaskResult(messages=await team.transcript()))[0]


@pytest.mark.parametrize("factory", TEAM_FACTORIES)
async def test_successive_runs_match_unhosted_agentchat(start_cluster, factory):
    expected, _ = await run_unhosted(factory, "Begin", "More", "Again")
    cluster = await start_cluster(factory)
    team = cluster.get_team(factory)
    assert [get_transcript(await team.run(task=task)) for task in ("Begin", "More")] == expected[:2]
    await cluster.restart()
    assert get_transcript(await team.run(task="Again")) == expected[2]
    await team.reset()
    assert await team.transcript() == []
    assert get_transcript(await team.run(task="Begin")) == expected[0]


@pytest.mark.parametrize("factory", TEAM_FACTORIES)
async def test_a_run_resumes_from_a_failure_at_any_model_call(start_cluster, script, factory):
    [(messages, stop_reason)], call_count = await run_unhosted(factory, "Begin")
    cluster = await start_cluster(factory)
    for call_number in range(1, call_count + 1):
        script.calls, script.fail_at = [], call_number
        team = cluster.get_team(factory, key=call_number)
        with pytest.raises(RunFailed, match="rate limited"):
            await team.run(task="Begin")
        assert (await team.status()).state == "failed"
        assert (await team.run()).stop_reason == stop_reason
        assert normalize_order(await fetch_transcript(team), factory) == normalize_order(
            messages, factory
        )
        assert len(script.calls) == call_count + 1


@pytest.mark.parametrize("factory", TEAM_FACTORIES)
async def test_a_run_resumes_without_a_caller_after_a_crash(start_cluster, script, factory):
    [(messages, _)], call_count = await run_unhosted(factory, "Begin")
    cluster = await start_cluster(factory, silos=2)
    script.wait_at = 4
    team = cluster.get_team(factory)
    await team.start("Begin")
    await script.call_blocked.wait()
    await cluster.crash_silo(cluster.get_team_silo(factory))
    await wait_until(lambda: len(script.calls) > call_count)
    await wait_for_state(team, "idle")
    assert normalize_order(await fetch_transcript(team), factory) == normalize_order(
        messages, factory
    )
    assert len(script.calls) == call_count + 1


async def test_a_run_that_keeps_crashing_its_silo_fails_and_can_resume(
    start_cluster, script, monkeypatch
):
    monkeypatch.setattr(failover, "_CLOCK_DRIFT_FACTOR", 0)
    cluster = await start_cluster(create_round_robin_team, silos=1)
    team, script.wait_at = cluster.get_team(create_round_robin_team), 2
    await team.start("Begin")
    for _ in range(5):
        await script.call_blocked.wait()
        script.call_blocked.clear()
        script.wait_at += 1
        await cluster.crash_silo(cluster.silos[0])
        await cluster.add_silo()
    script.wait_at = None
    await wait_for_state(team, "failed")
    assert "crashed 5 times" in str(await team.status())
    assert (await team.run()).stop_reason


async def test_a_stream_retracts_the_tokens_that_a_crash_invalidates(start_cluster, script):
    cluster = await start_cluster(create_round_robin_team, silos=2)
    script.wait_at, items = 2, []
    async for item in cluster.get_team(create_round_robin_team).run_stream(task="Begin"):
        items.append(item)
        if getattr(item, "content", None) == "bob" and len(cluster.silos) == 2:
            await cluster.crash_silo(cluster.get_team_silo(create_round_robin_team))
    [retraction_index] = [
        index for index, item in enumerate(items) if isinstance(item, RetractionEvent)
    ]
    *valid_items, result = items[: retraction_index - 1] + items[retraction_index + 1 :]
    tokens = [item.content for item in valid_items if item.type == "ModelClientStreamingChunkEvent"]
    assert [item for item in valid_items if item.type == "TextMessage"] == result.messages
    assert "".join(tokens) == "".join(item.content for item in result.messages[1:])


async def test_a_draining_silo_hands_off_a_run_without_repeating_a_model_call(
    start_cluster, script
):
    [expected], _ = await run_unhosted(create_round_robin_team, "Begin")
    cluster = await start_cluster(create_round_robin_team, silos=2)
    script.wait_at = 2
    run = asyncio.create_task(cluster.get_team(create_round_robin_team).run(task="Begin"))
    await script.call_blocked.wait()
    stop_task = asyncio.create_task(
        cluster.stop_silo(cluster.get_team_silo(create_round_robin_team))
    )
    await wait_until(lambda: any(member.draining for member in cluster.client.view.members))
    first_gate, script.gate, script.wait_at = script.gate, asyncio.Event(), 3
    first_gate.set()
    await stop_task
    script.gate.set()
    assert (get_transcript(await run), script.count_repeated_calls()) == (expected, 0)


async def test_an_agent_inside_a_tool_keeps_its_context_across_a_restart(start_cluster):
    expected, _ = await run_unhosted(create_agent_with_agent_tool, "Begin", "More")
    cluster = await start_cluster(create_agent_with_agent_tool)
    team = cluster.get_team(create_agent_with_agent_tool)
    await team.run(task="Begin")
    await cluster.restart()
    assert get_transcript(await team.run(task="More"))[0][-1] == expected[1][0][-1]


async def test_a_failing_termination_condition_repeats_no_speaker_turn(start_cluster, script):
    async def should_stop(messages):
        await script.record_call("judge", len(script.calls))
        return messages[-1].source == "bob"

    def create_team(script):
        speakers = [script.create_agent("ann"), script.create_agent("bob")]
        return RoundRobinGroupChat(
            speakers, termination_condition=FunctionalTermination(should_stop)
        )

    script.fail_at = 3
    team = (await start_cluster(create_team)).get_team(create_team)
    with pytest.raises(RunFailed):
        await team.run(task="Begin")
    await team.run()
    assert [name for name, _ in script.calls if name != "judge"] == ["ann", "bob"]


async def test_a_selection_that_failed_the_run_is_not_replayed(start_cluster):
    selections = iter(["nobody", "bob"])

    def create_team(script):
        speakers = [script.create_agent("ann"), script.create_agent("bob")]
        return SelectorGroupChat(
            speakers,
            script.create_model("unused"),
            selector_func=lambda _: next(selections),
            max_turns=1,
        )

    team = (await start_cluster(create_team)).get_team(create_team)
    with pytest.raises(RunFailed, match="nobody"):
        await team.run(task="Begin")
    assert (await team.run()).messages[0].source == "bob"


async def test_concurrent_speakers_are_replayed_in_their_completion_order(start_cluster, script):
    def create_team(script):
        first, slow, fast = (script.create_agent(name) for name in ("first", "slow", "fast"))
        last = script.create_agent(
            "last", lambda context, _: " ".join(text[:4] for text in context[3:])
        )
        graph, concurrent_agents = (
            DiGraphBuilder().add_node(first),
            (slow, fast, UserProxyAgent("human")),
        )
        for agent in (*concurrent_agents, last):
            graph.add_node(agent)
        for agent in concurrent_agents:
            graph.add_edge(first, agent).add_edge(agent, last)
        return GraphFlow([first, *concurrent_agents, last], graph.build())

    script.wait_at = 2
    team = (await start_cluster(create_team)).get_team(create_team)
    started = await team.start("Begin")
    async for item in team.join(started):
        if getattr(item, "source", None) == "fast":
            script.gate.set()
        elif isinstance(item, UserInputRequestedEvent):
            await team.answer("mine")
    assert item.messages[-1].content == "fast slow mine"


async def test_timeout_termination_counts_from_the_first_attempt_of_a_run(start_cluster, script):
    def create_team(script):
        termination = TimeoutTermination(0.5)
        return RoundRobinGroupChat(
            [script.create_agent("ann")], termination_condition=termination, max_turns=3
        )

    script.fail_at = 1
    team = (await start_cluster(create_team)).get_team(create_team)
    with pytest.raises(RunFailed):
        await team.run(task="Begin")
    await asyncio.sleep(0.5)
    assert len((await team.run()).messages) == 1


async def test_bytes_written_per_run_do_not_grow_with_the_history(start_cluster, tmp_path):
    def create_team(script):
        speakers = [script.create_agent(name, lambda *_: "words") for name in ("ann", "bob", "cy")]
        return RoundRobinGroupChat(speakers, max_turns=9)

    def measure_stored_bytes():
        with sqlite3.connect(tmp_path / "state.db") as store:
            return store.execute(
                "SELECT sum(length(body)), (SELECT length(body) FROM states) FROM journal_entries"
            ).fetchone()

    team = (await start_cluster(create_team, store=f"sqlite:///{tmp_path}/state.db")).get_team(
        create_team
    )
    sizes = []
    for _ in range(12):
        await team.run(task="Go on")
        sizes.append(measure_stored_bytes())
    assert sizes[-1][0] - sizes[-2][0] < 1.05 * (sizes[1][0] - sizes[0][0])
    assert sizes[-1][1] < sizes[0][1] + 10
