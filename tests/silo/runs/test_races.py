"""Runs whose waits, steps and nested calls overlap with each other, or with other turns."""

import asyncio

import pytest

from farro import (
    AgentError,
    App,
    ConversationAgent,
    RetryAfter,
    RetryPolicy,
    RunConflict,
    this_agent,
)
from farro.conversation import GetTranscript, StartRun
from farro_silo.activations import step_runner
from farro_silo.commits.group_committer import GroupCommitter
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Gate, Read, create_inline_message, start_blocked_turn
from harness.polling import wait_until, wait_until_delivered
from harness.runs import (
    InlineRun,
    create_run_app,
    list_stored_events,
    start_inline_run,
    wait_for_request,
    wait_for_state,
    wait_until_deactivated,
)

TIMEOUT_SECONDS = 10


async def get_result(handle, timeout=TIMEOUT_SECONDS):
    return await asyncio.wait_for(handle.get_result(), timeout)


async def answer_prompt(handle, prompt, value):
    async def find_request():
        requests = (await handle.get_status()).requests
        return next((request for request in requests if request.prompt == prompt), None)

    request = await wait_until(find_request, TIMEOUT_SECONDS)
    await handle.send_input(value, request_id=request.id)


async def wait_for_first(**awaitables):
    """Returns the name of the first of `awaitables` to finish, and cancels the others."""
    names = {asyncio.ensure_future(awaitable): name for name, awaitable in awaitables.items()}
    done, pending = await asyncio.wait(names, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return next(name for task, name in names.items() if task in done)


@pytest.fixture
def slow_commits(monkeypatch):
    """Makes each commit take longer than the delay before a suspension."""
    commit = GroupCommitter._commit

    async def commit_after_delay(self, writes):
        await asyncio.sleep(0.03)
        return await commit(self, writes)

    monkeypatch.setattr(GroupCommitter, "_commit", commit_after_delay)


async def test_tell_inside_step_survives_suspension(client):
    async def notify():
        await this_agent.tell("ledger/b", Append("told"))

    async def handle(agent, run):
        await agent.run_step("notify", notify)
        await run.sleep(0.1)

    await get_result(await start_inline_run(client, handle))
    await wait_until_delivered(client)
    assert await client.call("ledger/b", Read()) == ["told"]


async def test_reminder_change_inside_step_is_refused(client):
    async def handle(agent, run):
        async def cancel_reminder():
            await agent.cancel_reminder("later")

        await agent.run_step("remind", cancel_reminder)

    with pytest.raises(AgentError, match="can't change reminders"):
        await get_result(await start_inline_run(client, handle))


@pytest.mark.parametrize("operation", ["call", "read", "step"])
async def test_retry_after_suspension_does_not_replay_failed_attempt(
    client, monkeypatch, operation
):
    monkeypatch.setattr(step_runner, "MAX_IN_MEMORY_DELAY_SECONDS", 0.01)
    failures = [ValueError("unavailable")]

    async def fail_once(*_):
        if failures:
            raise failures.pop()

    message = create_inline_message(fail_once)

    async def use_service():
        if operation == "call":
            await this_agent.call("ledger/b", message)
        elif operation == "step":
            await this_agent.run_step("inner", fail_once)
        elif not await this_agent.call("ledger/b", Read()):
            await client.call("ledger/b", Append("ready"))
            raise RetryAfter(0.1)

    async def handle(agent, run):
        policy = RetryPolicy(max_attempts=3, initial_delay=0.1)
        await agent.run_step("outer", use_service, retry=policy)
        return run.attempt

    assert await get_result(await start_inline_run(client, handle)) == 1


async def test_nested_call_that_waits_for_commit_delays_suspension(slow_commits, client):
    async def handle(agent, run):
        async def notify():
            await agent.run_step("plan", asyncio.sleep, 0)
            run.emit_event("notifying")
            await agent.call("ledger/b", Append("please approve"))

        await asyncio.gather(run.wait_for_input("approve?"), notify())

    await start_inline_run(client, handle)
    await wait_until(lambda: client.call("ledger/b", Read()), TIMEOUT_SECONDS)


async def test_replay_keeps_answer_that_won_race_with_sleep(client, recorder):
    async def handle(agent, run):
        winner = await wait_for_first(timeout=run.sleep(1), answer=run.wait_for_input("ok?"))
        await agent.run_step(winner, recorder.echo, winner)
        await run.sleep(1.1)
        return winner

    handle = await start_inline_run(client, handle)
    await answer_prompt(handle, "ok?", "yes")
    assert recorder.calls == [await get_result(handle)] == ["answer"]


async def test_replay_does_not_repeat_question_that_lost_race(client):
    async def handle(agent, run):
        await wait_for_first(answer=run.wait_for_input("ok?"), timeout=run.sleep(0.05))
        await run.sleep(0.1)

    handle = await start_inline_run(client, handle)
    assert [event.kind for event in await list_stored_events(handle)] == ["question", "end"]


async def test_timeout_of_step_does_not_count_the_wait_for_an_answer(client):
    async def handle(agent, run):
        return await agent.run_step("ask", run.wait_for_input, "?", timeout=1, result_type=str)

    handle = await start_inline_run(client, handle)
    await wait_for_request(handle)
    await asyncio.sleep(1.1)
    await handle.send_input("late")
    assert await get_result(handle) == "late"


async def test_two_tasks_of_reentrant_run_get_result_of_one_child_run():
    child_gate, parent_gate = Gate(), Gate()
    child_message = create_inline_message(lambda agent, run: child_gate.wait(), InlineRun)

    async def parent(agent, run):
        child = await agent.start_run("ledger/b", child_message)
        work = agent.run_step("work", parent_gate.wait)
        await asyncio.gather(child.get_result(), child.get_result(), work)

    async with LocalCluster(create_run_app(reentrant=True), 1) as cluster:
        client = cluster.client
        handle = await start_inline_run(client, parent)
        await parent_gate.reached.wait()
        activation = cluster.silo_of("ledger/a")._get_runtime().catalog.find("ledger/a")
        tracker = activation.runs.execution.call_tracker
        await wait_until(
            lambda: tracker.suspender and len(tracker.suspender.list_waiting_tasks()) == 2
        )
        child_gate.open()
        await wait_until(lambda: client.list_runs(state="completed"))
        await wait_until_delivered(client)
        parent_gate.open()
        await get_result(handle)


async def test_suspension_does_not_block_reentrant_agent_behind_long_call():
    async with LocalCluster(create_run_app(reentrant=True), 1) as cluster:
        gate = Gate()
        call = asyncio.create_task(
            cluster.client.call("ledger/a", create_inline_message(lambda *_: gate.wait()))
        )
        await gate.reached.wait()
        try:
            handle = await start_inline_run(cluster.client, lambda _, run: run.sleep(0.1))
            await get_result(handle)
        finally:
            gate.open()
            await call


async def test_cancel_reaches_reentrant_run_that_delays_deactivation():
    gate = Gate()

    async def deactivate(agent, ctx):
        await agent.deactivate()

    async with LocalCluster(create_run_app(reentrant=True), 1) as cluster:
        handle = await start_inline_run(cluster.client, lambda *_: gate.wait())
        await gate.reached.wait()
        await cluster.client.call("ledger/a", create_inline_message(deactivate))
        try:
            assert await asyncio.wait_for(handle.cancel(), TIMEOUT_SECONDS)
        finally:
            gate.open()


async def test_resume_attempts_failed_step_that_cleanup_step_followed(client, recorder):
    is_broken = True

    async def call_model():
        assert not is_broken

    async def handle(agent, run):
        try:
            await agent.run_step("model", call_model)
        finally:
            await agent.run_step("cleanup", recorder.echo, "cleanup")

    handle = await start_inline_run(client, handle)
    await wait_for_state(handle, "failed")
    is_broken = False
    await handle.resume()
    await get_result(handle)
    assert recorder.calls == ["cleanup"]


async def test_control_requests_overtake_queued_call_of_same_client(cluster, client):
    gate = Gate()
    handle = await start_inline_run(client, lambda *_: gate.wait())
    await gate.reached.wait()
    call = asyncio.create_task(client.call("ledger/a", Append("queued")))
    activation = cluster.silo_of("ledger/a")._get_runtime().catalog.find("ledger/a")
    await wait_until(lambda: activation.mailbox)
    await start_inline_run(client, lambda *_: asyncio.sleep(0), idempotency_key="k", timeout=3)
    assert await handle.cancel()
    assert await call == 1


async def test_answer_during_other_turn_resumes_run_after_it(cluster, client):
    handle = await start_inline_run(client, lambda _, run: run.wait_for_input("?"))
    await wait_for_request(handle)
    await wait_until_deactivated(cluster)
    gate, call = await start_blocked_turn(client, "ledger/a")
    await handle.send_input("yes")
    gate.open()
    assert (await call, await get_result(handle)) == (["blocked"], "yes")


async def test_answer_that_runs_again_after_rollback_raises_run_conflict(client, monkeypatch):
    gate, commit = Gate(), GroupCommitter._commit

    async def reject_first_commit(self, writes):
        if not gate.arrival_count:
            await gate.wait()
            raise ValueError("injected rejection")
        return await commit(self, writes)

    handle = await start_inline_run(client, lambda _, run: run.wait_for_input("?", timeout=0.7))
    await wait_for_request(handle)
    await client.call("ledger/a", Append("committed"))
    monkeypatch.setattr(GroupCommitter, "_commit", reject_first_commit)
    call = asyncio.create_task(client.call("ledger/a", Append("rejected")))
    await gate.reached.wait()
    answer = asyncio.create_task(handle.send_input("yes"))
    await asyncio.sleep(0.7)  # the question expires while the write of its answer is pending
    gate.open()
    outcomes = await asyncio.gather(call, answer, return_exceptions=True)
    assert list(map(type, outcomes)) == [AgentError, RunConflict]


async def test_streamed_reply_is_stored_once_if_next_task_is_queued_after_it():
    app, gate = App(), Gate()

    @app.agent("chat")
    class Chat(ConversationAgent):
        async def respond(self, messages, run):
            text = messages[-1].text.upper()
            await self.run_step("model", run.emit_token, text)
            await gate.wait()
            return text

    async with LocalCluster(app, 1) as cluster:
        client = cluster.client
        await client.call("chat/a", StartRun("a"))
        await gate.reached.wait()
        second = await client.call("chat/a", StartRun("b"))
        gate.open()
        await get_result(client.get_run(second.run))
        transcript = await client.call("chat/a", GetTranscript())
    assert [event.text for event in transcript] == ["a", "A", "b", "B"]
