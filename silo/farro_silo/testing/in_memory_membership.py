"""A replacement for etcd, for silos that run in one process."""

import asyncio
from collections.abc import Callable

from farro_placement import Member, View
from farro_placement.etcd import LeaseLost
from farro_placement.membership import EpochStore, Membership


class InMemoryMembership:
    """A `Membership` that all the silos of a `LocalCluster` share.

    Its leases never expire. A crashed silo is evicted by the first silo that fails to reach it.
    """

    def __init__(self) -> None:
        self._store_identity = ""
        self._members: dict[str, Member] = {}
        self._evicted_incarnations: set[str] = set()
        self._watchers: list[Callable[[View], None]] = []
        self._view = View()

    def bind_store(self, store: EpochStore) -> Membership:
        """The `membership_factory` of each silo. Views carry the identity of `store`."""
        self._store_identity = store.identity
        return self

    async def acquire_lease(self, last_view: View) -> int:
        return 1

    async def publish_member(self, member: Member) -> View:
        if member.incarnation in self._evicted_incarnations:
            raise LeaseLost(f"incarnation {member.incarnation} was evicted")
        self._members[member.incarnation] = member
        return self._publish_view()

    async def watch_views(self, on_view: Callable[[View], None]) -> None:
        on_view(self._view)
        self._watchers.append(on_view)
        try:
            await asyncio.Future()
        finally:
            self._watchers.remove(on_view)

    async def evict(self, member: Member) -> None:
        self._evicted_incarnations.add(member.incarnation)
        if self._members.pop(member.incarnation, None):
            self._publish_view()

    def _publish_view(self) -> View:
        version = (1, self._view.version[1] + 1)
        self._view = View(self._store_identity, version, tuple(self._members.values()))
        for on_view in self._watchers:
            asyncio.get_running_loop().call_soon(on_view, self._view)
        return self._view
