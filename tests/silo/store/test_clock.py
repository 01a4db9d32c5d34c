"""Every wall time that a silo stores or compares comes from the store's clock."""

import asyncio
import time
from dataclasses import dataclass

import pytest

from farro import App, Ask, OutcomeUnknown, handler
from farro.system_messages import MESSAGE_REGISTRY, ExpireMessages
from farro_silo.calls import sessions
from farro_silo.store import clock, open_store
from farro_silo.testing import LocalCluster
from harness.log_agents import Entry, Log, Read, SharedTestState
from harness.polling import wait_until

HOUR = 3600
YEAR = 365 * 24 * HOUR
get_true_time = time.time


@dataclass
class Remind(Ask[None]):
    pass


class RemindingLog(Log):
    @handler
    async def set_reminder(self, message: Remind) -> None:
        await self.remind("soon", Entry(1), after=0.05, every=HOUR)


@pytest.fixture
async def store(store_url):
    store = await open_store(store_url)
    yield store
    await store.close()


@pytest.fixture
def app():
    app = App()
    app.agent("log", topics=["news"])(RemindingLog)
    app.provide("shared_state", SharedTestState())
    return app


def shift_database_clock(store, seconds):
    store.database.current_time_sql = (
        f"SELECT ({type(store.database).current_time_sql}) + {seconds}"
    )


def get_skew(any_clock):
    return any_clock.get_time() - get_true_time()


@pytest.mark.parametrize("skew", [YEAR, -YEAR])
async def test_silo_with_a_wrong_host_clock_stores_only_the_stores_time(
    app, store, store_url, monkeypatch, skew
):
    monkeypatch.setattr(time, "time", lambda: get_true_time() + skew)
    async with LocalCluster(app, 1, store=store_url, backoff=0.02) as cluster:
        client = cluster.client
        await client.call("log/x", Remind(), idempotency_key="key")
        await client.tell("log/x", Entry(2, failure_count=1))
        await client.publish("news/x", Entry(3))
        await client.tell("unhosted/x", Entry(4))

        async def has_all_entries():
            return sorted(await client.call("log/x", Read())) == [1, 2, 3]

        await wait_until(has_all_entries)
        await cluster.silos[0]._get_services().store.retention.delete_expired()
    for query in (
        "SELECT sent_at FROM messages",
        "SELECT due_at FROM messages WHERE due_at IS NOT NULL",
        "SELECT expires_at FROM events",
        "SELECT expires_at FROM keyed_results",
        "SELECT max(expires_at) FROM sequenced_results",
    ):
        skews = [row[0] - get_true_time() for row in await store.database.fetch(query)]
        assert skews, query
        assert all(-HOUR < skew < 25 * HOUR for skew in skews), (query, skews)


async def test_database_clock_that_is_ahead_expires_nothing(app, store_url, monkeypatch):
    monkeypatch.setattr(clock, "_STEP_CONFIRMATION_SECONDS", 0)
    async with LocalCluster(app, 1, store=store_url) as cluster:
        client, store = cluster.client, cluster.silos[0]._get_services().store
        await client.call("log/x", Entry(1), idempotency_key="key")
        await client.tell("unhosted/x", Entry(2))
        await client.publish("unheard/x", Entry(3))
        shift_database_clock(store, YEAR)
        await store.clock.synchronize()
        assert get_skew(store.clock) > YEAR - 60
        await store.retention.delete_expired()
        await client.call(MESSAGE_REGISTRY, ExpireMessages())
        await store.results.check_not_expired(int(get_true_time()))
        await client.call("log/x", Entry(1), idempotency_key="key")
        assert await client.call("log/x", Read()) == [1]
        backlog = await client.backlog()
        assert (backlog.waiting, backlog.held_events) == ({"unhosted": 1}, 1)


async def test_early_sweep_fails_only_the_retries_whose_results_it_may_have_deleted(
    app, store, store_url, monkeypatch
):
    async with LocalCluster(app, 1, store=store_url) as cluster:
        await cluster.client.call("log/x", Entry(1), timeout=HOUR)
        await cluster.client.call("log/x", Entry(2), idempotency_key="key")
    monkeypatch.setattr(store.clock, "get_expiry_time", lambda: get_true_time() + YEAR)
    await store.retention.delete_expired()
    for table in ("sequenced_results", "keyed_results"):
        assert not await store.database.fetch(f"SELECT 1 FROM {table}")
    with pytest.raises(OutcomeUnknown):
        await store.results.check_not_expired(int(get_true_time()) + HOUR - 60)
    await store.results.check_not_expired(int(get_true_time()) + HOUR + 60)


async def test_router_ignores_a_step_of_its_hosts_clock_and_is_corrected_by_its_silo(
    app, store_url, monkeypatch
):
    monkeypatch.setattr(sessions, "_CLOCK_SYNC_INTERVAL_SECONDS", 0.02)
    async with LocalCluster(app, 1, store=store_url) as cluster:
        await cluster.client.call("log/x", Read())
        router_clock = cluster.silos[0]._get_services().router.clock
        monkeypatch.setattr(time, "time", lambda: get_true_time() + HOUR)
        assert abs(get_skew(router_clock)) < 60
        router_clock.set_time(0.0)
        await wait_until(lambda: abs(get_skew(router_clock)) < 60)


@pytest.mark.parametrize("step", [HOUR, -HOUR])
async def test_step_of_the_databases_clock_is_followed_only_if_it_lasts(store, monkeypatch, step):
    monkeypatch.setattr(clock, "_STEP_CONFIRMATION_SECONDS", 0.02)
    for seconds, expected_skew in ((step, 0), (0, 0), (step, 0), (step, step)):
        shift_database_clock(store, seconds)
        await store.clock.synchronize()
        assert get_skew(store.clock) == pytest.approx(expected_skew, abs=60)
        await asyncio.sleep(0.03)


async def test_correction_of_a_drift_never_decreases_the_time(store):
    time_before = store.clock.get_time()
    shift_database_clock(store, -0.9)
    await store.clock.synchronize()
    assert store.clock.get_time() >= time_before


async def test_each_store_in_a_process_has_its_own_clock(store, tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "_STEP_CONFIRMATION_SECONDS", 0)
    monkeypatch.setattr(clock, "_SYNC_INTERVAL_SECONDS", 0.01)
    other_store = await open_store(f"sqlite:///{tmp_path / 'other.db'}")
    shift_database_clock(store, HOUR)
    sync_task = asyncio.create_task(store.clock.run())
    await wait_until(lambda: get_skew(store.clock) > HOUR - 60)
    sync_task.cancel()
    await asyncio.wait([sync_task])
    await other_store.close()
    assert abs(get_skew(other_store.clock)) < 60
