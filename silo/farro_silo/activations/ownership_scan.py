"""Checks the ownership of a type's idle activations after a view change, a batch at a time.

Checking a million takes seconds. So all are removed from the catalog at once, and each returns only
if this silo has owned it in every view since. The others are dropped, as if they had timed out.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextvars import Context
from dataclasses import dataclass

from farro_silo.activations.activation import Activation
from farro_silo.activations.type_context import AgentTypeContext

_BATCH_SIZE = 1000

type IsOwned = Callable[[str], bool]


@dataclass(eq=False, slots=True)
class _Backlog:
    """The activations that one view change removed, and the ownership test of each view since."""

    activations: OrderedDict[str, Activation]
    ownership_predicates: list[IsOwned]

    def is_still_owned(self, address: str) -> bool:
        return all(is_owned(address) for is_owned in self.ownership_predicates)


class OwnershipScan:
    """Holds the unchecked activations. `on_dropped` gets each one that is dropped."""

    def __init__(self, on_dropped: Callable[[Activation], None]) -> None:
        self.backlogs: dict[AgentTypeContext[Activation], list[_Backlog]] = {}
        self._on_dropped = on_dropped
        self._is_scheduled = False

    def begin(
        self,
        type_context: AgentTypeContext[Activation],
        busy_activations: Iterable[Activation],
        is_owned: IsOwned,
    ) -> None:
        """Removes the type's activations, except `busy_activations`, and starts to check them."""
        idle = type_context.activations
        type_context.activations = OrderedDict(
            (activation.address, idle.pop(activation.address)) for activation in busy_activations
        )
        backlogs = self.backlogs.setdefault(type_context, [])
        backlogs.append(_Backlog(idle, []))
        for backlog in backlogs:
            backlog.ownership_predicates.append(is_owned)
        self._check_batch(type_context)

    def take(
        self, type_context: AgentTypeContext, address: str, *, is_needed: bool
    ) -> Activation | None:
        """Checks one activation early. It is dropped unless it `is_needed` and is still owned."""
        for backlog in self.backlogs.get(type_context, ()):
            if (activation := backlog.activations.pop(address, None)) is not None:
                if is_needed and backlog.is_still_owned(address):
                    return activation
                self._on_dropped(activation)
        return None

    def _check_batch(self, type_context: AgentTypeContext[Activation]) -> None:
        """Takes the most recently used first, and prepends each, which preserves their order."""
        backlog, activations = self.backlogs[type_context][-1], type_context.activations
        for _ in range(min(len(backlog.activations), _BATCH_SIZE)):
            address, activation = backlog.activations.popitem()
            if backlog.is_still_owned(address):
                activations[address] = activation
                activations.move_to_end(address, last=False)
            else:
                self._on_dropped(activation)
        if not backlog.activations:
            self.backlogs[type_context].pop()
            if not self.backlogs[type_context]:
                del self.backlogs[type_context]
        if self.backlogs and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._check_next_batch, context=Context())

    def _check_next_batch(self) -> None:
        self._is_scheduled = False
        if self.backlogs:
            self._check_batch(next(iter(self.backlogs)))
