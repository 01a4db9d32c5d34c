"""Each silo's indexed copy of the registry's entries."""

from collections.abc import Awaitable, Callable, Iterable, Iterator

from msgspec.structs import replace

from farro.codec import get_codec
from farro.stored_message import StoredMessage
from farro.subscriptions import Subscription, SubscriptionIndex
from farro.system_messages import TypeRecord

RegistryEntry = tuple[str, int, bytes | None]
"""A key, the version that last changed it, and its body, which is None after a deletion."""


TYPE_KEY_PREFIX = "type"
SUBSCRIPTION_KEY_PREFIX = "subscription"
_BACKFILL_KEY_PREFIX = "backfill"
_CATCH_UP_KEY_PREFIX = "catch-up"

TYPE_CODEC, SUBSCRIPTION_CODEC = get_codec(TypeRecord), get_codec(Subscription)


def format_backfill_key(subscription: Subscription) -> str:
    """Returns the key of the entry that exists while publishers wait for `subscription`."""
    return f"{_BACKFILL_KEY_PREFIX}/{subscription}"


def format_catch_up_key(subscription: Subscription) -> str:
    """Returns the key of the entry that exists while new events are pending for `subscription`."""
    return f"{_CATCH_UP_KEY_PREFIX}/{subscription}"


class RegistryCache:
    """The cluster's agent types and subscriptions, as of `version`.

    `list_changes` returns the stored entries that changed after a given version.
    """

    def __init__(self, list_changes: Callable[[int], Awaitable[list[RegistryEntry]]]) -> None:
        self._list_changes = list_changes
        self.version = 0
        self.types: dict[str, TypeRecord] = {}
        self.readonly_messages: dict[str, set[str]] = {}
        """By agent type, the names of the messages whose handlers are readonly."""
        self.subscriptions = SubscriptionIndex()
        self.backfilling = SubscriptionIndex()
        """The subscriptions whose publishers wait for the last page of a backfill."""
        self.catching_up = SubscriptionIndex()
        """The subscriptions whose new events are stored as pending, behind a long backfill."""
        self._indexes_by_prefix = {
            SUBSCRIPTION_KEY_PREFIX: self.subscriptions,
            _BACKFILL_KEY_PREFIX: self.backfilling,
            _CATCH_UP_KEY_PREFIX: self.catching_up,
        }
        self._subscriptions_by_key: dict[str, Subscription] = {}

    async def refresh(self) -> None:
        entries = await self._list_changes(self.version)
        applied_version = self.version  # A concurrent refresh may have advanced it.
        for key, version, body in entries:
            if version > applied_version:
                self._apply_entry(key, body)
                self.version = max(self.version, version)

    def __contains__(self, subscription: Subscription) -> bool:
        return f"{SUBSCRIPTION_KEY_PREFIX}/{subscription}" in self._subscriptions_by_key

    def is_catching_up(self, subscription: Subscription) -> bool:
        return format_catch_up_key(subscription) in self._subscriptions_by_key

    def may_handle(self, agent_type: str, message_name: str) -> bool:
        """Returns True if `agent_type` handles `message_name`, or has not been declared yet."""
        record = self.types.get(agent_type)
        return record is None or record.has_handler(message_name)

    def create_event_copies(
        self, event: StoredMessage, agent_types: Iterable[str]
    ) -> Iterator[StoredMessage]:
        """Yields a copy of `event` for each subscriber that may handle it, except its sender."""
        source = (event.topic or "").partition("/")[2]
        for agent_type in agent_types:
            target = f"{agent_type}/{source}"
            if target != event.sender and self.may_handle(agent_type, event.name):
                yield replace(event, target=target, idempotency_key=None, shares_event_body=True)

    def _apply_entry(self, key: str, body: bytes | None) -> None:
        prefix, _, name = key.partition("/")
        if prefix == TYPE_KEY_PREFIX:
            self.types.pop(name, None)
            self.readonly_messages.pop(name, None)
            if body:
                record = self.types[name] = TYPE_CODEC.decode(body)
                self.readonly_messages[name] = {
                    handler.message for handler in record.handlers if handler.readonly
                }
        elif (index := self._indexes_by_prefix.get(prefix)) is not None:
            if body:
                self._subscriptions_by_key[key] = SUBSCRIPTION_CODEC.decode(body)
                index.add(self._subscriptions_by_key[key])
            elif key in self._subscriptions_by_key:
                index.discard(self._subscriptions_by_key.pop(key))
