"""The checks on a request that need nothing but the request and its handler."""

from farro.errors import CallCycle, InvalidMessage, Unauthorized
from farro.handlers import Handler
from farro.ids import get_address_type
from farro.system_messages import REGISTRY_TYPE, DeclareTypes
from farro_client.protocol.frames import STREAM, Request
from farro_silo.activations.nested_calls import READONLY_PREFIX

DECLARE_MESSAGE = DeclareTypes.__name__
_MAX_KEY_LENGTH = 99


def check_request(request: Request, handler: Handler, is_from_silo: bool) -> None:
    if handler.is_streaming != bool(request.flags & STREAM):
        advice = (
            "streams its reply, so use stream()"
            if handler.is_streaming
            else "has one reply, so use call()"
        )
        raise InvalidMessage(
            f"{get_address_type(request.target)}'s handler of {request.name} {advice}"
        )
    if not is_from_silo:
        _check_client_may_send(request)
    key = request.envelope.key if request.envelope else None
    if key is not None and not (0 < len(key) <= _MAX_KEY_LENGTH and key.isprintable()):
        raise InvalidMessage(
            f"the call's key is malformed: it must be 1 to {_MAX_KEY_LENGTH} printable characters"
        )


def check_not_cyclic(request: Request) -> None:
    """Raises if the request's target is waiting for it."""
    if request.envelope and request.target in request.envelope.call_chain:
        chain = (*request.envelope.call_chain, request.target)
        addresses = (entry.removeprefix(READONLY_PREFIX) for entry in chain)
        raise CallCycle(f"the call would wait for itself: {' -> '.join(addresses)}")


def _check_client_may_send(request: Request) -> None:
    envelope = request.envelope
    if envelope and (
        envelope.sender is not None
        or envelope.call_chain
        or envelope.is_key_derived
        or envelope.scope is not None
        or envelope.expects_readonly
        or not envelope.may_be_duplicate
    ):
        raise Unauthorized("only a silo can send as an agent")
    if request.name == DECLARE_MESSAGE:
        addresses = (request.target, envelope.destination or "" if envelope else "")
        if REGISTRY_TYPE in map(get_address_type, addresses):
            raise Unauthorized("only a silo can declare agent types")
