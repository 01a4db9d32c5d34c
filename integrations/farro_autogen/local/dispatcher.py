"""Routes the messages that one runtime sends.

A message first enters the intervention queue, which passes it through the intervention handlers.
It then goes to the cluster or to a local agent. A reply returns through the same queue. A call or a
reply bypasses the queue if the queue is empty and the runtime has no intervention handlers.
"""

import asyncio
from collections import deque
from typing import Any, Protocol

from autogen_core import AgentId, TopicId

from farro_autogen.envelope import MessageEnvelope
from farro_autogen.local.agent_registry import AgentRegistry
from farro_autogen.local.event_fan_out import EventFanOut
from farro_autogen.local.grains import Delivery, LocalGrains, QueuedMessage
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.local.interventions import InterventionChain
from farro_autogen.local.subscriptions import SubscriptionTable
from farro_autogen.telemetry import Telemetry


class RemoteTransport(Protocol):
    """What the dispatcher needs in order to reach agents that a cluster hosts."""

    def is_local_type(self, agent_type: str) -> bool:
        """Returns whether agents of `agent_type` run in this process, outside the cluster."""

    async def call_agent(self, envelope: MessageEnvelope) -> Any: ...

    def publish_event(self, envelope: MessageEnvelope, recipients: list[AgentId]) -> None:
        """Resolves `envelope` once its event is stored.

        `recipients` are the agents that this runtime's own subscriptions match.
        """


class LocalDispatcher:
    """Orders, intercepts and routes a runtime's messages, and buffers them while it is stopped.

    `transport` is None for a runtime that has no cluster.
    """

    def __init__(
        self,
        *,
        agents: AgentRegistry,
        subscriptions: SubscriptionTable,
        interventions: InterventionChain,
        grains: LocalGrains,
        fan_out: EventFanOut,
        transport: RemoteTransport | None,
        telemetry: Telemetry,
        in_flight: InFlightTracker,
    ) -> None:
        self._agents = agents
        self._subscriptions = subscriptions
        self._interventions = interventions
        self._grains = grains
        self._fan_out = fan_out
        self._transport = transport
        self._telemetry = telemetry
        self._in_flight = in_flight
        self._is_open = self._is_draining = False
        self._buffered: deque[QueuedMessage] = deque()
        """The messages that were sent while the runtime was stopped."""
        self._buffer_waiters: list[asyncio.Future[None]] = []
        self._queue_length = 0
        self._generation = 0
        """Incremented by `close`, which invalidates the messages that are in the queue."""

    @property
    def unprocessed_count(self) -> int:
        return len(self._buffered) + self._queue_length

    @property
    def can_bypass_queue(self) -> bool:
        return self._is_open and not (self._queue_length or self._interventions.handlers)

    def activate_grains(self) -> None:
        """Prepares to run handlers on the caller's event loop, with its context variables."""
        self._grains.activate()

    def open(self) -> None:
        """Starts to dispatch messages, beginning with the buffered ones."""
        self._is_open = True
        while self._buffered:
            self._enqueue(self._buffered.popleft())

    def close(self) -> None:
        """Discards the messages in the intervention queue, and buffers later ones."""
        self._is_open = False
        self._generation += 1

    async def abort(self) -> None:
        """Closes the dispatcher, and cancels the running handlers."""
        self.close()
        await self._grains.cancel_turns()

    def begin_drain(self) -> None:
        """Lets agents send through the closed dispatcher until `end_drain`."""
        self._is_draining = True

    def end_drain(self) -> None:
        self._is_draining = False

    def fail_buffered_messages(self, error: BaseException) -> None:
        """Fails with `error` each buffered message whose sender is waiting for it."""
        for queued in list(self._buffered):
            if queued.envelope.future is not None:
                self._buffered.remove(queued)
                queued.envelope.set_exception(error)

    async def process_next(self) -> None:
        """Waits for a buffered message, and passes it through the intervention queue."""
        loop = asyncio.get_running_loop()
        while not self._buffered:
            self._buffer_waiters.append(waiter := loop.create_future())
            try:
                await waiter
            finally:
                self._buffer_waiters.remove(waiter)
        self.activate_grains()
        queued = self._buffered.popleft()
        queued.processed = loop.create_future()
        self._enqueue(queued)
        await queued.processed

    def dispatch_message(self, envelope: MessageEnvelope) -> None:
        if self.can_bypass_queue and isinstance(envelope.target, AgentId):
            self._route_call(envelope, envelope.target)
        elif self._is_open or self._is_allowed_after_close(envelope):
            self._enqueue(QueuedMessage(self._process_queued, envelope))
        else:
            self._buffered.append(QueuedMessage(self._process_queued, envelope))
            for waiter in self._buffer_waiters:
                if not waiter.done():
                    waiter.set_result(None)

    def _is_allowed_after_close(self, envelope: MessageEnvelope) -> bool:
        """Returns whether a draining silo may be waiting for the sender of `envelope`.

        The silo waits for its running turns, which may in turn be waiting for local agents.
        """
        return envelope.sender_context is not None or (
            self._is_draining and envelope.sender is not None
        )

    def _enqueue(self, queued: QueuedMessage) -> None:
        queued.generation = self._generation
        self._queue_length += 1
        self._grains.enqueue_message(queued)

    async def _process_queued(self, queued: QueuedMessage) -> None:
        envelope: MessageEnvelope = queued.envelope
        target, is_stale = envelope.target, queued.generation != self._generation
        try:
            if queued.is_reply:
                await self._interventions.intercept_reply(envelope, queued.reply)
            elif is_stale and not self._is_allowed_after_close(envelope):
                reason = f"The runtime stopped before the message was delivered to {target}"
                envelope.set_exception(RuntimeError(reason))
            elif await self._interventions.intercept_message(envelope):
                if isinstance(target, AgentId):
                    self._route_call(envelope, target)
                else:
                    self._route_event(envelope, target)
        except Exception as error:
            if envelope.future is None:
                self._telemetry.log_lost_event(envelope, error)
                self._in_flight.record_failure(error)
            envelope.set_exception(error)
        finally:
            self._queue_length -= 1
            if queued.processed is not None and not queued.processed.done():
                queued.processed.set_result(None)

    def _route_call(self, envelope: MessageEnvelope, recipient: AgentId) -> None:
        is_local = self._transport is None or self._transport.is_local_type(recipient.type)
        self._grains.start_delivery(
            Delivery(self._run_call, envelope, recipient if is_local else None)
        )

    def _route_event(self, envelope: MessageEnvelope, topic: TopicId) -> None:
        recipients = self._subscriptions.find_recipients(topic)
        if (transport := self._transport) is not None:
            transport.publish_event(envelope, recipients)
            recipients = [agent for agent in recipients if transport.is_local_type(agent.type)]
        self._fan_out.deliver_event(envelope, recipients)

    async def _run_call(self, delivery: Delivery) -> None:
        envelope: MessageEnvelope = delivery.envelope
        recipient: AgentId | None = delivery.recipient
        try:
            if recipient is not None:
                with self._telemetry.start_span("send", recipient, envelope.trace_headers):
                    agent = self._agents.instances.get(recipient)
                    agent = agent or await self._agents.get_or_create(recipient)
                    context = envelope.create_message_context()
                    reply = await self._telemetry.run_handler(agent, envelope, context)
            else:
                reply = await self._call_remote_agent(envelope)
        except BaseException as error:
            envelope.set_exception(error)
            return
        if self._queue_length or self._interventions.handlers:
            self._enqueue(QueuedMessage(self._process_queued, envelope, is_reply=True, reply=reply))
        else:
            self._telemetry.record_reply(envelope, reply)
            envelope.set_result(reply)

    async def _call_remote_agent(self, envelope: MessageEnvelope) -> Any:
        """Calls the cluster. If the caller stops waiting, the handler's token is cancelled."""
        future, task = envelope.future, asyncio.current_task()
        assert self._transport is not None and future is not None and task is not None
        if future.done():
            raise asyncio.CancelledError

        def cancel_call(_: object) -> None:
            if is_in_flight:
                task.cancel()

        is_in_flight = True
        future.add_done_callback(cancel_call)
        try:
            return await self._transport.call_agent(envelope)
        finally:
            is_in_flight = False
