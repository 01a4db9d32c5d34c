"""Deactivates agents that are idle, and the least recently used ones above a silo's limits."""

import asyncio
import heapq
from contextlib import suppress
from itertools import islice, takewhile
from operator import attrgetter
from time import monotonic

from farro_silo.activations.activation import Activation
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.states import VALID
from farro_silo.activations.type_context import AgentTypeContext

_BATCH_SIZE = 1000
_MAX_PERIOD_SECONDS = 1.0
# Eviction looks at this many more activations than it needs, as some may be busy.
_EXTRA_CANDIDATES = 16
# Eviction goes down to this fraction of the memory limit, so that it works in batches.
_TARGET_FRACTION = 0.99


class Collector:
    """Keeps a catalog within its types' idle timeouts, `max_activations` and its memory limit."""

    def __init__(self, catalog: Catalog, dispatcher: Dispatcher, max_activations: int) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._max_activations = max_activations
        self._evicting: set[Activation] = set()
        """The evicted activations whose `on_deactivate` may still be running."""

    def evict_if_full(self, type_context: AgentTypeContext[Activation]) -> None:
        """Evicts activations if a new one of `type_context` would exceed the limit."""
        limit = self._max_activations
        if not type_context.is_system:
            if self._catalog.count >= limit:
                self._evict(limit - 1 - limit // 1000)
        elif len(type_context.activations) >= limit:
            self._deactivate_unless_busy(next(iter(type_context.activations.values())))

    def deactivate(self, activation: Activation) -> None:
        has_hook = activation.type_context.definition.has_deactivate_hook
        if has_hook or activation in self._dispatcher.busy_activations:
            self._dispatcher.deactivate(activation)
        else:
            self._catalog.remove(activation)

    async def run(self) -> None:
        memory = self._catalog.memory
        while True:
            timeouts = (type_context.idle_timeout for type_context in self._catalog.types.values())
            period = min(min(timeouts, default=_MAX_PERIOD_SECONDS) / 4, _MAX_PERIOD_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await memory.exceeded.wait()
            memory.exceeded.clear()
            for type_context in self._list_evictable_types():
                while timed_out := _list_timed_out(type_context):
                    for activation in timed_out:
                        self._deactivate_unless_busy(activation)
                    await asyncio.sleep(0)
            # Busy activations can't be evicted, so they may have taken the count past the limit.
            while self._is_over_limit() and self._evict(self._max_activations):
                await asyncio.sleep(0)

    def _is_over_limit(self) -> bool:
        memory = self._catalog.memory
        return self._catalog.count > self._max_activations or memory.total_bytes > memory.max_bytes

    def _list_evictable_types(self) -> list[AgentTypeContext[Activation]]:
        return [
            type_context
            for type_context in self._catalog.types.values()
            if type_context.activations and not type_context.definition.pinned
        ]

    def _evict(self, target_count: int) -> bool:
        """Deactivates a batch of the least recently used, and returns whether there were any."""
        if self._catalog.ownership_scan.backlogs:
            return False  # the scan holds the oldest activations, and may drop many of them
        self._evicting = {
            activation for activation in self._evicting if activation.lifecycle is not VALID
        }
        excess_count = min(self._catalog.count - len(self._evicting) - target_count, _BATCH_SIZE)
        memory, excess_bytes = self._catalog.memory, 0.0
        if memory.total_bytes > memory.max_bytes:
            evicting_bytes = sum(evicted.state_cache.estimated_bytes for evicted in self._evicting)
            excess_bytes = memory.total_bytes - evicting_bytes - memory.max_bytes * _TARGET_FRACTION
        if excess_count <= 0 and excess_bytes <= 0:
            return False
        queues = (
            type_context.activations.values()
            for type_context in self._list_evictable_types()
            if not type_context.is_system
        )
        oldest_first = heapq.merge(*queues, key=attrgetter("last_used_at"))
        evicted_count = 0
        candidate_count = _BATCH_SIZE if excess_bytes > 0 else excess_count + _EXTRA_CANDIDATES
        for activation in list(islice(oldest_first, candidate_count)):
            if evicted_count >= excess_count and excess_bytes <= 0:
                break
            estimated_bytes = activation.state_cache.estimated_bytes
            if self._deactivate_unless_busy(activation):
                evicted_count += 1
                excess_bytes -= estimated_bytes
                if activation.lifecycle is not VALID:
                    self._evicting.add(activation)
        return evicted_count > 0

    def _deactivate_unless_busy(self, activation: Activation) -> bool:
        activation.mark_used(monotonic())
        if activation in self._dispatcher.busy_activations:
            return False
        self.deactivate(activation)
        return True


def _list_timed_out(type_context: AgentTypeContext[Activation]) -> list[Activation]:
    cutoff = monotonic() - type_context.idle_timeout
    oldest = islice(type_context.activations.values(), _BATCH_SIZE)
    return list(takewhile(lambda activation: activation.last_used_at < cutoff, oldest))
