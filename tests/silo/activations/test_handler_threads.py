"""The limits on the threads of plain `def` handlers."""

import asyncio
import threading

import pytest

from farro import DeadlineExceeded
from farro_silo.activations import handler_threads
from farro_silo.activations.handler_threads import HandlerThreads, await_for_thread
from farro_silo.testing import LocalCluster
from harness.ledgers import Gate, Ledger, RunOnThread, create_inline_message, create_ledger_app
from harness.polling import wait_until


@pytest.fixture(autouse=True)
def reduce_limits(monkeypatch):
    monkeypatch.setattr(handler_threads, "MAX_RUNNING_THREADS", 1)
    monkeypatch.setattr(handler_threads, "MAX_TOTAL_THREADS", 3)


@pytest.fixture
async def client():
    app = create_ledger_app()
    app.agent("other")(Ledger)
    async with LocalCluster(app, 1) as cluster:
        yield cluster.client


@pytest.fixture
def unblocked():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def threads():
    threads = HandlerThreads()
    yield threads
    threads.close()


def create_threaded_message(handle):
    return create_inline_message(handle, RunOnThread)


async def test_callers_beyond_both_limits_reach_threaded_callees(client):
    inner = create_threaded_message(lambda agent, ctx: 1)
    outer = create_threaded_message(
        lambda agent, ctx: ctx.wait(agent.call(f"ledger/callee-{agent.id.key}", inner))
    )
    calls = [client.call(f"ledger/{key}", outer, timeout=20) for key in range(10)]
    assert await asyncio.gather(*calls) == [1] * 10


async def test_waiting_handlers_count_only_toward_the_total_limit(client):
    gate = Gate()
    message = create_threaded_message(lambda agent, ctx: ctx.wait(gate.wait()))
    calls = asyncio.gather(*(client.call(f"ledger/{key}", message) for key in range(5)))
    await wait_until(lambda: gate.arrival_count >= 3)
    assert await client.call("other/a", create_threaded_message(lambda agent, ctx: 1)) == 1
    assert gate.arrival_count == 3
    gate.open()
    assert await calls == [None] * 5


async def test_thread_of_an_expired_turn_does_not_block_its_type(client, unblocked):
    blocking = create_threaded_message(lambda agent, ctx: unblocked.wait())
    with pytest.raises(DeadlineExceeded):
        await client.call("ledger/a", blocking, timeout=0.5)
    message = create_threaded_message(lambda agent, ctx: 1)
    assert await client.call("ledger/b", message, timeout=20) == 1


async def test_handler_beyond_the_running_limit_waits_and_can_be_cancelled(threads, unblocked):
    order = []
    first = asyncio.create_task(threads.run("a", unblocked.wait))
    cancelled = asyncio.create_task(threads.run("a", lambda: order.append("cancelled")))
    last = asyncio.create_task(threads.run("a", lambda: order.append("last")))
    await threads.run("b", lambda: order.append("other pool"))
    cancelled.cancel()
    assert order == ["other pool"]
    unblocked.set()
    await asyncio.gather(first, last)
    assert order == ["other pool", "last"]


async def test_handler_counts_as_running_again_after_its_wait(threads, unblocked):
    loop, resumed = asyncio.get_running_loop(), threading.Event()

    def wait_then_block():
        asyncio.run_coroutine_threadsafe(await_for_thread(asyncio.sleep(0)), loop).result()
        resumed.set()
        unblocked.wait()

    first = asyncio.create_task(threads.run("a", wait_then_block))
    await wait_until(resumed.is_set)
    second = asyncio.create_task(threads.run("a", unblocked.is_set))
    await threads.run("b", int)
    unblocked.set()
    assert await asyncio.gather(first, second) == [None, True]


async def test_thread_is_reused_and_ends_on_close(threads):
    thread = await threads.run("a", threading.current_thread)
    assert await threads.run("b", threading.current_thread) is thread
    threads.close()
    await wait_until(lambda: not thread.is_alive())
