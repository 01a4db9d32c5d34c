"""`call`, `stream`, `tell` and `publish`, which agents and clients share."""

import enum
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, overload

from farro.codec import PLAIN_CODEC, Codec, get_codec
from farro.codec.generics import UNDECLARED
from farro.errors import InvalidMessage
from farro.ids import AgentId, TopicId, check_key, format_agent_address, format_topic_address
from farro.limits import RECENT_EVENT_SECONDS
from farro.messages import Ask, RawMessage, Stream, encode_message
from farro.subscriptions import Subscription
from farro.system_messages import REGISTRY, Subscribe, Unsubscribe


class EncodingMode(enum.IntEnum):
    """Which types the sender knows, and so how a request and its reply are serialized."""

    FULL = 0
    """The sender knows both the message's class and the reply's type."""
    NO_REPLY_TYPE = 1
    """The sender has no reply type, so only a plain JSON reply can be decoded unchanged."""
    RAW = 2
    """External JSON: an unknown field is an error, not a field of another version of the class."""
    NAMED_REPLY = 3
    """The sender selects the reply's class by name.

    The reply is the JSON array `[name, value]`.
    """


NO_REPLAY = 4
"""The request flag for `replay=False`. The two lower bits hold an `EncodingMode`."""


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message that an agent is sending, as outgoing middleware receives it."""

    kind: Literal["call", "stream", "tell", "publish"]
    target: AgentId | TopicId
    message: Any


Send = Callable[[Outgoing], Awaitable[Any]]
OutgoingMiddleware = Callable[[Outgoing, Send], Awaitable[Any]]


class Transport(Protocol):
    """Sends encoded messages. A client and an agent's running turn each provide one."""

    @property
    def outgoing_middleware(self) -> Sequence[OutgoingMiddleware]: ...

    def call(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> Awaitable[bytes]: ...

    def stream(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> AsyncGenerator[bytes]: ...

    def enqueue(
        self,
        address: str,
        is_event: bool,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> Awaitable[object]: ...


# A plain int is tested and serialized faster than an enum member.
_FULL_MODE, _NO_REPLY_TYPE_MODE, _RAW_MODE = map(
    int, (EncodingMode.FULL, EncodingMode.NO_REPLY_TYPE, EncodingMode.RAW)
)


def _encode_request(message: object, reply: Any, key: str | None) -> tuple[str, bytes, int, Codec]:
    message_type, body = encode_message(message)
    if key is not None:
        check_key(key, "an idempotency key")
    codec = message_type.reply_codec if reply is UNDECLARED else get_codec(reply)
    if type(message) is RawMessage:
        return message_type.name, body, _RAW_MODE, codec or PLAIN_CODEC
    if codec is None:
        return message_type.name, body, _NO_REPLY_TYPE_MODE, PLAIN_CODEC
    return message_type.name, body, _FULL_MODE, codec


def _chain_middleware(chain: Sequence[OutgoingMiddleware], send: Send) -> Send:
    for middleware in reversed(chain):
        send = partial(_invoke_middleware, middleware, send)
    return send


def _invoke_middleware(
    middleware: OutgoingMiddleware, proceed: Send, outgoing: Outgoing
) -> Awaitable[Any]:
    return middleware(outgoing, proceed)


class Sender:
    """The base class of agents and clients, which encodes messages for their `Transport`."""

    __slots__ = ()

    def _get_transport(self) -> Transport:
        raise NotImplementedError

    @overload
    async def call[R](
        self,
        target: AgentId | str,
        message: Ask[R],
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> R: ...
    @overload
    async def call[R](
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: type[R],
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> R: ...
    @overload
    async def call(
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: Any = ...,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> Any: ...
    async def call(
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: Any = UNDECLARED,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> Any:
        """Runs a turn of `target`, and returns its reply once the turn has committed.

        With `replay=False`, an agent's call is executed again whenever its turn is retried.
        """
        transport, address = self._get_transport(), format_agent_address(target)
        if transport.outgoing_middleware or not replay:
            send = partial(_send_call, transport, reply, timeout, idempotency_key, replay)
            outgoing = Outgoing("call", AgentId.parse(address), message)
            return await _chain_middleware(transport.outgoing_middleware, send)(outgoing)
        name, body, mode, codec = _encode_request(message, reply, idempotency_key)
        return codec.decode(
            await transport.call(address, name, body, mode, timeout, idempotency_key)
        )

    @overload
    def stream[R](
        self,
        target: AgentId | str,
        message: Stream[R],
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> AsyncGenerator[R]: ...
    @overload
    def stream[R](
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: type[R],
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> AsyncGenerator[R]: ...
    @overload
    def stream(
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: Any = ...,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> AsyncGenerator[Any]: ...
    async def stream(
        self,
        target: AgentId | str,
        message: object,
        *,
        reply: Any = UNDECLARED,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        replay: bool = True,
    ) -> AsyncGenerator[Any]:
        """Yields a streaming handler's chunks. Closing the generator early cancels the turn."""
        transport = self._get_transport()

        async def open_stream(outgoing: Outgoing) -> AsyncGenerator[Any]:
            return _send_stream(transport, reply, timeout, idempotency_key, replay, outgoing)

        outgoing = Outgoing("stream", AgentId.parse(format_agent_address(target)), message)
        async with aclosing(
            await _chain_middleware(transport.outgoing_middleware, open_stream)(outgoing)
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    async def tell(
        self,
        target: AgentId | str,
        message: object,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Stores `message` for `target`. An agent's message is stored when its turn commits.

        `timeout` limits a client's wait for the store. An agent doesn't wait.
        """
        await self._enqueue(format_agent_address(target), False, message, timeout, idempotency_key)

    async def publish(
        self,
        topic: TopicId | str,
        message: object,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Stores an event for each subscriber. An agent's event is stored when its turn commits."""
        await self._enqueue(format_topic_address(topic), True, message, timeout, idempotency_key)

    async def subscribe(
        self, topic_type: str, agent_type: str, *, prefix: bool = False, last: float = 0.0
    ) -> None:
        """Subscribes `agent_type` to `topic_type`, starting with the `last` seconds of events."""
        if not 0 <= last <= RECENT_EVENT_SECONDS:
            raise InvalidMessage(f"last= must be 0 to {RECENT_EVENT_SECONDS:g} seconds, not {last}")
        await self._call_registry(Subscribe(Subscription(topic_type, agent_type, prefix), last))

    async def unsubscribe(self, topic_type: str, agent_type: str, *, prefix: bool = False) -> bool:
        """Removes a subscription, and returns whether it existed."""
        subscription = Subscription(topic_type, agent_type, prefix)
        return bool(await self._call_registry(Unsubscribe(subscription)))

    def _enqueue(
        self, address: str, is_event: bool, message: object, timeout: float | None, key: str | None
    ) -> Awaitable[Any]:
        transport = self._get_transport()
        if not transport.outgoing_middleware:
            return _enqueue_message(transport, address, is_event, message, timeout, key)

        async def send(outgoing: Outgoing) -> None:
            is_event = isinstance(outgoing.target, TopicId)
            await _enqueue_message(
                transport, str(outgoing.target), is_event, outgoing.message, timeout, key
            )

        return _chain_middleware(transport.outgoing_middleware, send)(
            Outgoing("publish", TopicId.parse(address), message)
            if is_event
            else Outgoing("tell", AgentId.parse(address), message)
        )

    def _call_registry(self, message: object) -> Awaitable[Any]:
        outgoing = Outgoing("call", AgentId.parse(REGISTRY), message)
        return _send_call(
            self._get_transport(),
            reply=UNDECLARED,
            timeout=None,
            key=None,
            replay=True,
            outgoing=outgoing,
        )


async def _send_call(
    transport: Transport,
    reply: Any,
    timeout: float | None,
    key: str | None,
    replay: bool,
    outgoing: Outgoing,
) -> Any:
    name, body, mode, codec = _encode_request(outgoing.message, reply, key)
    flags = mode if replay else mode | NO_REPLAY
    return codec.decode(await transport.call(str(outgoing.target), name, body, flags, timeout, key))


async def _send_stream(
    transport: Transport,
    reply: Any,
    timeout: float | None,
    key: str | None,
    replay: bool,
    outgoing: Outgoing,
) -> AsyncGenerator[Any]:
    name, body, mode, codec = _encode_request(outgoing.message, reply, key)
    flags = mode if replay else mode | NO_REPLAY
    chunks = transport.stream(str(outgoing.target), name, body, flags, timeout, key)
    async with aclosing(chunks):
        async for chunk in chunks:
            yield codec.decode(chunk)


def _enqueue_message(
    transport: Transport,
    address: str,
    is_event: bool,
    message: object,
    timeout: float | None,
    key: str | None,
) -> Awaitable[object]:
    name, body, mode, _ = _encode_request(message, UNDECLARED, key)
    return transport.enqueue(address, is_event, name, body, mode, timeout, key)
