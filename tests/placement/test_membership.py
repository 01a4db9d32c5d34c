import asyncio
import secrets
import shutil
import signal
from contextlib import AsyncExitStack, suppress

import pytest

from farro.errors import ConfigurationError
from farro_placement import Member, View
from farro_placement.etcd import Etcd, EtcdConfig, EtcdUnavailable
from farro_placement.membership import EtcdMembership
from farro_silo.testing import LocalCluster, LocalEtcd
from harness.etcd import EtcdCluster
from harness.ledgers import Append, Read, create_ledger_app
from harness.polling import wait_until

LEDGERS = [f"ledger/{index}" for index in range(20)]


class FakeEpochStore:
    def __init__(self, identity="store"):
        self.identity, self.epoch = identity, 0

    async def get_epoch(self):
        return self.epoch

    async def increment_epoch(self):
        self.epoch += 1
        return self.epoch


@pytest.fixture
async def client(etcd):
    async with Etcd(EtcdConfig((etcd,))) as client:
        yield client


@pytest.fixture
def cluster_name():
    return secrets.token_hex(4)


async def append_to_all(cluster, value):
    await asyncio.gather(*(cluster.client.call(address, Append(value)) for address in LEDGERS))


async def assert_all_ledgers_equal(cluster, values):
    assert [await cluster.client.call(address, Read()) for address in LEDGERS] == [values] * len(
        LEDGERS
    )


def get_agreed_view(cluster):
    """Returns the view if all silos have the same members and all host ledgers, or else None."""
    view, *others = (silo.client.view for silo in cluster.silos)
    serving_count = sum("ledger" in member.types for member in view.members)
    views_match = all(other.members == view.members for other in others)
    return (
        view if views_match and serving_count == len(view.members) == len(cluster.silos) else None
    )


async def wait_until_rejoined(cluster, old_incarnations):
    return await wait_until(
        lambda: (
            (view := get_agreed_view(cluster))
            and not old_incarnations & view.by_incarnation.keys()
            and view
        ),
        60,
    )


async def test_a_cluster_rejects_a_silo_with_another_store(client, cluster_name):
    await EtcdMembership(client, cluster_name, FakeEpochStore()).acquire_lease(View())
    with pytest.raises(ConfigurationError, match="uses another store"):
        await EtcdMembership(client, cluster_name, FakeEpochStore("other")).acquire_lease(View())


async def test_silos_that_join_concurrently_each_allocate_at_most_one_epoch(client, cluster_name):
    epoch_store = FakeEpochStore()
    await asyncio.gather(
        *(
            EtcdMembership(client, cluster_name, epoch_store).acquire_lease(View())
            for _ in range(16)
        )
    )
    assert epoch_store.epoch <= 16
    view = await EtcdMembership(client, cluster_name, epoch_store).publish_member(
        Member("a", "a", "a:1")
    )
    assert view.version[0] == epoch_store.epoch


async def test_a_delayed_member_update_cannot_overwrite_a_newer_update(
    client, cluster_name, monkeypatch
):
    membership, send_request, sent_requests = (
        EtcdMembership(client, cluster_name, FakeEpochStore()),
        client._send_request,
        [],
    )
    await membership.acquire_lease(View())

    async def record_request(*arguments):
        sent_requests.append(arguments)
        return await send_request(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(client, "_send_request", record_request)
        await membership.publish_member(Member("a", "a", "a:1"))
    await membership.publish_member(updated_member := Member("a", "a", "a:1", {"ledger": None}))
    for arguments in sent_requests:
        await send_request(*arguments)
    view = await membership.publish_member(Member("b", "b", "b:1"))
    assert view.by_incarnation["a"] == updated_member


async def test_a_silo_whose_lease_is_revoked_rejoins(client, etcd):
    async with LocalCluster(create_ledger_app(), 2, etcd=etcd) as cluster:
        await append_to_all(cluster, 1)
        evicted = get_agreed_view(cluster).members[0]
        await client.revoke_lease(evicted.lease)
        await append_to_all(cluster, 2)
        await wait_until_rejoined(cluster, {evicted.incarnation})
        await assert_all_ledgers_equal(cluster, [1, 2])


async def test_calls_continue_without_etcd_and_silos_republish_in_an_empty_etcd(dedicated_etcd):
    async with LocalCluster(create_ledger_app(), 3, etcd=dedicated_etcd.url) as cluster:
        before = get_agreed_view(cluster)
        dedicated_etcd.kill()
        await append_to_all(cluster, 1)
        await asyncio.to_thread(dedicated_etcd.start, empty=True)
        await append_to_all(cluster, 2)
        after = await wait_until(
            lambda: (
                (view := get_agreed_view(cluster)) and view.version[0] > before.version[0] and view
            )
        )
        assert after.by_incarnation.keys() == before.by_incarnation.keys()
        await append_to_all(cluster, 3)
        await assert_all_ledgers_equal(cluster, [1, 2, 3])


async def test_silos_republish_in_an_etcd_restored_with_their_leases(etcd_program, tmp_path):
    data_directory, backup_directory = tmp_path / "data", tmp_path / "backup"
    with LocalEtcd("--data-dir", str(data_directory)) as server:
        async with LocalCluster(create_ledger_app(), 2, etcd=server.url) as cluster:
            server.process.send_signal(signal.SIGSTOP)
            shutil.copytree(data_directory, backup_directory)
            server.process.send_signal(signal.SIGCONT)
            await cluster.add_silo()
            before = await wait_until(lambda: get_agreed_view(cluster))
            await cluster.stop_silo(cluster.silos[-1])
            await wait_until(lambda: get_agreed_view(cluster))
            server.kill()
            shutil.rmtree(data_directory)
            backup_directory.rename(data_directory)
            await asyncio.to_thread(server.start)
            await wait_until(
                lambda: (view := get_agreed_view(cluster)) and view.version[0] > before.version[0]
            )
            await cluster.add_silo()
            await append_to_all(cluster, 1)
            await assert_all_ledgers_equal(cluster, [1])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
async def test_a_view_watcher_fails_over_when_the_etcd_leader_fails(etcd_program, fault):
    async with AsyncExitStack() as stack:
        etcd_cluster = await stack.enter_async_context(EtcdCluster())
        leader, epoch_store, views = await etcd_cluster.find_leader(), FakeEpochStore(), []
        urls = (
            leader.url,
            *(member.url for member in etcd_cluster.members if member is not leader),
        )
        watcher, joiner = [
            EtcdMembership(
                await stack.enter_async_context(Etcd(EtcdConfig(urls))), "c", epoch_store
            )
            for _ in range(2)
        ]

        async def try_acquire_lease():
            with suppress(EtcdUnavailable):
                return await watcher.acquire_lease(View())

        async def try_publish_member():
            with suppress(EtcdUnavailable):
                return await joiner.publish_member(Member("a", "a", "a:1"))

        await wait_until(try_acquire_lease)
        stack.callback(asyncio.create_task(watcher.watch_views(views.append)).cancel)
        await wait_until(lambda: views)
        leader.process.send_signal(fault)
        await wait_until(try_publish_member, 60)
        await wait_until(lambda: "a" in views[-1].by_incarnation, 60)
