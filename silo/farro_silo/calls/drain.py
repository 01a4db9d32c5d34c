"""A draining silo finishes the turns that it has, and starts only the calls that they need."""

from collections.abc import Hashable
from typing import NamedTuple

from farro.system_messages import SILO_CONTROL_TYPE
from farro_client.protocol.frames import Probe, Request
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.collector import Collector
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.nested_calls import READONLY_PREFIX
from farro_silo.calls.caller import Caller
from farro_silo.cluster.ownership import OwnershipTracker

# An on_deactivate may call, and so activate, an agent that was already deactivated.
_DEACTIVATION_ROUNDS = 3


class _DeferredCall(NamedTuple):
    """An unanswered request. Its body is not kept, as its caller sends that again."""

    caller: Caller
    sequence: int
    target: str


class Drain:
    """Defers new calls while the dispatcher is draining, and waits for the silo to become idle."""

    def __init__(
        self,
        catalog: Catalog,
        dispatcher: Dispatcher,
        collector: Collector,
        ownership: OwnershipTracker,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._collector = collector
        self._ownership = ownership
        self._deferred_calls: list[_DeferredCall] = []
        self._required_keys: set[Hashable] = set()
        """The turn keys of the calls that a turn on this silo waits for through other agents."""

    def try_defer(self, request: Request, caller: Caller) -> bool:
        """Leaves a call unanswered until the view changes, unless the drain may depend on it."""
        call_chain = request.envelope.call_chain if request.envelope else ()
        # Two silos that drain at once may each be waiting for the other.
        is_concurrent = sum(member.draining for member in self._ownership.view.members) > 1
        if (
            request.target.startswith(f"{SILO_CONTROL_TYPE}/")
            or (caller.id, request.sequence) in self._required_keys
            or any(is_concurrent or self._is_busy(entry) for entry in call_chain)
        ):
            return False
        self._deferred_calls.append(_DeferredCall(caller, request.sequence, request.target))
        return True

    def on_probe(self, probe: Probe, sender: str) -> None:
        """Admits a deferred call that a turn here waits for, and those that were sent before it."""
        if not self._deferred_calls or not self._is_busy(probe.path[0]):
            return
        calls, self._deferred_calls = self._deferred_calls, []
        for call in calls:
            if (call.caller.id, call.target) == (
                sender,
                probe.target,
            ) and call.sequence <= probe.sequence:
                self._required_keys.add((sender, call.sequence))
                call.caller.send_redirect(call.sequence)  # its router sends it here again
            else:
                self._deferred_calls.append(call)

    def redirect_deferred_calls(self) -> None:
        calls, self._deferred_calls = self._deferred_calls, []
        for call in calls:
            call.caller.send_redirect(call.sequence)

    async def finish(self) -> None:
        """Waits until every turn has committed and every `on_deactivate` has run."""
        await self._wait_until_idle()
        for _ in range(_DEACTIVATION_ROUNDS):
            for type_context in self._catalog.types.values():
                if type_context.definition.has_deactivate_hook:
                    for activation in list(type_context.activations.values()):
                        self._collector.deactivate(activation)
            await self._wait_until_idle()

    async def _wait_until_idle(self) -> None:
        await self._dispatcher.wait_until(lambda: not self._dispatcher.busy_activations)

    def _is_busy(self, chain_entry: str) -> bool:
        activation = self._catalog.find(chain_entry.removeprefix(READONLY_PREFIX))
        return activation in self._dispatcher.busy_activations
