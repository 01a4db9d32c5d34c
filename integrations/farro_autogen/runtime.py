"""An implementation of AutoGen's `AgentRuntime` on Farro."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

from autogen_core import (
    Agent,
    AgentId,
    AgentMetadata,
    AgentRuntime,
    AgentType,
    CancellationToken,
    InterventionHandler,
    MessageSerializer,
    Subscription,
    TopicId,
)
from autogen_core.exceptions import NotAccessibleError
from opentelemetry.trace import TracerProvider

from farro import App, ConfigurationError
from farro_autogen.cluster.agent_adapter import GET_METADATA, LOAD_STATE, SAVE_STATE
from farro_autogen.cluster.factory import create_transport
from farro_autogen.cluster.transport import ClusterTransport
from farro_autogen.envelope import MessageEnvelope
from farro_autogen.lifecycle import RuntimeLifecycle, wait_for_signal
from farro_autogen.local.agent_registry import AgentRegistry, Registration
from farro_autogen.local.dispatcher import LocalDispatcher
from farro_autogen.local.event_fan_out import EventFanOut
from farro_autogen.local.grains import LocalGrains
from farro_autogen.local.in_flight_tracker import InFlightTracker
from farro_autogen.local.interventions import InterventionChain
from farro_autogen.local.subscriptions import SubscriptionTable, to_farro_subscription
from farro_autogen.serializers import SerializerRegistry
from farro_autogen.telemetry import Telemetry

DEFAULT_TIMEOUT = 3600.0

_CONDITION_POLL_SECONDS = 0.05


class FarroRuntime(AgentRuntime):
    """An AutoGen runtime that runs in one process, as a silo, or as a client of silos.

    Given only the first three arguments, which are AutoGen's, it is a drop-in replacement for
    `SingleThreadedAgentRuntime`.

    Args:
        connect: The addresses of silos. The runtime is then a client, and `options` are passed to
            `Client`.
        app: Native agents for the runtime's silo to host as well.
        timeout: The seconds that a message to an agent in the cluster may take.
        options: Settings of a `Silo`, such as `etcd` and `store`. Any of them makes the process a
            silo.
    """

    def __init__(
        self,
        *,
        intervention_handlers: list[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
        ignore_unhandled_exceptions: bool = True,
        connect: str | Sequence[str] | None = None,
        app: App | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        if connect is not None and (app is not None or options.keys() & {"etcd", "store"}):
            raise ConfigurationError("connect= makes a client, which has no app=, etcd= or store=")
        self._agents = agents = AgentRegistry(self)
        self._subscriptions = SubscriptionTable()
        self._serializers = SerializerRegistry()
        self._telemetry = telemetry = Telemetry(tracer_provider, self._serializers)
        self._in_flight = in_flight = InFlightTracker(
            ignore_failures=ignore_unhandled_exceptions, on_failure=self._on_unhandled_exception
        )
        grains = LocalGrains(in_flight)
        fan_out = EventFanOut(
            agents=agents, grains=grains, telemetry=telemetry, in_flight=in_flight
        )
        self._transport: ClusterTransport | None = None
        if connect is not None or app is not None or options:
            self._transport = create_transport(
                seeds=connect,
                app=app,
                options=options,
                timeout=timeout,
                agents=agents,
                subscriptions=self._subscriptions,
                serializers=self._serializers,
                fan_out=fan_out,
                telemetry=telemetry,
                in_flight=in_flight,
            )
        handlers = [] if intervention_handlers is None else intervention_handlers
        self._dispatcher = LocalDispatcher(
            agents=agents,
            subscriptions=self._subscriptions,
            interventions=InterventionChain(handlers, telemetry),
            grains=grains,
            fan_out=fan_out,
            transport=self._transport,
            telemetry=telemetry,
            in_flight=in_flight,
        )
        self._lifecycle = RuntimeLifecycle(self._dispatcher, in_flight, self._transport)

    @property
    def address(self) -> str:
        """The address at which clients reach the runtime's silo, once that has started."""
        if self._transport is None or self._transport.session.silo is None:
            raise RuntimeError("Runtime has no address: it is not a silo, or it is not started")
        return self._transport.session.silo.address

    @property
    def unprocessed_messages_count(self) -> int:
        return self._dispatcher.unprocessed_count

    # Starting and stopping.

    def start(self) -> Awaitable[None]:
        """Starts the runtime. Awaiting the result is optional, and waits until it has joined."""
        self._telemetry.detect_tracer_provider()
        return self._lifecycle.start()

    async def stop(self) -> None:
        """Stops the runtime. A silo lets running handlers finish, and hands off its agents."""
        await self._lifecycle.stop()

    async def stop_when_idle(self) -> None:
        await self._lifecycle.stop(when_idle=True)

    async def stop_when(self, condition: Callable[[], bool]) -> None:
        """Polls `condition`, which may depend on anything, and stops once it returns True."""
        await self._lifecycle.wait_until_started()
        while not condition():
            await asyncio.sleep(_CONDITION_POLL_SECONDS)
        await self.stop()

    async def stop_when_signal(
        self, signals: Sequence[signal.Signals] = (signal.SIGTERM, signal.SIGINT)
    ) -> None:
        await wait_for_signal(signals, self._lifecycle.wait_until_started())
        await self.stop()

    async def process_next(self) -> None:
        """Dispatches one message in a runtime that has not been started."""
        await self._lifecycle.process_next()

    async def close(self) -> None:
        """Stops the runtime, and closes every agent in this process."""
        await self._lifecycle.ensure_stopped()
        for agent in list(self._agents.instances.values()):
            await agent.close()

    # Sending.

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> Any:
        envelope = MessageEnvelope(message, sender, recipient, cancellation_token, message_id)
        with self._telemetry.record_send(envelope):
            if (transport := self._transport) is None:
                if recipient.type not in self._agents.types:
                    raise Exception("Recipient not found")  # Exactly what AutoGen raises.
            else:
                envelope.sender_context = transport.find_sender_context()
                can_call_directly = cancellation_token is None and self._dispatcher.can_bypass_queue
                if can_call_directly and not transport.is_local_type(recipient.type):
                    reply = await transport.call_agent(envelope)
                    self._telemetry.record_reply(envelope, reply)
                    return reply
                self._lifecycle.raise_if_start_failed()
            future = envelope.future = asyncio.get_running_loop().create_future()
            self._dispatcher.dispatch_message(envelope)
            if cancellation_token is not None:
                cancellation_token.link_future(future)
            return await future

    async def publish_message(
        self,
        message: Any,
        topic_id: TopicId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
    ) -> None:
        """Publishes `message` to `topic_id`. In a cluster, returns once the event is stored."""
        envelope = MessageEnvelope(message, sender, topic_id, cancellation_token, message_id)
        with self._telemetry.record_send(envelope):
            if (transport := self._transport) is not None:
                self._lifecycle.raise_if_start_failed()
                if (context := transport.find_sender_context()) is not None:
                    envelope.sender_context = await transport.prepare_publish(context)
                if (context or self._lifecycle.is_started) and transport.must_store_event(topic_id):
                    envelope.future = asyncio.get_running_loop().create_future()
            self._dispatcher.dispatch_message(envelope)
            if envelope.future is not None:
                await envelope.future

    # Registration.

    async def register_factory[T: Agent](
        self,
        type: str | AgentType,
        agent_factory: Callable[[], T | Awaitable[T]],
        *,
        expected_class: type[T] | None = None,
    ) -> AgentType:
        agent_type = AgentType(type) if isinstance(type, str) else type
        await self._lifecycle.wait_for_pending_start()
        self._agents.register_type(agent_type.type, Registration(expected_class, agent_factory))
        try:
            await self._add_type_to_cluster(agent_type.type)
        except BaseException:
            del self._agents.types[agent_type.type]
            raise
        return agent_type

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        await self._lifecycle.wait_for_pending_start()
        is_new_type = agent_id.type not in self._agents.types
        await self._agents.register_instance(agent_instance, agent_id)
        if is_new_type:
            await self._add_type_to_cluster(agent_id.type)
        return agent_id

    async def add_subscription(self, subscription: Subscription) -> None:
        native = to_farro_subscription(subscription)
        if self._transport is not None and native is None:
            raise ValueError(
                "A cluster takes only TypeSubscription and TypePrefixSubscription; "
                f"{type(subscription).__name__} defines its own is_match or map_to_agent"
            )
        await self._lifecycle.wait_for_pending_start()
        self._subscriptions.add(subscription)
        if self._transport is not None and native is not None:
            try:
                await self._transport.session.add_subscription(native)
            except BaseException:
                self._subscriptions.remove(subscription.id)
                raise

    async def remove_subscription(self, id: str) -> None:
        native = to_farro_subscription(self._subscriptions.remove(id))
        if self._transport is not None and native is not None:
            await self._transport.session.remove_subscription(native)

    def add_message_serializer(
        self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]
    ) -> None:
        self._serializers.add_serializers(serializer)

    # Access to agents and their state.

    async def get(
        self, id_or_type: AgentId | AgentType | str, /, key: str = "default", *, lazy: bool = True
    ) -> AgentId:
        agent_id = id_or_type if isinstance(id_or_type, AgentId) else AgentId(id_or_type, key)
        if not lazy:
            await self.agent_metadata(agent_id)
        return agent_id

    async def try_get_underlying_agent_instance[T: Agent](
        self,
        id: AgentId,
        type: type[T] = Agent,  # type: ignore[assignment]
    ) -> T:
        if id.type not in self._agents.types:
            raise LookupError(f"Agent with name {id.type} not found.")
        if transport := self._select_transport(id):
            await transport.send_management_request(id, GET_METADATA)
            if id not in self._agents.instances:
                raise NotAccessibleError(f"{id} is active in another process")
        agent = await self._agents.get_or_create(id)
        if not isinstance(agent, type):
            raise TypeError(
                f"Agent with name {id.type} is not of type {type.__name__}. "
                f"It is of type {agent.__class__.__name__}"
            )
        return agent

    async def agent_metadata(self, agent: AgentId) -> AgentMetadata:
        if transport := self._select_transport(agent):
            return cast(AgentMetadata, await transport.send_management_request(agent, GET_METADATA))
        return (await self._agents.get_or_create(agent)).metadata

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]:
        if transport := self._select_transport(agent):
            return cast(dict[str, Any], await transport.send_management_request(agent, SAVE_STATE))
        return await (await self._agents.get_or_create(agent)).save_state()

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        if self._transport is not None and not self._transport.is_local_type(agent.type):
            await self._transport.send_management_request(agent, LOAD_STATE, dict(state))
        else:
            await (await self._agents.get_or_create(agent)).load_state(state)

    async def save_state(self) -> Mapping[str, Any]:
        """Returns the state of each agent that is active in this process."""
        instances = list(self._agents.instances.items())
        return {str(agent_id): dict(await agent.save_state()) for agent_id, agent in instances}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        async with self._transport.session.ensure_joined() if self._transport else nullcontext():
            for address, agent_state in state.items():
                if (agent_id := AgentId.from_str(address)).type in self._agents.types:
                    await self.agent_load_state(agent_id, agent_state)

    def _on_unhandled_exception(self, error: BaseException) -> None:
        """Lets a subclass react at once to the `error` that `stop` is going to raise."""

    async def _add_type_to_cluster(self, type_name: str) -> None:
        if self._transport is not None:
            self._serializers.add_handler_classes(self._agents.types[type_name].cls)
            await self._transport.session.add_type(type_name)

    def _select_transport(self, agent_id: AgentId) -> ClusterTransport | None:
        """Returns the transport that reaches `agent_id`, or None to use a local instance.

        A stopped runtime uses the instances that it had when it stopped.
        """
        if self._transport is None or self._transport.is_local_type(agent_id.type):
            return None
        is_retained = not self._lifecycle.is_started and agent_id in self._agents.instances
        return None if is_retained else self._transport
