"""A finished tool call is never repeated, and its replay restores what it changed in the team."""

import asyncio
import json

import pytest
from autogen_agentchat.agents import CodeExecutorAgent, UserProxyAgent
from autogen_agentchat.conditions import ExternalTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_core.code_executor import CodeResult
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor

import farro
from farro_autogen import RemoteTeam, RunFailed
from farro_autogen.teams import run_attempt
from farro_silo.cluster import failover
from harness.autogen_teams import get_transcript
from harness.deployment import Deployment
from harness.hosted_teams import Script, get_last_item, get_texts, wait_for_state
from harness.polling import wait_until
from harness.runs import wait_until_deactivated


def create_caller(script, calls, name="clerk", **options):
    """Returns an agent that makes `calls`, each a tool's name and arguments, and then reflects."""

    def make_reply(context, checksum):
        if any("FunctionExecutionResult" in text for text in context[-2:]):
            return f"{name} saw {len(context)} as {checksum}"
        return [
            FunctionCall(str(index), json.dumps(arguments), tool_name)
            for index, (tool_name, arguments) in enumerate(calls)
        ]

    return script.create_agent(name, make_reply, reflect_on_tool_use=True, **options)


async def test_killed_silo_repeats_only_the_interrupted_call(tmp_path):
    (log_path := tmp_path / "calls.log").touch()
    env = {"REFUND_LOG": str(log_path)}
    async with (
        Deployment("harness.refund_team:app", "sqlite", 2, env) as deployment,
        deployment.create_client() as client,
    ):
        result = await RemoteTeam(client, "support/a").run(task="Refund")
    calls = [line.split()[0] for line in log_path.read_text().splitlines()]
    assert calls == ["plan", "refund", "summary", "summary"]
    assert [message.type for message in result.messages] == [
        "TextMessage",
        "ToolCallRequestEvent",
        "ToolCallExecutionEvent",
        "TextMessage",
    ]


async def test_crash_repeats_only_the_unfinished_one_of_parallel_calls(start_cluster, script):
    calls, second_call_started = [], asyncio.Event()

    async def pay(amount: int) -> str:
        calls.append(farro.get_idempotency_key())
        if len(calls) == 2:
            second_call_started.set()
            await asyncio.Future()
        return f"paid {amount} in call {len(calls) // 3}"

    def create_agent(script):
        workbench = StaticWorkbench([FunctionTool(pay, "Pays.")])
        return create_caller(script, [("pay", {"amount": 5})] * 2, workbench=workbench)

    cluster = await start_cluster(create_agent, silos=2)
    team = cluster.get_team(create_agent)
    started = await team.start("Begin")
    await second_call_started.wait()

    async def is_first_call_stored():
        history = await cluster.client.get_run(started.run).get_history()
        return any(entry.name == "clerk#1/clerk:tool pay#1" for entry in history)

    await wait_until(is_first_call_stored)
    await cluster.crash_silo(cluster.get_team_silo(create_agent))
    result = await get_last_item(team.join(started))
    assert [item.content for item in result.messages[2].content] == [
        "paid 5 in call 0",
        "paid 5 in call 1",
    ]
    assert (len(calls), calls[0] != calls[1], calls[2]) == (3, True, calls[1])
    assert len(script.calls) == 2


class CounterTool(FunctionTool):
    def __init__(self):
        super().__init__(self.increment, "Counts.")
        self.count = 0

    async def increment(self) -> int:
        self.count += 1
        return self.count

    async def save_state_json(self):
        return {"count": self.count}

    async def load_state_json(self, state):
        self.count = state["count"]


def create_team_with_stateful_tools(script):
    memory, termination = ListMemory(), ExternalTermination()

    async def remember() -> str:
        await memory.add(MemoryContent(content="a fact", mime_type="text/plain"))
        if len(memory.content) == 2:
            termination.set()
        return "noted"

    expert = create_caller(script, [("increment", {})], "expert", tools=[CounterTool()])
    clerk = create_caller(
        script,
        [("expert", {"task": "Count"}), ("remember", {}), ("increment", {})],
        tools=[AgentTool(expert), remember, CounterTool()],
    )
    reader = script.create_agent("reader", memory=[memory])
    return RoundRobinGroupChat([clerk, reader], termination_condition=termination, max_turns=6)


async def test_replay_restores_what_tools_changed_before_a_crash(
    start_cluster, script, monkeypatch
):
    monkeypatch.setattr(failover, "_CLOCK_DRIFT_FACTOR", 0)
    factory, unhosted_script = create_team_with_stateful_tools, Script()
    expected = get_transcript(await factory(unhosted_script).run(task="Begin"))
    assert expected[1] == "External termination requested"
    cluster = await start_cluster(factory)
    # These are the reflections of the expert and of the clerk, in each of the clerk's two turns.
    for call_number in (3, 4, 8, 9):
        script.calls, script.wait_at = [], call_number
        script.call_blocked.clear()
        team = cluster.get_team(factory, key=call_number)
        started = await team.start("Begin")
        await script.call_blocked.wait()
        await cluster.crash_silo(cluster.silos[0])
        await cluster.add_silo()
        assert get_transcript(await get_last_item(team.join(started))) == expected
        assert len(script.calls) == len(unhosted_script.calls) + 1


async def test_question_in_a_tool_follows_its_tool_call_and_repeats_nothing(
    start_cluster, script, monkeypatch
):
    monkeypatch.setattr(run_attempt, "_SPEAKER_START_DELAY", 0)  # as if the process had stalled

    def create_agent(script):
        people = [script.create_agent("writer"), UserProxyAgent("ann"), UserProxyAgent("bob")]
        tool = TeamTool(RoundRobinGroupChat(people, max_turns=3), "approve", "Asks.")
        return create_caller(script, [("approve", {"task": "Refund 5?"})], tools=[tool])

    cluster = await start_cluster(create_agent)
    team = cluster.get_team(create_agent)
    started = await team.start("Begin")
    for source, last_source in (("ann", "writer"), ("bob", "ann")):
        await wait_for_state(team, "waiting")
        await wait_until_deactivated(cluster, "create_agent/a")
        question, transcript = (await team.status()).question, await team.transcript()
        assert (question.source, transcript[-1].source) == (source, last_source)
        assert transcript[1].content[0].arguments == '{"task": "Refund 5?"}'
        await team.answer(f"{source} agrees", request_id=question.id)
    result = await get_last_item(team.join(started))
    assert " ".join(message.source for message in result.messages) == (
        "user clerk user writer ann ann bob bob clerk clerk"
    )
    assert result.messages[-2].content[0].content.endswith("ann: ann agrees\n\nbob: bob agrees")
    assert [name for name, _ in script.calls] == ["clerk", "writer", "clerk"]


async def test_answers_reach_their_own_parallel_calls(start_cluster):
    async def ask(name: str) -> str:
        return (await UserProxyAgent(name).run(task="?")).messages[-1].content

    def create_agent(script):
        calls = [("ask", {"name": name}) for name in ("ann", "bob")]
        return create_caller(script, calls, tools=[ask])

    cluster = await start_cluster(create_agent)
    team = cluster.get_team(create_agent)
    started = await team.start("Begin")
    for source in ("bob", "ann"):
        await wait_for_state(team, "waiting")
        await wait_until_deactivated(cluster, "create_agent/a")
        requests = (await cluster.client.get_run(started.run).get_status()).requests
        [request] = [request for request in requests if request.source == source]
        await team.answer(f"for {source}", request_id=request.id)
    result = await get_last_item(team.join(started))
    assert [item.content for item in result.messages[2].content] == ["for ann", "for bob"]


async def test_tool_errors_and_event_loops_in_tools_behave_as_unhosted(start_cluster):
    async def fail() -> str:
        raise farro.RetryAfter(5)

    def create_agent(script):
        def consult() -> str:
            return asyncio.run(script.create_agent("expert").run(task="?")).messages[-1].content

        return create_caller(script, [("fail", {}), ("consult", {})], tools=[fail, consult])

    team = (await start_cluster(create_agent)).get_team(create_agent)
    expected = await create_agent(Script()).run(task="Begin")
    assert get_texts((await team.run(task="Begin")).messages) == get_texts(expected.messages)


async def test_resumed_run_does_not_execute_code_again(start_cluster, script, tmp_path):
    executions = []

    class RecordingExecutor(LocalCommandLineCodeExecutor):
        async def execute_code_blocks(self, code_blocks, cancellation_token):
            executions.append(code_blocks[0].code)
            return CodeResult(0, "42")

    def create_agent(script):
        model = script.create_model("coder", lambda *_: "```python\nprint(42)\n```")
        return CodeExecutorAgent("coder", RecordingExecutor(work_dir=tmp_path), model_client=model)

    script.fail_at = 2
    team = (await start_cluster(create_agent)).get_team(create_agent)
    with pytest.raises(RunFailed, match="rate limited"):
        await team.run(task="Begin")
    assert "42" in get_texts((await team.run()).messages)
    assert (executions, len(script.calls)) == (["print(42)\n"], 3)
