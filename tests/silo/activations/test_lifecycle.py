"""Activation and deactivation: hooks, the idle timeout and `max_activations`."""

import asyncio

import pytest

from farro import (
    AgentError,
    DeadlineExceeded,
    Unavailable,
)
from farro_silo.activations import lifecycle_turns
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Gate,
    Ledger,
    Read,
    create_inline_message,
    create_ledger_app,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


class LedgerWithHooks(Ledger):
    async def on_activate(self):
        self.state.values.append("activated")

    async def on_deactivate(self):
        self.state.values.append("deactivated")


async def deactivate_agent(agent, ctx):
    await agent.deactivate()


async def delete_agent(agent, ctx):
    await agent.delete()


async def test_hooks_run_as_turns_before_and_after_each_activation(store_url):
    async with LocalCluster(create_ledger_app(LedgerWithHooks), 1, store=store_url) as cluster:
        await asyncio.gather(
            *send_all(
                cluster.client,
                LEDGER_A,
                [Append(1), create_inline_message(deactivate_agent), Append(2)],
            )
        )
        await cluster.restart()
        values = await cluster.client.call(LEDGER_A, Read())
    assert values == ["activated", 1, "deactivated", "activated", 2, "deactivated", "activated"]


async def test_deleted_agent_starts_with_default_state_despite_its_on_deactivate_write(store_url):
    async with LocalCluster(create_ledger_app(LedgerWithHooks), 1, store=store_url) as cluster:
        await asyncio.gather(
            *send_all(
                cluster.client,
                LEDGER_A,
                [Append(1), create_inline_message(delete_agent), Append(2)],
            )
        )
        assert await cluster.client.call(LEDGER_A, Read()) == ["activated", 2]


@pytest.mark.parametrize("failing_method", ["constructor", "on_activate"])
async def test_failed_activation_fails_one_call_and_is_retried_for_the_next(
    store_url, failing_method
):
    pending_failures = {failing_method}

    def fail_once(method):
        if method in pending_failures:
            pending_failures.clear()
            raise OSError(method)

    class FlakyLedger(Ledger):
        def __init__(self):
            fail_once("constructor")

        async def on_activate(self):
            self.state.values.append("activated")
            fail_once("on_activate")

    async with LocalCluster(create_ledger_app(FlakyLedger), 1, store=store_url) as cluster:
        first, second = send_all(cluster.client, LEDGER_A, [Append(1), Append(2)])
        with pytest.raises(AgentError, match=failing_method):
            await first
        await second
        assert await cluster.client.call(LEDGER_A, Read()) == ["activated", 2]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_failed_on_deactivate_is_rolled_back_and_logged(
    store_url, fault, monkeypatch, caplog
):
    monkeypatch.setattr(lifecycle_turns, "DEACTIVATION_TIMEOUT_SECONDS", 0.1)

    class FaultyLedger(Ledger):
        async def on_deactivate(self):
            self.state.values.append("rolled back")
            if fault == "hangs":
                await asyncio.Future()
            raise OSError

    async with LocalCluster(create_ledger_app(FaultyLedger), 1, store=store_url) as cluster:
        await cluster.client.call(LEDGER_A, create_inline_message(deactivate_agent))
        assert await cluster.client.call(LEDGER_A, Append(1)) == 1
    assert "on_deactivate of ledger/a failed" in caplog.text


async def test_idle_agent_is_deactivated_and_agent_with_a_running_turn_is_not(store_url):
    async with LocalCluster(
        create_ledger_app(LedgerWithHooks, idle=0.05), 1, store=store_url
    ) as cluster:
        gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_B)
        await cluster.client.call(LEDGER_A, Append(1))
        await wait_until(lambda: cluster.silos[0].activations == 1)
        gate.open()
        assert await blocked_call == ["activated", "blocked"]
        assert await cluster.client.call(LEDGER_A, Read()) == [
            "activated",
            1,
            "deactivated",
            "activated",
        ]


async def test_max_activations_evicts_the_least_recently_used_agent(store_url):
    async with LocalCluster(
        create_ledger_app(LedgerWithHooks), 1, store=store_url, max_activations=3
    ) as cluster:
        for key in "abcad":
            await cluster.client.call(f"ledger/{key}", Read())
        await wait_until(lambda: cluster.silos[0].activations == 3)
        values = [await cluster.client.call(f"ledger/{key}", Read()) for key in "acdb"]
    assert values == [
        ["activated"],
        ["activated"],
        ["activated"],
        ["activated", "deactivated", "activated"],
    ]


async def test_burst_beyond_max_activations_loses_no_write_and_ends_within_the_limit(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url, max_activations=5) as cluster:
        for expected in (1, 2):
            calls = (cluster.client.call(f"ledger/{key}", Append(0)) for key in range(100))
            assert await asyncio.gather(*calls) == [expected] * 100
        await wait_until(lambda: cluster.silos[0].activations <= 5)


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        yield cluster


def get_runtime(cluster):
    return cluster.silos[0]._incarnation.runtime


async def test_failing_or_hanging_constructor_or_hook_affects_only_its_agent(
    store_url, monkeypatch
):
    monkeypatch.setattr(lifecycle_turns, "DEACTIVATION_TIMEOUT_SECONDS", 0.05)
    activation_gate, deactivation_gate = Gate(), Gate()

    class FaultyLedger(Ledger):
        def __init__(self):
            if self.id.key == "raises":
                raise SystemExit("constructor failed")

        async def on_activate(self):
            if self.id.key == "hangs":
                await activation_gate.wait()

        async def on_deactivate(self):
            if self.id.key == "hangs on deactivation":
                await deactivation_gate.wait()

    async def request_deactivation(agent, ctx):
        await agent.deactivate()

    async with LocalCluster(create_ledger_app(FaultyLedger), 1, store=store_url) as cluster:
        client = cluster.client
        with pytest.raises(AgentError, match="constructor failed"):
            await client.call("ledger/raises", Append(0))
        hanging_call = asyncio.create_task(client.call("ledger/hangs", Append(0), timeout=1))
        assert await client.call(LEDGER_A, Append(0)) == 1
        with pytest.raises((DeadlineExceeded, Unavailable)):
            await hanging_call
        await wait_until(lambda: get_runtime(cluster).dispatcher.in_flight_bytes == 0)
        activation_gate.open()
        assert await client.call("ledger/hangs", Append(0)) == 1
        await client.call(
            "ledger/hangs on deactivation", create_inline_message(request_deactivation)
        )
        assert await client.call("ledger/hangs on deactivation", Append(0)) == 1
