"""The public `Silo`. When its incarnation is fenced, it rejoins the cluster as a new one."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any, Self

from farro.agent_type import AgentType
from farro.app import App
from farro.errors import ConfigurationError, FarroError
from farro.system_messages import REGISTRY, DeclareTypes
from farro_client import Client
from farro_client.addresses import join_address, split_address
from farro_client.routing.router import Router
from farro_client.transport.connection import Connection
from farro_client.transport.connection_factory import ConnectionFactory
from farro_client.transport.local import create_local_pair
from farro_placement.etcd import Etcd, EtcdUnavailable, LeaseLost
from farro_placement.membership import EpochStore, EtcdMembership, Membership, StandaloneMembership
from farro_silo.calls.caller import Caller
from farro_silo.http.backend import Backend
from farro_silo.http.routes import Routes
from farro_silo.incarnation import Incarnation, SiloServices
from farro_silo.runtime import SiloRuntime
from farro_silo.security import Security, create_etcd_config
from farro_silo.server import Server
from farro_silo.settings import Settings
from farro_silo.store import open_store

_JOIN_RETRY_DELAY_SECONDS = 0.25
_STARTUP_JOIN_TIMEOUT_SECONDS = 3.0

log = logging.getLogger("farro.silo")


class Silo:
    """A server that hosts the agents of `app`, as in ``async with Silo(app) as silo``.

    `settings` are the fields of `Settings`. The constructor validates them, and each is readable as
    an attribute. Without etcd, `membership_factory` supplies the membership, which `LocalCluster`
    uses to form a cluster in memory.

    A silo in a cluster that stalls for 60 s is replaced by the others. With `kill_on_stall`, which
    `farro silo` sets, its process is also killed, so that a service manager can restart it.

    A silo does not configure signal handlers, the event loop or the garbage collector.
    """

    def __init__(
        self,
        app: App,
        *,
        membership_factory: Callable[[EpochStore], Membership] = StandaloneMembership,
        kill_on_stall: bool = False,
        **settings: Any,
    ) -> None:
        self.settings = Settings(**settings)
        if not isinstance(app, App):
            raise ConfigurationError(f"a silo hosts a farro.App, not a {type(app).__name__}")
        self.app = app
        self._membership_factory = membership_factory
        self._kill_on_stall = kill_on_stall
        self._security = Security(self.settings)
        self._etcd_config = create_etcd_config(self.settings)
        self._services: SiloServices | None = None
        self._incarnation: Incarnation | None = None
        self._main_task: asyncio.Task[None] | None = None
        self._leave_task: asyncio.Task[None] | None = None
        self._stop_requested = asyncio.Event()
        self._force_stop_requested = asyncio.Event()
        self._is_crashing = False
        self._withdrawn_types: dict[str, AgentType] = {}

    if not TYPE_CHECKING:  # A visible `__getattr__` would make every misspelling type-check.

        def __getattr__(self, name: str) -> Any:
            if name in Settings.__dataclass_fields__:
                return getattr(self.settings, name)
            raise AttributeError(f"'Silo' object has no attribute {name!r}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"Silo({self.app!r}, {self.settings!r})"

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    @property
    def address(self) -> str:
        """The HOST:PORT that clients and other silos connect to."""
        return self._get_services().address

    @property
    def client(self) -> Client:
        """A client that reaches this silo's own agents without a socket."""
        return self._get_services().client

    @property
    def router(self) -> Router:
        return self._get_services().router

    @property
    def activations(self) -> int:
        """The number of agents that are active on this silo."""
        return self._incarnation.runtime.catalog.count if self._incarnation else 0

    async def start(self) -> Self:
        """Returns once the silo has joined its cluster and hosts the app's types."""
        if self._main_task is not None:
            raise ConfigurationError("a Silo starts once; create a new one to start again")
        started = asyncio.get_running_loop().create_future()
        # Some of the app's resources must be opened and closed by the same task.
        self._main_task = asyncio.create_task(self._run(started), name="silo")
        try:
            await asyncio.wait([started, self._main_task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._main_task.cancel()
            await asyncio.wait([self._main_task])
            raise
        if self._main_task.done():
            self._main_task.result()
        self._main_task.add_done_callback(_log_stop_failure)
        return self

    async def stop(self, *, drain: bool = True) -> None:
        """Hands off the silo's agents and stops. If `drain` is False, cancels running turns."""
        self._stop_requested.set()
        if not drain:
            self._force_stop_requested.set()
        try:
            await self.wait_stopped()
        except asyncio.CancelledError:
            self._force_stop_requested.set()
            await self.wait_stopped()
            raise

    async def crash(self) -> None:
        """For tests: stops without notifying the other silos, as a killed process does."""
        self._is_crashing = True
        await self.stop(drain=False)

    async def wait_stopped(self) -> None:
        if self._main_task is not None:
            await asyncio.wait([self._main_task])

    async def host(self, *types: AgentType) -> None:
        """Starts hosting `types` on a running silo."""
        services = self._get_services()
        added = App()  # `App.add` rejects reserved and duplicate names.
        for agent_type in types:
            added.add(agent_type)
            agent_type.select_arguments(services.resources)
        self._check_can_host(types)
        await self._declare_types(types)
        self._check_can_host(types)
        services.agent_types.update(added.types)
        # A silo that is between incarnations publishes its types when it rejoins.
        if self._incarnation is not None and self._incarnation.has_joined:
            with suppress(EtcdUnavailable, LeaseLost):
                await self._incarnation.add_types(types)

    async def withdraw(self, name: str) -> None:
        """Stops hosting the type `name`.

        Its agents move to the other silos that host it. If there are none, its messages wait.
        """
        agent_types = self._get_services().agent_types
        if name not in agent_types or agent_types[name].local:
            raise ConfigurationError(f"can't withdraw {name}: it is local, or not hosted here")
        self._withdrawn_types[name] = agent_types.pop(name)
        if self._incarnation is not None and self._incarnation.has_joined:
            with suppress(EtcdUnavailable, LeaseLost):
                await self._incarnation.withdraw_type(name)

    def _check_can_host(self, agent_types: Iterable[AgentType]) -> None:
        if self._stop_requested.is_set():
            raise ConfigurationError("the silo has been stopped")
        for agent_type in agent_types:
            if agent_type.name in self._get_services().agent_types:
                raise ConfigurationError(f"this silo already hosts {agent_type.name}")
            if self._withdrawn_types.get(agent_type.name, agent_type) is not agent_type:
                raise ConfigurationError(
                    f"{agent_type.name} was withdrawn; to host it again, pass the same AgentType"
                )

    async def _declare_types(self, agent_types: Iterable[AgentType]) -> None:
        if records := [agent_type.record for agent_type in agent_types if not agent_type.local]:
            await self.client.call(REGISTRY, DeclareTypes(records))

    def _get_services(self) -> SiloServices:
        if self._services is None:
            raise ConfigurationError("the silo has not started: use `async with Silo(app) as silo`")
        return self._services

    def _get_runtime(self) -> SiloRuntime | None:
        return self._incarnation.runtime if self._incarnation else None

    async def _is_ready(self) -> bool:
        is_serving = self._incarnation is not None and self._incarnation.is_serving
        if not is_serving or self._stop_requested.is_set():
            return False
        return await self._get_services().store.readiness.can_commit()

    async def _run(self, started: asyncio.Future[None]) -> None:
        async with AsyncExitStack() as stack:
            routes = Routes(self._security, self.settings.max_connections, self._is_ready)
            server = Server(self._security, self.settings, self._serve_caller, routes)
            services = self._services = await self._open_services(stack, server)
            stack.push_async_callback(self._leave_cluster)
            await self._join_at_startup(services)
            routes.attach_backend(Backend(services.router, self._security, self._get_runtime))
            server.admit_clients()
            started.set_result(None)
            type_names = ", ".join(services.agent_types) or "no types"
            log.info("serving %s on %s", type_names, services.address)
            rejoin_task = asyncio.create_task(
                self._rejoin_on_failure(services, routes), context=Context()
            )
            try:
                await self._stop_requested.wait()
            finally:
                rejoin_task.cancel()
                await asyncio.wait([rejoin_task])
            await self._drain(routes)

    async def _open_services(self, stack: AsyncExitStack, server: Server) -> SiloServices:
        settings = self.settings
        resources = await stack.enter_async_context(self.app.open_resources())
        for agent_type in self.app.types.values():
            agent_type.select_arguments(resources)
        stack.push_async_callback(server.stop)
        address = await server.start(settings.listen)
        if settings.advertise:
            host, port = split_address(settings.advertise)
            address = join_address(host, port or split_address(address)[1])
        store = await open_store(settings.store)
        stack.push_async_callback(store.close)
        membership: Membership
        if self._etcd_config:
            etcd = await stack.enter_async_context(Etcd(self._etcd_config))
            membership = EtcdMembership(etcd, settings.cluster, store)
        else:
            membership = self._membership_factory(store)
        connection_factory = ConnectionFactory(
            busy_poll=settings.busy_poll,
            token=self._security.silo_token,
            tls=self._security.client_ssl_context,
            as_silo=True,
            trusts_network=settings.network_is_encrypted,
            local_addresses={address: self._open_local_connection},
        )
        router = Router(connection_factory)
        stack.push_async_callback(router.close)
        return SiloServices(
            settings=settings,
            app=self.app,
            address=address,
            store=store,
            etcd_config=self._etcd_config,
            membership=membership,
            router=router,
            client=Client.from_router(router),
            connection_factory=connection_factory,
            resources=resources,
            agent_types=dict(self.app.types),
            kill_on_stall=self._kill_on_stall,
        )

    async def _join_at_startup(self, services: SiloServices) -> None:
        """Retries for `_STARTUP_JOIN_TIMEOUT_SECONDS`, because etcd may still be starting."""
        deadline = asyncio.get_running_loop().time() + _STARTUP_JOIN_TIMEOUT_SECONDS
        while True:
            try:
                return await self._join_cluster(services, declare_types=True)
            except ConfigurationError:
                raise
            except FarroError as error:
                if asyncio.get_running_loop().time() > deadline:
                    raise ConfigurationError(f"can't join the cluster: {error}") from None
                await self._leave_cluster()
                await asyncio.sleep(_JOIN_RETRY_DELAY_SECONDS)

    async def _join_cluster(self, services: SiloServices, *, declare_types: bool) -> None:
        incarnation = self._incarnation = Incarnation(services)

        async def join() -> None:
            await incarnation.join()
            agent_types = list(services.agent_types.values())
            if declare_types:
                await self._declare_types(agent_types)
            await incarnation.add_types(agent_types)

        if not await _run_until_interrupted(join(), incarnation.terminated):
            raise FarroError(str(incarnation.terminated.result()))

    async def _rejoin_on_failure(self, services: SiloServices, routes: Routes) -> None:
        while True:
            incarnation = self._incarnation
            assert incarnation is not None
            cause = await asyncio.shield(incarnation.terminated)
            log.warning("incarnation %s ended (%s); rejoining the cluster", incarnation.id, cause)
            routes.pause_requests()
            await asyncio.shield(self._leave_cluster())
            logged_error = ""
            while True:
                try:
                    await self._join_cluster(services, declare_types=False)
                    break
                except Exception as error:
                    if str(error) != logged_error:
                        logged_error = str(error)
                        log.warning("can't join yet: %s", logged_error)
                    await asyncio.shield(self._leave_cluster())
                    await asyncio.sleep(_JOIN_RETRY_DELAY_SECONDS)
            routes.resume_requests()
            log.info("rejoined the cluster")

    async def _drain(self, routes: Routes) -> None:
        async def drain(incarnation: Incarnation) -> None:
            await incarnation.drain()
            if len(self.router.view.members) > 1:
                await routes.drain_requests()

        incarnation, timeout = self._incarnation, self.settings.drain_timeout
        if (
            incarnation is None
            or self._force_stop_requested.is_set()
            or incarnation.runtime.ownership.handoff is None
        ):
            return
        log.info("draining")
        force_stop = asyncio.create_task(self._force_stop_requested.wait())
        try:
            async with asyncio.timeout(timeout):
                await _run_until_interrupted(drain(incarnation), incarnation.terminated, force_stop)
        except TimeoutError:
            log.warning("turns were still running after %g s; cancelling them", timeout)
        finally:
            force_stop.cancel()

    async def _leave_cluster(self) -> None:
        """Closes the current incarnation, or waits for a close that is already in progress."""
        incarnation, self._incarnation = self._incarnation, None
        if incarnation is not None:
            close = incarnation.close(deregister=not self._is_crashing)
            self._leave_task = asyncio.create_task(close)
        if self._leave_task is not None:
            await self._leave_task

    async def _serve_caller(self, caller: Caller) -> None:
        if self._incarnation is not None:
            await self._incarnation.runtime.sessions.serve(caller)

    def _open_local_connection(self, sender: str) -> Connection[Any]:
        client_end, silo_end = create_local_pair()

        async def serve() -> None:
            try:
                await self._serve_caller(Caller(sender, silo_end, True))
            finally:
                await silo_end.close()

        self.router.spawn_task(serve())
        return client_end


def _log_stop_failure(main_task: asyncio.Task[None]) -> None:
    if not main_task.cancelled() and (error := main_task.exception()):
        log.error("the silo failed while stopping", exc_info=error)


async def _run_until_interrupted(
    coroutine: Coroutine[Any, Any, None], *interruptions: asyncio.Future[Any]
) -> bool:
    """Runs `coroutine`, and returns False if one of `interruptions` finished first."""
    task = asyncio.create_task(coroutine)
    try:
        await asyncio.wait([task, *interruptions], return_when=asyncio.FIRST_COMPLETED)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        return False
    task.result()
    return True
