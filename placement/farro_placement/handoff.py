"""The handoff rules, which decide when a silo may activate an agent that it owns.

1. When a silo applies a view, it releases every agent that it no longer owns, except busy ones,
   and sends `HandoffStarted` to all other silos. It sends `HandoffCompleted` for each busy agent
   when that agent's turns have committed.
2. The possible holders of an agent are the incarnations that were in the store when this one
   started, and all that have appeared in a view since. A fenced incarnation is no longer a holder.
3. An agent can be activated if, for each possible holder, the agent isn't among that holder's busy
   agents, and this silo has owned the agent in every view that it has applied since the view of
   that holder's last `HandoffStarted`.

A `HandoffStarted` counts only for a view that this silo has applied too, and a silo sends one only
for views that it has applied. So before another silo can activate an agent, this silo must have
applied a view in which it lost that agent.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from farro_placement.view import Version, View


@dataclass(slots=True)
class _Holder:
    """Another incarnation that may still have activations of this silo's agents."""

    handoff_version: Version | None
    """The view version of the holder's last `HandoffStarted`, or None if it has sent none."""
    busy_addresses: dict[str, bool] = field(default_factory=dict)
    """Maps the address of each agent that the holder hasn't released to whether it is pinned."""


class Handoff:
    """Tracks other silos' handoffs for one `incarnation`, and applies the rules above."""

    def __init__(self, incarnation: str, view: View, stored_incarnations: Iterable[str]) -> None:
        self._incarnation = incarnation
        self._views = [view]
        other_incarnations = {*stored_incarnations, *view.by_incarnation} - {incarnation}
        self._holders = {holder: _Holder(None) for holder in other_incarnations}
        self._prune_views()

    @property
    def departed_incarnations(self) -> set[str]:
        """The possible holders that are not in the current view, and so must be fenced."""
        return self._holders.keys() - self._views[-1].by_incarnation.keys()

    def apply_view(self, view: View) -> None:
        previous = self._views[-1]
        for incarnation in view.by_incarnation.keys() - {self._incarnation}:
            # A new member holds no agents yet, because it waits for this silo's handoff first.
            self._holders.setdefault(incarnation, _Holder(previous.version))
        self._views.append(view)
        self._prune_views()

    def record_handoff_started(
        self, incarnation: str, version: Version, busy_addresses: Mapping[str, bool]
    ) -> None:
        holder = self._holders.get(incarnation)
        is_newer = holder and (holder.handoff_version is None or holder.handoff_version <= version)
        if holder and is_newer and any(view.version == version for view in self._views):
            holder.handoff_version, holder.busy_addresses = version, dict(busy_addresses)
            self._prune_views()

    def record_handoff_completed(self, incarnation: str, addresses: Iterable[str]) -> None:
        if holder := self._holders.get(incarnation):
            for address in addresses:
                holder.busy_addresses.pop(address, None)
            self.is_settled = self._compute_is_settled()

    def record_fenced(self, incarnation: str) -> None:
        self._holders.pop(incarnation, None)
        self._prune_views()

    def can_activate(self, address: str) -> bool:
        """Returns whether no other silo can hold `address`, which this silo currently owns."""
        return self.is_settled or (
            self._all_handoffs_started
            and self.find_holder(address) is None
            and all(view.get_owner(address) == self._incarnation for view in self._views)
        )

    def find_holder(self, address: str) -> tuple[str, bool] | None:
        """Returns the incarnation on which `address` is busy and whether it is pinned, or None."""
        for incarnation, holder in self._holders.items():
            if address in holder.busy_addresses:
                return incarnation, holder.busy_addresses[address]
        return None

    def _prune_views(self) -> None:
        """Drops the views that precede every holder's last handoff, and updates `is_settled`."""
        versions = [holder.handoff_version for holder in self._holders.values()]
        self._all_handoffs_started = None not in versions
        oldest = min((version or (0, 0) for version in versions), default=self._views[-1].version)
        self._views = [view for view in self._views if view.version >= oldest]
        self.is_settled = self._compute_is_settled()

    def _compute_is_settled(self) -> bool:
        has_no_busy_agents = not any(holder.busy_addresses for holder in self._holders.values())
        return has_no_busy_agents and self._all_handoffs_started and len(self._views) == 1
