import asyncio
from contextlib import suppress

import pytest

from farro.errors import Overloaded
from farro_silo.store import Conflict, StoreUnavailable, open_store
from farro_silo.store.statements import SAVE_MESSAGES
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_ledger_app
from harness.polling import wait_until
from harness.postgres import Postgres

MARKER = "lose the reply"


class AppendLoad:
    """Appends 0, 1, 2... to each of eight ledgers, by call or by tell."""

    def __init__(self, client):
        self._client, self._is_running = client, True
        self._sent_counts = {
            f"ledger/{method}{index}": 0 for method in ("call", "tell") for index in range(4)
        }
        self._senders = asyncio.gather(*map(self._send_values, self._sent_counts))

    async def wait_for_progress(self):
        initial_counts = dict(self._sent_counts)
        await wait_until(
            lambda: all(
                self._sent_counts[ledger] > initial_counts[ledger] + 10 for ledger in initial_counts
            ),
            60,
        )

    async def stop_and_verify(self):
        self._is_running = False
        await self._senders

        async def is_backlog_empty():
            return not (await self._client.backlog()).waiting

        await wait_until(is_backlog_empty, 60)
        for ledger, count in self._sent_counts.items():
            assert await self._client.call(ledger, Read()) == list(range(count))

    async def _send_values(self, ledger):
        send = self._client.call if "call" in ledger else self._client.tell
        while self._is_running:
            await send(ledger, Append(self._sent_counts[ledger]))
            self._sent_counts[ledger] += 1


class LossyProxy:
    """A proxy to PostgreSQL that drops the response to a commit containing `MARKER`."""

    def __init__(self, port):
        self.responses_to_drop = 0
        self._port = port

    async def serve(self, from_silo, to_silo):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        is_dropping = False

        async def forward_requests():
            nonlocal is_dropping
            with suppress(ConnectionError):
                while data := await from_silo.read(65536):
                    if self.responses_to_drop and MARKER.encode() in data:
                        self.responses_to_drop, is_dropping = self.responses_to_drop - 1, True
                    to_server.write(data)
            to_server.close()

        forward_task = asyncio.create_task(forward_requests())
        with suppress(ConnectionError):
            while (data := await from_server.read(65536)) and not is_dropping:
                to_silo.write(data)
        to_silo.close()
        await forward_task


async def test_no_write_is_lost_or_repeated_across_postgres_restart_and_crash(
    postgres_program, etcd, caplog
):
    caplog.set_level("INFO")
    # Unless Farro overrides these settings, the server loses its last commits in a crash.
    non_durable_settings = {"synchronous_commit": "off", "wal_writer_delay": "10s"}
    with Postgres(settings=non_durable_settings) as postgres:
        url = postgres.get_url().replace("farro@", "farro:SESAME@")
        async with LocalCluster(create_ledger_app(), 2, store=url, etcd=etcd) as cluster:
            load = AppendLoad(cluster.client)
            for crash in (False, True):
                await load.wait_for_progress()
                caplog.clear()
                await asyncio.to_thread(postgres.stop, crash)
                await wait_until(lambda: "the store is unreachable" in caplog.text)
                await asyncio.to_thread(postgres.start)
                await load.wait_for_progress()
                assert "SESAME" not in caplog.text
            await load.stop_and_verify()


@pytest.mark.parametrize("method", ["call", "tell"])
async def test_commit_whose_response_is_lost_applies_once(postgres, postgres_url, method):
    proxy = LossyProxy(postgres.port)
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server:
        url = postgres_url.replace(f":{postgres.port}/", f":{server.sockets[0].getsockname()[1]}/")
        async with LocalCluster(create_ledger_app(), 1, store=url) as cluster:
            send = getattr(cluster.client, method)
            proxy.responses_to_drop = 1
            await send("ledger/a", Append(MARKER))
            await send("ledger/a", Append("next"))

            async def has_last_value():
                return "next" in await cluster.client.call("ledger/a", Read())

            await wait_until(has_last_value)
            assert proxy.responses_to_drop == 0
            await cluster.restart()
            assert await cluster.client.call("ledger/a", Read()) == [MARKER, "next"]


async def test_delayed_commit_cannot_apply_after_its_retry_was_rejected(store_url, monkeypatch):
    store = await open_store(store_url)
    transact, delayed = type(store.database).transact, []

    async def delay_first_commit(database, statements):
        if SAVE_MESSAGES in dict(statements) and not delayed:
            delayed.append(statements)
            raise StoreUnavailable("timed out")
        await transact(database, statements)

    async with LocalCluster(create_ledger_app(), 1, store=store_url, inbox_messages=1) as cluster:
        await cluster.client.tell("absent/a", Append(1))
        monkeypatch.setattr(type(store.database), "transact", delay_first_commit)
        with pytest.raises(Overloaded):
            await cluster.client.tell("absent/a", Append(2))
        await store.database.execute("DELETE FROM inboxes")
        with pytest.raises(Conflict):
            await transact(store.database, delayed[0])
        assert await cluster.client.call("ledger/a", Append(3)) == 1
    await store.close()
