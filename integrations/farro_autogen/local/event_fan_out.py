"""Delivers an event to its recipients in this process."""

from contextlib import nullcontext

import msgspec
from autogen_core import AgentId
from opentelemetry import trace

from farro_autogen.envelope import MessageEnvelope
from farro_autogen.local.agent_registry import AgentRegistry
from farro_autogen.local.grains import Delivery, LocalGrains
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.telemetry import Telemetry


class _PublishSpan(msgspec.Struct):
    """An event's "publish" span, which stays open until the event's last handler has ended."""

    span: trace.Span
    remaining_handlers: int


class EventFanOut:
    """Runs the local handlers of events, whether they were published here or in the cluster."""

    def __init__(
        self,
        *,
        agents: AgentRegistry,
        grains: LocalGrains,
        telemetry: Telemetry,
        in_flight: InFlightTracker,
    ) -> None:
        self._agents = agents
        self._grains = grains
        self._telemetry = telemetry
        self._in_flight = in_flight

    def deliver_event(self, envelope: MessageEnvelope, recipients: list[AgentId]) -> None:
        """Enqueues the event for all `recipients` except its sender, before any handler runs."""
        recipients = [recipient for recipient in recipients if recipient != envelope.sender]
        with self._telemetry.start_span(
            "publish", envelope.target, envelope.trace_headers, end_on_exit=not recipients
        ) as span:
            publish_span = None if span is None else _PublishSpan(span, len(recipients))
        run_handler = self._run_handler
        for recipient in recipients:
            self._grains.start_delivery(Delivery(run_handler, envelope, recipient, publish_span))

    async def _run_handler(self, delivery: Delivery) -> None:
        envelope: MessageEnvelope = delivery.envelope
        publish_span: _PublishSpan | None = delivery.publish_span
        try:
            with nullcontext() if publish_span is None else trace.use_span(publish_span.span):
                agent = self._agents.instances.get(delivery.recipient)
                agent = agent or await self._agents.get_or_create(delivery.recipient)
                context = envelope.create_message_context()
                await self._telemetry.run_handler(agent, envelope, context)
        except BaseException as error:
            self._in_flight.record_failure(error)
        finally:
            if publish_span is not None:
                publish_span.remaining_handlers -= 1
                if not publish_span.remaining_handlers:
                    publish_span.span.end()
