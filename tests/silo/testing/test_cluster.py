import pytest

from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_ledger_app

LEDGER = "ledger/a"


async def test_environment_variables_cannot_select_a_real_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("FARRO_ETCD", "http://127.0.0.1:1")
    monkeypatch.setenv("FARRO_STORE", f"sqlite:///{tmp_path}/real.db")
    monkeypatch.chdir(tmp_path)
    async with LocalCluster(create_ledger_app()) as cluster:
        assert await cluster.client.call(LEDGER, Append(0)) == 1
    assert list(tmp_path.iterdir()) == []


async def test_restart_keeps_state_and_each_silos_settings():
    async with LocalCluster(create_ledger_app(), 1) as cluster:
        await cluster.add_silo(name="special", max_activations=7)
        await cluster.client.call(LEDGER, Append(0))
        await cluster.restart()
        assert (cluster.silos[1].name, cluster.silos[1].max_activations) == ("special", 7)
        assert await cluster.client.call(LEDGER, Append(0)) == 2


@pytest.mark.parametrize("remove_silo", [LocalCluster.stop_silo, LocalCluster.crash_silo])
async def test_client_reconnects_to_silo_that_replaces_the_last(remove_silo):
    async with LocalCluster(create_ledger_app(), 1) as cluster:
        await cluster.client.call(LEDGER, Append(0))
        await remove_silo(cluster, cluster.silos[0])
        await cluster.add_silo()
        assert await cluster.client.call(LEDGER, Append(0), timeout=20) == 2


async def test_agents_spread_over_two_silos(etcd):
    async with LocalCluster(create_ledger_app(), 2, etcd=etcd) as cluster:
        for key in range(100):
            assert await cluster.client.call(f"ledger/{key}", Append(key)) == 1
            assert await cluster.client.call(f"ledger/{key}", Read()) == [key]
        assert all(silo.activations > 25 for silo in cluster.silos)


async def test_add_silo_returns_once_every_view_has_the_new_silo(etcd):
    async with LocalCluster(create_ledger_app(), 2, etcd=etcd) as cluster:
        await cluster.add_silo()
        for client in (cluster.client, *(silo.client for silo in cluster.silos)):
            assert ["ledger" in member.types for member in client.view.members] == [True] * 3
