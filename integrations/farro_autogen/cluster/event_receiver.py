"""Receives the cluster's events for the local agents of a client runtime."""

import asyncio
import logging

from autogen_core import AgentId, TopicId

from farro import FarroError, RawMessage
from farro.codec import decompress
from farro.messages import Encoded
from farro.stored_message import StoredMessage
from farro_autogen.cluster.type_scopes import TypeScopes
from farro_autogen.envelope import MESSAGE_ID_HEADER, MessageEnvelope
from farro_autogen.local.event_fan_out import EventFanOut
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.local.subscriptions import SubscriptionTable
from farro_autogen.serializers import SerializerRegistry
from farro_autogen.telemetry import Telemetry
from farro_client import Client
from farro_client.topic_listener import Listener
from farro_silo.extensions import get_sender

ORIGIN_HEADER = "origin"
"""The header that names the publisher's router, if the publisher delivered the event locally."""

_RETRY_DELAY_SECONDS = 1.0

log = logging.getLogger("farro.autogen")


class EventReceiver:
    """Runs a listener for each topic type that a local agent type subscribes to."""

    def __init__(
        self,
        *,
        scopes: TypeScopes,
        subscriptions: SubscriptionTable,
        serializers: SerializerRegistry,
        fan_out: EventFanOut,
        telemetry: Telemetry,
        in_flight: InFlightTracker,
    ) -> None:
        self._scopes = scopes
        self._subscriptions = subscriptions
        self._serializers = serializers
        self._fan_out = fan_out
        self._telemetry = telemetry
        self._in_flight = in_flight
        self._tasks_by_topic_type: dict[str, asyncio.Task[None]] = {}

    async def start_listener(self, client: Client, topic_type: str) -> None:
        """Listens to `topic_type` through `client`, unless a listener for it exists."""
        if topic_type not in self._tasks_by_topic_type:
            listener = client.listen(topic_type)
            self._tasks_by_topic_type[topic_type] = asyncio.create_task(
                self._receive_events(client, topic_type, listener)
            )
            await listener.__aenter__()

    def stop_listeners(self) -> None:
        while self._tasks_by_topic_type:
            _, task = self._tasks_by_topic_type.popitem()
            task.cancel()

    async def _receive_events(
        self, client: Client, topic_type: str, listener: Listener[RawMessage]
    ) -> None:
        while True:
            try:
                self._deliver_event(await listener.receive_encoded(), client.router.id)
            except FarroError as error:
                log.error("events of the topic type %s may have been missed: %s", topic_type, error)
                listener.close()
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                listener = client.listen(topic_type)
            except StopAsyncIteration:
                return

    def _deliver_event(self, event: StoredMessage, router_id: str) -> None:
        headers = event.headers or {}
        if headers.get(ORIGIN_HEADER) == router_id:
            return  # This runtime published the event, and has already delivered it locally.
        topic = TopicId.from_str(event.topic or "")
        sender_address = get_sender(event.sender, headers)
        envelope = MessageEnvelope(
            message=None,
            sender=None,
            target=topic,
            cancellation_token=None,
            message_id=headers.get(MESSAGE_ID_HEADER, event.id),
            trace_headers=headers,
        )
        try:
            envelope.sender = None if sender_address is None else AgentId.from_str(sender_address)
            encoded = Encoded(event.name, decompress(event.body))
            envelope.message = self._serializers.decode(encoded, {})
        except Exception as error:
            self._telemetry.log_lost_event(envelope, error)
            self._in_flight.record_failure(error)
            return
        recipients = self._subscriptions.find_recipients(topic)
        self._fan_out.deliver_event(
            envelope, [agent for agent in recipients if self._scopes.is_local_type(agent.type)]
        )
