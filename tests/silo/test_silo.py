import asyncio
import shutil
from contextlib import suppress

import pytest

from farro import App, ConfigurationError, DefinitionError, Unavailable, UnknownAgentType
from farro.agent_type import AgentType
from farro_client import Client
from farro_silo import Silo
from farro_silo.calls.deadlock_detector import DeadlockDetector
from farro_silo.store import open_store
from farro_silo.testing import LocalCluster
from harness.ledgers import (
    Append,
    Ledger,
    Read,
    create_inline_message,
    create_ledger_app,
    send_all,
    start_blocked_turn,
)
from harness.polling import wait_until

LEDGER = "ledger/a"


def create_silo(store, **settings):
    return Silo(create_ledger_app(), **{"listen": "127.0.0.1:0", "store": store, **settings})


async def fence_silo(store_url, silo):
    """Fences `silo`, as another silo does when it suspects a failure."""
    (member,) = [member for member in silo.client.view.members if member.address == silo.address]
    store = await open_store(store_url)
    try:
        await store.fence.fence(member.incarnation, member.incarnation)
    finally:
        await store.close()


def test_constructor_validates_settings_and_exposes_them():
    silo = Silo(App(), max_activations=7)
    assert silo.max_activations == silo.settings.max_activations == 7
    assert not hasattr(silo, "max_activation")
    with pytest.raises(ConfigurationError, match="idle must be a number above 0"):
        Silo(App(), idle=0)
    with pytest.raises(TypeError, match="max_activation"):
        Silo(App(), max_activation=7)


async def test_second_standalone_silo_on_store_is_rejected(store_url):
    async with create_silo(store_url) as first:
        with pytest.raises(ConfigurationError, match=f"{first.address} is using the store"):
            await create_silo(store_url).start()
        assert await first.client.call(LEDGER, Append(0)) == 1


async def test_port_in_use_is_rejected(store_url, tmp_path):
    async with create_silo(store_url) as first:
        with pytest.raises(ConfigurationError, match="--listen"):
            await create_silo(f"sqlite:///{tmp_path}/other.db", listen=first.address).start()


async def test_silo_with_another_store_or_cluster_is_rejected(store_url, etcd, tmp_path):
    async with LocalCluster(create_ledger_app(), 1, store=store_url, etcd=etcd) as cluster:
        with pytest.raises(ConfigurationError, match="uses another store"):
            await cluster.add_silo(store=f"sqlite:///{tmp_path}/other.db")
        with pytest.raises(ConfigurationError, match="is using the store"):
            await create_silo(store_url).start()
        assert await cluster.client.call(LEDGER, Append(0)) == 1
    with pytest.raises(ConfigurationError, match="belongs to the cluster"):
        await create_silo(store_url, etcd=etcd, cluster=tmp_path.name).start()


async def test_silo_on_copy_of_store_is_rejected(etcd, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    async with create_silo(f"sqlite:///{original}/state.db"):
        pass
    shutil.copytree(original, copy)
    store = f"sqlite:///{original}/state.db"
    async with LocalCluster(create_ledger_app(), 1, store=store, etcd=etcd) as cluster:
        with pytest.raises(ConfigurationError, match="another copy"):
            await cluster.add_silo(store=f"sqlite:///{copy}/state.db")
        assert await cluster.client.call(LEDGER, Append(0)) == 1


async def test_cluster_reads_data_of_standalone_silo(store_url, etcd):
    targets = [f"ledger/{key}" for key in range(20)]
    async with create_silo(store_url) as standalone_silo:
        await asyncio.gather(
            *(standalone_silo.client.call(target, Append(target)) for target in targets)
        )
    async with LocalCluster(create_ledger_app(), 2, store=store_url, etcd=etcd) as cluster:
        for target in targets:
            assert await cluster.client.call(target, Read()) == [target]


async def test_client_reconnects_to_standalone_silo_after_crash(store_url):
    first = await create_silo(store_url).start()
    async with Client(first.address) as client:
        gate, blocked_call = await start_blocked_turn(client, LEDGER)
        await first.crash()
        gate.open()
        async with create_silo(store_url, listen=first.address):
            assert await blocked_call == ["blocked"]


@pytest.mark.parametrize("silo_count", [1, 2])
async def test_fenced_silo_cancels_its_turns_and_rejoins(store_url, etcd, silo_count):
    async with LocalCluster(create_ledger_app(), silo_count, store=store_url, etcd=etcd) as cluster:
        client, silo = cluster.client, cluster.silo_of(LEDGER)
        old_incarnation = client.view.get_owner(LEDGER)
        gate, blocked_call = await start_blocked_turn(client, LEDGER)
        await fence_silo(store_url, silo)
        await gate.cancelled.wait()
        gate.open()
        assert await blocked_call == ["blocked"]
        await wait_until(
            lambda: sum("ledger" in member.types for member in client.view.members) == silo_count
        )
        assert old_incarnation not in client.view.by_incarnation
        assert await silo.client.call(LEDGER, Append("after")) == 2


async def test_fenced_silo_cannot_commit(store_url):
    async with create_silo(store_url) as silo:
        attempts = []

        async def fence_first_attempt(agent, ctx):
            attempts.append(len(attempts))
            if attempts == [0]:
                await fence_silo(store_url, silo)
            agent.state.values.append(attempts[-1])

        await silo.client.call(LEDGER, create_inline_message(fence_first_attempt))
        assert await silo.client.call(LEDGER, Read()) == [1]


async def test_call_waits_until_a_silo_hosts_its_type(store_url):
    async with LocalCluster(App(), 1, store=store_url) as cluster:
        hosting_silo = await cluster.add_silo(create_ledger_app())
        assert await cluster.silos[0].client.call(LEDGER, Append(0)) == 1
        await cluster.stop_silo(hosting_silo)
        await wait_until(lambda: len(cluster.client.view.members) == 1)
        with pytest.raises(Unavailable, match="no silo hosts"):
            await cluster.client.call(LEDGER, Append("expired"), timeout=0.1)
        (pending_call,) = send_all(cluster.client, LEDGER, [Append(1)])
        await cluster.add_silo(create_ledger_app())
        assert await pending_call == 2


async def test_type_added_after_start_is_reachable_from_client(store_url):
    async with LocalCluster(App(), 2, store=store_url) as cluster:
        with pytest.raises(UnknownAgentType):
            await cluster.client.call(LEDGER, Append(0))
        await cluster.silos[1].host(AgentType("ledger", Ledger))
        assert await cluster.client.call(LEDGER, Append(0)) == 1
        with pytest.raises(ConfigurationError, match="already hosts"):
            await cluster.silos[1].host(AgentType("ledger", Ledger))
        with pytest.raises(DefinitionError, match="Farro's own"):
            await cluster.silos[1].host(AgentType("farro.registry", Ledger))


async def test_type_added_while_silo_rejoins_is_hosted_and_registered(store_url):
    async with create_silo(store_url) as silo:
        gate, blocked_call = await start_blocked_turn(silo.client, LEDGER)
        await fence_silo(store_url, silo)
        await gate.cancelled.wait()
        await silo.host(AgentType("late", Ledger))
        gate.open()
        await blocked_call
        assert await silo.client.call("late/a", Append(0)) == 1
        assert "late" in [record.name for record in await silo.client.agent_types()]


async def test_local_type_is_reachable_only_from_its_own_silo(store_url):
    async def call_local_type(agent, ctx):
        return await agent.call("scratch/a", Append(0))

    async with LocalCluster(create_ledger_app(), 2, store=store_url) as cluster:
        silo = cluster.silo_of(LEDGER)
        await silo.host(AgentType("scratch", Ledger, local=True))
        assert await silo.client.call("scratch/a", Append(0)) == 1
        assert await cluster.client.call(LEDGER, create_inline_message(call_local_type)) == 2
        with pytest.raises(UnknownAgentType):
            await cluster.client.call("scratch/a", Append(0))


async def test_silo_hosts_types_only_between_start_and_stop(store_url):
    silo = create_silo(store_url)
    with pytest.raises(ConfigurationError, match="not started"):
        await silo.host(AgentType("early", Ledger))
    async with silo:
        stopped = asyncio.create_task(silo.wait_stopped())
    await stopped
    with pytest.raises(ConfigurationError, match="stopped"):
        await silo.host(AgentType("late", Ledger))
    with pytest.raises(ConfigurationError, match="starts once"):
        await silo.start()


async def test_silo_stops_although_background_task_suppresses_cancellation(store_url, monkeypatch):
    async def suppress_first_cancellation(detector):
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.Future()

    monkeypatch.setattr(DeadlockDetector, "run", suppress_first_cancellation)
    async with create_silo(store_url) as silo:
        assert await silo.client.call(LEDGER, Append(0)) == 1


async def test_resource_that_fails_to_close_is_logged(store_url, caplog):
    app = App()

    @app.resource
    def model():
        yield
        raise OSError("it would not close")

    async with Silo(app, listen="127.0.0.1:0", store=store_url):
        pass
    assert "it would not close" in caplog.text


async def test_closing_silos_client_does_not_stop_silo(store_url):
    async with Silo(create_ledger_app(), listen="127.0.0.1:0", store=store_url) as silo:
        async with silo.client:
            pass
        nested = create_inline_message(lambda agent, ctx: agent.call("ledger/b", Append(1)))
        assert await silo.client.call("ledger/a", nested) == 1
