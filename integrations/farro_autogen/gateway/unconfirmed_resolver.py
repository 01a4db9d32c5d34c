"""Removes unconfirmed messages from the store, by deleting them or making them dead letters."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched
from time import monotonic

from farro import Agent, Ask, FarroError, handler
from farro.agent_type import AgentType
from farro.limits import MIB
from farro.stored_message import MAX_STREAM_SEQUENCE, StreamRange
from farro_autogen.gateway.unconfirmed import UnconfirmedTracker
from farro_autogen.gateway.worker_registry import WorkerRegistry
from farro_client import Client
from farro_silo.extensions import get_context

_SWEEP_SECONDS = 5.0
_BATCH_DELAY_SECONDS = 0.05
_RETRY_DELAY_SECONDS = 1.0
_PAGE_SIZE = 500
_PAGE_BYTES = 16 * MIB
_ORPHAN_REASON = (
    "its gateway stopped soon after sending this message to a gRPC worker, which may or may not "
    "have handled it"
)

log = logging.getLogger("farro.autogen")


@dataclass
class RemoveRanges(Ask[None]):
    """Removes each of `ranges` in turn. Repeating the request has no further effect."""

    ranges: list[StreamRange]


@dataclass
class DeadLetterOrphans(Ask[None]):
    """Makes dead letters of the unconfirmed messages of every gateway that has stopped or died."""


class UnconfirmedStore(Agent[None]):
    """Removes the unconfirmed messages of all gateways, so that none becomes two dead letters."""

    @handler
    async def remove_ranges(self, message: RemoveRanges) -> None:
        context, has_uncommitted_deletions = get_context(), False
        for stream_range in message.ranges:
            if stream_range.reason is None:
                context.remove_unconfirmed(stream_range)
            else:
                if has_uncommitted_deletions:
                    await self.checkpoint()
                await self._dead_letter_range(stream_range, orphans_only=False)
            has_uncommitted_deletions = stream_range.reason is None
        if has_uncommitted_deletions:
            await self.checkpoint()  # The next turn reads the store, and must not find these rows.

    @handler
    async def dead_letter_orphans(self, message: DeadLetterOrphans) -> None:
        rows, stream_id = get_context().unconfirmed_rows, ""
        while stream_id := await rows.find_next_stream(stream_id) or "":
            stream_range = StreamRange(stream_id, 1, MAX_STREAM_SEQUENCE, _ORPHAN_REASON)
            await self._dead_letter_range(stream_range, orphans_only=True)

    async def _dead_letter_range(self, stream_range: StreamRange, *, orphans_only: bool) -> None:
        """Commits a page at a time. With `orphans_only`, it stops at a live gateway's first row."""
        context, total_count = get_context(), 0
        while True:
            last = byte_count = 0
            for row in await context.unconfirmed_rows.list_rows(
                stream_range.stream_id, stream_range.first, stream_range.last, _PAGE_SIZE
            ):
                # The copies of an event share a sequence number, and so must share a page.
                is_page_full = byte_count >= _PAGE_BYTES and row.sequence != last
                if is_page_full or (orphans_only and not row.is_orphaned):
                    break
                last, byte_count, total_count = row.sequence, byte_count + row.size, total_count + 1
            if not last:
                break
            context.remove_unconfirmed(replace(stream_range, last=last))
            await self.checkpoint()
        if total_count:
            log.error("unconfirmed messages are now dead letters: %s", stream_range.reason)


UNCONFIRMED_STORE_TYPE = AgentType("grpc-unconfirmed", UnconfirmedStore, idle=60.0)
_STORE_ADDRESS = f"{UNCONFIRMED_STORE_TYPE.name}/default"


class UnconfirmedResolver:
    """Passes the decisions of one gateway's trackers to the `UnconfirmedStore`, in batches."""

    def __init__(self, client: Client, registry: WorkerRegistry, window_seconds: float) -> None:
        self._client = client
        self._registry = registry
        self._window_seconds = window_seconds
        self._changed_trackers: set[UnconfirmedTracker] = set()
        self._changed = asyncio.Event()
        self._flush_lock = asyncio.Lock()

    def create_tracker(self) -> UnconfirmedTracker:
        return UnconfirmedTracker(self._window_seconds, self._record_change)

    async def run(self) -> None:
        """Flushes changes, expires rows and looks for orphaned ones, until it is cancelled."""
        while True:
            await self._call_store(DeadLetterOrphans())
            for worker in self._registry.workers.values():
                worker.unconfirmed.expire_rows()
            next_sweep_at = monotonic() + min(_SWEEP_SECONDS, self._window_seconds)
            while (timeout := next_sweep_at - monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), timeout)
                    await asyncio.sleep(_BATCH_DELAY_SECONDS)
                await self.flush_changes()

    async def flush_changes(self) -> None:
        """Waits until every decision so far is committed, however long the store is down."""
        async with self._flush_lock:
            self._changed.clear()
            trackers, self._changed_trackers = self._changed_trackers, set()
            ranges = [entry for tracker in trackers for entry in tracker.take_ranges()]
            for page in batched(ranges, _PAGE_SIZE, strict=False):
                await self._call_store(RemoveRanges(list(page)))

    def _record_change(self, tracker: UnconfirmedTracker) -> None:
        self._changed_trackers.add(tracker)
        self._changed.set()

    async def _call_store(self, request: RemoveRanges | DeadLetterOrphans) -> None:
        while True:
            try:
                return await self._client.call(_STORE_ADDRESS, request)
            except FarroError as error:
                log.warning("%s failed, and will be retried: %s", type(request).__name__, error)
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
