"""A runtime's connection to its cluster, and the types and subscriptions that it declares there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from farro import App
from farro.subscriptions import Subscription
from farro_autogen.cluster.agent_adapter import AdapterTypeFactory, SharedAdapterState
from farro_autogen.cluster.embedded_silo import fetch_declared_subscriptions, start_silo
from farro_autogen.cluster.event_receiver import EventReceiver
from farro_autogen.cluster.type_scopes import TypeScopes
from farro_client import Client
from farro_silo import Silo
from farro_silo.extensions import EncodedSender


@dataclass(frozen=True)
class _Connection:
    """The resources that a session holds from joining the cluster until leaving it."""

    client: Client
    encoded_sender: EncodedSender
    exit_stack: AsyncExitStack


class ClusterSession:
    """Joins and leaves the cluster, as a silo or as a client.

    Types and subscriptions that are added while the session is not joined are declared together
    when it joins.

    Args:
        seeds: The addresses that a client connects to, or None to start an embedded silo.
        app: Native agents for the embedded silo to host.
        options: The keyword arguments of the `Client` or the `Silo`.
        timeout: The seconds that a message to the cluster may take.
    """

    def __init__(
        self,
        *,
        seeds: str | Sequence[str] | None,
        app: App | None,
        options: Mapping[str, Any],
        timeout: float,
        scopes: TypeScopes,
        adapter_types: AdapterTypeFactory,
        adapter_state: SharedAdapterState,
        event_receiver: EventReceiver,
    ) -> None:
        self.is_silo = seeds is None
        self.silo: Silo | None = None
        self._app = app or App()
        self._options = options
        self._timeout = timeout
        self._scopes = scopes
        self._adapter_types = adapter_types
        self._adapter_state = adapter_state
        self._event_receiver = event_receiver
        # Both constructors validate `options`, so that the traceback shows the caller's line.
        self._external_client = None if seeds is None else Client(seeds, **options)
        if self.is_silo:
            Silo(self._app, **options)
        self._subscriptions: dict[Subscription, None] = {}
        """An ordered set."""
        self._connection: _Connection | None = None
        self._lock = asyncio.Lock()
        self._reference_count = 0
        self._is_started = False

    @property
    def client(self) -> Client:
        return self._get_connection().client

    @property
    def encoded_sender(self) -> EncodedSender:
        return self._get_connection().encoded_sender

    async def start(self) -> None:
        await self._acquire_connection()
        self._is_started = True

    async def stop(self) -> None:
        self._is_started = False
        await self._release_connection()

    @asynccontextmanager
    async def ensure_joined(self) -> AsyncIterator[None]:
        """Joins the cluster for the duration of the block, if the runtime is stopped."""
        if self._is_started or self._is_leaving:
            yield
            return
        await self._acquire_connection()
        try:
            yield
        finally:
            await self._release_connection()

    async def add_type(self, type_name: str) -> None:
        """Hosts a registered type on the embedded silo, unless it has to stay local."""
        if self._scopes.is_team_private(type_name) or type_name in self._scopes.shared_types:
            return
        if not self.is_silo:
            return await self._make_subscriptions_local(type_name)

        async def host_type() -> None:
            subscriptions = await fetch_declared_subscriptions(self.client, type_name)
            assert self.silo is not None
            await self.silo.host(self._adapter_types.create_type(type_name, subscriptions))

        await self._register(
            declare=host_type, record=lambda: self._scopes.shared_types.add(type_name)
        )

    async def add_subscription(self, subscription: Subscription) -> None:
        type_name = subscription.agent_type
        if self._scopes.is_team_private(type_name):
            return
        if self._scopes.is_local_type(type_name) and subscription.prefix:
            if subscription.topic_type == f"{type_name}:":
                # AutoGen adds this prefix to every type, and its Python code never publishes to it.
                return
            raise ValueError(
                f"{type_name} runs in a client, which can't subscribe to the cluster's events by "
                f"prefix; use a TypeSubscription instead of the prefix {subscription.topic_type!r}"
            )
        await self._register(
            declare=lambda: self._declare_subscription(subscription),
            record=lambda: self._subscriptions.setdefault(subscription),
        )

    async def remove_subscription(self, subscription: Subscription) -> None:
        if subscription not in self._subscriptions:
            return
        del self._subscriptions[subscription]
        if not self._scopes.is_local_type(subscription.agent_type):
            async with self.ensure_joined():
                await self.client.unsubscribe(
                    subscription.topic_type, subscription.agent_type, prefix=subscription.prefix
                )

    @property
    def _is_leaving(self) -> bool:
        return self._connection is not None and self._adapter_state.is_leaving

    def _get_connection(self) -> _Connection:
        if self._connection is None:
            raise RuntimeError("Runtime is not started")
        return self._connection

    async def _acquire_connection(self) -> None:
        async with self._lock:
            if self._connection is None:
                await self._join_cluster()
            self._reference_count += 1

    async def _release_connection(self) -> None:
        async with self._lock:
            self._reference_count -= 1
            if not self._reference_count and self._connection is not None:
                self._adapter_state.is_leaving = True
                try:
                    await self._connection.exit_stack.aclose()
                finally:
                    self._connection = self.silo = None

    async def _make_subscriptions_local(self, type_name: str) -> None:
        """Replaces the cluster's subscriptions for `type_name` with listeners in this client.

        A subscription that was added before its type was registered went to the cluster.
        """
        for subscription in [
            entry for entry in self._subscriptions if entry.agent_type == type_name
        ]:
            del self._subscriptions[subscription]
            await self.add_subscription(subscription)
            if self._is_started:
                await self.client.unsubscribe(
                    subscription.topic_type, type_name, prefix=subscription.prefix
                )

    async def _register(
        self, *, declare: Callable[[], Awaitable[None]], record: Callable[[], None]
    ) -> None:
        """Calls `declare` if the session is joined, and then `record`, for later joins."""
        pending_registrations = self._adapter_state.pending_registrations
        pending_registrations.add(registered := asyncio.get_running_loop().create_future())
        try:
            if self._is_leaving:
                return record()
            async with self._lock:
                if self._connection is not None:
                    await declare()
                record()
        finally:
            pending_registrations.discard(registered)
            registered.set_result(None)

    async def _join_cluster(self) -> None:
        self._adapter_state.is_leaving = False
        async with AsyncExitStack() as stack:
            if self._external_client is None:
                silo = self.silo = await start_silo(self._app, self._options)
                stack.push_async_callback(silo.stop)
                client = silo.client
            else:
                client = await stack.enter_async_context(self._external_client)
            stack.callback(self._event_receiver.stop_listeners)
            encoded_sender = EncodedSender(client.router, self._timeout, is_silo=self.is_silo)
            connection = self._connection = _Connection(client, encoded_sender, AsyncExitStack())
            try:
                await self._declare_registrations()
            except BaseException:
                self._connection = self.silo = None
                raise
            connection.exit_stack.push_async_exit(stack.pop_all())

    async def _declare_registrations(self) -> None:
        # Subscriptions go first, so that every one exists by the time a hosted agent publishes.
        await asyncio.gather(*map(self._declare_subscription, self._subscriptions))
        by_type: dict[str, list[Subscription]] = {name: [] for name in self._scopes.shared_types}
        for subscription in self._subscriptions:
            if subscription.agent_type in by_type:
                by_type[subscription.agent_type].append(subscription)
        if self.silo is not None and by_type:
            agent_types = [self._adapter_types.create_type(name, by_type[name]) for name in by_type]
            await self.silo.host(*agent_types)

    async def _declare_subscription(self, subscription: Subscription) -> None:
        topic_type, agent_type = subscription.topic_type, subscription.agent_type
        if self._scopes.is_local_type(agent_type):
            await self._event_receiver.start_listener(self.client, topic_type)
        else:
            await self.client.subscribe(topic_type, agent_type, prefix=subscription.prefix)
