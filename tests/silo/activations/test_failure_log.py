"""The log records of calls whose handlers raise."""

from time import monotonic

import pytest

from farro import AgentError
from farro_silo.activations import failure_log
from farro_silo.testing import LocalCluster
from harness.ledgers import create_inline_message, create_ledger_app


async def test_failures_are_logged_once_per_interval_and_exception_class(caplog, monkeypatch):
    now = monotonic()
    monkeypatch.setattr(failure_log, "monotonic", lambda: now)

    async def call_and_fail(key, error_class):
        async def raise_error(agent, ctx):
            raise error_class("the cause")

        with pytest.raises(AgentError):
            await cluster.client.call(f"ledger/{key}", create_inline_message(raise_error))

    async with LocalCluster(create_ledger_app(), 1) as cluster:
        for key in "abc":
            await call_and_fail(key, ValueError)
        await call_and_fail("d", KeyError)
        now += failure_log.LOG_INTERVAL_SECONDS + 1
        await call_and_fail("e", ValueError)
    assert [record.getMessage() for record in caplog.records if record.name == "farro.turns"] == [
        "Ledger.run of ledger/a raised ValueError",
        "Ledger.run of ledger/d raised KeyError",
        "Ledger.run of ledger/e raised ValueError (2 more since the previous record)",
    ]
    assert "ValueError: the cause" in caplog.text
