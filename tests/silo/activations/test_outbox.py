"""The limit on the bytes that one commit of a turn stores."""

import pytest

from farro import AgentError, Journal, TooLarge, effects
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Ledger, create_inline_message, create_ledger_app

TEXT = "x" * 1000


class JournalingLedger(Ledger):
    history = Journal(str)


async def append_entry(agent, index):
    agent.history.append(TEXT)


SENDERS = {
    "tell": lambda agent, index: agent.tell("unhosted/a", Append(TEXT)),
    "event": lambda agent, index: agent.publish("news/a", Append(TEXT)),
    "reminder": lambda agent, index: agent.remind(str(index), Append(TEXT), after=3600),
    "journal": append_entry,
}


@pytest.fixture
async def client(monkeypatch):
    monkeypatch.setattr(effects, "MAX_EFFECT_BYTES", 10_000)
    async with LocalCluster(create_ledger_app(JournalingLedger), 1) as cluster:
        yield cluster.client


@pytest.mark.parametrize("kind", SENDERS)
async def test_send_that_exceeds_the_limit_raises_until_a_checkpoint(client, kind):
    async def send_until_rejected(agent, ctx):
        for index in range(8):
            await SENDERS[kind](agent, index)
        with pytest.raises(TooLarge, match="the limit for one commit is 10,000"):
            await SENDERS[kind](agent, 8)
        await agent.checkpoint()
        await SENDERS[kind](agent, 8)

    await client.call("ledger/a", create_inline_message(send_until_rejected))


async def test_endless_empty_messages_fail_their_turn_and_are_not_stored(client):
    async def send_empty_messages(agent, ctx):
        for _ in range(200):
            await agent.tell("unhosted/a", Append(""))

    with pytest.raises(AgentError, match="TooLarge"):
        await client.call("ledger/a", create_inline_message(send_empty_messages))
    assert "unhosted" not in (await client.backlog()).waiting


async def test_replaced_reminders_and_cleared_entries_are_not_counted(client):
    async def replace_repeatedly(agent, ctx):
        for _ in range(20):
            await agent.remind("only", Append(TEXT), after=3600)
            agent.history.clear()
            agent.history.append(TEXT)

    await client.call("ledger/a", create_inline_message(replace_repeatedly))
