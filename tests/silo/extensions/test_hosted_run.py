import asyncio

import pytest

from farro import AgentError, RetryAfter
from farro.events import Event
from farro.limits import MAX_VALUE_BYTES
from farro_silo.extensions import HostedRun
from farro_silo.testing import LocalCluster
from harness.runs import (
    Recorder,
    create_run_app,
    list_stored_events,
    start_inline_run,
    wait_for_request,
    wait_until_deactivated,
)


@pytest.fixture
async def cluster():
    async with LocalCluster(create_run_app(attempts=1), 1) as cluster:
        yield cluster


async def test_step_raises_original_exception_once_and_replay_calls_it_again(cluster):
    recorder, error, caught = Recorder(), RetryAfter(0), []

    async def raise_error():
        await recorder.echo("failing")
        raise error

    async def execute(agent, context):
        run = HostedRun()
        try:
            await run.run_step("failing", raise_error)
        except RetryAfter as raised:
            caught.append(raised)
        await run.run_step("echo", record_success)
        return await run.ask("Go on?", source="ann", create_request_id=lambda key: "first")

    async def record_success():
        return await recorder.echo("succeeding")

    handle = await start_inline_run(cluster.client, execute)
    request = await wait_for_request(handle)
    assert (request.id, request.source) == ("first", "ann")
    await wait_until_deactivated(cluster)
    await handle.send_input("yes")
    assert await handle.get_result() == "yes"
    assert (recorder.calls, caught) == (["failing", "succeeding", "failing"], [error, error])
    history = await handle.get_history()
    assert [entry.error.type for entry in history if entry.name == "failing"] == ["RetryAfter"] * 2


async def test_step_returns_result_that_is_too_large_to_store(cluster):
    async def create_text():
        return "x" * (MAX_VALUE_BYTES + 1)

    async def execute(agent, context):
        return len(await HostedRun().run_step("large", create_text))

    handle = await start_inline_run(cluster.client, execute)
    assert await handle.get_result() == MAX_VALUE_BYTES + 1


async def test_steps_that_outlive_the_handler_return_their_results(cluster):
    started, finished, tasks = asyncio.Event(), asyncio.Event(), []

    async def wait_for_end():
        started.set()
        return await finished.wait()

    async def run_two_steps(run):
        return [await run.run_step(name, wait_for_end) for name in ("during", "after")]

    async def execute(agent, context):
        tasks.append(asyncio.create_task(run_two_steps(HostedRun())))
        await started.wait()

    await (await start_inline_run(cluster.client, execute)).get_result()
    finished.set()
    assert await tasks[0] == [True, True]


async def test_staged_events_are_stored_only_by_a_commit_which_keeps_the_step_log(cluster):
    recorder = Recorder()

    async def call_model():
        return await recorder.echo("model")

    async def execute(agent, context):
        run = HostedRun()
        await run.run_step("model", call_model)
        if context.attempt == 1:
            run.stage_event(Event("message", "", text="committed"))
            await run.commit()
            run.stage_event(Event("message", "", text="rolled back"))
            raise ConnectionError("rate limited")
        run.stage_event(Event("message", "", text="final"))

    handle = await start_inline_run(cluster.client, execute)
    with pytest.raises(AgentError, match="rate limited"):
        await handle.get_result()
    await handle.resume()
    await handle.get_result()
    events = await list_stored_events(handle)
    assert [event.text for event in events if event.kind == "message"] == ["committed", "final"]
    assert recorder.calls == ["model"]
