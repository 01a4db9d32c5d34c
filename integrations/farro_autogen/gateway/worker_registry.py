"""The workers of one gateway, and the placement of agents on them."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from xxhash import xxh3_64_intdigest

from farro.subscriptions import Subscription
from farro_autogen.gateway.worker import Worker
from farro_silo.extensions import ActivationHandle

# A worker is ready for a type only shortly after its last registration call for it has returned.
_READY_DELAY_SECONDS = 0.1


class WorkerRegistry:
    """Records what each worker has registered, and selects the worker for each agent."""

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        """By client id."""
        self.direct_routes: dict[str, tuple[Worker, ActivationHandle]] = {}
        """By agent address, the worker to which a proxy on this silo has relayed a call."""
        self._workers_by_type: dict[str, list[Worker]] = {}
        self._rank_cache: dict[str, dict[Worker, int]] = {}
        self._next_change = asyncio.Event()

    def get_workers(self, agent_type: str) -> list[Worker]:
        return self._workers_by_type.get(agent_type, [])

    def add_worker(self, worker: Worker) -> None:
        self.workers[worker.id] = worker

    def mark_stream_open(self, worker: Worker) -> None:
        worker.has_stream = True
        self._notify_change()

    def disconnect_worker(self, worker: Worker) -> None:
        """Removes `worker` and its types, unless it is disconnected already."""
        if not worker.is_disconnected:
            del self.workers[worker.id]
            for agent_type in list(worker.types):
                self.remove_type(worker, agent_type)
            worker.disconnect()

    @contextmanager
    def suspend_delivery(self, worker: Worker, agent_type: str) -> Iterator[None]:
        """Makes `worker` unready for `agent_type` during the block and shortly afterwards."""
        worker.ready_at[agent_type] = math.inf
        try:
            yield
        finally:
            worker.ready_at[agent_type] = monotonic() + _READY_DELAY_SECONDS
            self._notify_change()

    def add_type(self, worker: Worker, agent_type: str) -> None:
        worker.types.add(agent_type)
        worker.recipient_cache.clear()
        self._workers_by_type.setdefault(agent_type, []).append(worker)
        self._notify_change()

    def remove_type(self, worker: Worker, agent_type: str) -> None:
        worker.types.remove(agent_type)
        worker.recipient_cache.clear()
        self._workers_by_type[agent_type].remove(worker)
        if not self._workers_by_type[agent_type]:
            del self._workers_by_type[agent_type]
        self.direct_routes = {
            address: (route_worker, activation)
            for address, (route_worker, activation) in self.direct_routes.items()
            if route_worker is not worker
        }
        self._notify_change()

    def add_subscription(
        self, worker: Worker, subscription_id: str, subscription: Subscription
    ) -> None:
        worker.subscriptions[subscription_id] = subscription
        worker.subscription_index.add(subscription)
        worker.recipient_cache.clear()
        topics = worker.topics_by_type.setdefault(subscription.agent_type, set())
        if subscription.topic_type != f"{subscription.agent_type}:":
            topics.add((subscription.topic_type, subscription.prefix))
        self._notify_change()

    def remove_subscription(self, worker: Worker, subscription_id: str) -> Subscription:
        subscription = worker.subscriptions.pop(subscription_id)
        # A .NET worker may have an equal subscription under another id.
        if subscription not in worker.subscriptions.values():
            worker.subscription_index.discard(subscription)
            worker.recipient_cache.clear()
            topics = worker.topics_by_type[subscription.agent_type]
            topics.discard((subscription.topic_type, subscription.prefix))
        self._notify_change()
        return subscription

    async def wait_for_change(self, timeout: float | None) -> None:
        """Waits until a worker's registrations or stream change, or for `timeout` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._next_change.wait()

    def find_direct_route(self, address: str) -> Worker | None:
        """Returns the worker of the agent `address`, if a request may bypass the agent's proxy.

        That requires this silo to host the proxy, and to be able to run a turn of it now.
        """
        if (route := self.direct_routes.get(address)) is None:
            return None
        worker, activation = route
        return worker if activation.is_serving() and not worker.is_backlogged() else None

    def place_agent(self, agent_type: str, key: str) -> Worker | None:
        """Assigns `key` to a worker of `agent_type`. Returns None if no such worker is ready.

        A worker delivers an event to all of its subscribed types, so those types must use the same
        worker for a key. This selects a worker that already has `key`, or else one that has the
        most subscriptions to the topics of `agent_type`.
        """
        workers = self.get_workers(agent_type)
        candidates = [worker for worker in workers if key in worker.assigned_keys]
        candidates = candidates or [worker for worker in workers if worker.is_ready(agent_type)]
        if not candidates:
            return None
        ranks = self._rank_cache.get(agent_type) or self._rank_workers(agent_type)
        selected = max(
            candidates,
            key=lambda worker: (ranks[worker], xxh3_64_intdigest(f"{worker.id}/{key}".encode())),
        )
        selected.assigned_keys.add(key)
        return selected

    def _rank_workers(self, agent_type: str) -> dict[Worker, int]:
        """Counts and caches each worker's subscriptions to the topics of `agent_type`."""
        workers = self.get_workers(agent_type)
        topics = {
            (subscription.topic_type, subscription.prefix)
            for worker in workers
            for subscription in worker.subscriptions.values()
            if subscription.agent_type == agent_type
        }
        ranks = self._rank_cache[agent_type] = {
            worker: sum(
                (subscription.topic_type, subscription.prefix) in topics
                for subscription in worker.subscriptions.values()
            )
            for worker in workers
        }
        return ranks

    def _notify_change(self) -> None:
        self._rank_cache.clear()
        self._next_change.set()
        self._next_change = asyncio.Event()
