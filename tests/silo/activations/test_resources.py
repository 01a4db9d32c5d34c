"""Resources that an app provides to its agents' constructors."""

import pytest

from farro import DefinitionError
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Ledger,
    create_inline_message,
    create_ledger_app,
)

LEDGER_A, LEDGER_B = "ledger/a", "ledger/b"


async def test_resources_open_once_per_silo_and_close_in_reverse_order(store_url):
    events = []

    class LedgerWithResource(Ledger):
        def __init__(self, model):
            self.model = model

    app = create_ledger_app(LedgerWithResource)
    app.provide("key", "k")

    @app.resource
    def session(key):
        events.append("open session")
        yield f"session({key})"
        events.append("close session")

    @app.resource
    async def model(session):
        yield f"model({session})"
        events.append("close model")

    async def handle(agent, ctx):
        return agent.model

    async with LocalCluster(app, 1, store=store_url) as cluster:
        for target in (LEDGER_A, LEDGER_B):
            assert (
                await cluster.client.call(target, create_inline_message(handle))
                == "model(session(k))"
            )
    assert events == ["open session", "close model", "close session"]


async def test_missing_resource_fails_the_silo_start(store_url):
    class LedgerWithResource(Ledger):
        def __init__(self, model):
            pass

    with pytest.raises(DefinitionError, match="model"):
        await LocalCluster(create_ledger_app(LedgerWithResource), 1, store=store_url).__aenter__()
