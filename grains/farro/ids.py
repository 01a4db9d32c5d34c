"""The ids of agents and topics. Internally each is one string, its address: ``type/key``."""

import re
from functools import lru_cache
from typing import Self

import msgspec

from farro.errors import InvalidMessage
from farro.limits import MAX_KEY_BYTES, MAX_NAME_LENGTH

_AGENT_TYPE_PATTERN = rf"[\w.-]{{1,{MAX_NAME_LENGTH}}}"
_TOPIC_TYPE_PATTERN = rf"[\w.:=-]{{1,{MAX_NAME_LENGTH}}}"
# No character takes more than four bytes, so an address that matches is within the limit.
_is_short_address = re.compile(
    rf"{_AGENT_TYPE_PATTERN}/[^\ud800-\udfff]{{1,{MAX_KEY_BYTES // 4}}}"
).fullmatch


@lru_cache(maxsize=4096)
def check_agent_type(name: str) -> None:
    _check_type_name(name, _AGENT_TYPE_PATTERN, "an agent type", "'_', '.' and '-'")


@lru_cache(maxsize=4096)
def check_topic_type(name: str) -> None:
    _check_type_name(name, _TOPIC_TYPE_PATTERN, "a topic type", "'_', '.', '-', ':' and '='")


def _check_type_name(name: object, pattern: str, label: str, allowed_symbols: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        raise InvalidMessage(
            f"{name!r:.80} can't be {label}: "
            f"use 1 to {MAX_NAME_LENGTH} letters, digits, {allowed_symbols}"
        )


def check_key(key: object, label: str = "a key", max_bytes: int = MAX_KEY_BYTES) -> None:
    if not isinstance(key, str):
        raise InvalidMessage(f"{label} must be a str, not {type(key).__name__}")
    try:
        size = len(key if key.isascii() else key.encode())
    except UnicodeEncodeError:
        raise InvalidMessage(f"{label} can't contain a lone surrogate: {key!r:.80}") from None
    if not 0 < size <= max_bytes:
        raise InvalidMessage(f"{label} must be 1 to {max_bytes:,} bytes of UTF-8, not {size:,}")


def check_message_name(name: str) -> None:
    check_key(name, "a message's name", MAX_NAME_LENGTH)


class AgentId(msgspec.Struct, frozen=True, order=True, gc=False):
    """Identifies one agent. ``"type/key"`` is accepted wherever an id is."""

    type: str
    key: str

    def __post_init__(self) -> None:
        check_agent_type(self.type)
        check_key(self.key)

    @classmethod
    def parse(cls, text: str) -> Self:
        agent_type, separator, key = text.partition("/")
        if not separator:
            raise InvalidMessage(f"{text!r:.80} is not an agent id: write it as type/key")
        return cls(agent_type, key)

    def __str__(self) -> str:
        return f"{self.type}/{self.key}"


class TopicId(msgspec.Struct, frozen=True, order=True, gc=False):
    """Identifies a topic. An event reaches each subscribed type's agent whose key is `source`."""

    type: str
    source: str = "default"

    def __post_init__(self) -> None:
        check_topic_type(self.type)
        check_key(self.source, "a topic's source")

    @classmethod
    def parse(cls, text: str) -> Self:
        topic_type, separator, source = text.partition("/")
        return cls(topic_type, source) if separator else cls(topic_type)

    def __str__(self) -> str:
        return f"{self.type}/{self.source}"


def format_agent_address(target: AgentId | str) -> str:
    """Validates `target`, and returns its ``type/key`` address."""
    if type(target) is AgentId:
        return f"{target.type}/{target.key}"
    if type(target) is str and _is_short_address(target):
        return target
    if not isinstance(target, str):
        raise InvalidMessage(f"a target is an AgentId or 'type/key', not {type(target).__name__}")
    return str(AgentId.parse(target))


def format_topic_address(topic: TopicId | str) -> str:
    """Validates `topic`, and returns its ``type/source`` address."""
    if not isinstance(topic, TopicId | str):
        raise InvalidMessage(f"a topic is a TopicId or 'type/source', not {type(topic).__name__}")
    return str(TopicId.parse(topic) if isinstance(topic, str) else topic)


def get_address_type(address: str) -> str:
    return address.partition("/")[0]
