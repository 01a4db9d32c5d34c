"""Fences silos that left without a handoff, and evicts silos that are dead or have lost the store.

Suspecting a healthy silo is safe, because a fenced silo stops serving before its agents move.
"""

import asyncio
import logging
from contextlib import suppress

from farro.errors import FarroError
from farro_client.routing.cluster_clock import read_clock
from farro_placement import Member
from farro_placement.membership import Membership
from farro_silo.activations.quarantine import Quarantine
from farro_silo.cluster.ownership import OwnershipTracker
from farro_silo.fence_lease import FENCE_LEASE_SECONDS, FenceLease
from farro_silo.store import Store
from farro_silo.store.retry import StoreRetrier

_CLOCK_DRIFT_FACTOR = 1.02
# After an outage of the store itself, the other silos need this long to report that it is back.
_STORE_RECOVERY_SECONDS = 2.0
# The check is periodic too, because a failed eviction and the recovery period raise no event.
_CHECK_INTERVAL_SECONDS = 0.2

log = logging.getLogger("farro.cluster")


class Failover:
    """The background task that recovers this silo's cluster from the failures of other silos."""

    def __init__(
        self,
        ownership: OwnershipTracker,
        store: Store,
        quarantine: Quarantine,
        fence_lease: FenceLease,
        membership: Membership,
    ) -> None:
        self._ownership = ownership
        self._fence = store.fence
        self._crashes = store.crashes
        self._clock = store.clock
        self._quarantine = quarantine
        self._fence_lease = fence_lease
        self._membership = membership
        self._retry = StoreRetrier("fence a silo in")
        self._refusing_incarnations: set[str] = set()
        self._check_requested = asyncio.Event()

    def on_connection_refused(self, incarnation: str) -> None:
        self._refusing_incarnations.add(incarnation)
        self._check_requested.set()

    def on_view_changed(self) -> None:
        self._check_requested.set()

    async def run(self) -> None:
        being_fenced: set[str] = set()
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._check_requested.clear()
                handoff = self._ownership.handoff
                departed = handoff.departed_incarnations if handoff else set()
                for incarnation in departed - being_fenced:
                    tasks.create_task(self._fence_departed_silo(incarnation))
                being_fenced = departed
                await self._evict_failed_members()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_INTERVAL_SECONDS):
                        await self._check_requested.wait()

    async def _fence_departed_silo(self, incarnation: str) -> None:
        await self._fence_lease.wait_until_valid()
        if await self._retry(self._fence.fence, incarnation, self._ownership.incarnation):
            log.warning("taking over from %s, which left without a handoff", incarnation)
            await self._retry(self._crashes.record_crash, self._clock.get_time())
            await asyncio.sleep(FENCE_LEASE_SECONDS * _CLOCK_DRIFT_FACTOR)
            # Deleting the row tells silos that join later that the fence lease has expired.
            await self._retry(self._fence.unregister, incarnation)
        self._quarantine.on_takeover()
        self._ownership.on_fenced(incarnation)

    async def _evict_failed_members(self) -> None:
        refusing, self._refusing_incarnations = self._refusing_incarnations, set()
        for member in self._ownership.view.members:
            if member.incarnation != self._ownership.incarnation and self._fence_lease.is_valid():
                with suppress(FarroError):
                    await self._evict_if_failed(member, is_refusing=member.incarnation in refusing)

    async def _evict_if_failed(self, member: Member, *, is_refusing: bool) -> None:
        if is_refusing and not await self._fence.is_alive(member.incarnation):
            log.warning("the silo %s is dead; revoking its etcd lease", member.name)
        elif (
            member.store_lost
            and read_clock() - self._fence_lease.valid_since > _STORE_RECOVERY_SECONDS
        ):
            log.warning("the silo %s can't reach the store; revoking its etcd lease", member.name)
        else:
            return
        await self._membership.evict(member)
