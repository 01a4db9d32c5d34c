"""Keeps an incarnation's `Member` in etcd, and applies the views that come from etcd.

An outage of etcd can remove the keys of healthy silos. So a silo whose fence row is unfenced takes
a new lease and publishes itself again, and it defers any view that lacks a member until that
member has had time to do the same. Skipping a view is safe under the handoff rules, and only the
fence lets one silo take agents from another that has not released them.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from farro.errors import FarroError
from farro_client.routing.cluster_clock import read_clock
from farro_client.routing.router import Router
from farro_placement import Member, Version, View
from farro_placement.etcd import EtcdUnavailable, LeaseLost
from farro_placement.membership import Membership
from farro_silo.cluster.etcd_lease import RECOVERY_SECONDS, EtcdLease
from farro_silo.fence_lease import FenceLease
from farro_silo.store.fence import Fence, Fenced

_RETRY_INTERVAL_SECONDS = 0.2

log = logging.getLogger("farro.cluster")


class MemberPublisher:
    """The link between one incarnation and its cluster's `Membership`."""

    def __init__(
        self,
        member: Member,
        membership: Membership,
        router: Router,
        fence: Fence,
        fence_lease: FenceLease,
        etcd_lease: EtcdLease,
    ) -> None:
        self.member = member
        self._membership = membership
        self._router = router
        self._fence = fence
        self._fence_lease = fence_lease
        self._etcd_lease = etcd_lease
        self._published_member: Member | None = None
        self._published_version: Version = (0, 0)
        self._publish_lock = asyncio.Lock()
        self._latest_view = View()
        self._absent_since: dict[str, float] = {}
        """When each member of the applied view was first found missing from etcd."""
        self._is_running = False

    def update_member(self, **changes: Any) -> None:
        """Changes fields of `member`. `publish_member` or `run` then publishes them."""
        self.member = replace(self.member, **changes)

    async def acquire_lease(self) -> None:
        self._etcd_lease.assign(await self._membership.acquire_lease(self._router.view))
        self.update_member(lease=self._etcd_lease.id)

    async def publish_member(self, *, force: bool = False) -> None:
        """Publishes `member` if it has changed or `force` is set, and receives the new view."""
        async with self._publish_lock:
            if (member := self.member) == self._published_member and not force:
                return
            try:
                view = await self._membership.publish_member(member)
            except LeaseLost:
                self._etcd_lease.record_loss(member.lease)
                raise
            self._published_member, self._published_version = member, view.version
            if self._is_running:
                self._receive_view(view)
            else:
                self._router.apply_view(view, from_any_cluster=True)

    async def wait_for_live_silos(self) -> None:
        """Waits up to `RECOVERY_SECONDS` until the view has every live silo with a fence row.

        A silo that joined just after an outage of etcd would otherwise fence all the others.
        """
        deadline = asyncio.get_running_loop().time() + RECOVERY_SECONDS
        for registration in await self._fence.list_registrations():
            while (
                registration.incarnation not in self._router.view.by_incarnation
                and asyncio.get_running_loop().time() < deadline
                and await self._fence.is_alive(registration.incarnation)
                and await self._fence.get_last_batch(registration.incarnation) is not None
            ):
                await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
                await self.publish_member(force=True)

    async def run(self) -> None:
        """Runs until cancelled. Requires the fence row, and raises `Fenced` if that is fenced."""
        self._is_running = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_views())
            tasks.create_task(self._publish_periodically())

    async def _watch_views(self) -> None:
        while True:
            lease_id = self._etcd_lease.id
            with suppress(LeaseLost):
                await self._membership.watch_views(self._receive_view)
            self._etcd_lease.record_loss(lease_id)
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def _publish_periodically(self) -> None:
        logged_error = ""
        while True:
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
            try:
                if self._etcd_lease.is_lost and self._fence_lease.is_valid():
                    await self._replace_lease()
                await self.publish_member()
            except EtcdUnavailable, LeaseLost:
                pass
            except FarroError as error:
                if str(error) != logged_error:
                    logged_error = str(error)
                    log.warning("can't publish this silo in etcd yet: %s", error)
            self._apply_latest_view()

    async def _replace_lease(self) -> None:
        if await self._fence.get_last_batch(self.member.incarnation) is None:
            raise Fenced
        await self.acquire_lease()
        log.warning("this silo's etcd lease was lost; continuing under a new lease")

    def _receive_view(self, view: View) -> None:
        if view.cluster != self._router.view.cluster or view.version < self._latest_view.version:
            return
        if view.version[0] > max(self._latest_view.version, self._router.view.version)[0]:
            self._etcd_lease.record_outage()
        self._latest_view = view
        stored_member = view.by_incarnation.get(self.member.incarnation)
        if view.version > self._published_version and stored_member != self._published_member:
            self._published_member = None  # The key has expired, or etcd was restored.
        self._apply_latest_view()

    def _apply_latest_view(self) -> None:
        view, current_view = self._latest_view, self._router.view
        is_newer = view.version > current_view.version
        self._absent_since = {
            incarnation: self._absent_since.get(incarnation) or read_clock()
            for incarnation in current_view.by_incarnation
            if is_newer and incarnation not in view.by_incarnation
        }
        # Any other key in etcd can cause a view that only has a newer revision.
        has_changed = (
            view.members != current_view.members or view.version[0] != current_view.version[0]
        )
        is_deferred = self.member.incarnation in self._absent_since or not all(
            map(self._etcd_lease.can_trust_absence, self._absent_since.values())
        )
        if is_newer and has_changed and not is_deferred:
            self._router.apply_view(view)
