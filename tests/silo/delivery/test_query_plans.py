"""The queries for stored messages use indexes."""

import re
import sqlite3
from contextlib import closing

from farro import App
from farro.system_messages import MESSAGE_REGISTRY, ExpireMessages
from farro_silo.store import open_store, schema
from farro_silo.store.sqlite import Sqlite
from harness.log_agents import Entry, Log, Relay
from harness.polling import wait_until

# These tables have a few rows, whatever the size of the store.
SMALL_TABLES = {"meta", "counters", "fences"}


class SelfDeletingLog(Log):
    async def on_activate(self):
        await self.remind("alarm", Entry(0), after=0)

    async def on_deactivate(self):
        await self.delete()


async def test_sqlite_scans_no_table_to_deliver_or_sweep(
    start_cluster, shared_state, tmp_path, monkeypatch
):
    path, statements, connect = tmp_path / "plans.db", [], Sqlite._connect

    def connect_with_tracing(*arguments):
        connection = connect(*arguments)
        connection.set_trace_callback(lambda sql: statements.append(sql.replace("Inf", "1e999")))
        return connection

    monkeypatch.setattr(Sqlite, "_connect", connect_with_tracing)
    app, shared_state.has_outage = App(), True
    app.agent("log", topics=["news"])(SelfDeletingLog)
    cluster = await start_cluster(app, store=f"sqlite:///{path}")
    client = cluster.client
    await client.publish("retained/x", Entry(1))
    await client.subscribe("retained", "log", last=1)
    await client.call("log/x", Relay("news/y", [2, 3], publish=True, key="k"))
    await client.tell("log/x", Entry(4, fails_in_outage=True))
    await wait_until(client.dead_letters)
    for _ in range(2):
        await client.call(MESSAGE_REGISTRY, ExpireMessages())
    await cluster.stop_silo(cluster.silos[0])
    store = await open_store(f"sqlite:///{path}")
    await store.retention.delete_expired()
    await store.close()

    # The totals for the limits take a scan, which a sweep repeats only after new rows.
    totals = [sql for sql in statements if "sum(size)" in sql]
    assert sum("FROM dead_letters" in sql for sql in totals) == 1
    queries = {sql for sql in statements if sql.startswith(("WITH", "SELECT", "UPDATE", "DELETE"))}
    queries.difference_update(totals)
    assert any("FROM messages" in sql for sql in queries)
    with closing(sqlite3.connect(path)) as connection:
        for sql in queries:
            large_tables = set(schema.TABLES) - SMALL_TABLES
            aliases = re.findall(rf"\b(?:{'|'.join(large_tables)}) (\w)\b", sql)
            plan = "\n".join(row[3] for row in connection.execute(f"EXPLAIN QUERY PLAN {sql}"))
            scanned_tables = re.findall(r"SCAN (?:TABLE )?(\w+)", plan)
            assert large_tables.union(aliases).isdisjoint(scanned_tables), f"{sql}\n{plan}"
