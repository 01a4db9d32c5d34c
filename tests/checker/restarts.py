"""Counts the turns that are restarted during a fault that should interrupt none."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager

from checker.app import WaitForFile
from harness.polling import wait_until

_TURNS_PER_SILO = 3
# Long enough for an earlier fault's eviction to appear in the view.
_STABLE_VIEW_SECONDS = 2.0
# Long enough for a silo to be fenced as a result of the fault that has just ended.
_OBSERVATION_SECONDS = 7.0


class RestartCounter:
    """Keeps turns running on every silo throughout a fault, and counts their extra starts."""

    def __init__(self, deployment, client):
        self._deployment = deployment
        self._client = client
        self._key_counter = itertools.count()
        self.turn_count = self.restart_count = 0
        self.violations = []

    @asynccontextmanager
    async def observe_fault(self, fault_name):
        await self._wait_for_stable_view()
        release_path = self._deployment.directory / f"release-{next(self._key_counter)}"
        start_logs = {
            address: self._deployment.directory / address.replace("/", "-")
            for address in self._choose_addresses()
        }
        async with asyncio.TaskGroup() as calls:
            for address, start_log in start_logs.items():
                message = WaitForFile(str(release_path), str(start_log))
                calls.create_task(self._client.call(address, message, timeout=140))
            await wait_until(lambda: all(path.exists() for path in start_logs.values()), 60)
            yield
            await asyncio.sleep(_OBSERVATION_SECONDS)
            release_path.touch()
        restart_count = sum(len(path.read_text().split()) - 1 for path in start_logs.values())
        self.turn_count += len(start_logs)
        self.restart_count += restart_count
        if restart_count:
            self.violations.append(
                f"{fault_name} caused {restart_count} restarts of {len(start_logs)} running turns"
            )

    def _choose_addresses(self):
        view = self._client.view
        addresses = (f"probe/{key}" for key in self._key_counter)
        for incarnation in view.by_incarnation:
            for _ in range(_TURNS_PER_SILO):
                yield next(item for item in addresses if view.get_owner(item) == incarnation)

    async def _wait_for_stable_view(self):
        members, changed_at = None, 0.0
        while True:
            if self._client.view.members != members:
                members, changed_at = self._client.view.members, time.monotonic()
            serving_count = sum("probe" in item.types and not item.store_lost for item in members)
            is_complete = serving_count == len(members) == len(self._deployment.running_machines)
            if is_complete and time.monotonic() - changed_at > _STABLE_VIEW_SECONDS:
                return
            await asyncio.sleep(0.1)
