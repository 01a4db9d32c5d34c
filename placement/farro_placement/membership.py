"""The sources of views: etcd for a cluster, or the silo itself when it is standalone.

The keys in etcd:

/farro/CLUSTER/store              the store's identity and epoch
/farro/CLUSTER/silos/INCARNATION  a Member, under that silo's lease
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Protocol

import msgspec

from farro.errors import ConfigurationError
from farro_placement.etcd import Etcd, EtcdUnavailable, LeaseLost, Snapshot
from farro_placement.view import Member, Version, View

LEASE_SECONDS = 3
# A watch on a paused etcd reports no error, so each watch is restarted at this interval.
_WATCH_RESTART_SECONDS = 2.0
_RETRY_DELAY_SECONDS = 0.2

log = logging.getLogger("farro.membership")


class EpochStore(Protocol):
    """What membership needs from the store: its identity, and a counter that outlives etcd."""

    identity: str

    async def get_epoch(self) -> int: ...

    async def increment_epoch(self) -> int: ...


class Membership(Protocol):
    """The service through which a silo joins a cluster and receives its views."""

    async def acquire_lease(self, last_view: View) -> int:
        """Validates the store, and returns a lease. Later views will be newer than `last_view`."""

    async def publish_member(self, member: Member) -> View: ...

    async def watch_views(self, on_view: Callable[[View], None]) -> None:
        """Calls `on_view` with each new view, until cancelled.

        Raises `LeaseLost` if the view's version decreases.
        """

    async def evict(self, member: Member) -> None: ...


class StandaloneMembership:
    """The membership of a single silo that runs without etcd."""

    def __init__(self, store: EpochStore) -> None:
        self._store = store
        self._epoch = self._revision = 0

    async def acquire_lease(self, last_view: View) -> int:
        self._epoch = await self._store.increment_epoch()
        return 0

    async def publish_member(self, member: Member) -> View:
        self._revision += 1
        return View(self._store.identity, (self._epoch, self._revision), (member,))

    async def watch_views(self, on_view: Callable[[View], None]) -> None:
        await asyncio.Future()

    async def evict(self, member: Member) -> None:
        pass


class _StoreRecord(msgspec.Struct):
    """The value of a cluster's `store` key in etcd."""

    identity: str
    epoch: int


class EtcdMembership:
    """Membership in etcd, where each silo keeps its `Member` under a lease."""

    def __init__(self, etcd: Etcd, cluster: str, store: EpochStore) -> None:
        self._etcd = etcd
        self._cluster = cluster
        self._store = store
        self._prefix = f"/farro/{cluster}/"
        self._store_key = f"{self._prefix}store"
        self._latest_version: Version = (0, 0)

    async def acquire_lease(self, last_view: View) -> int:
        minimum_version, allocated_epoch = max(last_view.version, self._latest_version), 0
        while True:
            snapshot = await self._etcd.get_snapshot(self._prefix)
            view = self._decode_view(snapshot)
            if view and view.cluster != self._store.identity:
                raise ConfigurationError(
                    f"the cluster {self._cluster!r} uses another store; give this silo the same "
                    "--store as the others, or start a separate cluster with --cluster NAME"
                )
            # A silo that has allocated an epoch requires no later one. Otherwise silos that join
            # concurrently would keep incrementing the epoch.
            required_epoch = allocated_epoch or await self._store.get_epoch()
            if view and view.version >= max(minimum_version, (required_epoch, 0)):
                return await self._etcd.grant_lease(LEASE_SECONDS)
            # etcd is new, rebuilt or restored, so its revisions don't follow the earlier ones.
            while allocated_epoch <= minimum_version[0]:
                allocated_epoch = await self._store.increment_epoch()
            record = msgspec.json.encode(_StoreRecord(self._store.identity, allocated_epoch))
            await self._etcd.compare_and_swap(
                self._store_key, snapshot.values.get(self._store_key), record
            )

    async def publish_member(self, member: Member) -> View:
        key, value = f"{self._prefix}silos/{member.incarnation}", msgspec.json.encode(member)
        snapshot = await self._etcd.get_snapshot(self._prefix)
        while (stored_value := snapshot.values.get(key)) != value:
            # An unconditional put that timed out could arrive late, and overwrite a newer value.
            await self._etcd.compare_and_swap(key, stored_value, value, member.lease)
            snapshot = await self._etcd.get_snapshot(self._prefix)
        if (view := self._decode_view(snapshot)) is None:
            raise LeaseLost(f"the keys of cluster {self._cluster!r} are missing from etcd")
        return view

    async def watch_views(self, on_view: Callable[[View], None]) -> None:
        is_reachable = True
        while True:
            try:
                latest_version = self._latest_version
                snapshot = await self._etcd.get_snapshot(self._prefix)
                # A backup includes its leases, so a valid lease doesn't rule out a restore.
                if (view := self._decode_view(snapshot)) is None or view.version < latest_version:
                    raise LeaseLost("etcd was rebuilt or restored")
                if not is_reachable:
                    log.info("etcd is back")
                is_reachable = True
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_RESTART_SECONDS):
                        await self._watch_changes(snapshot, on_view)
            except (EtcdUnavailable, ConfigurationError) as error:
                if is_reachable:
                    log.warning("%s; the view stays as it is until etcd is back", error)
                is_reachable = False
                await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def evict(self, member: Member) -> None:
        with suppress(LeaseLost):
            await self._etcd.revoke_lease(member.lease)

    async def _watch_changes(self, start: Snapshot, on_view: Callable[[View], None]) -> None:
        if view := self._decode_view(start):
            on_view(view)
        async with aclosing(self._etcd.watch(self._prefix, start)) as changes:
            async for snapshot in changes:
                if view := self._decode_view(snapshot):
                    on_view(view)

    def _decode_view(self, snapshot: Snapshot) -> View | None:
        if self._store_key not in snapshot.values:
            return None
        store = msgspec.json.decode(snapshot.values[self._store_key], type=_StoreRecord)
        members = tuple(
            msgspec.json.decode(value, type=Member)
            for key, value in sorted(snapshot.values.items())
            if key.startswith(f"{self._prefix}silos/")
        )
        view = View(store.identity, (store.epoch, snapshot.revision), members)
        if view.cluster == self._store.identity:
            self._latest_version = max(self._latest_version, view.version)
        return view
