"""The two in-process grains on whose turns a runtime's local work runs.

The *intervention queue* is not reentrant, so it processes one message or reply at a time. The
*handler executor* is reentrant, so its turns start in order and then interleave, as AutoGen's
handlers do. Each work item carries the coroutine function that processes it.

The items' fields are annotated `Any` because they are passed by reference, and Farro would reject
a message class with fields that it cannot encode.
"""

import asyncio
from typing import Any

import msgspec

from farro import Agent, handler
from farro.agent_type import AgentType
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_silo.extensions import InProcessHost


class QueuedMessage(msgspec.Struct):
    """A work item of the intervention queue: a message, or the reply to that message."""

    process: Any
    """The coroutine function that is called with this item."""
    envelope: Any
    is_reply: bool = False
    reply: Any = None
    generation: int = 0
    """The dispatcher's generation when the item was enqueued."""
    processed: Any = None
    """An optional future that resolves once the item has been processed."""


class Delivery(msgspec.Struct):
    """A work item of the handler executor: one message for one recipient."""

    process: Any
    """The coroutine function that is called with this item."""
    envelope: Any
    recipient: Any
    """The `AgentId` of a local agent, or None for a call to the cluster."""
    publish_span: Any = None


class _InterventionQueue(Agent[None]):
    """The grain that processes queued messages serially."""

    def __init__(self, in_flight: InFlightTracker) -> None:
        self._in_flight = in_flight

    @handler
    async def process(self, queued: QueuedMessage) -> None:
        try:
            await queued.process(queued)
        finally:
            self._in_flight.end_operation()


class _HandlerExecutor(Agent[None]):
    """The grain that processes deliveries concurrently."""

    def __init__(self, in_flight: InFlightTracker) -> None:
        self._in_flight = in_flight

    @handler
    async def process(self, delivery: Delivery) -> None:
        try:
            await delivery.process(delivery)
        finally:
            self._in_flight.end_operation()


_QUEUE_TYPE = AgentType("autogen.intervention_queue", _InterventionQueue)
_EXECUTOR_TYPE = AgentType("autogen.handler_executor", _HandlerExecutor, reentrant=True)


class LocalGrains:
    """Hosts one runtime's two grains, and counts their work items as in flight."""

    def __init__(self, in_flight: InFlightTracker) -> None:
        self._in_flight = in_flight
        self._loop: asyncio.AbstractEventLoop | None = None

    def activate(self) -> None:
        """Activates the grains on the running event loop, unless they are active on it already."""
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._host = loop, InProcessHost()
            self._queue = self._host.activate(_QUEUE_TYPE, _InterventionQueue(self._in_flight))
            self._executor = self._host.activate(_EXECUTOR_TYPE, _HandlerExecutor(self._in_flight))
        # As in AutoGen, handlers see the context variables of the task that started the runtime.
        self._host.inherit_context()

    def enqueue_message(self, queued: QueuedMessage) -> None:
        self._in_flight.count += 1
        self._host.enqueue(self._queue, queued)

    def start_delivery(self, delivery: Delivery) -> None:
        self._in_flight.count += 1
        self._host.enqueue(self._executor, delivery)

    async def cancel_turns(self) -> None:
        await self._host.cancel_turns()
