"""State that the constructor of its own class rejects."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

from farro import Agent, AgentError, App, Ask, handler
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Ledger, start_blocked_turn

ACCOUNT = "account/a"


@dataclass
class Balance:
    """A state class whose constructor rejects an `amount` below `minimum`."""

    amount: int = 0
    minimum: ClassVar[int] = -10

    def __post_init__(self):
        if self.amount < self.minimum:
            raise ValueError("overdrawn")


@dataclass
class Withdraw(Ask[int]):
    amount: int
    tell_count: int = 0


class Account(Agent[Balance]):
    @handler
    async def withdraw(self, message: Withdraw) -> int:
        if message.amount > 100:
            raise ValueError("amount exceeds 100")
        self.state.amount -= message.amount
        for _ in range(message.tell_count):
            await self.tell("unhosted/full", Append(0))
        return self.state.amount


@pytest.fixture
async def client():
    app = App()
    app.agent("account")(Account)
    app.agent("ledger")(Ledger)
    async with LocalCluster(app, 1, inbox_messages=1) as cluster:
        await cluster.client.call(ACCOUNT, Withdraw(1))
        yield cluster.client


async def test_state_that_fails_validation_is_not_committed(client):
    with pytest.raises(AgentError, match="overdrawn"):
        await client.call(ACCOUNT, Withdraw(10))
    assert await client.call(ACCOUNT, Withdraw(1)) == -2


async def test_failed_turn_gets_its_error_when_its_state_cannot_be_restored(client, monkeypatch):
    monkeypatch.setattr(Balance, "minimum", 0)
    with pytest.raises(AgentError, match="amount exceeds 100"):
        await client.call(ACCOUNT, Withdraw(101), timeout=3)
    with pytest.raises(AgentError, match="overdrawn"):
        await client.call(ACCOUNT, Withdraw(1), timeout=3)


async def test_rejected_commit_whose_state_cannot_be_restored_affects_no_other_agent(
    client, monkeypatch
):
    monkeypatch.setattr(Balance, "minimum", 0)
    gate, blocked_call = await start_blocked_turn(client, "ledger/b")
    with pytest.raises(AgentError):
        await client.call(ACCOUNT, Withdraw(-5, tell_count=2), timeout=5)
    gate.open()
    await blocked_call
    assert not gate.cancelled.is_set()
