"""One membership of a silo in its cluster, from joining until it leaves or is fenced.

An incarnation joins in three steps, so that no silo fences it, or hands it an agent, too early:

1. It acquires its liveness lock, and enters the view with no agent types.
2. It adds its fence row to the store. Any incarnation with another row may still own any agent.
3. It publishes its agent types, which gives it a share of the ring.
"""

import asyncio
import logging
from collections.abc import Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from farro.agent_type import AgentType
from farro.app import App
from farro.errors import FarroError
from farro_client import Client
from farro_client.protocol.frames import FromSilo, HandoffCompleted, HandoffStarted
from farro_client.protocol.ids import create_unique_id
from farro_client.routing.cluster_clock import read_clock
from farro_client.routing.router import Router
from farro_client.routing.silo_connection import SiloConnection
from farro_client.transport.connection_factory import ConnectFailed, ConnectionFactory
from farro_placement import Member, View
from farro_placement.etcd import EtcdConfig, EtcdUnavailable, LeaseLost
from farro_placement.membership import Membership, StandaloneMembership
from farro_silo.cluster.etcd_lease import EtcdLease
from farro_silo.cluster.failover import Failover
from farro_silo.cluster.heartbeat import Heartbeat
from farro_silo.cluster.join_validation import validate_members, validate_store_sharing
from farro_silo.cluster.member_publisher import MemberPublisher
from farro_silo.cluster.watchdog import EventLoopBlocked
from farro_silo.fence_lease import FENCE_LEASE_SECONDS, FenceLease
from farro_silo.runtime import SiloRuntime
from farro_silo.settings import Settings
from farro_silo.store import Store
from farro_silo.store.fence import Fenced, Registration

_STATUS_INTERVAL_SECONDS = 0.2
_STORE_LOST_INTERVAL_COUNT = 7
_CANCEL_RETRY_SECONDS = 0.2
_LEAVE_TIMEOUT_SECONDS = 2.0

log = logging.getLogger("farro.cluster")


@dataclass(frozen=True, kw_only=True)
class SiloServices:
    """The objects that a started silo keeps from one incarnation to the next."""

    settings: Settings
    app: App
    address: str
    store: Store
    etcd_config: EtcdConfig | None
    membership: Membership
    router: Router
    client: Client
    connection_factory: ConnectionFactory
    resources: Mapping[str, Any]
    agent_types: dict[str, AgentType]
    """The app's types and those added by `Silo.host`, less those that were withdrawn."""
    kill_on_stall: bool


class Incarnation:
    """A `SiloRuntime` under one cluster-wide id, with the tasks that keep it in the cluster.

    It is a `RouterObserver`: views and other silos' handoff frames arrive through the router.
    """

    def __init__(self, services: SiloServices) -> None:
        settings, store = services.settings, services.store
        self.id = create_unique_id()
        self.terminated: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """Resolves to the cause once this incarnation can no longer serve."""
        self.has_joined = False
        self._services = services
        self._fence_lease = FenceLease()
        self.runtime = SiloRuntime(
            self.id, settings, services.app, store, services.router, self._fence_lease
        )
        etcd_lease = EtcdLease()
        self._heartbeat = Heartbeat(
            incarnation=self.id,
            store_url=store.database.url,
            etcd_config=services.etcd_config,
            fence_lease=self._fence_lease,
            etcd_lease=etcd_lease,
            settings=settings,
            kill_on_stall=services.kill_on_stall,
            on_failure=self._terminate,
        )
        self._failover = Failover(
            self.runtime.ownership,
            store,
            self.runtime.quarantine,
            self._fence_lease,
            services.membership,
        )
        self._publisher = MemberPublisher(
            Member(self.id, settings.name or services.address, services.address),
            services.membership,
            services.router,
            store.fence,
            self._fence_lease,
            etcd_lease,
        )
        self._has_entered_view = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_serving(self) -> bool:
        return self.has_joined and self._fence_lease.is_valid()

    async def join(self) -> None:
        """Joins the cluster with the system types only. `add_types` then adds the app's types."""
        services = self._services
        is_standalone = isinstance(services.membership, StandaloneMembership)
        cluster = "" if is_standalone else services.settings.cluster
        registration = Registration(self.id, cluster, services.address)
        await validate_store_sharing(registration, services.store)
        await self._enter_view()
        self.runtime.ownership.begin(await self._register_in_store(registration))
        for coroutine in (
            *self.runtime.create_background_tasks(),
            self._failover.run(),
            self._report_store_outages(),
            self._publisher.run(),
        ):
            self._start_background_task(coroutine)
        await self._publish_types()
        self.has_joined = True

    async def add_types(self, agent_types: Iterable[AgentType]) -> None:
        for agent_type in agent_types:
            self.runtime.add_type(agent_type, self._services.resources)
            if agent_type.local:
                self._services.router.add_local_type(agent_type.name, self.id)
        await self._publish_types()

    async def withdraw_type(self, name: str) -> None:
        """Stops hosting the type `name`, which the caller has removed from `agent_types`."""
        try:
            await self._publish_types()
        finally:
            self.runtime.deactivate_type(name)

    async def drain(self) -> None:
        """Hands every agent off to the other silos, and waits for running turns to finish."""
        self.runtime.begin_drain()
        self._publisher.update_member(draining=True)
        with suppress(EtcdUnavailable, LeaseLost):
            await self._publisher.publish_member()
        await self.runtime.finish_drain()

    async def close(self, *, deregister: bool = True) -> None:
        """Cancels all running turns and tasks.

        If `deregister` is False, the fence row and the member record remain, as after a crash.
        They also remain after a stall past the limit, which counts as a crash.
        """
        self._terminate(asyncio.CancelledError())
        await asyncio.gather(
            _cancel_tasks(self._tasks), self.runtime.sessions.close(), return_exceptions=True
        )
        if turn_tasks := self.runtime.scheduler.tasks:
            await asyncio.wait(turn_tasks, timeout=FENCE_LEASE_SECONDS)
        if deregister and not isinstance(self.terminated.result(), EventLoopBlocked):
            # Without a fence row it can't commit, so the other silos needn't fence it and wait.
            await _run_best_effort(self._services.store.fence.unregister(self.id))
            if self._publisher.member.lease:
                await _run_best_effort(self._services.membership.evict(self._publisher.member))
        await self._heartbeat.stop()

    # The methods of `RouterObserver`.

    def on_view_changed(self, view: View) -> None:
        if self.id in view.by_incarnation:
            self._has_entered_view = True
        elif self._has_entered_view:
            self._terminate(LeaseLost("this incarnation is no longer in the membership view"))
        if not self.terminated.done():
            self.runtime.apply_view(view)
            self._failover.on_view_changed()

    def on_connection_opened(self, peer: SiloConnection) -> None:
        pass

    def on_connection_failed(self, peer: SiloConnection, error: Exception | None) -> None:
        if isinstance(error, ConnectFailed) and error.is_refused:
            self._failover.on_connection_refused(peer.member.incarnation)

    def on_frame_received(self, peer: SiloConnection, frame: FromSilo) -> None:
        if isinstance(frame, HandoffStarted):
            self.runtime.ownership.on_handoff_started(peer.member.incarnation, frame)
        elif isinstance(frame, HandoffCompleted):
            self.runtime.ownership.on_handoff_completed(peer.member.incarnation, frame.targets)

    async def _enter_view(self) -> None:
        """Performs step 1 of joining."""
        services = self._services
        await self._heartbeat.start()
        await self._publisher.acquire_lease()
        self._heartbeat.notify_lease_keeper()
        if services.etcd_config:
            await services.store.claim_for_cluster(services.settings.cluster)
        services.router.observers = [self, *services.router.observers]
        await self._publisher.publish_member()
        await self._publisher.wait_for_live_silos()

    async def _register_in_store(self, registration: Registration) -> list[str]:
        """Performs step 2 of joining, and returns the incarnations that have a fence row."""
        services = self._services
        earlier_view, started_at = services.router.view, read_clock()
        await services.store.fence.register(registration)
        incarnations = await validate_store_sharing(registration, services.store)
        await validate_members(
            registration, earlier_view, incarnations, services.connection_factory
        )
        if not services.router.view.by_incarnation.keys() >= set(incarnations):
            # Publishing again fetches a newer view, so that a silo that is joining concurrently
            # is not mistaken for a silo that has departed.
            await self._publisher.publish_member(force=True)
        self._fence_lease.renew(started_at)
        self._heartbeat.start_renewing_fence_lease()
        return incarnations

    async def _publish_types(self) -> None:
        definitions = (
            type_context.definition
            for name, type_context in self.runtime.catalog.types.items()
            if type_context.is_system or name in self._services.agent_types
        )
        groups_by_type = {
            definition.name: definition.group for definition in definitions if not definition.local
        }
        self._publisher.update_member(types=groups_by_type)
        await self._publisher.publish_member()

    async def _report_store_outages(self) -> None:
        """Sets `store_lost` in the member record while the fence lease can't be renewed.

        Only intervals that end on time are counted, because a stall also prevents renewals.
        """
        expires_at, interval_count = 0.0, 0
        while self._services.etcd_config and not self.terminated.done():
            started_at = read_clock()
            await asyncio.sleep(_STATUS_INTERVAL_SECONDS)
            if self._fence_lease.expires_at != expires_at:
                expires_at, interval_count = self._fence_lease.expires_at, 0
            elif read_clock() - started_at < FENCE_LEASE_SECONDS:
                interval_count += 1
            is_store_lost = interval_count >= _STORE_LOST_INTERVAL_COUNT
            if is_store_lost != self._publisher.member.store_lost and not self.terminated.done():
                status = "unreachable; turns are paused" if is_store_lost else "reachable again"
                log.warning("the store is %s", status)
                self._publisher.update_member(store_lost=is_store_lost)

    def _start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._on_background_task_done)

    def _on_background_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, Fenced | LeaseLost | EventLoopBlocked):
                log.error("a background task of incarnation %s failed", self.id, exc_info=error)
            self._terminate(error)

    def _terminate(self, cause: BaseException) -> None:
        """Stops serving immediately. Only the first `cause` is recorded."""
        if not self.terminated.done():
            self.terminated.set_result(cause)
            self._fence_lease.revoke()
            self.runtime.abort()
            router = self._services.router
            router.observers = [observer for observer in router.observers if observer is not self]


async def _cancel_tasks(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancels `tasks` repeatedly until all are done, as a library may suppress a cancellation."""
    while running_tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running_tasks, timeout=_CANCEL_RETRY_SECONDS)


async def _run_best_effort(operation: Coroutine[Any, Any, None]) -> None:
    with suppress(FarroError, TimeoutError):
        async with asyncio.timeout(_LEAVE_TIMEOUT_SECONDS):
            await operation
