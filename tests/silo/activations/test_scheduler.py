"""The scheduler's reuse of tasks is invisible to handlers."""

import asyncio
import time
import weakref
from contextvars import Context

import pytest

from farro_silo.activations import scheduler
from farro_silo.testing import LocalCluster
from harness.ledgers import create_inline_message, create_mixed_app
from harness.polling import wait_until


def increment_by_task_id(counts):
    """Keys on the task's id, and cleans up in a callback, so it holds no reference to the task."""
    task = asyncio.current_task()
    task.add_done_callback(lambda task: counts.pop(id(task), None))
    counts[id(task)] = counts.get(id(task), 0) + 1
    return counts[id(task)]


def increment_by_task(counts):
    task = asyncio.current_task()
    counts[task] = counts.get(task, 0) + 1
    return counts[task]


@pytest.mark.parametrize("suspends", [False, True])
@pytest.mark.parametrize("agent_count", [1, 20])
@pytest.mark.parametrize(
    ("increment_count", "mapping_class"),
    [
        (increment_by_task, dict),
        (increment_by_task, weakref.WeakKeyDictionary),
        (increment_by_task_id, dict),
    ],
)
async def test_turns_share_nothing_that_is_keyed_on_their_task(
    increment_count, mapping_class, agent_count, suspends
):
    counts = mapping_class()

    async def handle(agent, ctx):
        if suspends:
            await asyncio.sleep(0.001)
        return increment_count(counts)

    async with LocalCluster(create_mixed_app(), 1) as cluster:
        targets = (f"stateless/{index % agent_count}" for index in range(20))
        replies = await asyncio.gather(
            *(cluster.client.call(target, create_inline_message(handle)) for target in targets)
        )
    assert replies == [1] * 20


async def test_slow_consecutive_turns_let_the_event_loop_run_between_them(monkeypatch):
    monkeypatch.setattr(scheduler, "_TIME_SLICE_SECONDS", 0.001)
    order = []

    async def run_turn(dispatcher, number, task):
        order.append(number)
        asyncio.get_running_loop().call_soon(order.append, "callback")
        time.sleep(0.002)
        return number + 1 if number < 3 else None

    turn_scheduler = scheduler.Scheduler(None, run_turn, Context, 0)
    turn_scheduler.add(1)
    await wait_until(lambda: len(order) == 6)
    assert order == [1, "callback", 2, "callback", 3, "callback"]
