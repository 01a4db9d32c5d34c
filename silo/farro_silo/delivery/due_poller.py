"""Polls the store for the reminders and retries that have become due."""

import asyncio
import math
from collections.abc import Callable

from farro.agent import RUN_REMINDER
from farro.ids import get_address_type
from farro.stored_message import StoredMessage
from farro_silo.activations.activation import TurnWrite
from farro_silo.activations.catalog import Catalog
from farro_silo.commits.write import CommitReport
from farro_silo.delivery.inbox_reader import InboxReader
from farro_silo.delivery.type_scans import TypeScans
from farro_silo.store.messages import Messages

_PERIOD_SECONDS = 0.05
_PAGE_SIZE = 500


class DuePoller:
    """Reads each interval of due times once, unless a commit stores a message into the past.

    The poll never waits for a type. One that has no capacity, or more due messages than fit in a
    page, continues in a scan of its own.
    """

    def __init__(
        self,
        messages: Messages,
        catalog: Catalog,
        inbox_reader: InboxReader,
        try_launch_run: Callable[[StoredMessage], bool],
        get_time: Callable[[], float],
    ) -> None:
        self._try_launch_run = try_launch_run
        self._messages = messages
        self._types = catalog.types
        self._inbox_reader = inbox_reader
        self._get_time = get_time
        self._type_scans = TypeScans[tuple[float, int]](self._scan_type)
        self._earliest_new_due_at = math.inf

    def on_commit(self, report: CommitReport[TurnWrite]) -> None:
        if report.earliest_due_at is not None:
            self._earliest_new_due_at = min(self._earliest_new_due_at, report.earliest_due_at)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._type_scans.run())
            polled_until = self._get_time()
            while True:
                await asyncio.sleep(_PERIOD_SECONDS)
                start = min(polled_until, self._earliest_new_due_at)
                self._earliest_new_due_at = math.inf
                polled_until = await self.deliver_due(start)

    async def deliver_due(self, start: float) -> float:
        """Delivers this silo's messages that are due from `start` until now, and returns now."""
        cursor, end = (start, -1), self._get_time()
        excluded_types: list[str] = []
        while True:
            page = await self._messages.list_due_messages(
                cursor, end, _PAGE_SIZE, excluded_types=excluded_types
            )
            for message in page:
                if not self._try_deliver(message):
                    agent_type = get_address_type(message.target)
                    self._type_scans.request_scan(agent_type, (message.due_at or start, -1))
            if len(page) < _PAGE_SIZE:
                return end
            cursor = (page[-1].due_at or end, page[-1].row_id)
            excluded_types.append(agent_type := get_address_type(page[-1].target))
            if agent_type in self._types:
                self._type_scans.request_scan(agent_type, cursor)

    async def _scan_type(self, agent_type: str, cursor: tuple[float, int]) -> None:
        end = self._get_time()
        while page := await self._messages.list_due_messages(
            cursor, end, _PAGE_SIZE, agent_type=agent_type
        ):
            for message in page:
                while not self._try_deliver(message):
                    await self._inbox_reader.wait_for_tick_capacity(agent_type)
            cursor = (page[-1].due_at or end, page[-1].row_id)
            if any(message.reminder is None for message in page):
                await self._inbox_reader.wait_for_queue_capacity(agent_type)

    def _try_deliver(self, message: StoredMessage) -> bool:
        """Returns False if `message` is a tick that has to wait for capacity."""
        reader = self._inbox_reader
        if message.reminder == RUN_REMINDER:
            return self._try_launch_run(message)
        if message.reminder is not None:
            return reader.try_deliver_tick(message)
        if reader.is_local(message.target):
            reader.notify([message.target])
        return True
