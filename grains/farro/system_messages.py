"""The addresses and messages of the grains that every silo hosts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from farro.codec import migration
from farro.errors import UnknownAgentType
from farro.messages import Ask
from farro.subscriptions import Subscription

RESERVED_PREFIX = "farro."

REGISTRY_TYPE = "farro.registry"
MESSAGE_REGISTRY_TYPE = "farro.messages"
PRODUCER_TYPE = "farro.post"
SILO_CONTROL_TYPE = "farro.silo"
"""Each silo has one such grain, whose key is its incarnation."""

REGISTRY = f"{REGISTRY_TYPE}/default"
MESSAGE_REGISTRY = f"{MESSAGE_REGISTRY_TYPE}/default"


@dataclass
class HandlerRecord:
    """The registry's description of one handler."""

    message: str
    description: str
    message_schema: dict[str, Any]
    """The message's JSON Schema, which may refer to `TypeRecord.definitions`."""
    reply_schema: dict[str, Any]
    """The reply's JSON Schema, which may refer to `TypeRecord.definitions`."""
    readonly: bool = False
    streams: bool = False
    tool: bool = False
    starts_run: bool = False

    @migration
    @staticmethod
    def rename_schema_fields(fields: dict[str, Any]) -> dict[str, Any]:
        """Upgrades a registry row of store format 1, which named the two schemas differently."""
        if "takes" in fields:
            fields["message_schema"] = fields.pop("takes")
            fields["reply_schema"] = fields.pop("gives")
        return fields


@dataclass
class TypeRecord:
    """The registry's description of an agent type."""

    name: str
    description: str = ""
    messages: list[str] = field(default_factory=list)
    catch_all: bool = False
    subscriptions: list[Subscription] = field(default_factory=list)
    """The subscriptions that are declared on the agent's class."""
    handlers: list[HandlerRecord] = field(default_factory=list)
    definitions: dict[str, Any] = field(default_factory=dict)

    def get_message_schema(self, handler: HandlerRecord) -> dict[str, Any]:
        """Returns the schema of the message of `handler`, with top-level ``$ref``s resolved."""
        schema = handler.message_schema
        while "$ref" in schema:
            schema = self.definitions[schema["$ref"].rpartition("/")[2]]
        return schema

    def has_handler(self, message_name: str) -> bool:
        return self.catch_all or message_name in self.messages


@dataclass
class DeclareTypes(Ask[None]):
    """Adds `types` to the registry, or updates their records."""

    types: list[TypeRecord]


@dataclass
class Subscribe(Ask[None]):
    """Adds `subscription`, and backfills it with the `last` seconds of events."""

    subscription: Subscription
    last: float = 0.0


@dataclass
class Unsubscribe(Ask[bool]):
    """Removes `subscription`. The reply is whether it existed."""

    subscription: Subscription


@dataclass
class ForgetType(Ask[None]):
    """Removes `agent_type`, which no silo may be hosting, from the registry."""

    agent_type: str


@dataclass
class ListTypes(Ask[list[TypeRecord]]):
    """Requests the records of all registered agent types."""


@dataclass
class ListSubscriptions(Ask[list[Subscription]]):
    """Requests all subscriptions."""


@dataclass
class Backfill:
    """Delivers to new `subscriptions` the retained events, and those published after `since`."""

    subscriptions: list[Subscription]
    since: float | None = None


@dataclass
class DeadLetterMessages:
    """Turns every message stored for `agent_type`, a forgotten type, into a dead letter."""

    agent_type: str


@dataclass
class ExpireMessages(Ask[None]):
    """Dead-letters expired messages, and drops the held events and dead letters over the limits."""


@dataclass
class DeadLetter:
    """A message whose delivery failed permanently, as `ListDeadLetters` reports it."""

    number: int
    target: str
    message: str
    reason: str
    died_at: float
    attempts: int
    message_id: str
    sender: str | None
    topic: str | None
    data: Any
    """The message's JSON. In a list of several dead letters, None if it exceeds 4 KiB."""


@dataclass
class ListDeadLetters(Ask[list[DeadLetter]]):
    """Requests up to `limit` dead letters whose numbers are greater than `after`."""

    target: str | None = None
    after: int = 0
    limit: int = 100


@dataclass
class ClearDeadLetters(Ask[int]):
    """Removes the dead letters that match `target` and `numbers`, and replies with their count.

    If `replay` is true, the messages are enqueued again. If `fresh` is true too, their nested calls
    get new idempotency keys.
    """

    replay: bool
    target: str | None = None
    numbers: list[int] | None = None
    fresh: bool = False


@dataclass
class Backlog:
    """The counts of undelivered messages in the store."""

    waiting: dict[str, int]
    """The number of stored messages for each agent type."""
    held_events: int
    dead_letters: int
    dropped_events: int = 0
    """The number of held events that have ever exceeded their time or size limits."""
    dropped_dead_letters: int = 0
    """The number of dead letters that have ever been deleted for exceeding their limits."""


@dataclass
class CountBacklog(Ask[Backlog]):
    """Requests the store's `Backlog`."""


def create_unknown_type_error(name: str, known_types: Iterable[str]) -> UnknownAgentType:
    type_names = ", ".join(sorted(known_types)) or "none"
    return UnknownAgentType(f"no agent type is called {name!r}; the known types are: {type_names}")
