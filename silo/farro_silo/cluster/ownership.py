"""Applies each view to this silo's activations: it releases some, and acquires others.

An agent's *owner* is the silo that the ring names. Its *holder* is an earlier owner that may still
be running it. The owner starts no turn of the agent until every holder has released it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from farro.handlers import Handler
from farro_client.protocol.frames import HandoffStarted
from farro_placement import View
from farro_placement.handoff import Handoff
from farro_silo.activations.activation import Activation
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.collector import Collector
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.states import ACQUIRING, OWNED, RELEASING, Ownership
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.cluster.handoff_announcer import HandoffAnnouncer


class OwnershipTracker:
    """Knows which agents this incarnation may run, and makes the transitions of `Ownership`."""

    def __init__(
        self,
        incarnation: str,
        view: View,
        catalog: Catalog,
        dispatcher: Dispatcher,
        collector: Collector,
        announcer: HandoffAnnouncer,
    ) -> None:
        self.incarnation = incarnation
        self.view = view
        self.handoff: Handoff | None = None
        """None until the incarnation has registered in the store."""
        self.ownership_changed = asyncio.Event()
        """Is set when this silo may have become free to run more agents."""
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._collector = collector
        self._announcer = announcer
        self._releasing, self._acquiring = announcer.releasing, announcer.acquiring
        self._partial_announcements: dict[str, dict[str, bool]] = {}
        """By incarnation, the parts of a `HandoffStarted` that have arrived so far."""

    def begin(self, registered_incarnations: Iterable[str]) -> None:
        self.handoff = Handoff(self.incarnation, self.view, registered_incarnations)

    # Queries.

    def owns(self, type_context: AgentTypeContext, address: str) -> bool:
        return type_context.definition.local or self.view.get_owner(address) == self.incarnation

    def owns_without_handoff(self, address: str) -> bool:
        """Returns whether this silo owns `address`, and no handoff is in progress."""
        is_settled = self.handoff is not None and self.handoff.is_settled
        return is_settled and self.view.get_owner(address) == self.incarnation

    def can_activate(self, type_context: AgentTypeContext, address: str) -> bool:
        """Returns whether no other silo can still be running `address`."""
        return type_context.definition.local or (
            self.handoff is not None and self.handoff.can_activate(address)
        )

    def find_holder(self, address: str) -> str | None:
        holding = self.handoff.find_holder(address) if self.handoff else None
        return holding[0] if holding else None

    def find_serving_holder(self, address: str, prefers_holder: bool) -> str | None:
        """Returns the holder of `address`, if a call should run there and not wait here."""
        if self.handoff is None or self.handoff.is_settled:
            return None
        holder, is_pinned = self.handoff.find_holder(address) or ("", False)
        if holder not in self.view.by_incarnation:
            return None
        return holder if prefers_holder or (is_pinned and not self._is_draining(holder)) else None

    def is_still_serving(self, activation: Activation, prefers_holder: bool) -> bool:
        """Returns whether this silo, as a holder, runs a call that the owner redirected."""
        return activation.ownership is RELEASING and (
            prefers_holder or self.is_pinned_here(activation)
        )

    def is_moving(self, address: str) -> bool:
        return (
            self._catalog.find(address) in self._releasing or self.find_holder(address) is not None
        )

    def is_pinned_here(self, activation: Activation) -> bool:
        """A pin ends when its silo drains, as steady calls would otherwise prolong the drain."""
        return activation.type_context.definition.pinned and not self._is_draining(self.incarnation)

    def _is_draining(self, incarnation: str) -> bool:
        member = self.view.by_incarnation.get(incarnation)
        return member is not None and member.draining

    # Acquiring agents.

    def create_activation(
        self, type_context: AgentTypeContext[Activation], address: str, ownership: Ownership
    ) -> Activation:
        self._collector.evict_if_full(type_context)
        return self._catalog.create(type_context, address, ownership)

    def claim(self, type_context: AgentTypeContext[Activation], address: str) -> Activation:
        """Returns the activation of an agent that this silo owns, and has not yet acquired."""
        ownership = OWNED if self.can_activate(type_context, address) else ACQUIRING
        activation = type_context.activations.get(address) or self.create_activation(
            type_context, address, ownership
        )
        if ownership is OWNED:
            activation.acquire()
        else:
            activation.begin_acquiring()
            self._acquiring.add(activation)
        return activation

    def on_handoff_started(self, incarnation: str, frame: HandoffStarted) -> None:
        earlier_parts = self._partial_announcements.pop(incarnation, {})
        busy = earlier_parts if frame.part_index else {}
        busy.update(frame.busy)
        if frame.has_more:
            self._partial_announcements[incarnation] = busy
        elif self.handoff:
            self.handoff.record_handoff_started(incarnation, frame.version, busy)
            self._try_acquire(self._acquiring)

    def on_handoff_completed(self, incarnation: str, addresses: list[str]) -> None:
        if self.handoff:
            self.handoff.record_handoff_completed(incarnation, addresses)
            self._try_acquire(self._acquiring.intersection(map(self._catalog.find, addresses)))

    def on_fenced(self, incarnation: str) -> None:
        assert self.handoff is not None
        self.handoff.record_fenced(incarnation)
        self._partial_announcements.pop(incarnation, None)
        self._try_acquire(self._acquiring)

    def _try_acquire(self, activations: set[Activation]) -> None:
        for activation in list(activations):
            address = activation.address
            if not activation.mailbox:
                self._acquiring.discard(activation)
                activation.release()
            elif self.can_activate(activation.type_context, address):
                self._acquiring.discard(activation)
                activation.acquire()
            for turn in activation.list_queued_turns() if activation.ownership is ACQUIRING else ():
                prefers_holder = can_run_at_holder(address, turn.handler, turn.call_chain)
                if holder := self.find_serving_holder(address, prefers_holder):
                    self._dispatcher.redirect(turn, holder)
            self._dispatcher.resume(activation)
        self.ownership_changed.set()

    # Releasing agents.

    def apply_view(self, view: View) -> None:
        previous_view, self.view = self.view, view
        if self.handoff:
            self.handoff.apply_view(view)
        busy_by_type: defaultdict[AgentTypeContext, list[Activation]] = defaultdict(list)
        for activation in self._dispatcher.busy_activations:
            busy_by_type[activation.type_context].append(activation)
        for name, type_context in self._catalog.types.items():
            has_moved = view.placements.get(name) != previous_view.placements.get(name)
            if has_moved and not type_context.definition.local:
                self._apply_placement(type_context, busy_by_type[type_context])
        for activation in list(self._releasing) if self._is_draining(self.incarnation) else ():
            if activation.type_context.definition.pinned:
                self._redirect_queued_turns(activation)
                self._dispatcher.deactivate(activation)
        self._announcer.announce_view(view.version)
        self._try_acquire(self._acquiring)

    def _apply_placement(
        self, type_context: AgentTypeContext[Activation], busy_activations: list[Activation]
    ) -> None:
        get_owner, incarnation = self.view.get_owner, self.incarnation

        def is_owned(address: str) -> bool:
            return get_owner(address) == incarnation

        for activation in list(self._releasing):
            if activation.type_context is type_context and is_owned(activation.address):
                self._releasing.discard(activation)
                activation.acquire()
        if type_context.definition.pinned or type_context.definition.has_deactivate_hook:
            busy_activations = list(type_context.activations.values())
        else:
            self._catalog.ownership_scan.begin(type_context, busy_activations, is_owned)
        for activation in busy_activations:
            if activation.ownership in (OWNED, ACQUIRING) and not is_owned(activation.address):
                self._begin_releasing(activation)

    def _begin_releasing(self, activation: Activation) -> None:
        was_owned = activation.ownership is OWNED
        if not (was_owned and self.is_pinned_here(activation)):
            self._redirect_queued_turns(activation)
        if was_owned:
            self._releasing.add(activation)
            activation.begin_releasing()
        else:
            self._acquiring.discard(activation)
            activation.release()
        self._dispatcher.resume(activation)

    def _redirect_queued_turns(self, activation: Activation) -> None:
        for turn in activation.list_queued_turns():
            # A turn that is to run again may have made a checkpoint, which its caller can't know.
            if not turn.is_reexecution:
                self._dispatcher.redirect(turn)


def can_run_at_holder(address: str, handler: Handler, call_chain: tuple[str, ...]) -> bool:
    """Returns whether a call only reads, or calls back into a turn that the holder is running."""
    return handler.is_readonly or address in call_chain
