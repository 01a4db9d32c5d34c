"""The async client."""

import os
import ssl
from collections.abc import Sequence
from typing import Any, Self, overload

from farro.errors import ConfigurationError, Unavailable
from farro.ids import AgentId, TopicId, check_topic_type, format_agent_address, format_topic_address
from farro.management import (
    DELETE_MESSAGE,
    AgentReport,
    DeleteUnhosted,
    InspectAgent,
    ListAgents,
    ListWaitingMessages,
    RemoveWaitingMessage,
    WaitingMessage,
)
from farro.messages import RawMessage
from farro.run_handle import RunSender
from farro.subscriptions import Subscription
from farro.system_messages import (
    MESSAGE_REGISTRY,
    REGISTRY,
    SILO_CONTROL_TYPE,
    Backlog,
    ClearDeadLetters,
    CountBacklog,
    DeadLetter,
    ForgetType,
    ListDeadLetters,
    ListSubscriptions,
    ListTypes,
    TypeRecord,
)
from farro_client.addresses import DEFAULT_ADDRESS, is_loopback, split_address
from farro_client.credentials import create_client_ssl_context
from farro_client.environment import read_variable
from farro_client.request_sender import ClientTransport
from farro_client.routing.discovery import discover_cluster, rediscover_cluster
from farro_client.routing.router import Router
from farro_client.topic_listener import Listener
from farro_client.transport.connection_factory import ConnectionFactory, format_plaintext_error
from farro_placement import View


class Client(RunSender):
    """Sends messages to the agents of a cluster, given the address of one or more of its silos.

    Args:
        seeds: ``HOST:PORT`` addresses; by default FARRO_SILO, or else 127.0.0.1:7420.
        token: The cluster's client token; by default FARRO_TOKEN.
        tls_ca: The CA that signed the silos' certificates; by default FARRO_TLS_CA.
        network_is_encrypted: Allows a token to go to another host without TLS.
    """

    def __init__(
        self,
        *seeds: str | Sequence[str],
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | ssl.SSLContext | None = None,
        network_is_encrypted: bool = False,
    ) -> None:
        seed_lists = [seed if isinstance(seed, str) else ",".join(seed) for seed in seeds]
        joined_seeds = ",".join(seed_lists) or os.environ.get("FARRO_SILO") or DEFAULT_ADDRESS
        self._seeds = [seed.strip() for seed in joined_seeds.split(",")]
        remote_seeds = [seed for seed in self._seeds if not is_loopback(split_address(seed)[0])]
        self._token = (os.environ.get("FARRO_TOKEN", "") if token is None else token).strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise ConfigurationError(
                "the token has a stray character that is not printable ASCII; "
                "copy it from client.env"
            )
        ca = os.environ.get("FARRO_TLS_CA") if tls_ca is None else tls_ca
        self._tls = (
            ca if isinstance(ca, ssl.SSLContext) else create_client_ssl_context(ca) if ca else None
        )
        self._trusts_network = network_is_encrypted or read_variable("network_is_encrypted", False)
        self._busy_poll = read_variable("busy_poll", True)
        if self._token and remote_seeds and not (self._tls or self._trusts_network):
            raise ConfigurationError(format_plaintext_error(remote_seeds[0]))
        self._transport: ClientTransport | None = None
        self._owns_router = True

    @classmethod
    def from_router(cls, router: Router) -> Self:
        """Returns a client on a router that the caller owns. Closing that client does nothing."""
        client = cls.__new__(cls)
        client._transport, client._owns_router = ClientTransport(router), False
        return client

    async def __aenter__(self) -> Self:
        return await self.connect()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def connect(self) -> Self:
        """Connects to the cluster, or raises Unavailable if no seed responds.

        Once it has connected, the client reconnects automatically.
        """
        if self._transport is None:
            connection_factory = ConnectionFactory(
                token=self._token,
                tls=self._tls,
                trusts_network=self._trusts_network,
                busy_poll=self._busy_poll,
            )
            router = Router(connection_factory)
            try:
                await discover_cluster(router, connection_factory, self._seeds)
            except BaseException:
                await router.close()
                raise
            router.spawn_task(rediscover_cluster(router, connection_factory, self._seeds))
            self._transport = ClientTransport(router)
        return self

    async def close(self) -> None:
        if not self._owns_router:
            return
        transport, self._transport = self._transport, None
        if transport:
            for observer in transport.router.observers:
                if isinstance(observer, Listener):
                    observer.close()
            await transport.router.close()

    @property
    def router(self) -> Router:
        return self._get_transport().router

    @property
    def view(self) -> View:
        """The latest view of the cluster's membership that this client has received."""
        return self._get_transport().router.view

    @overload
    def listen(self, topic: TopicId | str, /) -> Listener[RawMessage]: ...
    @overload
    def listen[M](self, topic: TopicId | str, /, *classes: type[M]) -> Listener[M]: ...
    def listen(self, topic: TopicId | str, /, *classes: type[Any]) -> Listener[Any]:
        """Returns a listener for the events of `topic`. A bare topic type covers every source.

        With `classes`, it yields only their messages. Otherwise it yields all, as RawMessages.
        """
        if isinstance(topic, str) and "/" not in topic:
            check_topic_type(topic)
        else:
            topic = format_topic_address(topic)
        return Listener(self._get_transport().router, topic, classes)

    async def agent_types(self) -> list[TypeRecord]:
        return await self.call(REGISTRY, ListTypes())

    async def subscriptions(self) -> list[Subscription]:
        return await self.call(REGISTRY, ListSubscriptions())

    async def forget(self, agent_type: str) -> None:
        """Unregisters an `agent_type` that no silo hosts, and dead-letters its stored messages."""
        await self.call(REGISTRY, ForgetType(agent_type))

    async def agents(self, agent_type: str, *, after: str = "", limit: int = 100) -> list[str]:
        """Returns up to `limit` keys past `after`, of agents with a stored state or journal."""
        return await self.call(
            self._get_control_address(REGISTRY), ListAgents(agent_type, after, limit)
        )

    async def inspect(self, agent: AgentId | str) -> AgentReport:
        """Returns the stored data of `agent`, without activating it."""
        address = format_agent_address(agent)
        return await self.call(self._get_control_address(address), InspectAgent(address))

    async def delete(self, agent: AgentId | str) -> bool:
        """Deletes the state, journals and reminders of `agent`, and returns whether it had any.

        The deletion waits for the agent's running turns, and leaves its inbox unchanged.
        """
        if self.view.get_owner(address := format_agent_address(agent)) is None:
            return await self.call(self._get_control_address(address), DeleteUnhosted(address))
        return await self.call(address, RawMessage(DELETE_MESSAGE), reply=bool)

    async def list_waiting_messages(
        self, agent: AgentId | str, *, after: int = 0, limit: int = 100
    ) -> list[WaitingMessage]:
        """Returns up to `limit` messages in the inbox of `agent` whose number is above `after`."""
        request = ListWaitingMessages(format_agent_address(agent), after, limit)
        return await self.call(MESSAGE_REGISTRY, request)

    async def remove_waiting_message(self, agent: AgentId | str, number: int) -> bool:
        """Turns the message `number` in the inbox of `agent` into a dead letter.

        Returns False if that inbox has no such message. The agent's type needs no host.
        """
        request = RemoveWaitingMessage(format_agent_address(agent), number)
        return await self.call(MESSAGE_REGISTRY, request)

    async def backlog(self) -> Backlog:
        return await self.call(MESSAGE_REGISTRY, CountBacklog())

    async def dead_letters(
        self, target: str | None = None, *, after: int = 0, limit: int = 100
    ) -> list[DeadLetter]:
        """Returns up to `limit` dead letters whose number is above `after`, oldest first.

        `target` restricts them to one type or one agent.
        """
        return await self.call(MESSAGE_REGISTRY, ListDeadLetters(target, after, limit))

    async def replay_dead_letters(
        self,
        target: str | None = None,
        *,
        numbers: Sequence[int] | None = None,
        fresh: bool = False,
    ) -> int:
        """Moves dead letters back to their inboxes, and returns how many.

        With `fresh`, the recorded results of their nested calls are dropped, so those run again.
        """
        selected_numbers = None if numbers is None else list(numbers)
        return await self.call(
            MESSAGE_REGISTRY, ClearDeadLetters(True, target, selected_numbers, fresh)
        )

    async def purge_dead_letters(
        self, target: str | None = None, *, numbers: Sequence[int] | None = None
    ) -> int:
        """Deletes dead letters, and returns how many."""
        selected_numbers = None if numbers is None else list(numbers)
        return await self.call(MESSAGE_REGISTRY, ClearDeadLetters(False, target, selected_numbers))

    def _get_control_address(self, address: str) -> str:
        """Returns the control grain of the silo that owns `address`, or else of any silo."""
        if (silo := self.view.get_owner(address) or self.view.get_owner(REGISTRY)) is None:
            raise Unavailable("no silo is serving")
        return f"{SILO_CONTROL_TYPE}/{silo}"

    def _get_transport(self) -> ClientTransport:
        if self._transport is None:
            raise Unavailable("the client is not open: use `async with Client(...) as client`")
        return self._transport
