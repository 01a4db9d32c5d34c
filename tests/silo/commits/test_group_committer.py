"""The commit layer against a real store, with writes that no turn made."""

import asyncio

import pytest

from farro.effects import Effects
from farro.stored_message import StoredMessage
from farro_silo.commits.group_committer import GroupCommitter
from farro_silo.commits.message_rows import MessageLimits
from farro_silo.commits.write import AgentRow, Write
from farro_silo.store import open_store
from farro_silo.store.fence import Fenced, Registration
from farro_silo.store.registry_cache import RegistryCache

MAX_INBOX_MESSAGES = 2


class RunningCommitter:
    def __init__(self, store):
        self.store = store
        limits = MessageLimits(MAX_INBOX_MESSAGES, 1_000_000, 60.0)
        self._committer = GroupCommitter(
            "local", store, RegistryCache(store.list_registry_changes), limits
        )
        self._reports = asyncio.Queue()
        self.task = asyncio.create_task(self._committer.run(self._reports.put_nowait))

    def submit(self, *writes):
        for write in writes:
            self._committer.submit(write)

    async def commit(self, *writes):
        self.submit(*writes)
        return await asyncio.wait_for(self._reports.get(), 20)

    async def load_body(self, address):
        stored = await self.store.load_state(address)
        return stored and stored.body


@pytest.fixture
async def committer(store_url):
    store = await open_store(store_url)
    await store.fence.register(Registration("local", "", ""))
    await store.fence.register(Registration("remote", "", ""))
    committer = RunningCommitter(store)
    yield committer
    committer.task.cancel()
    await asyncio.wait([committer.task])
    await store.close()


def create_tells(count):
    return Effects(
        [StoredMessage(f"id-{index}", "log/a", "Note", b"{}", size=2) for index in range(count)]
    )


async def test_queued_writes_share_a_transaction_that_stores_each_agents_last_state(committer):
    first, second = AgentRow("count/a", True), AgentRow("count/b", True)
    writes = [Write(first, b"1"), Write(second, b"5"), Write(first, b"2")]
    report = await committer.commit(*writes)
    assert report.outcomes == [(write, None) for write in writes]
    assert [await committer.load_body(row.address) for row in (first, second)] == [b"2", b"5"]
    assert (first.version, await committer.store.fence.get_last_batch("local")) == (1, 1)


async def test_barrier_is_reported_without_a_transaction(committer):
    barrier = Write(AgentRow("count/a"))
    assert (await committer.commit(barrier)).outcomes == [(barrier, None)]
    assert await committer.store.fence.get_last_batch("local") == 0


async def test_stale_version_rejects_only_that_agents_writes(committer):
    await committer.commit(Write(AgentRow("count/a", True), b"1"))
    stale_row = AgentRow("count/a", True)
    stale, later, other = (
        Write(stale_row, b"8"),
        Write(stale_row, b"9"),
        Write(AgentRow("count/b", True), b"5"),
    )
    outcomes = dict((await committer.commit(stale, later, other)).outcomes)
    assert outcomes.pop(stale).has_stale_state
    assert outcomes == {other: None}
    assert [await committer.load_body(address) for address in ("count/a", "count/b")] == [
        b"1",
        b"5",
    ]


async def test_state_and_messages_commit_together_or_not_at_all(committer):
    row = AgentRow("count/a", True)
    ((_, rejection),) = (
        await committer.commit(Write(row, b"1", create_tells(MAX_INBOX_MESSAGES + 1)))
    ).outcomes
    assert "log/a" in str(rejection.error)
    assert await committer.load_body("count/a") is None
    report = await committer.commit(Write(row, b"2", create_tells(MAX_INBOX_MESSAGES)))
    assert (list(report.message_targets), await committer.load_body("count/a")) == (["log/a"], b"2")
    assert (await committer.store.messages.get_inbox_sizes(["log/a"]))["log/a"][
        0
    ] == MAX_INBOX_MESSAGES


async def test_aborted_write_is_skipped(committer):
    aborted, other = (
        Write(AgentRow("count/a", True), b"1", is_aborted=True),
        Write(AgentRow("count/b", True), b"5"),
    )
    assert (await committer.commit(aborted, other)).outcomes == [(other, None)]
    assert await committer.load_body("count/a") is None


async def test_fenced_incarnation_commits_nothing(committer):
    await committer.store.fence.fence("local", "remote")
    committer.submit(Write(AgentRow("count/a", True), b"1"))
    with pytest.raises(Fenced):
        await committer.task
    assert await committer.load_body("count/a") is None


async def test_deleted_state_is_not_recreated_by_a_write_that_expects_it(committer):
    row = AgentRow("count/a", True)
    await committer.commit(Write(row, b"1"))
    await committer.store.agents.delete("count/a")
    ((_, rejection),) = (await committer.commit(Write(row, b"2"))).outcomes
    assert rejection.has_stale_state
    assert await committer.load_body("count/a") is None
