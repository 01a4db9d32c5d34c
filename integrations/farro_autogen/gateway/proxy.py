"""The grain that represents a worker's agent in the ring and in the message registry."""

import asyncio
import math
from collections.abc import Collection
from functools import partial
from time import monotonic

from farro import (
    Agent,
    AgentError,
    Context,
    NoHandler,
    Overloaded,
    Unavailable,
    handler,
)
from farro.agent_type import AgentType
from farro.ids import TopicId
from farro.messages import Encoded
from farro.subscriptions import Subscription
from farro_autogen.gateway.protobuf_conversion import (
    create_event_frame,
    create_request_frame,
    get_error_text,
    to_encoded_message,
)
from farro_autogen.gateway.worker import MAX_UNSENT_BYTES, Worker
from farro_autogen.gateway.worker_registry import WorkerRegistry
from farro_autogen.serializers import ENCODED_NONE
from farro_silo.extensions import ExtendedContext, get_context, get_sender

# How long a worker may take to register a type and its subscriptions.
_REGISTRATION_TIMEOUT_SECONDS = 5.0
_DEACTIVATION_DELAY_SECONDS = 0.01
_STORE_POLL_SECONDS = 0.001


class WorkerProxy(Agent[None]):
    """Relays the calls, tells and events of one agent to the gRPC worker that runs it."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._worker: Worker | None = None
        self._waiting_call_count = 0
        # Locks are fair, so these keep the order of messages that have to wait for a worker.
        self._call_lock, self._delivery_lock = asyncio.Lock(), asyncio.Lock()

    @handler
    async def relay_message(self, message: Encoded, ctx: Context) -> Encoded:
        context = get_context()
        sender = get_sender(context.sender, context.headers)
        if not context.is_call:
            await self._relay_stored_message(context, message, sender)
            return ENCODED_NONE
        worker = self._worker
        if worker is None or self._waiting_call_count or not worker.is_ready(self.id.type):
            self._waiting_call_count += 1
            try:
                async with self._call_lock:
                    worker = await self._wait_for_worker(monotonic())
            finally:
                self._waiting_call_count -= 1
        if worker is None:
            raise Unavailable(f"the last worker of the type {self.id.type} has disconnected")
        if worker.is_backlogged():
            raise Overloaded(
                f"the worker of {self.id} reads too slowly: its unsent frames exceed the limit of "
                f"{MAX_UNSENT_BYTES:,} bytes"
            )
        self._registry.direct_routes[context.address] = worker, context.get_activation_handle()
        frame = create_request_frame(self.id, message, sender, context.headers)
        response = await worker.send_request(frame)
        if error_text := get_error_text(response):
            raise AgentError("Exception", error_text)
        return to_encoded_message(response.payload)

    async def _relay_stored_message(
        self, context: ExtendedContext, message: Encoded, sender: str | None
    ) -> None:
        """Writes a tell or an event to a worker's stream, or nacks it if there is no worker.

        A written message leaves its inbox, and stays in the store as an unconfirmed one.
        """
        topic, started_at = context.topic, monotonic()
        if topic is not None and sender == str(self.id):
            return
        while True:
            async with self._delivery_lock:
                worker = None
                if not context.is_delivery_blocked:
                    worker = await self._wait_for_worker(started_at, topic)
                if worker is None:
                    context.nack()
                    break
                if topic is None:
                    frame = create_request_frame(self.id, message, sender, context.headers)
                    written = worker.send_tell(frame)
                else:
                    await self._wait_for_earlier_events(worker, context, topic)
                    if worker.is_disconnected:
                        continue
                    event_id, headers = context.message_id, context.headers or {}
                    recipient_types = set(worker.find_recipient_types(topic.type))
                    if sender and sender.partition("/")[2] == topic.source:
                        recipient_types.discard(sender.partition("/")[0])
                    create_frame = partial(
                        create_event_frame, event_id, topic, message, sender, headers
                    )
                    written = worker.send_event_once(
                        event_id, self.id.type, recipient_types, create_frame
                    )
            if sequence := await written:
                tracker = worker.unconfirmed
                context.keep_unconfirmed(
                    tracker.stream_id, sequence, partial(tracker.mark_stored, sequence)
                )
                return
        # The silo may still be withdrawing the type, and would redeliver the message at once.
        await asyncio.sleep(_DEACTIVATION_DELAY_SECONDS)
        await self.deactivate()

    async def _wait_for_worker(
        self, started_at: float, topic: TopicId | None = None
    ) -> Worker | None:
        """Waits until this agent's worker is ready, and is subscribed to `topic` if that is given.

        Readiness is no longer required once the registration timeout has passed since `started_at`.
        Returns None if no worker on this gateway has the agent's type.
        """
        agent_type, deadline = self.id.type, started_at + _REGISTRATION_TIMEOUT_SECONDS
        while self._registry.get_workers(agent_type):
            now = monotonic()
            if self._worker is None or agent_type not in self._worker.types:
                self._worker = self._registry.place_agent(agent_type, self.id.key)
            if (worker := self._worker) is not None and worker.has_stream:
                if topic is None or agent_type in worker.find_recipient_types(topic.type):
                    if worker.is_ready(agent_type) or now >= deadline:
                        return worker
                elif worker.is_ready(agent_type, _REGISTRATION_TIMEOUT_SECONDS):
                    raise NoHandler(f"the worker of {self.id} has no subscription to {topic}")
            await self._registry.wait_for_change(self._compute_wait_timeout(now, deadline))
        return None

    def _compute_wait_timeout(self, now: float, deadline: float) -> float | None:
        """Returns the seconds until time alone can end `_wait_for_worker`, or None if it cannot."""
        instants = [deadline]
        for worker in self._registry.get_workers(self.id.type):
            ready_at = worker.ready_at[self.id.type]
            instants += (ready_at, ready_at + _REGISTRATION_TIMEOUT_SECONDS)
        return min(
            (instant - now for instant in instants if now < instant < math.inf), default=None
        )

    async def _wait_for_earlier_events(
        self, worker: Worker, context: ExtendedContext, topic: TopicId
    ) -> None:
        """Waits until the other types that the event reaches have no earlier stored message.

        `worker` delivers the event to all of its subscribed types, so sending it any sooner could
        reorder their events.
        """
        agent_type = self.id.type
        other_types = worker.find_recipient_types(topic.type) - {agent_type}
        if not (other_types and worker.has_additional_topics(other_types, agent_type)):
            return
        addresses = [f"{other_type}/{self.id.key}" for other_type in other_types]
        while not (worker.is_disconnected or worker.has_sent_event(context.message_id, agent_type)):
            if not await context.has_earlier_message(addresses):
                return
            await asyncio.sleep(_STORE_POLL_SECONDS)


def create_proxy_type(
    type_name: str, registry: WorkerRegistry, subscriptions: Collection[Subscription]
) -> AgentType:
    # An app resource cannot supply `registry`: the app is the user's, and several gateways may
    # share it.
    class BoundWorkerProxy(WorkerProxy):
        """Runs in a gRPC worker."""

        def __init__(self) -> None:
            super().__init__(registry)

    return AgentType(
        type_name,
        BoundWorkerProxy,
        topics=[entry.topic_type for entry in subscriptions if not entry.prefix],
        topic_prefixes=[entry.topic_type for entry in subscriptions if entry.prefix],
        # Agents with the same key share event frames, so their proxies must share a silo.
        group="grpc-workers",
        # An agent's state is in its worker's memory, so its proxy must not move.
        pinned=True,
        reentrant=True,
        attempts=1,
    )
