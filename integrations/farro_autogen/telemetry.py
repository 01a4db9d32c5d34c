"""AutoGen's spans and event log, which cost almost nothing unless they are collected."""

import asyncio
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from autogen_core import (
    EVENT_LOGGER_NAME,
    ROOT_LOGGER_NAME,
    Agent,
    AgentId,
    MessageContext,
    MessageHandlerContext,
    TopicId,
)
from autogen_core._telemetry import (
    MessageRuntimeTracingConfig,
    TraceHelper,
    get_telemetry_grpc_metadata,
)
from autogen_core.logging import (
    DeliveryStage,
    MessageDroppedEvent,
    MessageEvent,
    MessageHandlerExceptionEvent,
    MessageKind,
)
from opentelemetry import trace

from farro_autogen.envelope import MessageEnvelope
from farro_autogen.serializers import SerializerRegistry

log = logging.getLogger(ROOT_LOGGER_NAME)
event_log = logging.getLogger(EVENT_LOGGER_NAME)

_NO_SPAN = nullcontext()


class Telemetry:
    """Emits the spans and log events of one runtime, in the form that AutoGen's runtime does."""

    def __init__(
        self, provider: trace.TracerProvider | None, serializers: SerializerRegistry
    ) -> None:
        self._trace_helper = TraceHelper(provider, MessageRuntimeTracingConfig("FarroRuntime"))
        self._format_message = serializers.format_message
        self._is_tracing = False
        self.detect_tracer_provider()

    def detect_tracer_provider(self) -> None:
        """Enables tracing if there is a provider. A global one may be set after construction."""
        provider = self._trace_helper.tracer_provider
        if isinstance(provider, trace.ProxyTracerProvider):
            provider = trace.get_tracer_provider()
        self._is_tracing = not isinstance(
            provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider
        )

    def start_span(
        self, operation: Any, target: Any, trace_headers: Mapping[str, str] | None, **options: Any
    ) -> AbstractContextManager[trace.Span | None]:
        """Starts a span that links to the span in `trace_headers`, if tracing is enabled."""
        if not self._is_tracing:
            return _NO_SPAN
        return self._trace_helper.trace_block(operation, target, trace_headers, **options)

    def record_send(self, envelope: MessageEnvelope) -> AbstractContextManager[None]:
        """Logs the message, and returns the context manager of its "create" span."""
        self._log_message(envelope, DeliveryStage.SEND)
        return self._start_create_span(envelope) if self._is_tracing else _NO_SPAN

    async def run_handler(
        self, agent: Agent, envelope: MessageEnvelope, context: MessageContext
    ) -> Any:
        """Runs the handler of `agent` in a "process" span, and logs the outcome."""
        self._log_message(envelope, DeliveryStage.DELIVER)
        try:
            with (
                self._start_process_span(agent, envelope, context)
                if self._is_tracing
                else _NO_SPAN,
                MessageHandlerContext.populate_context(agent.id),
            ):
                reply = await agent.on_message(envelope.message, ctx=context)
        except BaseException as error:
            if not context.is_rpc and not isinstance(error, asyncio.CancelledError):
                log.exception("Error processing publish message for %s", agent.id)
            if event_log.isEnabledFor(logging.INFO):
                payload = self._format_message(envelope.message)
                event_log.info(
                    MessageHandlerExceptionEvent(
                        payload=payload, handling_agent=agent.id, exception=error
                    )
                )
            raise
        if context.is_rpc and event_log.isEnabledFor(logging.INFO):
            fields = self._describe_reply(envelope, reply)
            event_log.info(MessageEvent(**fields, delivery_stage=DeliveryStage.SEND))
        return reply

    def record_reply(self, envelope: MessageEnvelope, reply: Any) -> None:
        if self._is_tracing:
            attributes = {"message": self._format_message(reply)}
            with self.start_span(
                "ack", envelope.sender, envelope.trace_headers, attributes=attributes
            ):
                pass
        if event_log.isEnabledFor(logging.INFO):
            fields = self._describe_reply(envelope, reply)
            event_log.info(MessageEvent(**fields, delivery_stage=DeliveryStage.DELIVER))

    def log_dropped_message(self, envelope: MessageEnvelope) -> None:
        if event_log.isEnabledFor(logging.INFO):
            event_log.info(MessageDroppedEvent(**self._describe_message(envelope)))

    def log_dropped_reply(self, envelope: MessageEnvelope, reply: Any) -> None:
        if event_log.isEnabledFor(logging.INFO):
            event_log.info(MessageDroppedEvent(**self._describe_reply(envelope, reply)))

    def log_lost_event(self, envelope: MessageEnvelope, error: BaseException) -> None:
        """Logs the failure of an event that has no waiting publisher to raise `error` in."""
        log.error("An event for %s was not sent: %r", envelope.target, error)

    @contextmanager
    def _start_create_span(self, envelope: MessageEnvelope) -> Iterator[None]:
        attributes = {"message_type": type(envelope.message).__name__}
        with self.start_span("create", envelope.target, None, extraAttributes=attributes):
            envelope.trace_headers = get_telemetry_grpc_metadata()
            yield

    def _start_process_span(
        self, agent: Agent, envelope: MessageEnvelope, context: MessageContext
    ) -> AbstractContextManager[object]:
        context_fields = {
            "sender": str(context.sender),
            "topic_id": str(context.topic_id),
            "is_rpc": context.is_rpc,
            "message_id": context.message_id,
        }
        attributes = {
            "recipient_agent_type": agent.id.type,
            "recipient_agent_class": type(agent).__name__,
            "message_context": json.dumps(context_fields),
            "message": self._format_message(envelope.message),
        }
        if envelope.sender is not None:
            attributes["sender_agent_type"] = envelope.sender.type
        return self.start_span("process", agent.id, envelope.trace_headers, attributes=attributes)

    def _log_message(self, envelope: MessageEnvelope, stage: DeliveryStage) -> None:
        if event_log.isEnabledFor(logging.INFO):
            fields = self._describe_message(envelope)
            if stage is DeliveryStage.DELIVER and isinstance(envelope.target, TopicId):
                fields["receiver"] = None
            event_log.info(MessageEvent(**fields, delivery_stage=stage))

    def _describe_message(self, envelope: MessageEnvelope) -> dict[str, Any]:
        is_direct = isinstance(envelope.target, AgentId)
        return {
            "payload": self._format_message(envelope.message),
            "sender": envelope.sender,
            "receiver": envelope.target,
            "kind": MessageKind.DIRECT if is_direct else MessageKind.PUBLISH,
        }

    def _describe_reply(self, envelope: MessageEnvelope, reply: Any) -> dict[str, Any]:
        return {
            "payload": self._format_message(reply),
            "sender": envelope.target,
            "receiver": envelope.sender,
            "kind": MessageKind.RESPOND,
        }
