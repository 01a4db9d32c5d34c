import ssl
import time
from unittest.mock import AsyncMock

import asyncpg
import pytest

from farro.errors import ConfigurationError
from farro.system_messages import MESSAGE_REGISTRY, ExpireMessages
from farro_silo.store import StoreUnavailable, open_store
from farro_silo.store.messages import Messages
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_inline_message, create_ledger_app
from harness.polling import wait_until

ROW_COUNT = 10_000
FUTURE_TIME = str(2 * int(time.time()))
# Other agents' rows, which the workload has no reason to read.
FILLER_VALUES = {
    "states": "('zz/' || n)::bytea, 1, '{{}}'",
    "sequenced_results": "{future_time}, n::text, 1, 1, ''",
    "keyed_results": "n::text, 0, 2, '', NULL, nullif(n % 2 * n, 0)::text::bytea, {future_time}",
    "sender_sequences": "n::text, 'zz', 1, {future_time}",
    "step_logs": "n, n::text, CASE WHEN n % 2 = 0 THEN n::text::bytea END, {future_time}, ''",
    "messages": """n, ('zz/' || n)::bytea, n::text, '', {future_time}, 0,
        CASE WHEN n % 3 > 0 THEN ''::bytea END, CASE WHEN n % 2 = 0 THEN 'alarm'::bytea END,
        CASE WHEN n % 2 = 0 THEN {future_time} END""",
    "events": "n, n::text, 'zz', '', {future_time}, 0, '', repeat('zz', n % 2), {future_time}",
    "dead_letters": "n, ('zz/' || n)::bytea, n::text, '', 0, 0, '', '', 0",
}


async def run_workload(client, store, key):
    async def call_and_set_reminders(agent, ctx):
        for _ in range(2):
            await agent.call("ledger/other", Append("nested"))
        await agent.remind("alarm", Append("tick"), after=0)
        await agent.remind("never", Append("never"), after=1000)

    async def delete(agent, ctx):
        await agent.delete()

    async def has_all_values():
        return len(await client.call(f"ledger/{key}", Read())) == 3

    await client.call(
        f"ledger/{key}", create_inline_message(call_and_set_reminders), idempotency_key="k"
    )
    await client.publish(f"retained.{key}/{key}", Append("event"))
    await client.subscribe(f"retained.{key}", "ledger")
    for _ in range(2):
        await client.tell(f"ledger/{key}", Append("tell"), idempotency_key="k")
    await wait_until(has_all_values)
    await client.call(f"ledger/{key}", create_inline_message(delete))
    await client.call(MESSAGE_REGISTRY, ExpireMessages())
    await store.retention.delete_expired()


@pytest.mark.parametrize("analyzed_when", ["never", "empty", "full"])
async def test_queries_read_few_rows_after_tables_grow(
    postgres, postgres_url, analyzed_when, monkeypatch
):
    # The totals for the retention limits take a scan after new rows. test_query_plans.py checks
    # that a sweep doesn't repeat it.
    monkeypatch.setattr(Messages, "_list_excess_ids", AsyncMock(return_value=[]))
    store = await open_store(postgres_url)
    if analyzed_when == "empty":
        await postgres.run_sql("VACUUM ANALYZE", postgres_url)
    async with LocalCluster(create_ledger_app(), 1, store=postgres_url) as cluster:
        # PostgreSQL caches a generic plan after five executions.
        for index in range(7):
            await run_workload(cluster.client, store, f"early{index}")
        for table, values in FILLER_VALUES.items():
            await store.database.execute(
                f"""INSERT INTO {table} SELECT {values.replace("{future_time}", FUTURE_TIME)}
                FROM generate_series({ROW_COUNT}, {2 * ROW_COUNT}) n"""
            )
        if analyzed_when == "full":
            await postgres.run_sql("ANALYZE", postgres_url)
        await run_workload(cluster.client, store, "late")
    await store.close()

    async def are_stats_flushed():
        """A server process flushes its statistics when it exits."""
        sql = "SELECT FROM pg_stat_activity WHERE datname = current_database()"
        return not await postgres.run_sql(f"{sql} AND application_name = 'farro'", postgres_url)

    await wait_until(are_stats_flushed)
    rows = await postgres.run_sql(
        """SELECT relname, seq_tup_read + (
            SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid
        ) FROM pg_stat_user_tables t""",
        postgres_url,
    )
    rows_read = {table: count for table, count in rows if table in FILLER_VALUES}
    assert rows_read["messages"] > 0
    assert {table: count for table, count in rows_read.items() if count > ROW_COUNT / 4} == {}


async def test_certificate_error_is_an_outage_and_not_a_malformed_url(postgres_url, monkeypatch):
    async def reject_certificate(*arguments, **options):
        raise ssl.SSLCertVerificationError("certificate has expired")

    store = await open_store(postgres_url)
    await store.database._idle_connections.pop().close()
    monkeypatch.setattr(asyncpg, "connect", reject_certificate)
    with pytest.raises(StoreUnavailable, match="expired"):
        await store.get_epoch()
    with pytest.raises(ConfigurationError, match="expired"):
        await open_store(postgres_url)
    await store.close()
