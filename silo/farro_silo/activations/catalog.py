"""The table of the types that a silo hosts, and of their activations."""

import math

from farro.ids import AgentId
from farro_silo.activations.activation import Activation
from farro_silo.activations.memory_meter import MemoryMeter
from farro_silo.activations.ownership_scan import OwnershipScan
from farro_silo.activations.state_cache import StateCache
from farro_silo.activations.states import OWNED, Ownership
from farro_silo.activations.type_context import AgentTypeContext


class Catalog:
    """Finds, creates and removes activations."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.types: dict[str, AgentTypeContext[Activation]] = {}
        self.count = 0
        """The number of activations, without those of system grains."""
        self.memory = MemoryMeter(max_bytes)
        """The estimated memory of the activations that `count` includes."""
        self.ownership_scan = OwnershipScan(self._subtract_from_totals)

    def find(self, address: str) -> Activation | None:
        type_context = self.types.get(address.partition("/")[0])
        return type_context.activations.get(address) if type_context else None

    def create(
        self, type_context: AgentTypeContext[Activation], address: str, ownership: Ownership
    ) -> Activation:
        """Adds an activation for `address`, or takes back the one that a view change removed."""
        scan = self.ownership_scan
        activation = (
            scan.take(type_context, address, is_needed=ownership is OWNED)
            if scan.backlogs
            else None
        )
        if activation is None:
            name, state_type = type_context.definition.name, type_context.state_type
            migrations = None if state_type is None else state_type.migrations
            has_state, isolates_writes = state_type is not None, type_context.isolates_writes
            cache = StateCache(address, has_state, migrations, isolates_writes, 0, state_type)
            agent_id = AgentId(name, address[len(name) + 1 :])
            activation = Activation(address, agent_id, type_context, cache, ownership)
            if not type_context.is_system:
                self.count += 1
                cache.attach_meter(self.memory)
        type_context.activations[address] = activation
        return activation

    def remove(self, activation: Activation) -> None:
        del activation.type_context.activations[activation.address]
        self._subtract_from_totals(activation)

    def _subtract_from_totals(self, activation: Activation) -> None:
        self.count -= not activation.type_context.is_system
        activation.state_cache.detach_meter()
