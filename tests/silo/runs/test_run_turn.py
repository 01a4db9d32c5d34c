import asyncio
from dataclasses import dataclass

import pytest

from farro import AgentError, NonRetryableError, RetryAfter, RetryPolicy, RunCancelled, this_agent
from farro_silo.activations import step_runner
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Read,
    count_rows,
    create_inline_message,
    find_ledger_moving_to,
)
from harness.polling import wait_until
from harness.runs import (
    InlineRun,
    RunLedger,
    create_run_app,
    list_stored_events,
    start_inline_run,
    wait_for_request,
    wait_for_state,
    wait_until_deactivated,
)


@dataclass
class Approval:
    amount: int


@dataclass
class Refunded:
    amount: int


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_waiting_run_leaves_memory_and_resumes_on_current_state(
    backend, recorder, postgres_url
):
    async def handle(agent, run):
        agent.state.values.append("run")
        amount = await agent.run_step("plan", recorder.echo, 5)
        run.emit_event(Refunded(0))
        if await run.wait_for_input(Approval(amount), response_type=bool):
            await agent.run_step("refund", recorder.echo, "refund")
        await run.sleep(0.05)
        run.emit_event(Refunded(amount))
        return agent.state.values

    settings = {"store": postgres_url} if backend == "postgres" else {}
    async with LocalCluster(create_run_app(), 2, **settings) as cluster:
        client = cluster.client
        run_id = (await start_inline_run(client, handle)).id
        handle = client.get_run(run_id)
        question = await wait_for_request(handle)
        assert (question.name, question.prompt) == ("Approval", {"amount": 5})
        await wait_until_deactivated(cluster)
        assert await client.call("ledger/a", Append("call")) == 1
        await cluster.crash_silo(cluster.silo_of("ledger/a"))
        await handle.send_input(True, request_id=question.id)

        assert await handle.get_result() == ["call", "run"]
        assert recorder.calls == [5, "refund"]
        events = await list_stored_events(handle)
        assert [(event.number, event.kind, event.value) for event in events] == [
            (1, "event", {"amount": 0}),
            (2, "question", {"amount": 5}),
            (3, "answer", True),
            (4, "event", {"amount": 5}),
            (5, "end", ["call", "run"]),
        ]
        assert events[3].decode_value(Refunded) == Refunded(5)
        assert await list_stored_events(handle, after=3) == events[3:]
        assert await list_stored_events(handle, after=5) == []
        history = await handle.get_history()
        assert [(entry.kind, entry.name) for entry in history] == [
            ("message", "InlineRun"),
            ("step", "plan"),
            ("input", 'Approval {"amount":5}'),
            ("step", "refund"),
            ("sleep", "0.05 s"),
            ("result", "InlineRun"),
        ]
        assert [status.id for status in await client.list_runs(state="completed")] == [run_id]
        store = cluster.silos[0]._get_runtime()._store
        await store.runs.delete_expired(store.clock.get_time() + 8 * 86400)
        for table in ("runs", "step_logs", "journals", "journal_entries", "messages"):
            assert await count_rows(cluster.silos[0].settings.store, table) == 0


async def test_reads_before_question_are_not_made_again(client):
    async def handle(agent, run):
        values = await agent.call("ledger/b", Read())
        return [values, await run.wait_for_input(f"{len(values)} values?")]

    handle = await start_inline_run(client, handle)
    await wait_for_request(handle)
    await client.call("ledger/b", Append(1))
    await handle.send_input("yes")
    assert await handle.get_result() == [[], "yes"]
    assert [entry.name for entry in await handle.get_history() if entry.kind == "call"] == [
        "Read to ledger/b"
    ]


async def test_answer_does_not_apply_to_changed_prompt(cluster, client):
    async def handle(agent, run):
        return await run.wait_for_input(Approval(len(agent.state.values)), response_type=bool)

    handle = await start_inline_run(client, handle)
    first = await wait_for_request(handle)
    await client.call("ledger/a", Append(1))
    await handle.send_input(True)
    second = await wait_for_request(handle)
    assert (first.prompt, second.prompt) == ({"amount": 0}, {"amount": 1})
    await handle.send_input(False)
    assert await handle.get_result() is False


async def test_unanswered_question_returns_none_at_its_timeout(client):
    async def handle(agent, run):
        first = await run.wait_for_input("first?", timeout=0.1)
        return [first, await run.wait_for_input("second?")]

    handle = await start_inline_run(client, handle)
    await wait_until(lambda: _has_prompt(handle, "second?"))
    await handle.send_input("late")
    assert await handle.get_result() == [None, "late"]


async def _has_prompt(handle, prompt):
    return prompt in [request.prompt for request in (await handle.get_status()).requests]


async def test_questions_wait_in_parallel_with_step_and_inside_step(cluster, client, recorder):
    gate = Gate()

    async def use_tool():
        return await this_agent.context.wait_for_input("tool?")

    async def work():
        await gate.wait()
        return await recorder.echo("work")

    async def handle(agent, run):
        return await asyncio.gather(
            agent.run_step("tool", use_tool), agent.run_step("work", work), run.wait_for_input("a?")
        )

    handle = await start_inline_run(client, handle)
    await wait_for_request(handle, 2)
    request_ids = {request.prompt: request.id for request in (await handle.get_status()).requests}
    await handle.send_input("A", request_id=request_ids["a?"])
    gate.open()
    await wait_until_deactivated(cluster)
    await handle.send_input("T")
    assert await handle.get_result() == ["T", "work", "A"]
    assert (recorder.calls, gate.arrival_count) == (["work"], 1)


async def test_failed_run_keeps_tracebacks_and_resumes_with_its_steps(client, recorder):
    is_broken = True

    async def call_model():
        assert not is_broken, "model is down"

    async def handle(agent, run):
        await agent.run_step("paid", recorder.echo, "paid")
        run.emit_event(Refunded(1))
        await agent.run_step("model", call_model)
        return run.attempt

    handle = await start_inline_run(client, handle)
    with pytest.raises(AgentError, match="model is down"):
        await handle.get_result()
    failures = [entry for entry in await handle.get_history() if entry.error]
    assert [(entry.kind, entry.attempt) for entry in failures] == [
        ("step", 1),
        ("attempt", 1),
        ("step", 1),
        ("attempt", 2),
    ]
    assert all("in call_model" in entry.error.traceback for entry in failures)
    is_broken = False
    await handle.resume()
    assert (await handle.get_result(), recorder.calls) == (3, ["paid"])
    assert [event.kind for event in await list_stored_events(handle)] == ["event", "failure", "end"]
    assert (await handle.get_status()).error is None


async def test_checkpoint_commits_changes_that_a_cancel_keeps(client):
    async def handle(agent, run):
        if not run.resumed:
            agent.state.values.append("kept")
            await agent.checkpoint()
        agent.state.values.append("dropped")
        await run.sleep(1000)

    handle = await start_inline_run(client, handle)
    assert (await wait_for_state(handle, "waiting")).wake_at is not None
    assert await handle.cancel()
    with pytest.raises(RunCancelled):
        await handle.get_result()
    assert await client.call("ledger/a", Read()) == ["kept"]


async def test_long_retry_delay_leaves_memory_and_keeps_attempt_count(cluster, client, monkeypatch):
    monkeypatch.setattr(step_runner, "MAX_IN_MEMORY_DELAY_SECONDS", 0.01)
    execution_count = 0

    async def call_model():
        raise RetryAfter(0.2)

    async def handle(agent, run):
        nonlocal execution_count
        execution_count += 1
        await agent.run_step("model", call_model, retry=RetryPolicy(max_attempts=3))

    handle = await start_inline_run(client, handle)
    await wait_until_deactivated(cluster)
    await wait_for_state(handle, "failed")
    attempts = [entry.attempt for entry in await handle.get_history() if entry.kind == "step"]
    assert attempts == [1, 2, 3]
    assert execution_count > 1


async def test_tokens_become_one_message_and_failed_attempt_is_retracted(cluster, client):
    gate, failures = Gate(), [ValueError()]

    def stream_answer():
        for token in ("Hel", "lo") if not failures else ("Wrong",):
            this_agent.context.emit_token(token)
        if failures:
            this_agent.context.emit_event(Refunded(0))
            raise failures.pop()

    async def handle(agent, run):
        await gate.wait()
        await agent.run_step("model", stream_answer, retry=RetryPolicy(initial_delay=0.01))

    async def collect_events():
        return [(event.kind, event.text) async for event in handle.stream_events()]

    handle = await start_inline_run(client, handle)
    watchers = asyncio.gather(collect_events(), collect_events())
    await gate.reached.wait()
    activation = cluster.silo_of("ledger/a")._get_runtime().catalog.find("ledger/a")
    await wait_until(lambda: len(activation.runs.feed.next_node._callbacks or ()) == 2)
    gate.open()
    expected = [
        ("token", "Wrong"),
        ("retraction", ""),
        ("token", "Hel"),
        ("token", "lo"),
        ("message", "Hello"),
        ("end", ""),
    ]
    assert await watchers == [expected, expected]


@pytest.mark.parametrize("change", ["drain", "join"])
async def test_handoff_moves_run_between_steps(cluster, client, recorder, change):
    address = await find_ledger_moving_to(cluster, "new")
    gate, instances = Gate(), []

    async def handle(agent, run):
        instances.append(agent)
        await agent.run_step("slow", gate.wait)
        await agent.run_step("next", recorder.echo, len(instances))

    handle = await start_inline_run(client, handle, address)
    watcher = asyncio.create_task(list_stored_events(handle))
    await gate.reached.wait()
    old_silo = cluster.silo_of(address)
    moving = asyncio.create_task(
        cluster.stop_silo(old_silo) if change == "drain" else cluster.add_silo(name="new")
    )
    runtime = old_silo._get_runtime()
    await wait_until(
        lambda: runtime.dispatcher.is_waiting_for(runtime.catalog.find(address).exclusive_turn)
    )
    gate.open()
    await moving
    assert [event.kind for event in await watcher] == ["end"]
    assert (gate.arrival_count, recorder.calls) == (1, [2])


async def test_run_waits_for_child_run_outside_memory(cluster, client, recorder):
    async def child(agent, run):
        await agent.run_step("child", recorder.echo, "child")
        return [str(run.sender), await run.wait_for_input("child?")]

    child_message = create_inline_message(child, InlineRun)

    async def parent(agent, run):
        handle = await agent.start_run("ledger/b", child_message)
        return await handle.get_result()

    handle = await start_inline_run(client, parent)
    await wait_for_state(handle, "waiting")
    await wait_until_deactivated(cluster)
    [child_status] = await client.list_runs(agent_type="ledger", key_prefix="b")
    child_handle = client.get_run(child_status.id)
    await wait_for_request(child_handle)
    await child_handle.send_input("done")
    assert (await handle.get_result(), recorder.calls) == (["ledger/a", "done"], ["child"])


async def test_run_that_waits_for_its_own_agent_fails_at_once(client):
    async def handle(agent, run):
        await (await start_inline_run(agent, _return_none)).get_result()

    with pytest.raises(AgentError, match="CallCycle"):
        await (await start_inline_run(client, handle)).get_result()


async def _return_none(agent, run):
    return None


async def test_rejected_final_write_is_a_failed_attempt(recorder):
    async def handle(agent, run):
        await agent.run_step("paid", recorder.echo, "paid")
        for _ in range(2):
            await agent.tell("unhosted/a", Append(1))

    async with LocalCluster(create_run_app(attempts=1), 1, inbox_messages=1) as cluster:
        handle = await start_inline_run(cluster.client, handle)
        with pytest.raises(AgentError, match="inbox of unhosted/a is full"):
            await handle.get_result()
    assert recorder.calls == ["paid"]


async def test_reentrant_run_whose_changes_another_turn_committed_does_not_replay():
    gate = Gate()

    async def handle(agent, run):
        agent.state.values.append("run")
        await gate.wait()
        await run.sleep(1000)

    async with LocalCluster(create_run_app(reentrant=True), 1) as cluster:
        handle = await start_inline_run(cluster.client, handle)
        await gate.reached.wait()
        await cluster.client.call("ledger/a", Append("call"))
        gate.open()
        with pytest.raises(AgentError, match="part of its changes is committed"):
            await handle.get_result()


async def test_task_that_outlives_its_step_can_not_emit(client):
    step_ended, tasks = asyncio.Event(), []

    async def emit_later():
        await step_ended.wait()
        this_agent.context.emit_event(Refunded(1))

    async def start_task():
        tasks.append(asyncio.create_task(emit_later()))

    async def handle(agent, run):
        await agent.run_step("start", start_task)
        step_ended.set()
        await tasks[-1]

    with pytest.raises(AgentError, match="TurnEnded: the step that started this task"):
        await (await start_inline_run(client, handle)).get_result()


async def test_plain_handler_is_suspended_on_its_thread(caplog):
    class ThreadedLedger(RunLedger):
        def execute_run(self, message: InlineRun, run):
            run.emit_event(Refunded(1))
            run.wait(run.sleep(0.1))
            return run.wait(run.wait_for_input("?"))

    async with LocalCluster(create_run_app(ThreadedLedger), 1) as cluster:
        handle = await cluster.client.start_run("ledger/a", InlineRun(0))
        await wait_for_request(handle)
        await wait_until_deactivated(cluster)
        await handle.send_input("yes")
        kinds = [event.kind for event in await list_stored_events(handle)]
    assert kinds == ["event", "question", "answer", "end"]
    assert "abandoning" not in caplog.text


async def test_non_retryable_error_in_task_group_skips_attempts(client):
    async def fail():
        raise NonRetryableError("no")

    async def handle(agent, run):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(agent.run_step("fail", fail))

    handle = await start_inline_run(client, handle)
    assert (await wait_for_state(handle, "failed")).attempt == 1
