"""Scans the store for messages whose notification was lost, or whose agent has moved here."""

import asyncio
import math
from contextlib import suppress
from time import monotonic

from farro.ids import get_address_type
from farro_silo.activations.catalog import Catalog
from farro_silo.delivery.due_poller import DuePoller
from farro_silo.delivery.inbox_reader import InboxReader
from farro_silo.delivery.type_scans import TypeScans
from farro_silo.store.messages import Messages
from farro_silo.store.registry_cache import RegistryCache

_PERIOD_SECONDS = 5.0
_MIN_INTERVAL_SECONDS = 0.02
_MAX_DUTY_CYCLE = 0.05
"""The share of the time that periodic scans may take, up to `_MAX_PERIOD_SECONDS` between them."""
_MAX_PERIOD_SECONDS = 300.0
_PAGE_SIZE = 500


class InboxScanner:
    """Scans once per period, and whenever `scan_requested` is set.

    The scan never waits for a type. One with more inboxes than fit in a page continues in a scan of
    its own.
    """

    def __init__(
        self,
        messages: Messages,
        registry: RegistryCache,
        catalog: Catalog,
        inbox_reader: InboxReader,
        due_poller: DuePoller,
        scan_requested: asyncio.Event,
    ) -> None:
        self._messages = messages
        self._registry = registry
        self._types = catalog.types
        self._inbox_reader = inbox_reader
        self._due_poller = due_poller
        self._scan_requested = scan_requested
        self._type_scans = TypeScans[str](self._scan_type)
        self._next_scan_times: dict[str, float] = {}
        """By type, the earliest monotonic time of its next periodic scan."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._type_scans.run())
            await self._scan_periodically()

    async def _scan_periodically(self) -> None:
        period = _PERIOD_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await self._scan_requested.wait()
            if self._scan_requested.is_set():
                self._scan_requested.clear()
                self._next_scan_times.clear()
            started_at = monotonic()
            await self._registry.refresh()  # a deploy may have changed which handlers are readonly
            await self._scan_inboxes()
            await self._due_poller.deliver_due(0.0)
            period = max(_compute_pause(started_at), _PERIOD_SECONDS)
            await asyncio.sleep(_MIN_INTERVAL_SECONDS)

    async def _scan_inboxes(self) -> None:
        cursor, reader = "", self._inbox_reader
        while True:
            targets = await self._messages.list_inboxes(cursor, _PAGE_SIZE)
            reader.notify(filter(reader.is_local, targets))
            if len(targets) < _PAGE_SIZE:
                return
            agent_type = get_address_type(targets[-1])
            is_due = monotonic() >= self._next_scan_times.get(agent_type, -math.inf)
            if is_due and agent_type in self._types:
                self._type_scans.request_scan(agent_type, targets[-1])
            cursor = f"{agent_type}0"  # "0" follows "/", so this skips the rest of the type
            await asyncio.sleep(0)

    async def _scan_type(self, agent_type: str, cursor: str) -> None:
        reader, started_at = self._inbox_reader, monotonic()
        self._next_scan_times[agent_type] = math.inf
        while get_address_type(cursor) == agent_type:
            await reader.wait_for_queue_capacity(agent_type)
            if not (targets := await self._messages.list_inboxes(cursor, _PAGE_SIZE)):
                break
            reader.notify(filter(reader.is_local, targets))
            cursor = targets[-1]
        self._next_scan_times[agent_type] = monotonic() + _compute_pause(started_at)


def _compute_pause(started_at: float) -> float:
    """Returns the seconds to wait after a scan that began at the monotonic time `started_at`."""
    return min((monotonic() - started_at) / _MAX_DUTY_CYCLE, _MAX_PERIOD_SECONDS)
