"""Runs the long scans of the store, one task for each agent type, so that none delays another."""

import asyncio
from collections.abc import Awaitable, Callable


class TypeScans[C: (str, tuple[float, int])]:
    """Runs `scan(agent_type, cursor)` on request, and never twice at once for one type."""

    def __init__(self, scan: Callable[[str, C], Awaitable[None]]) -> None:
        self._scan: Callable[[str, C], Awaitable[None]] = scan
        self._requested_cursors: dict[str, C] = {}
        self._running_types: set[str] = set()
        self._changed = asyncio.Event()

    def request_scan(self, agent_type: str, cursor: C) -> None:
        """Schedules a scan that starts at or before `cursor`, after any that is running."""
        cursors = self._requested_cursors
        cursors[agent_type] = min(cursors.get(agent_type, cursor), cursor)
        self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._changed.wait()
                self._changed.clear()
                for agent_type in self._requested_cursors.keys() - self._running_types:
                    self._running_types.add(agent_type)
                    tasks.create_task(self._run_scans(agent_type))

    async def _run_scans(self, agent_type: str) -> None:
        while agent_type in self._requested_cursors:
            await self._scan(agent_type, self._requested_cursors.pop(agent_type))
        self._running_types.remove(agent_type)
