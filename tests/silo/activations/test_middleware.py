"""Middleware for incoming and outgoing messages."""

import dataclasses

import pytest

from farro import AgentError
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Read,
    create_inline_message,
    create_ledger_app,
)

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


async def test_middleware_wraps_incoming_and_outgoing_messages(store_url):
    app, received = create_ledger_app(), []

    @app.incoming
    async def record_message(message, ctx, proceed):
        received.append((ctx.agent.key, type(message).__name__))
        return await proceed(message)

    @app.incoming
    async def reject_forbidden_value(message, ctx, proceed):
        reply = await proceed(message)
        if message == Append("forbidden"):
            raise PermissionError
        return reply

    @app.outgoing
    async def redact_message(outgoing, proceed):
        return await proceed(dataclasses.replace(outgoing, message=Append(outgoing.kind)))

    async def handle(agent, ctx):
        await agent.call(LEDGER_B, Append("secret"))

    async with LocalCluster(app, 1, store=store_url) as cluster:
        await cluster.client.call(LEDGER_A, create_inline_message(handle))
        with pytest.raises(AgentError, match="PermissionError"):
            await cluster.client.call(LEDGER_B, Append("forbidden"))
        assert await cluster.client.call(LEDGER_B, Read()) == ["call"]
    assert received == [("a", "Run"), ("b", "Append"), ("b", "Append"), ("b", "Read")]
