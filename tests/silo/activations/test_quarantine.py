"""A message that crashes its silo fails within five crashes, and no other message does."""

import asyncio
from dataclasses import dataclass

import pytest

from farro import Agent, AgentError, App, Ask, handler
from farro_silo.activations import quarantine
from farro_silo.cluster import failover
from farro_silo.testing import LocalCluster
from harness.polling import wait_until, wait_until_delivered


@dataclass
class Poison(Ask[None]):
    pass


@dataclass
class ReadPoison(Ask[None]):
    callee: str = ""


@dataclass
class SendPoison(Ask[None]):
    method: str


@dataclass
class Work(Ask[int]):
    is_blocking: bool = False
    callee: str = ""


@dataclass
class Count:
    value: int = 0


class Supervisor:
    """Crashes the silo of each handler that asks for it, and starts another."""

    def __init__(self):
        self.crash_count = 0
        self.is_armed = True
        self.delay_seconds = 0
        self.waiting_count = 0
        self.poison_removed = asyncio.Event()
        self._requests = asyncio.Queue()

    async def crash(self, agent):
        if self.is_armed:
            await asyncio.sleep(self.delay_seconds)
            self._requests.put_nowait(agent.id)
            await asyncio.Future()

    async def run(self, cluster):
        while True:
            agent_id = await self._requests.get()
            self.crash_count += 1
            await cluster.crash_silo(cluster.silo_of(agent_id))
            await cluster.add_silo()


class Parser(Agent[Count]):
    def __init__(self, supervisor):
        self.supervisor = supervisor

    @handler
    async def parse(self, message: Poison) -> None:
        await self.supervisor.crash(self)

    @handler(readonly=True)
    async def read(self, message: ReadPoison) -> None:
        if message.callee:
            await self.call(message.callee, ReadPoison())
        await self.supervisor.crash(self)

    @handler
    async def send(self, message: SendPoison) -> None:
        if message.method == "reminder":
            await self.remind("tick", Poison(), after=0, every=3600)
        else:
            await self.call("parser/callee", Poison())

    @handler
    async def work(self, message: Work) -> int:
        if message.is_blocking:
            self.supervisor.waiting_count += 1
            await self.supervisor.poison_removed.wait()
        if message.callee:
            await self.call(message.callee, Work())
        self.state.value += 1
        return self.state.value


class ClosingParser(Parser):
    @handler
    async def work(self, message: Work) -> int:
        await self.deactivate()
        return await super().work(message)

    async def on_deactivate(self):
        await self.supervisor.crash(self)


@pytest.fixture
def supervisor():
    return Supervisor()


@pytest.fixture
async def cluster(store_url, supervisor, monkeypatch):
    # A crashed silo of this process has stopped by the time it is fenced, so no wait is needed.
    monkeypatch.setattr(failover, "_CLOCK_DRIFT_FACTOR", 0)
    app = App()
    app.provide("supervisor", supervisor)
    app.agent("parser", topics=["documents"])(Parser)
    app.agent("closer")(ClosingParser)
    async with LocalCluster(app, 1, store=store_url) as cluster:
        task = asyncio.create_task(supervisor.run(cluster))
        yield cluster
        task.cancel()


async def count_markers(cluster):
    database = cluster.silos[0]._get_services().store.database
    return (await database.fetch("SELECT count(*) FROM turn_markers"))[0][0]


SENDERS = {
    "tell": lambda client: client.tell("parser/a", Poison()),
    "event": lambda client: client.publish("documents/a", Poison()),
    "reminder": lambda client: client.tell("parser/a", SendPoison("reminder")),
    "nested call": lambda client: client.tell("parser/a", SendPoison("call")),
}


@pytest.mark.parametrize("kind", SENDERS)
async def test_stored_poison_message_becomes_a_dead_letter(cluster, supervisor, kind):
    await SENDERS[kind](cluster.client)
    (dead_letter,) = await wait_until(cluster.client.dead_letters, timeout=50)
    assert "crashed 5 times" in dead_letter.reason
    assert supervisor.crash_count == 5
    assert ("'tick' is cancelled" in dead_letter.reason) == (kind == "reminder")
    assert (await cluster.client.inspect("parser/a")).reminders == []
    supervisor.is_armed = False
    assert await cluster.client.replay_dead_letters() == 1
    await wait_until_delivered(cluster.client)
    assert await cluster.client.dead_letters() == []


@pytest.mark.parametrize("message", [Poison(), ReadPoison()], ids=["update", "readonly"])
async def test_poison_call_fails_and_runs_again_when_it_is_resent(cluster, supervisor, message):
    with pytest.raises(AgentError, match="parser/a crashed 5 times") as raised:
        await cluster.client.call("parser/a", message, timeout=50, idempotency_key="key")
    assert (raised.value.type, supervisor.crash_count) == ("SiloCrashed", 5)
    supervisor.is_armed = False
    await cluster.client.call("parser/a", message, idempotency_key="key")


async def test_nested_call_does_not_wait_for_its_readonly_caller(cluster, supervisor, monkeypatch):
    monkeypatch.setattr(quarantine, "_CLEARANCE_MARGIN_SECONDS", 600)
    with pytest.raises(AgentError, match="crashed 5 times"):
        await cluster.client.call("parser/a", ReadPoison("parser/callee"), timeout=20)


async def test_suspect_does_not_wait_for_one_that_waits_for_its_share(
    cluster, supervisor, monkeypatch
):
    monkeypatch.setattr(quarantine, "_CLEARANCE_MARGIN_SECONDS", 600)
    await cluster.client.tell("parser/a", Work(is_blocking=True, callee="parser/b"))
    await cluster.client.tell("parser/b", Work(is_blocking=True))
    for crash_count in range(1, 5):
        await wait_until(lambda count=crash_count: supervisor.waiting_count == 2 * count)
        await cluster.crash_silo(cluster.silos[0])
        await cluster.add_silo()
    supervisor.poison_removed.set()
    await wait_until_delivered(cluster.client)
    assert await cluster.client.call("parser/b", Work()) == 3


async def test_turns_that_ran_during_every_crash_are_not_blamed(cluster, supervisor, monkeypatch):
    """Their handlers never return while the poison message can still crash the silo."""
    monkeypatch.setattr(quarantine, "_CLEARANCE_MARGIN_SECONDS", 0.1)
    client, bystanders = cluster.client, [f"parser/{index}" for index in range(3)]
    for address in bystanders:
        await client.tell(address, Work(is_blocking=True))
    await client.tell("parser/a", Poison())
    await wait_until(client.dead_letters, timeout=50)
    supervisor.poison_removed.set()
    await wait_until_delivered(client)
    assert [dead_letter.target for dead_letter in await client.dead_letters()] == ["parser/a"]
    assert [await client.call(address, Work()) for address in bystanders] == [2, 2, 2]
    assert (supervisor.crash_count, await count_markers(cluster)) == (5, 0)


async def test_second_poison_message_is_not_counted_against_a_turn_that_runs_alone(
    cluster, supervisor, monkeypatch
):
    """The bystander waits behind the first message's last crash, and then runs alone."""
    monkeypatch.setattr(quarantine, "_CLEARANCE_MARGIN_SECONDS", 0.3)
    client, supervisor.delay_seconds = cluster.client, 0.1
    await asyncio.gather(
        client.tell("parser/a", Poison()),
        client.tell("parser/a", Poison()),
        client.tell("parser/bystander", Work(is_blocking=True)),
    )

    async def list_two_dead_letters():
        return (await client.dead_letters())[1:] and await client.dead_letters()

    dead_letters = await wait_until(list_two_dead_letters, timeout=50)
    assert [dead_letter.target for dead_letter in dead_letters] == ["parser/a"] * 2


async def test_deactivation_hook_that_crashes_its_silo_is_skipped(cluster, supervisor, caplog):
    def count_skipped_hooks():
        return caplog.text.count("crashed 5 times while its on_deactivate was running")

    for call_count in range(1, 8):
        assert await cluster.client.call("closer/a", Work(), timeout=50) == call_count
        await wait_until(
            lambda expected=call_count: supervisor.crash_count + count_skipped_hooks() == expected
        )
    assert (supervisor.crash_count, count_skipped_hooks()) == (5, 2)


async def test_message_sent_after_a_crash_commits_no_marker(cluster, supervisor):
    await cluster.crash_silo(cluster.silos[0])
    await cluster.add_silo()
    await cluster.client.call("parser/a", Work())
    await cluster.client.tell("parser/a", Work(is_blocking=True))
    await wait_until(lambda: supervisor.waiting_count)

    async def has_no_marker():
        return await count_markers(cluster) == 0

    # A system message from before the crash may still be running. The tell's turn never ends.
    await wait_until(has_no_marker)
