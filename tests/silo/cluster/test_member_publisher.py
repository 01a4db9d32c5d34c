import asyncio
import signal

import pytest

from farro_placement.etcd import Etcd, EtcdConfig
from farro_placement.membership import LEASE_SECONDS
from farro_silo.testing import LocalCluster
from harness.ledgers import create_ledger_app, iterate_ledgers_on, start_blocked_turn
from harness.polling import wait_until


async def start_turn_on_each_silo(cluster):
    return [
        await start_blocked_turn(cluster.client, next(iterate_ledgers_on(cluster, silo)))
        for silo in cluster.silos
    ]


async def assert_turns_finish_without_restart(turns):
    for gate, call in turns:
        gate.open()
        assert await call == ["blocked"]
        assert gate.arrival_count == 1


async def wait_for_new_leases(cluster, old_view):
    """Waits until every silo sees every member of `old_view` under another lease."""

    def has_new_lease(silo, old_member):
        member = silo.router.view.by_incarnation.get(old_member.incarnation)
        return member is not None and member.lease != old_member.lease

    await wait_until(
        lambda: all(
            has_new_lease(silo, member) for silo in cluster.silos for member in old_view.members
        )
    )


async def freeze_etcd(server):
    server.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(LEASE_SECONDS + 1)
    server.process.send_signal(signal.SIGCONT)


async def rebuild_etcd(server):
    server.kill()
    await asyncio.to_thread(server.start, empty=True)


@pytest.mark.parametrize("cause_outage", [freeze_etcd, rebuild_etcd])
async def test_etcd_outage_restarts_no_turn_although_a_silo_joins_right_after_it(
    dedicated_etcd, cause_outage
):
    async with LocalCluster(create_ledger_app(), 2, etcd=dedicated_etcd.url) as cluster:
        view, turns = cluster.client.view, await start_turn_on_each_silo(cluster)
        await cause_outage(dedicated_etcd)
        await cluster.add_silo()
        assert view.by_incarnation.keys() < cluster.client.view.by_incarnation.keys()
        await assert_turns_finish_without_restart(turns)


async def test_silo_that_crashed_during_etcd_outage_is_replaced(dedicated_etcd, monkeypatch):
    monkeypatch.setattr("farro_silo.cluster.etcd_lease.RECOVERY_SECONDS", 0.5)
    async with LocalCluster(create_ledger_app(), 2, etcd=dedicated_etcd.url) as cluster:
        survivor, victim = cluster.silos
        gate, call = await start_blocked_turn(
            cluster.client, next(iterate_ledgers_on(cluster, victim))
        )
        dedicated_etcd.kill()
        await cluster.crash_silo(victim)
        gate.open()
        await asyncio.to_thread(dedicated_etcd.start, empty=True)
        assert await call == ["blocked"]
        assert [member.address for member in survivor.router.view.members] == [survivor.address]


async def test_unfenced_silo_replaces_a_revoked_lease(etcd):
    async with (
        LocalCluster(create_ledger_app(), 1, etcd=etcd) as cluster,
        Etcd(EtcdConfig((etcd,))) as client,
    ):
        view, turns = cluster.client.view, await start_turn_on_each_silo(cluster)
        await client.revoke_lease(view.members[0].lease)
        await wait_for_new_leases(cluster, view)
        await assert_turns_finish_without_restart(turns)
