import asyncio
from dataclasses import dataclass

import pytest

from farro import (
    IdempotencyKeyReused,
    InvalidMessage,
    NoHandler,
    Overloaded,
    RawMessage,
    RunConflict,
    RunNotFound,
)
from farro_silo.runs import control
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Gate, Read, create_inline_message
from harness.polling import wait_until, wait_until_delivered
from harness.runs import (
    InlineRun,
    create_run_app,
    list_stored_events,
    start_inline_run,
    wait_for_request,
    wait_for_state,
)


@dataclass
class Address:
    zip_codes: list[int]

    def __post_init__(self):
        if not self.zip_codes:
            raise ValueError("empty")


def create_appender(value):
    async def append(agent, run):
        agent.state.values.append(value)

    return append


async def ask(agent, run):
    agent.state.values.append(await run.wait_for_input("?"))


async def test_runs_of_one_agent_queue_behind_a_waiting_one(client):
    first = await start_inline_run(client, ask)
    others = [await start_inline_run(client, create_appender(value)) for value in range(3)]
    await wait_for_request(first)
    assert [(await handle.get_status()).state for handle in others] == ["queued"] * 3
    assert await others[1].cancel()
    await first.send_input("first")
    await others[2].get_result()
    assert await client.call("ledger/a", Read()) == ["first", 0, 2]
    assert not await first.cancel()


async def test_if_busy_rejects_or_interrupts(client):
    gate = Gate()

    async def block(agent, run):
        agent.state.values.append("rolled back")
        await agent.run_step("block", gate.wait)

    unfinished = [await start_inline_run(client, block), await start_inline_run(client, ask)]
    await gate.reached.wait()
    with pytest.raises(RunConflict, match=unfinished[0].id):
        await start_inline_run(client, ask, if_busy="reject")
    await (await start_inline_run(client, create_appender(1), if_busy="interrupt")).get_result()
    assert [(await handle.get_status()).state for handle in unfinished] == ["cancelled"] * 2
    assert gate.cancelled.is_set()
    assert await client.call("ledger/a", Read()) == [1]


async def test_idempotency_key_starts_one_run(client):
    message = create_inline_message(create_appender(1), InlineRun)
    handles = await asyncio.gather(
        *(client.start_run("ledger/a", message, idempotency_key="k") for _ in range(5))
    )
    await handles[0].get_result()
    handles.append(await client.start_run("ledger/a", message, idempotency_key="k"))
    assert len({handle.id for handle in handles}) == 1
    assert await client.call("ledger/a", Read()) == [1]
    with pytest.raises(IdempotencyKeyReused):
        await start_inline_run(client, ask, idempotency_key="k")


async def test_exactly_one_of_concurrent_answers_counts(client):
    async def ask_twice(agent, run):
        return [await run.wait_for_input("?"), await run.wait_for_input("?")]

    handle = await start_inline_run(client, ask_twice)
    request = await wait_for_request(handle)
    answers = (handle.send_input(str(index), request_id=request.id) for index in range(10))
    outcomes = await asyncio.gather(*answers, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == [
        "NoneType",
        *["RunConflict"] * 9,
    ]
    assert (await wait_for_request(handle)).id != request.id
    await handle.send_input("last")
    assert await handle.get_result() == [str(outcomes.index(None)), "last"]


async def test_answer_of_wrong_type_leaves_question_pending(client):
    async def handle(agent, run):
        return (await run.wait_for_input("where?", response_type=Address)).zip_codes

    handle = await start_inline_run(client, handle)
    request = await wait_for_request(handle)
    with pytest.raises(InvalidMessage, match=r"answer\.zip_codes\[1\]"):
        await handle.send_input({"zip_codes": [1, "2"]})
    await handle.send_input({"zip_codes": []}, request_id=request.id)
    assert (await wait_for_request(handle)).id != request.id
    await handle.send_input(Address([7]))
    assert await handle.get_result() == [7]


@pytest.mark.parametrize("crashes", [False, True])
async def test_no_step_starts_after_cancel_has_returned(cluster, client, recorder, crashes):
    gate, ended = Gate(), asyncio.Event()

    async def handle(agent, run):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            await agent.run_step("refund", recorder.echo, "refund")
        finally:
            ended.set()

    handle = await start_inline_run(client, handle)
    await gate.reached.wait()
    assert await handle.cancel()
    if crashes:
        await cluster.crash_silo(cluster.silo_of("ledger/a"))
    await ended.wait()
    await (await start_inline_run(client, create_appender(1))).get_result()
    assert (recorder.calls, gate.arrival_count) == ([], 1)
    assert [event.name for event in await list_stored_events(handle)] == ["cancelled"]


async def test_told_message_starts_run_and_call_is_refused(client):
    message = create_inline_message(create_appender(1), InlineRun)
    with pytest.raises(InvalidMessage, match="start_run"):
        await client.call("ledger/a", message)
    await client.tell("ledger/a", message)
    await wait_until(lambda: client.list_runs(state="completed"))
    assert await client.call("ledger/a", Read()) == [1]


async def test_deleting_agent_cancels_its_runs(client):
    waiting, queued = await start_inline_run(client, ask), await start_inline_run(client, ask)
    await wait_for_request(waiting)
    await client.delete("ledger/a")
    assert [(await handle.get_status()).state for handle in (waiting, queued)] == ["cancelled"] * 2

    async def delete(agent, run):
        await agent.delete()
        return "deleted"

    assert await (await start_inline_run(client, delete)).get_result() == "deleted"


async def test_runs_outlast_forgotten_type_unless_their_agent_is_deleted():
    async def sleep(agent, run):
        await run.sleep(1000)

    async with LocalCluster(create_run_app(), 1) as cluster:
        client, [silo] = cluster.client, cluster.silos
        kept, deleted = [await start_inline_run(client, sleep, f"ledger/{key}") for key in "ab"]
        await client.tell("ledger/c", create_inline_message(remind))
        for handle in (kept, deleted):
            await wait_for_state(handle, "waiting")
        await wait_until_delivered(client)
        await silo.withdraw("ledger")
        await wait_until(lambda: "ledger" not in client.view.placements)
        await client.delete("ledger/b")
        await client.forget("ledger")
        [dead_letter] = await wait_until(client.dead_letters)
        assert dead_letter.target == "ledger/c"
        await silo._get_runtime()._store.runs.delete_expired(0)
        assert [status.id for status in await client.list_runs()] == [kept.id]


async def remind(agent, ctx):
    await agent.remind("tick", Append(1), after=1000)


async def test_runs_are_listed_newest_first_in_pages(client):
    handles = [
        await start_inline_run(client, ask, f"ledger/t{index % 2}:{index}") for index in range(5)
    ]
    await handles[0].cancel()
    run_ids = [handle.id for handle in reversed(handles)]

    async def list_ids(**filters):
        return [status.id for status in await client.list_runs(**filters)]

    assert await list_ids(limit=2) == run_ids[:2]
    assert await list_ids(before=run_ids[1]) == run_ids[2:]
    assert await list_ids(agent_type="ledger", key_prefix="t1:") == run_ids[1::2]
    assert await list_ids(state="cancelled") == run_ids[-1:]
    assert await list_ids(since=(await handles[3].get_status()).created_at) == run_ids[:2]


async def test_bad_requests_get_errors_that_name_the_cause(client, monkeypatch):
    monkeypatch.setattr(control, "MAX_QUEUED_RUNS", 1)
    handle = await start_inline_run(client, ask)
    await wait_for_state(handle, "waiting")
    for request, error_class, text in [
        (client.start_run("ledger/a", Append(1)), InvalidMessage, "Append is not a Run"),
        (client.start_run("ledger/a", RawMessage("Typo")), NoHandler, "Typo"),
        (client.start_run("ledger/a", RawMessage("InlineRun")), InvalidMessage, r"\.body"),
        (start_inline_run(client, ask, if_busy="typo"), InvalidMessage, "if_busy"),
        (start_inline_run(client, ask), Overloaded, "the limit is 1"),
        (client.get_run("typo\0").get_result(), RunNotFound, "typo"),
        (handle.resume(), RunConflict, "is waiting"),
        (handle.send_input("a", request_id="typo"), RunConflict, "no pending question 'typo'"),
        (anext(handle.stream_events(9)), InvalidMessage, "after= must be 0 to 1"),
        (client.list_runs(key_prefix="a"), InvalidMessage, "needs agent_type"),
    ]:
        with pytest.raises(error_class, match=text):
            await request


async def test_middleware_sees_run_and_its_control_messages():
    app, names = create_run_app(), []

    @app.incoming
    async def record_name(message, ctx, proceed):
        names.append(type(message).__name__)
        result = await proceed(message)
        await asyncio.sleep(0.01)
        return result

    async with LocalCluster(app, 1) as cluster:
        handle = await start_inline_run(cluster.client, create_appender(1))
        await wait_for_state(handle, "completed")
    assert names == ["$enqueue_run", "InlineRun"]
