"""The grain that changes the registry of agent types and subscriptions.

The registry is a set of entries with one version number. Only this grain's turns add entries. A
commit that publishes an event checks the version, so no event is routed by a stale `RegistryCache`.

A new subscription starts with a backfill of earlier events, which `backfill.py` describes.
"""

from collections.abc import Callable, Iterable

from farro.agent import Agent
from farro.errors import InvalidMessage
from farro.handlers import handler
from farro.subscriptions import Subscription
from farro.system_messages import (
    MESSAGE_REGISTRY,
    Backfill,
    DeadLetterMessages,
    DeclareTypes,
    ForgetType,
    ListSubscriptions,
    ListTypes,
    Subscribe,
    TypeRecord,
    Unsubscribe,
    create_unknown_type_error,
)
from farro_silo.store.clock import StoreClock
from farro_silo.store.messages import Messages
from farro_silo.store.registry_cache import (
    SUBSCRIPTION_CODEC,
    SUBSCRIPTION_KEY_PREFIX,
    TYPE_CODEC,
    TYPE_KEY_PREFIX,
    RegistryCache,
    format_backfill_key,
    format_catch_up_key,
)
from farro_silo.system_grains.backfill import check_recent_events_fit, needs_catch_up
from farro_silo.system_grains.message_registry import RetentionLimits


class Registry(Agent[None]):
    """Keeps the cluster's agent types and subscriptions."""

    def __init__(
        self,
        registry: RegistryCache,
        messages: Messages,
        is_hosted: Callable[[str], bool],
        retention: RetentionLimits,
        clock: StoreClock,
    ) -> None:
        self._limits = retention
        self._clock = clock
        self._messages = messages
        self._cache = registry
        self._is_hosted = is_hosted

    @handler
    async def declare_types(self, message: DeclareTypes) -> None:
        await self._refresh_after_commit()
        added = []
        for record in message.types:
            previous = self._cache.types.get(record.name)
            if previous != record:
                self._write_entry(f"{TYPE_KEY_PREFIX}/{record.name}", TYPE_CODEC.encode(record))
                self._remove_subscriptions(
                    set(previous.subscriptions if previous else ()) - {*record.subscriptions}
                )
            # A subscription that was declared earlier but is absent now was removed at run time,
            # so it is not added again.
            added += [
                subscription
                for subscription in record.subscriptions
                if subscription not in self._cache
                and not (previous and subscription in previous.subscriptions)
            ]
        if added:
            await self._add_subscriptions(Backfill(added))

    @handler
    async def add_subscription(self, message: Subscribe) -> None:
        await self._refresh_after_commit()
        since = self._clock.get_time() - message.last if message.last else None
        backfill = Backfill([message.subscription], since)
        if since is not None:
            await check_recent_events_fit(
                backfill, self._messages, self._cache, *self._limits.get_backfill_limits()
            )
        await self._add_subscriptions(backfill)

    @handler
    async def remove_subscription(self, message: Unsubscribe) -> bool:
        await self._refresh_after_commit()
        if existed := message.subscription in self._cache:
            self._remove_subscriptions([message.subscription])
        return existed

    @handler
    async def forget_type(self, message: ForgetType) -> None:
        name = message.agent_type
        if self._is_hosted(name):
            raise InvalidMessage(f"{name} is still hosted; first stop the silos that host it")
        await self._refresh_after_commit()
        subscriptions = [
            subscription
            for subscription in self._cache.subscriptions
            if subscription.agent_type == name
        ]
        is_known = name in self._cache.types or subscriptions
        # A misspelt type exists only as the target of stored messages.
        if not is_known and not await self._messages.list_for_type(name, 1):
            raise create_unknown_type_error(name, self._cache.types)
        self._write_entry(f"{TYPE_KEY_PREFIX}/{name}", None)
        self._remove_subscriptions(subscriptions)
        await self.tell(MESSAGE_REGISTRY, DeadLetterMessages(name))

    @handler(readonly=True)
    async def list_types(self, message: ListTypes) -> list[TypeRecord]:
        await self._cache.refresh()
        return [record for _, record in sorted(self._cache.types.items())]

    @handler(readonly=True)
    async def list_subscriptions(self, message: ListSubscriptions) -> list[Subscription]:
        await self._cache.refresh()
        return sorted(self._cache.subscriptions)

    async def _refresh_after_commit(self) -> None:
        """Waits for this grain's pending writes to commit, and loads them into the cache."""
        await self._get_transport().flush_writes()
        await self._cache.refresh()

    async def _add_subscriptions(self, backfill: Backfill) -> None:
        is_long = await needs_catch_up(backfill, self._messages, self._cache)
        format_key = format_catch_up_key if is_long else format_backfill_key
        for subscription in backfill.subscriptions:
            body = SUBSCRIPTION_CODEC.encode(subscription)
            self._write_entry(f"{SUBSCRIPTION_KEY_PREFIX}/{subscription}", body)
            self._write_entry(format_key(subscription), body)
        await self.tell(MESSAGE_REGISTRY, backfill)

    def _remove_subscriptions(self, subscriptions: Iterable[Subscription]) -> None:
        for subscription in subscriptions:
            self._write_entry(f"{SUBSCRIPTION_KEY_PREFIX}/{subscription}", None)

    def _write_entry(self, key: str, body: bytes | None) -> None:
        """Adds an entry to this turn's commit. A `body` of None deletes the entry."""
        self._get_transport().get_effects().registry_entries[key] = body
