"""One type's slow turns hold up no other type's calls or stored messages."""

import asyncio
from dataclasses import dataclass

import pytest

from farro import App, Ask, Context, Overloaded, handler
from farro_silo import limits
from farro_silo.calls import admission
from farro_silo.delivery import budget, due_poller, inbox_reader, inbox_scanner
from farro_silo.limits import TURN_OVERHEAD_BYTES
from harness.log_agents import Entry, Log, Read
from harness.polling import wait_until

SLOW_COUNT = 40
DELIVERY_TURN_LIMIT = 10
KINDS = ("tell", "event", "reminder", "retry")


@dataclass
class Remind(Ask[None]):
    entry: Entry


@dataclass
class Wait(Ask[None]):
    pass


class SchedulingLog(Log):
    @handler
    async def set_reminder(self, message: Remind) -> None:
        await self.remind("alarm", message.entry, after=0.05)

    @handler
    async def wait_for_release(self, message: Wait) -> None:
        await self.shared_state.gates["release"].wait()

    @handler
    async def append(self, message: Entry, ctx: Context) -> None:
        """An entry with the text "retry" fails once, before it reaches its gate."""
        failed = self.shared_state.gates[f"failed {ctx.message_id}"]
        if message.text == "retry" and not failed.is_set():
            failed.set()
            raise ValueError("the first attempt fails")
        await super().append(message, ctx)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Scales the limits and pages down, and leaves no periodic scan to hide a lost message."""
    monkeypatch.setattr(budget, "_MAX_DELIVERY_BYTES", DELIVERY_TURN_LIMIT * TURN_OVERHEAD_BYTES)
    monkeypatch.setattr(limits, "RESERVED_BYTES", 32 * TURN_OVERHEAD_BYTES)
    monkeypatch.setattr(inbox_reader, "_MESSAGES_PER_READ", 4)
    monkeypatch.setattr(inbox_reader, "_TARGETS_PER_READ", 4)
    monkeypatch.setattr(due_poller, "_PAGE_SIZE", 4)
    monkeypatch.setattr(inbox_scanner, "_PAGE_SIZE", 4)
    monkeypatch.setattr(inbox_scanner, "_PERIOD_SECONDS", 1e6)


def create_app():
    app = App()
    for name in ("slow", "unrelated"):  # a scan reaches "slow" first
        app.agent(name, topics=[f"{name}-news"])(SchedulingLog)
    return app


async def send_entry(client, kind, agent_type, number, gate="", padding=""):
    entry = Entry(number, kind + padding, gate=gate)
    if kind == "event":
        await client.publish(f"{agent_type}-news/{number}", entry)
    elif kind == "reminder":
        await client.call(f"{agent_type}/{number}", Remind(entry))
    else:
        await client.tell(f"{agent_type}/{number}", entry)


def list_numbers(shared_state, gate):
    messages = (delivery.message for delivery in shared_state.deliveries)
    return sorted(message.number for message in messages if message.gate == gate)


async def send_slow_entries(client, kind):
    await asyncio.gather(
        *(send_entry(client, kind, "slow", number, "release") for number in range(SLOW_COUNT))
    )


async def assert_every_kind_is_delivered(client, shared_state):
    for number, kind in enumerate(KINDS):
        await send_entry(client, kind, "unrelated", number)
    await wait_until(lambda: list_numbers(shared_state, "") == list(range(len(KINDS))))


async def assert_backlog_is_delivered_after_release(shared_state):
    assert len(list_numbers(shared_state, "release")) <= DELIVERY_TURN_LIMIT + 1
    shared_state.gates["release"].set()
    await wait_until(lambda: list_numbers(shared_state, "release") == list(range(SLOW_COUNT)))


@pytest.mark.parametrize("kind", KINDS)
async def test_backlog_of_one_type_delays_no_message_of_another(start_cluster, shared_state, kind):
    client = (await start_cluster(create_app())).client
    await send_slow_entries(client, kind)
    await wait_until(lambda: len(shared_state.deliveries) >= DELIVERY_TURN_LIMIT // 2)
    await assert_every_kind_is_delivered(client, shared_state)
    await assert_backlog_is_delivered_after_release(shared_state)


@pytest.mark.parametrize("kind", ["tell", "reminder"])
async def test_scan_after_a_restart_reaches_the_type_behind_a_backlog(
    start_cluster, shared_state, kind
):
    cluster = await start_cluster(create_app())
    await send_slow_entries(cluster.client, kind)
    await send_entry(cluster.client, kind, "unrelated", 0, "other")
    await cluster.crash_silo(cluster.silos[0])
    shared_state.deliveries.clear()
    await cluster.add_silo()
    await wait_until(lambda: list_numbers(shared_state, "other"))
    await assert_backlog_is_delivered_after_release(shared_state)


@pytest.mark.parametrize("kind", ["tell", "event", "reminder"])
async def test_compressed_message_counts_by_its_uncompressed_size(
    start_cluster, shared_state, kind
):
    cluster = await start_cluster(create_app())
    await send_entry(cluster.client, kind, "slow", 0, "release", padding=" " * 1_000_000)
    await wait_until(lambda: shared_state.deliveries)
    type_context = cluster.silos[0]._get_runtime().catalog.types["slow"]
    assert 1_000_000 < type_context.in_flight_bytes < 1_100_000
    shared_state.gates["release"].set()
    await wait_until(lambda: not type_context.in_flight_bytes)


async def test_backlog_of_tells_delays_no_reminder_of_the_same_type(start_cluster, shared_state):
    client = (await start_cluster(create_app())).client
    await send_slow_entries(client, "tell")
    await wait_until(lambda: len(shared_state.deliveries) >= DELIVERY_TURN_LIMIT)
    await send_entry(client, "reminder", "slow", SLOW_COUNT)
    await wait_until(lambda: list_numbers(shared_state, ""))
    await assert_backlog_is_delivered_after_release(shared_state)


async def test_slow_calls_of_one_type_leave_capacity_for_another(
    start_cluster, shared_state, monkeypatch
):
    monkeypatch.setattr(admission, "MAX_IN_FLIGHT_BYTES", 20 * TURN_OVERHEAD_BYTES)
    cluster = await start_cluster(create_app())
    client = cluster.client
    calls = [asyncio.create_task(client.call(f"slow/{key}", Wait())) for key in range(SLOW_COUNT)]
    with pytest.raises(Overloaded, match="the type slow has"):
        await calls[-1]
    assert await client.call("unrelated/x", Read()) == []
    await assert_every_kind_is_delivered(client, shared_state)
    shared_state.gates["release"].set()
    assert 10 < (await asyncio.gather(*calls, return_exceptions=True)).count(None) < 20
    types = cluster.silos[0]._get_runtime().catalog.types.values()
    await wait_until(lambda: not any(type_context.in_flight_bytes for type_context in types))
