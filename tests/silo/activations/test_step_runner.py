import asyncio
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import farro
from farro import AgentError, NonRetryableError, RetryAfter, RetryPolicy, StepError, this_agent
from farro_silo.activations import step_runner
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    RunReadonly,
    count_rows,
    create_inline_message,
    create_ledger_app,
    create_mixed_app,
)
from harness.polling import wait_until, wait_until_delivered
from harness.runs import Recorder, wait_until_deactivated

FAST_RETRY = RetryPolicy(max_attempts=3, initial_delay=0.001)


@dataclass
class Receipt:
    amount: int


@pytest.fixture
async def cluster():
    async with LocalCluster(create_mixed_app(), 2, attempts=3, backoff=0.01) as cluster:
        yield cluster


def call_inline(cluster, handle, target="ledger/a"):
    return cluster.client.call(target, create_inline_message(handle))


async def tell_inline(cluster, handle):
    await cluster.client.tell("ledger/a", create_inline_message(handle))
    await wait_until_delivered(cluster.client)


@pytest.mark.parametrize("target", ["ledger/a", "journal/a", "stateless/a"])
async def test_crash_repeats_only_interrupted_step_with_same_key(cluster, target):
    recorder, gate, keys = Recorder(), Gate(), []

    async def pay() -> Receipt:
        keys.append(farro.get_idempotency_key())
        if len(keys) == 1:
            await gate.wait()
        return Receipt(5)

    async def handle(agent, ctx):
        first = await agent.run_step("echo", recorder.echo, "first")
        second = await this_agent.run_step("echo", recorder.echo, value="second")
        return [first, second, (await agent.run_step("pay", pay)).amount]

    call = asyncio.create_task(call_inline(cluster, handle, target))
    await gate.reached.wait()
    await cluster.crash_silo(cluster.silo_of(target))
    assert await call == ["first", "second", 5]
    assert recorder.calls == ["first", "second"]
    assert keys == [keys[0]] * 2


async def test_retried_message_replays_typed_result_and_then_deletes_its_log(cluster):
    receipts, attempts = [], []

    def pay() -> list[Receipt]:
        assert threading.current_thread() is not threading.main_thread()
        return [Receipt(len(attempts))]

    async def handle(agent, ctx):
        attempts.append(ctx.attempt)
        receipts.append(await agent.run_step("pay", pay))
        assert this_agent.context.attempt == 3

    await tell_inline(cluster, handle)
    assert (attempts, receipts) == ([1, 2, 3], [[Receipt(1)]] * 3)
    assert await count_rows(cluster.silos[0].settings.store, "step_logs") == 0


async def test_steps_of_one_name_keep_their_branches_on_replay(cluster):
    saved, results = [], []
    may_finish = {name: asyncio.Event() for name in "abc"}

    async def fetch(name):
        await may_finish[name].wait()
        return name

    async def save(name):
        saved.append(name)
        may_finish[{"c": "a", "a": "b", "b": "c"}[name]].set()
        return name

    async def process(agent, name):
        return await agent.run_step("save", save, await agent.run_step("fetch", fetch, name))

    async def handle(agent, ctx):
        may_finish["c"].set()
        results.append(await asyncio.gather(*(process(agent, name) for name in "abc")))
        assert ctx.attempt == 2

    await tell_inline(cluster, handle)
    assert (saved, results) == (["c", "a", "b"], [["a", "b", "c"]] * 2)


async def test_replay_continues_without_step_that_handler_no_longer_runs(cluster):
    recorder = Recorder()

    async def handle(agent, ctx):
        for name in "abc"[ctx.attempt - 1 :]:
            await agent.run_step(name, recorder.echo, name)
        assert ctx.attempt == 2

    await tell_inline(cluster, handle)
    assert (recorder.calls, await cluster.client.dead_letters()) == (["a", "b", "c"], [])


async def test_caught_error_is_replayed_once_a_later_step_has_begun(cluster):
    recorder, errors = Recorder(), []

    async def fail():
        recorder.calls.append("fail")
        raise KeyError("missing")

    async def handle(agent, ctx):
        try:
            await agent.run_step("primary", fail)
        except StepError as error:
            errors.append((error.type, error.text))
        await agent.run_step("fallback", recorder.echo, "fallback")
        assert ctx.attempt == 2

    await tell_inline(cluster, handle)
    assert (recorder.calls, errors) == (["fail", "fallback"], [("KeyError", "'missing'")] * 2)


@pytest.mark.parametrize(
    ("policy", "error", "expected_counts"),
    [
        (None, ValueError("x"), (3, 3)),
        (FAST_RETRY, ValueError("x"), (3, 1)),
        (FAST_RETRY, NonRetryableError("x"), (1, 1)),
        (RetryPolicy(retry_on=KeyError), ValueError("x"), (3, 3)),
        (None, RetryAfter(0), (5, 1)),
    ],
)
async def test_attempts_of_step_and_message_do_not_multiply(
    cluster, policy, error, expected_counts
):
    calls, attempts = [], []

    async def fail():
        calls.append(farro.get_idempotency_key())
        raise error

    async def handle(agent, ctx):
        attempts.append(ctx.attempt)
        await agent.run_step("fail", fail, retry=policy)

    await tell_inline(cluster, handle)
    [dead_letter] = await cluster.client.dead_letters()
    assert dead_letter.reason.startswith(type(error).__name__)
    assert (len(calls), len(attempts)) == expected_counts
    assert len(set(calls)) == 1


async def test_long_retry_after_header_suspends_message_without_using_an_attempt(
    cluster, monkeypatch
):
    monkeypatch.setattr(step_runner, "MAX_IN_MEMORY_DELAY_SECONDS", 0.1)
    call_times, attempts, loop = [], [], asyncio.get_running_loop()

    async def call_provider():
        call_times.append(loop.time())
        if len(call_times) == 1:
            error = RuntimeError("429")
            error.response = SimpleNamespace(headers={"retry-after": "0.5"})
            raise error

    async def handle(agent, ctx):
        attempts.append(ctx.attempt)
        await agent.run_step("model", call_provider)

    await tell_inline(cluster, handle)
    assert attempts == [1, 1]
    assert call_times[1] - call_times[0] > 0.45


async def test_retry_after_sets_delay_of_stored_message(cluster):
    async def handle(agent, ctx):
        await agent.deactivate()
        raise RetryAfter("Fri, 01 Jan 2100 00:00:00 GMT")

    await cluster.client.tell("ledger/a", create_inline_message(handle))

    async def find_postponed_message():
        [message] = (
            await cluster.silos[0]._get_runtime()._store.messages.list_inbox("ledger/a", 0, 9)
        )
        return message.due_at

    assert await wait_until(find_postponed_message) == pytest.approx(4_102_444_800, abs=5)


@pytest.mark.parametrize("is_plain", [False, True])
async def test_timeout_ends_each_attempt(cluster, is_plain):
    released = threading.Event()

    async def handle(agent, ctx):
        function = released.wait if is_plain else asyncio.Event().wait
        await agent.run_step("slow", function, timeout=0.02, retry=FAST_RETRY, result_type=bool)

    with pytest.raises(AgentError, match=r"'slow' took longer than its timeout of 0\.02 s"):
        await call_inline(cluster, handle)
    released.set()


async def test_effects_inside_retried_step_happen_once(cluster):
    recorder, failures = Recorder(), [ValueError(), ValueError()]

    async def use_tool():
        await this_agent.call("ledger/b", Append("call"))
        await this_agent.run_step("inner", recorder.echo, "inner")
        if failures:
            raise failures.pop()

    async def handle(agent, ctx):
        await agent.run_step("tool", use_tool, retry=FAST_RETRY)
        await agent.call("ledger/b", Append("call"))
        assert ctx.attempt == 2

    await tell_inline(cluster, handle)
    assert await cluster.client.call("ledger/b", Read()) == ["call", "call"]
    assert recorder.calls == ["inner"]


async def test_misuse_gets_error_that_names_the_cause(cluster):
    async def return_untyped(agent, ctx):
        await agent.run_step("pay", lambda: Receipt(1), retry=FAST_RETRY)

    async def pass_result(agent, ctx):
        await agent.run_step("pay", 5)

    async def get_key(agent, ctx):
        farro.get_idempotency_key()

    for handle, text in [
        (return_untyped, "'pay' can't be stored.*result_type="),
        (pass_result, "needs a function, not a int"),
        (get_key, "no step is running"),
    ]:
        with pytest.raises(AgentError, match=text):
            await call_inline(cluster, handle)
    with pytest.raises(AgentError, match="is readonly"):
        await cluster.client.call("ledger/a", create_inline_message(return_untyped, RunReadonly))


async def test_on_dead_letter_gets_message_and_error_in_turn_of_its_own():
    class HookedLedger(Ledger):
        async def on_dead_letter(self, message, error):
            self.state.values.append([type(message).__name__, error.type, error.text])
            await self.deactivate()

    async def handle(agent, ctx):
        agent.state.values.append("rolled back")
        raise NonRetryableError("bad input")

    async with LocalCluster(create_ledger_app(HookedLedger), 1) as cluster:
        await tell_inline(cluster, handle)
        await wait_until_deactivated(cluster)
        values = await cluster.client.call("ledger/a", Read())
        assert values == [["Run", "NonRetryableError", "bad input"]]
        assert len(await cluster.client.dead_letters()) == 1
