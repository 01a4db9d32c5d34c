"""Delivers earlier events to new subscriptions, ahead of newer events and with no gap.

While more than `MAX_BLOCKING_EVENTS` remain, a subscription is *catching up*: publishers commit
without waiting, and store their events as pending for it, so that the backfill delivers those too.
For the remainder it is *backfilling*: a commit that publishes a matching event waits, which lets
the backfill reach the last event.

Commits that publish lock the registry's version, so events become visible in row id order.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

from farro.effects import Effects
from farro.errors import Overloaded
from farro.ids import get_address_type
from farro.stored_message import StoredEvent
from farro.system_messages import Backfill
from farro_silo.store.messages import Messages
from farro_silo.store.registry_cache import (
    SUBSCRIPTION_CODEC,
    RegistryCache,
    format_backfill_key,
    format_catch_up_key,
)

MAX_BLOCKING_EVENTS = 500
# A page shares its commit with the publishers' new events, and has to outnumber them.
_PAGE_SIZE = 4000


async def needs_catch_up(request: Backfill, messages: Messages, registry: RegistryCache) -> bool:
    """Returns whether `request` is too long for publishers to wait for, or is behind such a one."""
    if registry.catching_up:
        return True
    events = await _list_events(request, messages, 0, MAX_BLOCKING_EVENTS + 1)
    return len(events) > MAX_BLOCKING_EVENTS


async def check_recent_events_fit(
    request: Backfill, messages: Messages, registry: RegistryCache, max_count: int, max_bytes: int
) -> None:
    """Raises `Overloaded` if the events since `request.since` would take an inbox past a limit.

    Retained events are not counted, as they have limits of their own.
    """
    requested_types = {subscription.agent_type for subscription in request.subscriptions}
    message_counts, byte_counts = Counter[str](), Counter[str]()
    last_row_id, end_row_id = 0, await messages.get_last_event_id()
    while last_row_id < end_row_id and (
        events := await _list_events(request, messages, last_row_id, _PAGE_SIZE)
    ):
        last_row_id = events[-1].message.row_id
        copies = [
            copy
            for event in events
            if not event.is_retained and event.message.sent_at >= (request.since or math.inf)
            for copy in registry.create_event_copies(
                event.message, requested_types.difference(event.delivered_types)
            )
        ]
        new_targets = {copy.target for copy in copies}.difference(message_counts)
        for target, sizes in (await messages.get_inbox_sizes(new_targets)).items():
            message_counts[target], byte_counts[target] = sizes
        for copy in copies:
            message_counts[copy.target] += 1
            byte_counts[copy.target] += copy.size
            if message_counts[copy.target] > max_count or byte_counts[copy.target] > max_bytes:
                raise Overloaded(
                    f"the events that last= requests would take the inbox of {copy.target} past "
                    f"{max_count:,} messages or {max_bytes:,} bytes, which are half of "
                    "inbox_messages and inbox_bytes; pass a smaller last="
                )


class BackfillRunner:
    """Runs one attempt at `request`, in a turn whose `get_effects` and `checkpoint` it is given."""

    def __init__(
        self,
        request: Backfill,
        messages: Messages,
        registry: RegistryCache,
        get_effects: Callable[[], Effects],
        checkpoint: Callable[[], Awaitable[None]],
    ) -> None:
        self._request = request
        self._messages = messages
        self._registry = registry
        self._get_effects = get_effects
        self._checkpoint = checkpoint
        self._last_row_id = 0

    async def run(self) -> None:
        subscriptions = self._request.subscriptions
        catching_up = list(filter(self._registry.is_catching_up, subscriptions))
        if catching_up:
            await self._catch_up()
            for subscription in subscriptions:
                body = SUBSCRIPTION_CODEC.encode(subscription)
                self._get_effects().registry_entries[format_backfill_key(subscription)] = body
            await self._checkpoint()
        await self._deliver_stored_events()
        for key in (
            *map(format_backfill_key, subscriptions),
            *map(format_catch_up_key, catching_up),
        ):
            self._get_effects().registry_entries[key] = None

    async def _catch_up(self) -> None:
        """Delivers events in rounds, until few remain or publishers outpace the delivery."""
        previous_count = math.inf
        while MAX_BLOCKING_EVENTS < (count := await self._deliver_stored_events()) < previous_count:
            previous_count = count

    async def _deliver_stored_events(self) -> int:
        """Delivers the events that have been committed so far, and returns their count."""
        event_count, end_row_id = 0, await self._messages.get_last_event_id()
        while self._last_row_id < end_row_id and (
            events := await _list_events(
                self._request, self._messages, self._last_row_id, _PAGE_SIZE
            )
        ):
            await self._registry.refresh()
            self._deliver_page(events)
            self._last_row_id = events[-1].message.row_id
            event_count += len(events)
            await self._checkpoint()
        return event_count

    def _deliver_page(self, events: Iterable[StoredEvent]) -> None:
        """Enqueues each of `events` for the subscribers that have not yet received it."""
        effects, since = self._get_effects(), self._request.since
        requested_types = {subscription.agent_type for subscription in self._request.subscriptions}
        for event in events:
            subscribers = self._registry.subscriptions.match(
                get_address_type(event.message.topic or "")
            )
            if not event.is_retained:
                is_recent = since is not None and event.message.sent_at >= since
                # A pending event was published while its subscription existed.
                subscribers = requested_types.intersection(
                    [*event.pending_types, *(subscribers if is_recent else ())]
                )
            if new_types := sorted(subscribers.difference(event.delivered_types)):
                event.delivered_types += new_types
                event.pending_types = sorted(set(event.pending_types).difference(new_types))
                effects.outbox += self._registry.create_event_copies(event.message, new_types)
                effects.delivered_events.append(event)


async def _list_events(
    request: Backfill, messages: Messages, after: int, limit: int
) -> list[StoredEvent]:
    events_by_row_id = {
        event.message.row_id: event
        for subscription in request.subscriptions
        for event in await messages.list_backfill_events(subscription, request.since, after, limit)
    }
    return [events_by_row_id[row_id] for row_id in sorted(events_by_row_id)[:limit]]
