"""Sends a runtime's calls and events to its cluster."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from autogen_core import AgentId, TopicId

from farro.codec import PLAIN_CODEC
from farro.errors import AgentError, TurnEnded
from farro.messages import Encoded
from farro_autogen.cluster.agent_adapter import AgentAdapter, SharedAdapterState
from farro_autogen.cluster.event_receiver import ORIGIN_HEADER
from farro_autogen.cluster.session import ClusterSession
from farro_autogen.cluster.type_scopes import TypeScopes
from farro_autogen.envelope import MESSAGE_ID_HEADER, MessageEnvelope
from farro_autogen.errors import rebuild_error
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.local.subscriptions import SubscriptionTable
from farro_autogen.serializers import SerializerRegistry
from farro_autogen.telemetry import Telemetry
from farro_silo.extensions import ExtendedContext, Headers, decode_named_reply, find_context

_BACKLOG_POLL_SECONDS = 0.01


class ClusterTransport:
    """Encodes messages and sends them through `session`, within the sender's turn if it has one."""

    def __init__(
        self,
        *,
        session: ClusterSession,
        scopes: TypeScopes,
        adapter_state: SharedAdapterState,
        subscriptions: SubscriptionTable,
        serializers: SerializerRegistry,
        telemetry: Telemetry,
        in_flight: InFlightTracker,
    ) -> None:
        self.session = session
        self.is_local_type = scopes.is_local_type
        self._is_team_private = scopes.is_team_private
        self._adapter_state = adapter_state
        self._subscriptions = subscriptions
        self._serializers = serializers
        self._telemetry = telemetry
        self._in_flight = in_flight
        self._pending_publishes: set[asyncio.Future[bytes]] = set()

    def find_sender_context(self) -> ExtendedContext | None:
        """Returns the caller's turn, if that is a running turn of an agent of this runtime.

        Returns None in a task that has outlived the handler that created it.
        """
        context = find_context()
        if context is None or not isinstance(adapter := context.instance, AgentAdapter):
            return None
        if context.is_rolled_back:
            raise asyncio.CancelledError  # The turn's re-execution will send the message.
        is_own_agent = adapter.shared_state is self._adapter_state
        return context if is_own_agent and not context.is_ended else None

    async def prepare_publish(self, context: ExtendedContext) -> ExtendedContext | None:
        """Waits until the turn `context` may publish. Returns it, or None if it has ended."""
        with suppress(TurnEnded):
            await context.prepare_effect()
        if context.is_rolled_back:
            raise asyncio.CancelledError
        return _discard_if_ended(context)

    async def call_agent(self, envelope: MessageEnvelope) -> Any:
        message = self._serializers.encode(envelope.message)
        target, sender = str(envelope.target), _format_sender(envelope.sender)
        self._in_flight.count += 1
        try:
            reply = await self._send_call(
                target, message, sender, _create_headers(envelope), envelope.sender_context
            )
        finally:
            self._in_flight.end_operation()
        return self._serializers.decode_reply(decode_named_reply(reply), envelope.message)

    async def send_management_request(
        self, agent_id: AgentId, request_name: str, argument: Any = None
    ) -> Any:
        """Sends one of the requests that `AgentAdapter` answers, even if the runtime is stopped."""
        request, context = (
            Encoded(request_name, PLAIN_CODEC.encode(argument)),
            self.find_sender_context(),
        )
        async with self.session.ensure_joined():
            reply = await self._send_call(
                str(agent_id), request, sender=None, headers=None, context=context
            )
        return PLAIN_CODEC.decode(decode_named_reply(reply).body)

    def must_store_event(self, topic: TopicId) -> bool:
        return not self._is_team_private_event(self._subscriptions.find_recipients(topic))

    def publish_event(self, envelope: MessageEnvelope, recipients: list[AgentId]) -> None:
        """Resolves `envelope` once its event is stored, or at once if it is private to a team."""
        if self._is_team_private_event(recipients):
            envelope.set_result(None)
            return
        headers, encoded_sender = _create_headers(envelope), self.session.encoded_sender
        if not self.session.is_silo and recipients:
            headers = {**(headers or {}), ORIGIN_HEADER: encoded_sender.router.id}
        message, sender = self._serializers.encode(envelope.message), envelope.sender
        context = _discard_if_ended(envelope.sender_context)
        stored = encoded_sender.publish(
            str(envelope.target), message, _format_sender(sender), headers, context
        ).future
        self._in_flight.count += 1
        self._pending_publishes.add(stored)
        stored.add_done_callback(partial(self._finish_publish, envelope))

    async def flush_events(self) -> None:
        """Waits until every event published so far is stored or has failed."""
        if self._pending_publishes:
            await asyncio.wait(self._pending_publishes)

    async def wait_until_idle(self) -> None:
        """Waits until this runtime is idle and no hosted type has a stored message to process.

        Returns early if the runtime records a failure.
        """
        in_flight, client, idle_poll_count = self._in_flight, self.session.client, 0
        # One idle poll is not enough, because an event may be in transit to a listener.
        while idle_poll_count < 2 and in_flight.failure is None:
            await asyncio.sleep(_BACKLOG_POLL_SECONDS)
            await in_flight.wait_until_idle()
            backlog_types = (await client.backlog()).waiting.keys()
            is_idle = not in_flight.count and backlog_types.isdisjoint(client.view.placements)
            idle_poll_count = idle_poll_count + 1 if is_idle else 0

    async def _send_call(
        self,
        target: str,
        message: Encoded,
        sender: str | None,
        headers: Headers,
        context: ExtendedContext | None,
    ) -> bytes:
        """Sends a nested call of the turn `context`, or a client's call if that turn has ended."""
        session = self.session
        try:
            if context is not None:
                with suppress(TurnEnded):
                    return await session.encoded_sender.call(
                        target, message, sender, headers, context
                    )
                if context.is_rolled_back:
                    raise asyncio.CancelledError
            return await session.encoded_sender.call(target, message, sender, headers, None)
        except AgentError as error:
            raise rebuild_error(error) from None

    def _is_team_private_event(self, recipients: list[AgentId]) -> bool:
        types = [recipient.type for recipient in recipients]
        return any(map(self._is_team_private, types)) and all(map(self.is_local_type, types))

    def _finish_publish(self, envelope: MessageEnvelope, stored: asyncio.Future[bytes]) -> None:
        self._pending_publishes.discard(stored)
        if (error := stored.exception()) is None:
            envelope.set_result(None)
        elif envelope.future is not None and not envelope.future.done():
            envelope.set_exception(error)
        else:
            self._telemetry.log_lost_event(envelope, error)
            self._in_flight.record_failure(error)
        self._in_flight.end_operation()


def _discard_if_ended(context: ExtendedContext | None) -> ExtendedContext | None:
    return None if context is None or context.is_ended else context


def _format_sender(sender: AgentId | None) -> str | None:
    return None if sender is None else str(sender)


def _create_headers(envelope: MessageEnvelope) -> Headers:
    if envelope.message_id is None:
        return dict(envelope.trace_headers) if envelope.trace_headers else None
    return {**(envelope.trace_headers or {}), MESSAGE_ID_HEADER: envelope.message_id}
