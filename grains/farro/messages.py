"""Message classes: their base classes, their reply types and their encoding."""

import dataclasses
from functools import lru_cache
from typing import Any

import msgspec

from farro.codec import PLAIN_CODEC, Codec, get_codec
from farro.codec.generics import UNDECLARED, bind_any_arguments, get_type_argument
from farro.codec.pydantic_values import is_model
from farro.errors import InvalidMessage, InvalidValue
from farro.ids import check_message_name


class Ask[R]:
    """A base for messages that have a reply: ``call`` returns an ``R`` for an ``Ask[R]``."""

    __slots__ = ()


class Stream[R]:
    """A base for messages whose reply is a sequence of ``R`` chunks, read through ``stream``."""

    __slots__ = ()


class Run[R]:
    """A base for messages that start a run, whose result is an ``R``. See ``start_run``."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, slots=True)
class RawMessage:
    """A message as a name and plain JSON data, for senders that don't have its class.

    A handler that takes a `RawMessage` receives every message for which its agent has no other
    handler.
    """

    name: str
    data: Any = dataclasses.field(default_factory=dict)


class Encoded(msgspec.Struct, gc=False):
    """A message or a reply as a name and JSON text, for integrations with their own classes.

    A handler that takes an `Encoded` is a catch-all, and may return an `Encoded` as its reply.
    """

    name: str
    body: bytes


@dataclasses.dataclass(frozen=True, slots=True)
class MessageType:
    """The wire name and the codecs of a message class."""

    name: str
    codec: Codec
    reply: Any
    """The type argument of the class's `Ask`, `Stream` or `Run` base, or `UNDECLARED`."""
    reply_codec: Codec | None
    is_streaming: bool


def is_message_class(cls: object) -> bool:
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct) or is_model(cls)
    )


@lru_cache(maxsize=4096)
def get_message_type(cls: type) -> MessageType:
    if not is_message_class(cls):
        raise InvalidMessage(
            f"a message is a dataclass, a msgspec Struct or a pydantic model, not {cls.__name__}"
        )
    is_streaming = issubclass(cls, Stream)
    reply = get_type_argument(cls, Stream if is_streaming else Run if issubclass(cls, Run) else Ask)
    reply_codec = None if reply is UNDECLARED else get_codec(reply)
    codec = get_codec(cls if is_model(cls) else bind_any_arguments(cls))
    return MessageType(cls.__name__, codec, reply, reply_codec, is_streaming)


def encode_message(message: object) -> tuple[MessageType, bytes]:
    cls: type = type(message)
    try:
        if cls is RawMessage:
            assert isinstance(message, RawMessage)
            check_message_name(message.name)
            return MessageType(
                message.name, PLAIN_CODEC, Any, PLAIN_CODEC, False
            ), PLAIN_CODEC.encode(message.data)
        message_type = get_message_type(cls)
        return message_type, message_type.codec.encode(message)
    except InvalidValue as error:
        raise InvalidMessage.from_invalid_value(error) from None
