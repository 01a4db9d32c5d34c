"""The grain that wraps each AutoGen agent that a cluster hosts.

The grain is reentrant, because AutoGen's handlers interleave. If the agent is *durable*, meaning
that it has `save_state` and `load_state`, the state that it saves after each handler becomes the
grain's state. Otherwise the grain is pinned.
"""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import autogen_core
from autogen_core import CancellationToken

from farro import Agent, Context, handler
from farro.agent_type import AgentType
from farro.codec import PLAIN_CODEC, get_codec
from farro.messages import Encoded
from farro.subscriptions import Subscription
from farro_autogen.cluster.reply_cache import ReplyCache
from farro_autogen.envelope import MESSAGE_ID_HEADER, MessageEnvelope
from farro_autogen.errors import INTERRUPTIONS, to_agent_error
from farro_autogen.local.agent_registry import AgentRegistry, is_durable_class
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.serializers import (
    ENCODED_NONE,
    PLAIN_VALUE_NAME,
    ClassesByName,
    SerializerRegistry,
    find_handler_classes,
)
from farro_autogen.telemetry import Telemetry
from farro_client.protocol.idempotency import compute_digest
from farro_silo.extensions import ExtendedContext, get_context, get_sender

# The names of the management requests, which the adapter answers without running a handler.
GET_METADATA, SAVE_STATE, LOAD_STATE = "$metadata", "$save_state", "$load_state"


@dataclass
class SharedAdapterState:
    """The state that a runtime's adapters share with one another and with its session."""

    is_leaving: bool = False
    """True from the time the runtime begins to leave its cluster until it next joins."""
    state_digests_at_stop: dict[autogen_core.AgentId, str] = field(default_factory=dict)
    """The durable instances that stay in memory after `stop`, so that a program can inspect them,
    each with the digest of its state."""
    reply_cache: ReplyCache = field(default_factory=ReplyCache)
    pending_registrations: set[asyncio.Future[None]] = field(default_factory=set)
    """A future for each type or subscription that is being added to the cluster."""


@dataclass
class AdapterState:
    """The stored state of an adapter."""

    saved: dict[str, Any] | None = None
    """The last result of the agent's `save_state`, or None if it has never been saved."""


_STATE_CODEC = get_codec(AdapterState)


class AgentAdapter(Agent[AdapterState]):
    """Runs the handlers of one AutoGen agent as turns of a grain, and persists its state."""

    def __init__(
        self,
        *,
        agents: AgentRegistry,
        serializers: SerializerRegistry,
        telemetry: Telemetry,
        in_flight: InFlightTracker,
        shared_state: SharedAdapterState,
        message_classes: ClassesByName,
    ) -> None:
        self.shared_state = shared_state
        self._agents = agents
        self._serializers = serializers
        self._telemetry = telemetry
        self._in_flight = in_flight
        self._message_classes = message_classes
        self._state_lock = asyncio.Lock()
        self._running_turns: set[ExtendedContext] = set()

    async def on_activate(self) -> None:
        agents = self._agents
        self._agent_id = agent_id = autogen_core.AgentId(self.id.type, self.id.key)
        self._snapshot = _STATE_CODEC.encode(self.state)
        try:
            # Another silo may have changed the state since this process last had the instance.
            digest_at_stop = self.shared_state.state_digests_at_stop.pop(agent_id, None)
            is_current = digest_at_stop == self._compute_state_digest()
            if not is_current and is_durable_class(type(agents.instances.get(agent_id))):
                await agents.discard_instance(agent_id)
            self._agent = await agents.get_or_create(agent_id)
            self._is_durable = is_durable_class(type(self._agent))
            if self._is_durable and not is_current and self.state.saved is not None:
                await self._agent.load_state(
                    PLAIN_CODEC.decode(PLAIN_CODEC.encode(self.state.saved))
                )
        except Exception as error:
            if get_context().topic is not None:
                self._in_flight.record_failure(error)
            raise to_agent_error(error) from None

    async def on_deactivate(self) -> None:
        # A cancelled handler or a background task may have changed the agent since the last save.
        await self._save_state()
        if self._is_durable and self.shared_state.is_leaving:
            self.shared_state.state_digests_at_stop[self._agent_id] = self._compute_state_digest()
        elif self._is_durable:
            await self._agents.discard_instance(self._agent_id)

    @handler
    async def receive_message(self, message: Encoded, ctx: Context) -> Encoded:
        in_flight, context = self._in_flight, get_context()
        in_flight.count += 1
        try:
            if message.name in (GET_METADATA, SAVE_STATE, LOAD_STATE):
                reply = await self._handle_management_request(message)
                await self._save_state()
            elif self._is_durable:
                reply = await self._run_handler_and_save(message, context)
            elif context.is_call:
                reply = await self._run_handler_once(message, context)
            else:
                reply = await self._run_handler(message, context)
        except INTERRUPTIONS:
            raise
        except BaseException as error:
            if ctx.topic is not None:
                in_flight.record_failure(error)
            raise to_agent_error(error) from None
        finally:
            in_flight.end_operation()
        return reply

    async def _run_handler_and_save(self, message: Encoded, context: ExtendedContext) -> Encoded:
        context.require_commit()
        may_be_resent = context.has_key
        if self._running_turns or may_be_resent or self._state_lock.locked():
            await self._save_state()
        self._running_turns.add(context)
        try:
            reply = await self._run_handler(message, context)
            if context.is_cancelled:
                raise asyncio.CancelledError  # The handler ignored its cancellation token.
        except GeneratorExit, KeyboardInterrupt:
            raise
        except BaseException:
            # As in AutoGen, the agent keeps the failed handler's changes, unless a resend with the
            # same idempotency key would apply them a second time.
            await (self._restore_or_save_state(context) if may_be_resent else self._save_state())
            raise
        else:
            await self._save_state()
        finally:
            self._running_turns.discard(context)
        return reply

    async def _run_handler_once(self, message: Encoded, context: ExtendedContext) -> Encoded:
        """Runs the handler, unless the reply cache shows that `message` is a duplicate."""
        cache, message_id, reply = self.shared_state.reply_cache, context.message_id, None
        call = context.find_sequenced_call()
        if context.may_be_duplicate and (cached_reply := await cache.find_reply(message_id, call)):
            return cached_reply
        cache.begin_call(message_id)
        try:
            reply = await self._run_handler(message, context)
        finally:
            cache.end_call(message_id, call, reply)
        return reply

    async def _run_handler(self, message: Encoded, context: ExtendedContext) -> Encoded:
        headers, topic = context.headers, context.topic
        sender_address = get_sender(context.sender, headers)
        sender = None if sender_address is None else autogen_core.AgentId.from_str(sender_address)
        if topic is not None and sender == self._agent_id:
            return ENCODED_NONE
        # AutoGen adds an agent's serializers only after its type and its subscriptions.
        pending_registrations = self.shared_state.pending_registrations
        while pending_registrations and message.name not in self._message_classes:
            await asyncio.wait(pending_registrations)
        token = CancellationToken()
        envelope = MessageEnvelope(
            self._serializers.decode(message, self._message_classes),
            sender,
            self._agent_id if topic is None else autogen_core.TopicId(topic.type, topic.source),
            token,
            message_id=(headers and headers.get(MESSAGE_ID_HEADER)) or context.message_id,
            trace_headers=headers,
        )
        context.set_cancel_callback(token.cancel)
        message_context = envelope.create_message_context()
        reply = await self._telemetry.run_handler(self._agent, envelope, message_context)
        return self._serializers.encode(reply) if context.is_call else ENCODED_NONE

    async def _handle_management_request(self, request: Encoded) -> Encoded:
        if request.name == GET_METADATA:
            return Encoded(PLAIN_VALUE_NAME, PLAIN_CODEC.encode(self._agent.metadata))
        if request.name == SAVE_STATE:
            return Encoded(
                PLAIN_VALUE_NAME, PLAIN_CODEC.encode(dict(await self._agent.save_state()))
            )
        await self._agent.load_state(PLAIN_CODEC.decode(request.body))
        return ENCODED_NONE

    def _compute_state_digest(self) -> str:
        return compute_digest(PLAIN_CODEC.encode(self.state.saved))

    async def _save_state(self) -> None:
        """Copies the agent's state to the grain's.

        A change is attributed to every running turn, because any of them may have made it.
        """
        if not self._is_durable:
            return
        async with self._state_lock:
            snapshot = _STATE_CODEC.encode(AdapterState(dict(await self._agent.save_state())))
            if snapshot != self._snapshot:
                self._snapshot, self.state = snapshot, _STATE_CODEC.decode(snapshot)
                for context in self._running_turns:
                    context.mark_state_modified()

    async def _restore_or_save_state(self, context: ExtendedContext) -> None:
        """Undoes the changes of the failed turn `context`, if no other turn is running.

        Otherwise another turn's changes may be mixed with them, so all of them are saved.
        """
        async with self._state_lock:
            if self._running_turns == {context}:
                await self._agent.load_state(_STATE_CODEC.decode(self._snapshot).saved)
                return
        await self._save_state()


@dataclass(frozen=True, kw_only=True)
class AdapterTypeFactory:
    """Creates the Farro agent type that hosts each AutoGen agent type of one runtime."""

    agents: AgentRegistry
    serializers: SerializerRegistry
    telemetry: Telemetry
    in_flight: InFlightTracker
    shared_state: SharedAdapterState
    turn_timeout: float

    def create_type(self, type_name: str, subscriptions: Collection[Subscription]) -> AgentType:
        factory, registration = self, self.agents.types[type_name]
        message_classes = find_handler_classes(registration.cls or object)

        # App resources cannot supply these arguments: the app is the user's, and several runtimes
        # may share it.
        class BoundAgentAdapter(AgentAdapter):
            __doc__ = registration.cls.__doc__ if registration.cls else None

            def __init__(self) -> None:
                super().__init__(
                    agents=factory.agents,
                    serializers=factory.serializers,
                    telemetry=factory.telemetry,
                    in_flight=factory.in_flight,
                    shared_state=factory.shared_state,
                    message_classes=message_classes,
                )

        return AgentType(
            type_name,
            BoundAgentAdapter,
            topics=[entry.topic_type for entry in subscriptions if not entry.prefix],
            topic_prefixes=[entry.topic_type for entry in subscriptions if entry.prefix],
            reentrant=True,
            turn_limit=self.turn_timeout,
            pinned=registration.factory is None or not is_durable_class(registration.cls),
            # A failed event is not rolled back, so a second attempt would repeat its changes.
            attempts=1,
            is_mirrored=True,
        )
