"""Which server a store connects to: several hosts, failover, poolers and unsafe settings."""

import asyncio
import os
import socket
import subprocess
from contextlib import asynccontextmanager, suppress

import asyncpg
import pytest

from farro.errors import ConfigurationError
from farro_silo.store import StoreUnavailable, open_store
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_ledger_app
from harness.pgbouncer import run_pgbouncer
from harness.polling import wait_until
from harness.postgres import Postgres, Standby


@asynccontextmanager
async def use_store(url):
    store = await open_store(url)
    try:
        yield store
    finally:
        await store.close()


def join_urls(*servers):
    return f"postgresql://farro@{','.join(f'{s.host}:{s.port}' for s in servers)}/postgres"


@pytest.mark.parametrize("old_primary", ["returns_as_standby", "stays_up_read_only"])
async def test_silo_follows_promoted_standby(postgres_program, old_primary):
    with Postgres() as first, Standby(first) as second:
        url = join_urls(first, second)
        async with LocalCluster(create_ledger_app(), 1, store=url) as cluster:
            call = cluster.client.call
            await call("ledger/a", Append(1))
            await second.wait_for_replay()
            if old_primary == "returns_as_standby":
                await asyncio.to_thread(first.stop)
                await asyncio.to_thread(first.start_as_standby, second)
            else:
                await first.set_parameter("default_transaction_read_only", "on")
            pending_call = asyncio.create_task(call("ledger/a", Append(2), timeout=40))
            await second.promote()
            assert await pending_call == 2
            sql = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"
            await wait_until(lambda: second.run_sql(sql))
            assert await first.run_sql(sql) == []
            await cluster.restart()
            assert await call("ledger/a", Read()) == [1, 2]


@pytest.mark.parametrize("form", ["authority", "parameters"])
async def test_silent_first_host_does_not_hide_the_second(postgres, postgres_url, form):
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        silent_port, name = silent_socket.getsockname()[1], postgres_url.rpartition("/")[2]
        url = {
            "authority": f"farro@127.0.0.1:{silent_port},127.0.0.1:{postgres.port}/{name}?",
            "parameters": f"/{name}?user=farro&host=127.0.0.1,127.0.0.1"
            f"&port={silent_port},{postgres.port}&",
        }[form]
        async with use_store(f"postgresql://{url}connect_timeout=600") as store:
            assert await store.increment_epoch() == await store.get_epoch()


async def test_silently_lost_liveness_lock_is_acquired_again(postgres, postgres_url):
    lost_clients, server_writers, handlers = set(), {}, []

    async def forward(reader, writer, client):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if client not in lost_clients:
                    writer.write(data)

    async def serve(from_client, to_client):
        handlers.append(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", postgres.port)
        server_writers[to_client] = to_server
        responses = asyncio.create_task(forward(from_server, to_client, to_client))
        await forward(from_client, to_server, to_client)
        to_server.close()
        await responses
        to_client.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        url = postgres_url.replace(f":{postgres.port}/", f":{proxy.sockets[0].getsockname()[1]}/")
        async with use_store(url) as holder, use_store(postgres_url) as observer:

            async def is_lock_free():
                return not await observer.fence.is_alive("one")

            async def renew_lock():
                with suppress(StoreUnavailable):
                    await holder.fence.acquire_liveness_lock("one")
                return await observer.fence.is_alive("one")

            assert await renew_lock()
            for client, to_server in server_writers.items():
                lost_clients.add(client)
                to_server.close()
            await wait_until(is_lock_free)
            await wait_until(renew_lock)
        await asyncio.gather(*handlers)


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "statement"},
    ],
    ids=str,
)
async def test_pooler_without_sessions_is_refused_and_left_unchanged(
    postgres, postgres_url, pgbouncer_program, settings
):
    with run_pgbouncer(postgres, default_pool_size=2, **settings) as port:
        url = postgres_url.replace(f":{postgres.port}/", f":{port}/")
        clients = [await asyncpg.connect(url, statement_cache_size=0) for _ in range(2)]
        sql = """SELECT current_setting('search_path'), count(*), pg_sleep(0.1)
            FROM pg_prepared_statements"""
        rows_before = await asyncio.gather(*(client.fetch(sql) for client in clients))
        with pytest.raises(ConfigurationError, match="pool_mode=session"):
            await open_store(url)
        assert await asyncio.gather(*(client.fetch(sql) for client in clients)) == rows_before
        for client in clients:
            await client.close()


async def test_silo_runs_through_pooler_in_session_mode(postgres, postgres_url, pgbouncer_program):
    with run_pgbouncer(postgres, pool_mode="session") as port:
        url = postgres_url.replace(f":{postgres.port}/", f":{port}/")
        async with LocalCluster(create_ledger_app(), 1, store=url) as cluster:
            for count in (1, 2):
                calls = (cluster.client.call(f"ledger/{key}", Append(0)) for key in range(40))
                assert await asyncio.gather(*calls) == [count] * 40
                await cluster.restart()


async def test_url_may_have_libpq_options(postgres_url):
    options = (
        "connect_timeout=10&channel_binding=prefer&keepalives=1&keepalives_idle=30"
        "&gssencmode=disable&options=-c%20work_mem%3D7MB"
    )
    async with use_store(f"{postgres_url}?{options}") as store:
        assert (await store.database.fetch("SHOW work_mem"))[0][0] == "7MB"


async def test_required_channel_binding_verifies_the_certificate(postgres_program, monkeypatch):
    with Postgres() as server:
        certificate, key = (server.directory / "data" / f"server.{end}" for end in ("crt", "key"))
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a"
        options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run([*command.split(), *options], check=True, capture_output=True)
        os.chown(key, key.parent.stat().st_uid, -1)
        await server.set_parameter("ssl", "on")
        url = f"{server.get_url()}?sslmode=require&channel_binding=require"
        with pytest.raises(ConfigurationError, match="certificate"):
            await open_store(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        await (await open_store(url)).close()


async def test_server_without_fsync_is_refused(postgres_program):
    with (
        Postgres(settings={"fsync": "off"}) as server,
        pytest.raises(ConfigurationError, match="fsync=off"),
    ):
        await open_store(server.get_url())


async def test_latin1_database_is_refused(postgres):
    await postgres.run_sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(ConfigurationError, match="LATIN1"):
        await open_store(postgres.get_url("latin"))
