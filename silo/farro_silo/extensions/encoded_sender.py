"""Sends encoded messages for the agents of other frameworks, which keep their own classes.

Unlike a native agent's, their events are sent at once, and not with their turn's commit.
"""

from collections.abc import Awaitable, Mapping

import msgspec

from farro.codec import decompress
from farro.codec.compression import check_size
from farro.errors import InvalidMessage
from farro.ids import check_message_name, format_agent_address, format_topic_address
from farro.messages import Encoded
from farro.sender import EncodingMode
from farro_client.protocol.frames import MAX_HEADER_LENGTH, Envelope
from farro_client.routing.pending_calls import PendingCall
from farro_client.routing.router import Router
from farro_silo.activations.nested_calls import NestedCall
from farro_silo.extensions.context import ExtendedContext

_NAMED_REPLY = int(EncodingMode.NAMED_REPLY)
_SENDER_HEADER = "sender"
_named_reply_decoder = msgspec.json.Decoder(tuple[str, msgspec.Raw])

Headers = dict[str, str] | None


class EncodedSender:
    """Sends through a silo's router or a client's. Only a silo's may name a `sender` to agents."""

    def __init__(self, router: Router, timeout: float, *, is_silo: bool) -> None:
        self.router = router
        self.timeout = timeout
        self._is_silo = is_silo

    def start_call(
        self, target: str, message: Encoded, sender: str | None, headers: Headers
    ) -> PendingCall:
        """Sends a call from outside any turn. `decode_named_reply` reads its reply."""
        _check_message(message, headers)
        envelope = self._create_envelope(sender, headers) if sender or headers else None
        address = format_agent_address(target)
        return self.router.start_call(
            address, message.name, message.body, _NAMED_REPLY, self.timeout, envelope
        )

    def call(
        self,
        target: str,
        message: Encoded,
        sender: str | None,
        headers: Headers,
        context: ExtendedContext | None,
    ) -> Awaitable[bytes]:
        """With a `context` this is a nested call, which a re-run of that turn doesn't repeat."""
        if context is None:
            return self.router.wait_for_reply(self.start_call(target, message, sender, headers))
        _check_message(message, headers)
        if sender != context.address:
            headers = {**(headers or {}), _SENDER_HEADER: _format_sender(sender) or ""}
        address = format_agent_address(target)
        return context.send_call(
            NestedCall(address, message.name, message.body, _NAMED_REPLY, None, None, headers)
        )

    def publish(
        self,
        topic: str,
        message: Encoded,
        sender: str | None,
        headers: Headers,
        context: ExtendedContext | None,
    ) -> PendingCall:
        """Returns a call that is answered once the event is stored.

        A turn must await `context.prepare_effect()` first.
        """
        _check_message(message, headers)
        topic, envelope = format_topic_address(topic), self._create_envelope(sender, headers)
        if context is not None:
            unkeyed, envelope = (
                envelope,
                context.create_effect_envelope("", topic, message.name, message.body),
            )
            envelope.sender, envelope.headers = unkeyed.sender, unkeyed.headers
        envelope.destination, envelope.is_event = topic, True
        router = self.router
        return router.start_call(
            router.producer_address, message.name, message.body, 0, self.timeout, envelope
        )

    def _create_envelope(self, sender: str | None, headers: Headers) -> Envelope:
        if sender is None or self._is_silo:
            return Envelope(_format_sender(sender), headers=headers)
        # A client can't send as an agent, so native agents don't see the sender that it names.
        return Envelope(headers={**(headers or {}), _SENDER_HEADER: format_agent_address(sender)})


def decode_named_reply(body: bytes) -> Encoded:
    name, value = _named_reply_decoder.decode(decompress(body))
    return Encoded(name, bytes(value))


def get_sender(sender: object, headers: Mapping[str, str] | None) -> str | None:
    """Returns the sender that an `EncodedSender` named in `headers`, or else `sender`."""
    if headers and _SENDER_HEADER in headers:
        return headers[_SENDER_HEADER] or None
    return None if sender is None else str(sender)


def _format_sender(sender: str | None) -> str | None:
    return None if sender is None else format_agent_address(sender)


def _check_message(message: Encoded, headers: Headers) -> None:
    check_message_name(message.name)
    check_size(len(message.body), message.name)
    for name, value in headers.items() if headers else ():
        if len(value) > MAX_HEADER_LENGTH or not value.isprintable():
            raise InvalidMessage(
                f"{name} must be at most {MAX_HEADER_LENGTH:,} printable characters"
            )
