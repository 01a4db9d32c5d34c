"""Finds deadlocks that no single call chain shows, as when two agents call each other at once.

This is edge chasing. A turn that blocks a nested call, and is itself waiting for nested calls,
sends a probe along them. If it reaches a call queued behind that turn, that call is rejected.

A turn whose agent is being handed over also sends probes, as it blocks the calls at the new owner.
A call that such a probe reaches is redirected to the holder if it may interleave, and is rejected
if it closes a cycle. Every turn of a draining silo sends probes, as it may await a deferred call.
"""

import asyncio

from farro.errors import CallCycle
from farro.limits import MAX_CALL_DEPTH
from farro_client.protocol.frames import Probe
from farro_client.routing.router import Router
from farro_silo.activations.activation import Activation, Turn
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.nested_calls import READONLY_PREFIX
from farro_silo.activations.states import ACQUIRING, RELEASING
from farro_silo.calls.call_turn import CallTurn
from farro_silo.calls.drain import Drain
from farro_silo.cluster.ownership import OwnershipTracker

_PERIOD_SECONDS = 1.0


class DeadlockDetector:
    """Sends this silo's probes once per period, and handles those of all silos."""

    def __init__(
        self,
        catalog: Catalog,
        dispatcher: Dispatcher,
        ownership: OwnershipTracker,
        drain: Drain,
        router: Router,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._ownership = ownership
        self._drain = drain
        self._router = router
        self._forwarded: set[tuple[str, int]] = set()
        """The initiator and the turn's `id` of each probe that was forwarded in this period."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            self._forwarded.clear()
            for activation in self._dispatcher.busy_activations:
                self._send_probes(activation)

    def on_probe(self, probe: Probe, sender: str) -> None:
        if not 0 < len(probe.path) <= MAX_CALL_DEPTH:
            return
        self._drain.on_probe(probe, sender)
        if (activation := self._catalog.find(probe.target)) is None:
            return
        key, blocking_turns = (sender, probe.sequence), _list_blocking_turns(activation)
        if queued_turn := activation.find_queued_turn(key):
            holder = (
                self._ownership.find_holder(probe.target)
                if activation.ownership is ACQUIRING
                else None
            )
            if holder and queued_turn.is_interleaved:
                if self._ownership.is_moving(probe.path[0]):
                    for turn in _list_interleaved_calls(activation, sender, probe.sequence):
                        self._dispatcher.redirect(turn, holder)
                    self._dispatcher.resume(activation)
                return
            began_at_holder = holder and probe.path[0] == probe.target
            if began_at_holder or probe.initiator in map(self._get_initiator_id, blocking_turns):
                cycle = " -> ".join((*probe.path, probe.target))
                self._dispatcher.cancel(
                    queued_turn, CallCycle(f"the calls wait for each other: {cycle}")
                )
                return
            self._router.send_frame(holder, Probe(0, probe.target, probe.initiator, probe.path))
        elif probe.sequence:
            blocking_turns = [
                turn for turn in activation.iterate_running_turns() if turn.get_turn_id() == key
            ]
        for turn in blocking_turns:
            self._forward_probe(turn, probe.initiator, probe.path)

    def _send_probes(self, activation: Activation) -> None:
        is_draining = self._dispatcher.is_draining
        is_releasing = activation.ownership is RELEASING and not self._ownership.is_pinned_here(
            activation
        )
        if (
            is_draining
            or is_releasing
            or (activation.mailbox and any(turn.call_chain for turn in activation.mailbox.values()))
        ):
            for turn in _list_blocking_turns(activation):
                self._forward_probe(turn, self._get_initiator_id(turn), ())
        for turn in activation.iterate_running_turns() if is_draining else ():
            if turn.uses_snapshot:
                self._forward_probe(turn, self._get_initiator_id(turn), (), READONLY_PREFIX)

    def _forward_probe(
        self, turn: Turn, initiator: str, path: tuple[str, ...], prefix: str = ""
    ) -> None:
        """Sends a probe along each nested call that `turn` is waiting for."""
        if turn.call_tracker is not None and (initiator, id(turn)) not in self._forwarded:
            self._forwarded.add((initiator, id(turn)))
            path = (*path, prefix + turn.activation.address)
            for call in turn.call_tracker.pending_calls:
                call.send_control_frame(
                    Probe(call.request.sequence, call.request.target, initiator, path)
                )

    def _get_initiator_id(self, turn: Turn) -> str:
        return f"{self._router.id} {turn.message_id} {turn.activation.address}"


def _list_interleaved_calls(activation: Activation, sender: str, last_sequence: int) -> list[Turn]:
    """Returns the queued nested calls from `sender` that may interleave, up to `last_sequence`.

    They are redirected together, as probes arrive in any order and the calls must keep theirs.
    """
    return [
        turn
        for turn in activation.list_queued_turns()
        if isinstance(turn, CallTurn) and turn.is_interleaved and turn.call_chain
        if turn.caller.id == sender and turn.request.sequence <= last_sequence
    ]


def _list_blocking_turns(activation: Activation) -> list[Turn]:
    """Returns the running turns that a queued turn has to wait for."""
    return [
        turn
        for turn in activation.iterate_running_turns()
        if turn is activation.exclusive_turn or not turn.uses_snapshot
    ]
