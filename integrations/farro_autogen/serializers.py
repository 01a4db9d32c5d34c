"""Encodes AutoGen's messages as message bodies, and decodes them.

Dataclasses and pydantic models go through Farro's codec, which writes the same JSON as AutoGen and
rejects a value that would not survive the round trip. A user-defined serializer takes precedence.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from autogen_core import JSON_DATA_CONTENT_TYPE, MessageSerializer, UnknownPayload
from autogen_core._serialization import (
    DataclassJsonMessageSerializer,
    ProtobufMessageSerializer,
    PydanticJsonMessageSerializer,
)
from google.protobuf.message import Message
from pydantic import BaseModel

from farro.codec import PLAIN_CODEC, Codec, get_codec
from farro.errors import DefinitionError, InvalidMessage, InvalidValue
from farro.messages import Ask, Encoded, get_message_type, is_message_class
from farro_autogen.payloads import unwrap_payload, wrap_payload

PLAIN_VALUE_NAME = "$value"
"""The message name of plain JSON data, such as a str or None."""

ENCODED_NONE = Encoded(PLAIN_VALUE_NAME, b"null")

type ClassesByName = Mapping[str, type]

_BUILT_IN_SERIALIZERS = (
    DataclassJsonMessageSerializer,
    ProtobufMessageSerializer,
    PydanticJsonMessageSerializer,
)


class SerializerRegistry:
    """The message classes and user-defined serializers that one runtime knows."""

    def __init__(self) -> None:
        self._custom_serializers: dict[str, dict[str, MessageSerializer[Any]]] = {}
        """By message name, and then by content type."""
        self._classes: dict[str, type] = {}

    def add_serializers(
        self, serializers: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]
    ) -> None:
        for serializer in serializers if isinstance(serializers, Sequence) else (serializers,):
            if (
                isinstance(serializer, _BUILT_IN_SERIALIZERS)
                and type(serializer) in _BUILT_IN_SERIALIZERS
            ):
                self._classes[serializer.type_name] = serializer.cls
            else:
                by_content_type = self._custom_serializers.setdefault(serializer.type_name, {})
                by_content_type[serializer.data_content_type] = serializer

    def add_handler_classes(self, agent_class: type | None) -> None:
        """Registers the message classes of `agent_class`, as AutoGen omits those of replies."""
        for name, cls in find_handler_classes(agent_class or object).items():
            self._classes.setdefault(name, cls)

    def encode(self, message: Any) -> Encoded:
        cls: type = type(message)
        if cls is UnknownPayload:
            body = wrap_payload(message.data_content_type, message.payload)
            return Encoded(message.type_name, body)
        name, codec, serializer = _get_encoding(cls)
        type_name = cls.__name__ if name == PLAIN_VALUE_NAME else name
        if custom := self._custom_serializers.get(type_name):
            serializer = custom.get(JSON_DATA_CONTENT_TYPE) or next(iter(custom.values()))
        if serializer is not None:
            data = serializer.serialize(message)
            return Encoded(serializer.type_name, wrap_payload(serializer.data_content_type, data))
        try:
            return Encoded(name, codec.encode(message))
        except InvalidValue as error:
            raise InvalidMessage.from_invalid_value(error) from None

    def decode(self, message: Encoded, expected_classes: ClassesByName) -> Any:
        """Decodes `message`, preferring `expected_classes` to the registered classes.

        Returns AutoGen's `UnknownPayload` if the message's class is in neither.
        """
        name, (content_type, data) = message.name, unwrap_payload(message.body)
        if not name or name == PLAIN_VALUE_NAME:
            return PLAIN_CODEC.decode(data)
        if (custom := self._custom_serializers.get(name)) and content_type in custom:
            return custom[content_type].deserialize(data)
        if cls := expected_classes.get(name) or self._classes.get(name):
            _, codec, serializer = _get_encoding(cls)
            if serializer is None and content_type == JSON_DATA_CONTENT_TYPE:
                return codec.decode(data)
            if serializer is not None and content_type == serializer.data_content_type:
                return serializer.deserialize(data)
        return UnknownPayload(name, content_type, data)

    def decode_reply(self, reply: Encoded, request: object) -> Any:
        cls: type = type(request)
        if isinstance(request, Ask) and (codec := get_message_type(cls).reply_codec):
            return codec.decode(reply.body)
        return self.decode(reply, _find_classes_in_same_module(cls))

    def format_message(self, message: Any) -> str:
        """Formats `message` for a log or a span.

        This never raises, because a message that stays in its process need not be serializable.
        """
        try:
            if isinstance(message, BaseModel):
                return message.model_dump_json()
            return self.encode(message).body.decode()
        except Exception:
            return "Message could not be serialized"


def find_handler_classes(agent_class: type) -> ClassesByName:
    """Returns the message classes that the handlers of `agent_class` accept and return."""
    classes = [cls for cls, _ in getattr(agent_class, "_handles_types", list)()]
    for method in getattr(agent_class, "_discover_handlers", list)():
        classes = [*method.produces_types, *classes]
    return _index_by_name(classes)


@lru_cache(maxsize=4096)
def _find_classes_in_same_module(request_class: type) -> ClassesByName:
    """Returns the likely classes of a reply, which is usually defined in its request's module."""
    module = sys.modules.get(request_class.__module__)
    return _index_by_name([*(vars(module).values() if module else ()), request_class])


def _index_by_name(candidates: Iterable[object]) -> ClassesByName:
    classes = (candidate for candidate in candidates if isinstance(candidate, type))
    return {name: cls for cls in classes if (name := _get_message_name(cls))}


def _get_message_name(cls: type) -> str | None:
    if issubclass(cls, Message):
        return str(cls.DESCRIPTOR.full_name) if cls.DESCRIPTOR else None
    return cls.__name__ if is_message_class(cls) else None


@lru_cache(maxsize=4096)
def _get_encoding(cls: type) -> tuple[str, Codec, MessageSerializer[Any] | None]:
    """Returns the message name of `cls`, its codec, and any serializer that overrides the codec."""
    if (name := _get_message_name(cls)) is None:
        return PLAIN_VALUE_NAME, PLAIN_CODEC, None
    annotation: Any = cls
    if issubclass(cls, Message):
        return name, PLAIN_CODEC, ProtobufMessageSerializer(cls)
    try:
        return name, get_codec(annotation), None
    except DefinitionError as error:
        raise InvalidMessage(
            f"{error}; or register a serializer for {name} with add_message_serializer"
        ) from None
