"""Converts between AutoGen's payloads and Farro's JSON message bodies.

A JSON payload is sent unchanged, so that native agents can read it. Any other payload is wrapped:
``{"$content_type": "application/x-protobuf", "$bytes": "<base64>"}``.
"""

from contextlib import suppress

import msgspec
from autogen_core import JSON_DATA_CONTENT_TYPE

from farro.errors import InvalidMessage


class _WrappedPayload(msgspec.Struct):
    """The JSON form of a payload that is not itself JSON."""

    content_type: str = msgspec.field(name="$content_type")
    data: bytes = msgspec.field(name="$bytes")


_WRAPPED_PREFIX = b'{"$content_type":'
_decode_wrapped = msgspec.json.Decoder(_WrappedPayload).decode


def wrap_payload(content_type: str, data: bytes) -> bytes:
    if content_type == JSON_DATA_CONTENT_TYPE and not data.startswith(_WRAPPED_PREFIX):
        # AutoGen can write NaN, which is not valid JSON.
        with suppress(msgspec.DecodeError):
            msgspec.json.decode(data)
            return data
    return msgspec.json.encode(_WrappedPayload(content_type, data))


def unwrap_payload(body: bytes) -> tuple[str, bytes]:
    """Returns the content type and the data of the payload in `body`."""
    if not body.startswith(_WRAPPED_PREFIX):
        return JSON_DATA_CONTENT_TYPE, body
    try:
        wrapped = _decode_wrapped(body)
    except msgspec.DecodeError as error:
        raise InvalidMessage(f"the wrapped payload is malformed: {error}") from None
    return wrapped.content_type, wrapped.data
