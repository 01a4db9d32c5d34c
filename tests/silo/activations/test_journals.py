"""Journals: read-your-writes, ordering, rollback and deletion."""

import asyncio
from dataclasses import dataclass

import pytest

from farro import Agent, AgentError, App, Ask, Journal, handler
from farro_silo.testing import LocalCluster


@dataclass
class Write(Ask[list[str]]):
    """Appends each of `steps` to the journal, except that a step starting with "!" is a command."""

    steps: list[str]


@dataclass
class Read(Ask[list[str]]):
    after: int = 0
    limit: int | None = None


@dataclass
class AppendInReadonlyTurn(Ask[None]):
    pass


class JournalAgent(Agent):
    lines = Journal(str)
    other = Journal(str)

    @handler
    async def write(self, message: Write) -> list[str]:
        for step in message.steps:
            match step:
                case "!clear":
                    self.lines.clear()
                case "!delete":
                    await self.delete()
                case "!checkpoint":
                    await self.checkpoint()
                case "!fail":
                    raise ValueError
                case "!return":
                    return []
                case "!other":
                    self.other.append("other")
                    return await self.other.read()
                case _:
                    self.lines.append(step)
        return [str(await self.lines.length()), *await self.lines.last(2)]

    @handler(readonly=True)
    async def read(self, message: Read) -> list[str]:
        return await self.lines.read(message.after, message.limit)

    @handler(readonly=True)
    async def append_in_readonly_turn(self, message: AppendInReadonlyTurn) -> None:
        self.lines.append("no")


@pytest.fixture
async def cluster(store_url):
    (app := App()).agent("journal")(JournalAgent)
    async with LocalCluster(app, 1, store=store_url) as cluster:
        yield cluster


async def test_turn_reads_its_own_entries_after_the_stored_entries(cluster):
    call = cluster.client.call
    assert await call("journal/a", Write(["a", "b"])) == ["2", "a", "b"]
    assert await call("journal/a", Write(["c"])) == ["3", "b", "c"]
    await cluster.restart()
    assert await call("journal/a", Read()) == ["a", "b", "c"]
    assert [await call("journal/a", Read(*span)) for span in ((1, 1), (2, 9), (5, 1))] == [
        ["b"],
        ["c"],
        [],
    ]


async def test_entries_are_rolled_back_to_the_last_checkpoint(cluster):
    with pytest.raises(AgentError):
        await cluster.client.call(
            "journal/a", Write(["kept", "!checkpoint", "!clear", "x", "!fail"])
        )
    with pytest.raises(AgentError, match="readonly"):
        await cluster.client.call("journal/a", AppendInReadonlyTurn())
    assert await cluster.client.call("journal/a", Read()) == ["kept"]


async def test_turns_in_one_commit_keep_their_order_across_a_clear(cluster):
    steps = [[str(index), "!return"] for index in range(3000)]
    steps[700] = ["!clear", "!return"]
    await asyncio.gather(
        *(cluster.client.call("journal/a", Write(turn_steps)) for turn_steps in steps)
    )
    assert await cluster.client.call("journal/a", Read()) == [
        str(index) for index in range(701, 3000)
    ]


async def test_clear_and_delete_affect_no_other_journal(cluster):
    call = cluster.client.call
    for key in ("a", "a\0", "ab"):
        await call(f"journal/{key}", Write([key, "!other"]))
    assert await call("journal/a", Write(["!clear", "!other"])) == ["other", "other"]
    assert await call("journal/a", Write(["gone", "!delete", "new"])) == ["1", "new"]
    assert await call("journal/a", Write(["!other"])) == ["other"]
    assert [await call(f"journal/{key}", Read()) for key in ("a\0", "ab")] == [["a\0"], ["ab"]]
