"""The errors for calls that are rejected before their handler runs."""

import asyncio
from dataclasses import dataclass

import pytest

from farro import (
    AgentError,
    InvalidMessage,
    NoHandler,
    Overloaded,
    RawMessage,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnknownAgentType,
)
from farro.limits import MAX_VALUE_BYTES
from farro_client import Client
from farro_silo.calls import admission
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Read,
    RunStream,
    create_inline_message,
    create_ledger_app,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


@dataclass
class UnhandledMessage:
    pass


@pytest.fixture
async def cluster(store_url):
    async with LocalCluster(create_ledger_app(), 2, store=store_url) as cluster:
        yield cluster


async def test_rejection_names_its_cause_and_affects_no_other_call(cluster):
    client = cluster.client
    gate, blocked_call = await start_blocked_turn(client, LEDGER_B)
    for target, message, error_class, pattern in [
        ("legder/a", Append(0), UnknownAgentType, "ledger"),
        (LEDGER_A, UnhandledMessage(), NoHandler, "Append"),
        (LEDGER_A, RawMessage("Run", {"body": "text"}), InvalidMessage, "body"),
        (LEDGER_A, RawMessage("Append", {"value": 1, "vlaue": 1}), InvalidMessage, "vlaue"),
        (LEDGER_A, Append(object()), InvalidMessage, "value"),
        (LEDGER_A, RunStream(0), InvalidMessage, r"stream\(\)"),
        ("ledger/", Append(0), InvalidMessage, "key"),
        (LEDGER_A, Append("x" * MAX_VALUE_BYTES), TooLarge, "limit"),
    ]:
        with pytest.raises(error_class, match=pattern):
            await client.call(target, message)
    with pytest.raises(InvalidMessage, match=r"call\(\)"):
        await anext(client.stream(LEDGER_A, Append(0)))
    gate.open()
    assert await blocked_call == ["blocked"]
    assert await client.call(LEDGER_A, Read()) == []


async def test_rejected_nested_call_is_an_error_of_the_calling_handler(cluster):
    async def handle(agent, ctx):
        await agent.call(LEDGER_B, UnhandledMessage())

    with pytest.raises(AgentError) as exc_info:
        await cluster.client.call(LEDGER_A, create_inline_message(handle))
    assert exc_info.value.type == "NoHandler"


async def test_full_mailbox_rejects_writes_and_still_serves_reads(cluster, monkeypatch):
    monkeypatch.setattr(admission, "MAX_MAILBOX_LENGTH", 3)
    gate, blocked_call = await start_blocked_turn(cluster.client, LEDGER_A)
    *accepted_calls, rejected_call = send_all(cluster.client, LEDGER_A, map(Append, range(4)))
    with pytest.raises(Overloaded):
        await rejected_call
    assert await cluster.client.call(LEDGER_A, Read()) == []
    gate.open()
    await asyncio.gather(blocked_call, *accepted_calls)
    assert await cluster.client.call(LEDGER_A, Read()) == ["blocked", 0, 1, 2]


async def test_client_with_a_wrong_token_is_unauthorized(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url, secret="s" * 32) as cluster:
        assert await cluster.client.call(LEDGER_A, Append(0)) == 1
        with pytest.raises(Unauthorized):
            await Client(cluster.silos[0].address, token="wrong").connect()


async def test_call_that_no_silo_accepts_before_its_timeout_is_unavailable(store_url):
    async with LocalCluster(create_ledger_app(), 1, store=store_url) as cluster:
        client = await cluster.connect()
        await client.close()
        with pytest.raises(Unavailable):
            await client.call(LEDGER_A, Append(0))
        address = cluster.silos[0].address
        await cluster.stop_silo(cluster.silos[0])

        async def is_silo_address_reported():
            call = cluster.client.call(LEDGER_A, Append(0), timeout=0.05)
            (error,) = await asyncio.gather(call, return_exceptions=True)
            return isinstance(error, Unavailable) and address in str(error)

        await wait_until(is_silo_address_reported)
