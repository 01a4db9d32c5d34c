"""The grain that manages messages that can't be delivered yet, or at all.

Messages for a type with no host stay in their inboxes until a new host reads them. This grain
delivers retained events to new subscriptions, dead-letters expired or removed messages, lists,
replays and purges dead letters, and keeps retained events and dead letters within their limits. It
processes one page at a time, with a checkpoint after each page.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any

import msgspec
import zstandard

from farro import Agent, Context
from farro.codec import PLAIN_CODEC
from farro.errors import InvalidMessage, InvalidValue
from farro.handlers import handler
from farro.ids import check_agent_type, format_agent_address
from farro.management import ListWaitingMessages, RemoveWaitingMessage, WaitingMessage
from farro.stored_message import DeadLetterEntry, StoredMessage
from farro.system_messages import (
    RESERVED_PREFIX,
    Backfill,
    Backlog,
    ClearDeadLetters,
    CountBacklog,
    DeadLetter,
    DeadLetterMessages,
    ExpireMessages,
    ListDeadLetters,
)
from farro_silo.store.clock import StoreClock
from farro_silo.store.messages import DeadLetterRecord, Messages
from farro_silo.store.registry_cache import RegistryCache
from farro_silo.system_grains.backfill import BackfillRunner

_PAGE_SIZE = 500
_DROP_PAGE_SIZE = 4000
_MAX_ROW_ID = 2**63 - 1

log = logging.getLogger("farro.delivery")


@dataclass(frozen=True)
class RetentionLimits:
    """The limits on what the store keeps undelivered."""

    message_seconds: float
    inbox_messages: int
    inbox_bytes: int
    max_dead_letters: int
    max_dead_letter_bytes: int

    def get_backfill_limits(self) -> tuple[int, int]:
        """Returns the count and bytes of an inbox that retained, or recent, events may each use."""
        return self.inbox_messages // 2, self.inbox_bytes // 2


class MessageRegistry(Agent[None]):
    """Manages events that have no subscriber yet, and dead letters."""

    def __init__(
        self,
        messages: Messages,
        registry: RegistryCache,
        retention: RetentionLimits,
        clock: StoreClock,
    ) -> None:
        self._clock = clock
        self._messages = messages
        self._registry = registry
        self._limits = retention
        # The totals take a scan, so they are checked again only once a table has newer rows.
        self._checked_event_id = 0
        self._checked_dead_letter_id = 0

    @handler(formerly={"CatchUp": Backfill})
    async def backfill_subscriptions(self, message: Backfill) -> None:
        transport = self._get_transport()
        await transport.flush_writes()
        await self._registry.refresh()
        if self._registry.catching_up:
            await self._drop_excess_events()
        await BackfillRunner(
            message, self._messages, self._registry, transport.get_effects, self.checkpoint
        ).run()

    @handler(formerly={"Abandon": DeadLetterMessages})
    async def dead_letter_forgotten_type(self, message: DeadLetterMessages) -> None:
        while page := await self._messages.list_for_type(message.agent_type, _PAGE_SIZE):
            await self._registry.refresh()
            if message.agent_type in self._registry.types:
                return  # The type has been deployed again.
            await self._dead_letter_messages(page, f"the type {message.agent_type} was forgotten")

    @handler(formerly={"Sweep": ExpireMessages})
    async def expire_messages(self, message: ExpireMessages, ctx: Context) -> None:
        await self._get_transport().flush_writes()
        now, seconds = self._clock.get_expiry_time(), self._limits.message_seconds
        page = await self._messages.list_older_than(now - seconds, _PAGE_SIZE)
        page = [stored for stored in page if not stored.target.startswith(RESERVED_PREFIX)]
        if page:
            await self._dead_letter_messages(page, f"it was not delivered within {seconds:g} s")
        event_ids = await self._messages.list_expired_event_ids(now, _DROP_PAGE_SIZE)
        await self._drop_events(event_ids, "they were held for longer than hold_events")
        if page or len(event_ids) == _DROP_PAGE_SIZE:
            await self.tell(self.id, message)
        # Only the sweeper's call checks the totals, as that scans the tables.
        if ctx.sender != self.id:
            await self._drop_excess_events()
            await self._drop_excess_dead_letters()

    @handler(readonly=True)
    async def list_waiting_messages(self, message: ListWaitingMessages) -> list[WaitingMessage]:
        page = await self._messages.list_inbox(
            format_agent_address(message.agent),
            max(0, min(message.after, _MAX_ROW_ID)),
            max(0, min(message.limit, _PAGE_SIZE)),
        )
        return [describe_waiting_message(stored) for stored in page]

    @handler
    async def remove_waiting_message(self, message: RemoveWaitingMessage) -> bool:
        address = format_agent_address(message.agent)
        if address.startswith(RESERVED_PREFIX):
            raise InvalidMessage(f"{address} is a system grain, whose messages can't be removed")
        if not 0 < message.number <= _MAX_ROW_ID:
            return False
        await self._get_transport().flush_writes()
        stored = await self._messages.get_message(message.number)
        if stored is None or stored.target != address or stored.reminder is not None:
            return False
        effects = self._get_transport().get_effects()
        effects.acknowledged.append(stored)
        effects.dead_lettered.append(
            DeadLetterEntry(stored, "an operator removed it from its inbox")
        )
        return True

    @handler(readonly=True)
    async def list_dead_letters(self, message: ListDeadLetters) -> list[DeadLetter]:
        limit = max(0, min(message.limit, _PAGE_SIZE))
        records = await self._messages.list_dead_letters(
            _validate_target(message.target), message.after, limit
        )
        for stored in (record.message for record in records):
            if limit == 1:
                stored.body = await self._messages.get_dead_letter_body(stored.row_id)
            elif stored.body.startswith(zstandard.FRAME_HEADER):
                stored.body = b""  # A small compressed body may be huge when decompressed.
        return [_describe_dead_letter(record) for record in records]

    @handler
    async def clear_dead_letters(self, message: ClearDeadLetters) -> int:
        await self._get_transport().flush_writes()
        requested_ids = None if message.numbers is None else set(message.numbers)
        # A replayed message may be dead-lettered again at once. `last_id` excludes its new row.
        last_id = (
            max(requested_ids) if requested_ids else await self._messages.get_last_dead_letter_id()
        )
        cleared_count, after = 0, min(requested_ids) - 1 if requested_ids else 0
        while after < last_id and (
            records := await self._messages.list_dead_letters(
                _validate_target(message.target), after, _PAGE_SIZE
            )
        ):
            after = records[-1].message.row_id
            for stored in (record.message for record in records):
                is_requested = requested_ids is None or stored.row_id in requested_ids
                if is_requested and stored.row_id <= last_id:
                    await self._remove_dead_letter(stored, message)
                    cleared_count += 1
            await self.checkpoint()
        return cleared_count

    @handler(readonly=True)
    async def count_backlog(self, message: CountBacklog) -> Backlog:
        return await self._messages.count_backlog()

    async def _drop_excess_events(self) -> None:
        if (last_id := await self._messages.get_last_event_id()) <= self._checked_event_id:
            return
        max_count, max_bytes = self._limits.get_backfill_limits()
        await self._drop_events(
            await self._messages.list_excess_event_ids(max_count, max_bytes),
            f"the limits on held events are {max_count:,} events and {max_bytes:,} bytes",
        )
        self._checked_event_id = last_id

    async def _drop_events(self, row_ids: list[int], reason: str) -> None:
        for page in batched(row_ids, _DROP_PAGE_SIZE, strict=False):
            self._get_transport().get_effects().dropped_event_ids += page
            await self.checkpoint()
        if row_ids:
            log.info("dropped %d events that had no subscriber: %s", len(row_ids), reason)

    async def _drop_excess_dead_letters(self) -> None:
        last_id = await self._messages.get_last_dead_letter_id()
        if last_id <= self._checked_dead_letter_id:
            return
        max_count, max_bytes = self._limits.max_dead_letters, self._limits.max_dead_letter_bytes
        row_ids = await self._messages.list_excess_dead_letter_ids(max_count, max_bytes)
        # `Retention` deletes their step logs and results once those expire.
        for page in batched(row_ids, _PAGE_SIZE, strict=False):
            effects = self._get_transport().get_effects()
            effects.removed_dead_letters += page
            effects.dropped_dead_letter_count = len(page)
            await self.checkpoint()
        self._checked_dead_letter_id = last_id
        if row_ids:
            log.error(
                "deleted %d dead letters: the limits are %d dead letters (max_dead_letters) "
                "and %d bytes (max_dead_letter_bytes)",
                len(row_ids),
                max_count,
                max_bytes,
            )

    async def _dead_letter_messages(self, messages: list[StoredMessage], reason: str) -> None:
        for stored in messages:
            is_large = not stored.body
            stored.body = stored.body or await self._messages.get_message_body(stored.row_id) or b""
            if stored.body:
                effects = self._get_transport().get_effects()
                effects.acknowledged.append(stored)
                effects.dead_lettered.append(DeadLetterEntry(stored, reason))
            if is_large:
                await self.checkpoint()
        await self.checkpoint()

    async def _remove_dead_letter(self, stored: StoredMessage, request: ClearDeadLetters) -> None:
        effects = self._get_transport().get_effects()
        effects.removed_dead_letters.append(stored.row_id)
        if request.fresh or not request.replay:
            effects.closed_scopes.append(stored.scope)
        if request.replay:
            stored.generation += request.fresh
            body = stored.body or await self._messages.get_dead_letter_body(stored.row_id)
            effects.outbox.append(
                msgspec.structs.replace(
                    stored, body=body, sent_at=self._clock.get_time(), attempt_count=0
                )
            )
            if not stored.body:
                await self.checkpoint()


def _validate_target(target: str | None) -> str | None:
    """Returns `target` if it is None, a valid agent type or a valid agent id."""
    if target is not None and "/" in target:
        format_agent_address(target)
    elif target is not None:
        check_agent_type(target)
    return target


def describe_waiting_message(stored: StoredMessage) -> WaitingMessage:
    # A small compressed body may be huge when decompressed.
    is_compressed = stored.body.startswith(zstandard.FRAME_HEADER)
    return WaitingMessage(
        number=stored.row_id,
        message=stored.name,
        sent_at=stored.sent_at,
        sender=stored.sender,
        topic=stored.topic,
        attempts=stored.attempt_count,
        data=None if is_compressed else _decode_body(stored.body),
    )


def _decode_body(body: bytes) -> Any:
    with suppress(InvalidValue):  # An undecodable body may be why its delivery fails.
        return PLAIN_CODEC.decode(body) if body else None
    return None


def _describe_dead_letter(record: DeadLetterRecord) -> DeadLetter:
    stored = record.message
    return DeadLetter(
        number=stored.row_id,
        target=stored.target,
        message=stored.name,
        reason=record.reason,
        died_at=record.dead_lettered_at,
        attempts=stored.attempt_count,
        message_id=stored.id,
        sender=stored.sender,
        topic=stored.topic,
        data=_decode_body(stored.body),
    )
