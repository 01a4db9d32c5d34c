"""The dispatcher's rules, with no store, no runner and no connection."""

import asyncio
import time

from farro.errors import FarroError, OutcomeUnknown
from farro_silo.activations.states import ACQUIRING
from farro_silo.commits.write import Rejection
from harness.polling import wait_until
from harness.turns import run_ready_tasks


async def test_next_turn_starts_before_the_commit_and_replies_follow_commits(manual):
    activation = manual.create_activation()
    first, second = [await manual.enqueue(activation, name) for name in "ab"]
    assert manual.take_events() == ["start a"]
    await manual.finish(first)
    await manual.finish(second)
    assert manual.take_events() == ["start b"]
    await manual.report()
    assert manual.take_events() == ["reply a"]
    await manual.report()
    assert manual.take_events() == ["reply b"]
    assert not manual.dispatcher.busy_activations


async def test_readonly_turn_waits_for_neither_the_exclusive_turn_nor_its_commit(manual):
    activation = manual.create_activation()
    await manual.finish(await manual.enqueue(activation, "pending"))
    await manual.enqueue(activation, "running")
    await manual.finish(await manual.enqueue(activation, "read", "Query"))
    assert manual.take_events() == ["start pending", "start running", "start read", "reply read"]


async def test_outdated_write_runs_its_turn_and_the_later_ones_again_in_order(manual):
    activation = manual.create_activation()
    turns = [await manual.enqueue(activation, name) for name in "abcd"]
    await manual.finish(turns[0])
    await manual.finish(turns[1])
    manual.take_events()
    await manual.report(Rejection())
    assert manual.submitted.pop().is_aborted
    for turn in turns:
        await manual.finish(turn)
        await manual.report()
    assert [event for event in manual.events if "reply" in event] == [
        f"reply {name}" for name in "abcd"
    ]


async def test_rejected_write_fails_only_its_own_turn(manual):
    activation = manual.create_activation()
    first, second = [await manual.enqueue(activation, name) for name in "ab"]
    await manual.finish(first)
    manual.take_events()
    await manual.report(Rejection(FarroError("the inbox is full")))
    await manual.finish(second)
    await manual.report()
    assert manual.take_events() == ["AgentError a", "start b", "reply b"]


async def test_acquiring_activation_starts_nothing_until_it_is_acquired(manual):
    activation = manual.create_activation(ACQUIRING)
    await manual.enqueue(activation, "a")
    await manual.enqueue(activation, "read", "Query")
    assert manual.take_events() == []
    activation.acquire()
    manual.dispatcher.resume(activation)
    await run_ready_tasks()
    assert manual.take_events() == ["start a"]


async def test_releasing_activation_is_released_only_after_its_commit(manual):
    activation = manual.create_activation()
    running, queued = [await manual.enqueue(activation, name) for name in "ab"]
    manual.dispatcher.redirect(queued)
    activation.begin_releasing()
    await manual.finish(running)
    assert manual.take_events() == ["start a", "redirect b"]
    await manual.report()
    assert manual.take_events() == ["reply a", "released", "deactivated"]


async def test_deadline_error_says_whether_the_turn_had_started(manual):
    activation, deadline = manual.create_activation(), time.monotonic() + 0.05
    for name in "ab":
        await manual.enqueue(activation, name, deadline=deadline)
    await wait_until(lambda: not manual.dispatcher.busy_activations)
    assert manual.take_events() == ["start a", "Unavailable b", "DeadlineExceeded a"]


async def test_in_flight_bytes_count_a_turn_until_its_outcome_is_sent(manual):
    activation, dispatcher = manual.create_activation(), manual.dispatcher
    running = await manual.enqueue(activation, "a", estimated_bytes=100)
    queued = await manual.enqueue(activation, "b", estimated_bytes=20)
    waiter = asyncio.create_task(dispatcher.wait_until(lambda: not dispatcher.in_flight_bytes))
    dispatcher.cancel(queued, OutcomeUnknown("cancelled"))
    await manual.finish(running)
    assert (dispatcher.in_flight_bytes, waiter.done()) == (100, False)
    await manual.report()
    assert (dispatcher.in_flight_bytes, waiter.done()) == (0, True)


async def test_abort_sends_no_outcome_and_starts_no_turn(manual):
    activation = manual.create_activation()
    for name in "ab":
        await manual.enqueue(activation, name)
    manual.dispatcher.abort()
    await run_ready_tasks()
    assert manual.take_events() == ["start a"]
    assert not manual.dispatcher.scheduler.tasks
