"""Keeps the cluster's types and subscriptions consistent with a gateway's workers."""

import asyncio

from farro import InvalidMessage
from farro.agent_type import AgentType
from farro.ids import check_agent_type
from farro.subscriptions import Subscription
from farro_autogen.cluster.embedded_silo import fetch_declared_subscriptions
from farro_autogen.gateway.proxy import create_proxy_type
from farro_autogen.gateway.subscription_records import update_subscription
from farro_autogen.gateway.worker import Worker
from farro_autogen.gateway.worker_records import WorkerRecords
from farro_autogen.gateway.worker_registry import WorkerRegistry
from farro_silo import Silo


class TypeRegistrar:
    """Hosts a proxy type on `silo` for as long as a worker in `registry` has that agent type.

    If `exclusive` is True, each type may have only one worker in the whole cluster. The error
    messages that start with a capital letter are those of AutoGen's host.
    """

    def __init__(
        self, silo: Silo, registry: WorkerRegistry, records: WorkerRecords, *, exclusive: bool
    ) -> None:
        self._silo = silo
        self._registry = registry
        self._records = records
        self._is_exclusive = exclusive
        self._proxy_types: dict[str, AgentType] = {}
        self._hosted_types: set[str] = set()
        self._lock = asyncio.Lock()

    async def restore_registrations(self, worker: Worker) -> None:
        """Gives `worker` the types and subscriptions that are stored under its client id, once.

        A .NET worker reopens its stream after any error, and does not register again.
        """
        async with worker.restore_lock:
            if worker.is_restored:
                return
            registrations = await self._records.load_registrations(worker)
            for type_name in registrations.types:
                await self.register_type(worker, type_name)
            for subscription_id, subscription in registrations.subscriptions.items():
                await self.add_subscription(worker, subscription_id, subscription)
            if registrations.types or registrations.subscriptions:
                await self._records.save_registrations(worker)
            worker.is_restored = True

    async def register_type(self, worker: Worker, type_name: str) -> None:
        check_agent_type(type_name)
        registry = self._registry
        async with self._lock:
            if type_name in worker.types:
                return
            if self._is_exclusive and registry.get_workers(type_name):
                raise InvalidMessage(f"Agent type {type_name} already registered.")
            if worker.is_disconnected:
                raise InvalidMessage(f"can't register {type_name}: the worker's stream has ended")
            self._check_exclusivity(type_name)
            with registry.suspend_delivery(worker, type_name):
                registry.add_type(worker, type_name)
                try:
                    await self._host_type(type_name)
                    # Another gateway may have registered the type in the meantime.
                    self._check_exclusivity(type_name)
                except BaseException:
                    if type_name in worker.types:
                        registry.remove_type(worker, type_name)
                    await self._withdraw_unserved_types()
                    raise

    async def add_subscription(
        self, worker: Worker, subscription_id: str, subscription: Subscription
    ) -> None:
        if worker.subscriptions.get(subscription_id, subscription) != subscription:
            raise InvalidMessage("Subscription already exists")
        with self._registry.suspend_delivery(worker, subscription.agent_type):
            await update_subscription(self._silo, subscription, is_subscribed=True)
            self._registry.add_subscription(worker, subscription_id, subscription)

    async def remove_subscription(self, worker: Worker, subscription_id: str) -> None:
        """Removes a subscription from `worker`, and from the cluster if no other worker has it.

        A worker that merely disconnects leaves its subscriptions in the cluster.
        """
        if subscription_id not in worker.subscriptions:
            raise InvalidMessage("Subscription does not exist")
        subscription = self._registry.remove_subscription(worker, subscription_id)
        workers = self._registry.workers.values()
        if not any(subscription in other.subscriptions.values() for other in workers):
            await update_subscription(self._silo, subscription, is_subscribed=False)

    async def withdraw_unserved_types(self) -> None:
        """Stops hosting each type that has no worker left on this gateway."""
        async with self._lock:
            await self._withdraw_unserved_types()

    async def _host_type(self, type_name: str) -> None:
        if type_name in self._hosted_types:
            return
        if type_name not in self._proxy_types:
            subscriptions = await fetch_declared_subscriptions(self._silo.client, type_name)
            proxy_type = create_proxy_type(type_name, self._registry, subscriptions)
            self._proxy_types[type_name] = proxy_type
        await self._silo.host(self._proxy_types[type_name])
        self._hosted_types.add(type_name)

    async def _withdraw_unserved_types(self) -> None:
        unserved = [name for name in self._hosted_types if not self._registry.get_workers(name)]
        for type_name in unserved:
            self._hosted_types.remove(type_name)
            await self._silo.withdraw(type_name)

    def _check_exclusivity(self, type_name: str) -> None:
        """In exclusive mode, raises if another silo hosts `type_name`."""
        for member in self._silo.client.view.members if self._is_exclusive else ():
            if type_name in member.types and member.address != self._silo.address:
                raise InvalidMessage(f"Agent type {type_name} already registered at {member.name}.")
