"""Adapts a saved team to the team that the factory builds now. Members are matched by name."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

GraphEdges = dict[str, dict[str, list[str]]]
"""The sorted sources of a graph's edges, by target and then by activation group."""


class TeamChanged(RuntimeError):
    """A run can't continue, because its team differs from the one with which it was saved."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}; restore the previous team and resume the run, or start a run with a new task"
        )


class MemberMatcher:
    """Rewrites saved states for the current members of a team and of its nested teams.

    Args:
        is_chat_message: Tells a serialized chat message from a serialized agent event.
    """

    def __init__(self, is_chat_message: Callable[[Any], bool]) -> None:
        self._is_chat_message = is_chat_message
        self.has_changes = False
        """Whether the members of any team, or their order, differed from the saved ones."""

    def adapt_state(self, saved: Any, initial: Any) -> Any:
        """Returns `saved`, adapted to the team, agent or tool whose own state is now `initial`."""
        if not (isinstance(saved, Mapping) and isinstance(initial, Mapping)):
            return saved
        if saved.get("type") == initial.get("type") == "TeamState":
            states = self._adapt_team(saved["agent_states"], initial["agent_states"])
            return {**saved, "agent_states": states}
        for key in ("agent_state", "inner_team_state"):
            if key in saved and key in initial:
                return {**saved, key: self.adapt_state(saved[key], initial[key])}
        return saved

    def _adapt_team(self, saved: Mapping[str, Any], initial: Mapping[str, Any]) -> dict[str, Any]:
        # A team's state lists its members in order, and then its manager.
        saved_names = [name for name in saved if "message_thread" not in saved[name]]
        *names, manager_name = initial
        saved_manager = saved.get(manager_name) or next(
            state for state in saved.values() if "message_thread" in state
        )
        thread = saved_manager["message_thread"]
        states = {}
        for name in names:
            if name in saved_names:
                states[name] = self.adapt_state(saved[name], initial[name])
            else:
                # A new member receives the conversation so far on its first turn.
                message_buffer = list(filter(self._is_chat_message, thread))
                states[name] = {**initial[name], "message_buffer": message_buffer}
        if manager_name not in saved:
            self.has_changes = True
            saved_manager = {**initial[manager_name], "message_thread": thread}
        elif saved_names != names:
            self.has_changes = True
            saved_manager = _adapt_manager(saved_manager, saved_names, names)
        return {**states, manager_name: saved_manager}


def _adapt_manager(saved: Mapping[str, Any], saved_names: list[str], names: list[str]) -> Any:
    state = dict(saved)
    if (index := state.get("next_speaker_index")) is not None:
        upcoming_names = saved_names[index:] + saved_names[:index]
        state["next_speaker_index"] = next(
            (names.index(name) for name in upcoming_names if name in names), 0
        )
    if "current_speaker" in state and state["current_speaker"] not in names:
        state["current_speaker"] = names[0]
    if "previous_speaker" in state and state["previous_speaker"] not in names:
        state["previous_speaker"] = None
    return state


def get_graph_edges(manager: Any) -> GraphEdges:
    """Returns the edges of a `GraphFlow`, given its manager."""
    edges: GraphEdges = {}
    for source in sorted(manager._edges):
        for edge in manager._edges[source]:
            edges.setdefault(edge.target, {}).setdefault(edge.activation_group, []).append(source)
    return edges


def infer_saved_edges(manager: Any) -> GraphEdges:
    """For a snapshot without edges, assumes that each activation group in it is unchanged."""
    edges = get_graph_edges(manager)
    return {
        target: {group: edges.get(target, {}).get(group, []) for group in groups}
        for target, groups in manager._remaining.items()
    }


def adapt_graph(manager: Any, saved_edges: GraphEdges, is_resuming: bool) -> None:
    """Maps the progress that `manager` has loaded from a graph with `saved_edges` to its own graph.

    If that is impossible, a run that `is_resuming` fails, and any other restarts the graph.
    """
    is_at_start = all(node not in saved_edges for node in manager._ready)
    if is_resuming or not is_at_start:
        try:
            return _transfer_progress(manager, saved_edges)
        except TeamChanged:
            if is_resuming:
                raise
    manager._enqueued_any = {node: dict(groups) for node, groups in manager._activation.items()}
    manager._triggered_activation_groups = {}
    manager._reset_execution_state()


def _transfer_progress(manager: Any, saved_edges: GraphEdges) -> None:
    ready_nodes = set(manager._ready)
    if removed_nodes := sorted(ready_nodes - manager._edges.keys()):
        raise TeamChanged(f"the graph no longer has its next node, {removed_nodes[0]}")
    pending_nodes = _find_reachable_nodes(manager, ready_nodes)
    remaining: dict[str, Counter[str]] = {}
    enqueued: dict[str, dict[str, bool]] = {}
    for target, groups in get_graph_edges(manager).items():
        remaining[target], enqueued[target] = Counter(), {}
        for group, sources in groups.items():
            saved_sources = saved_edges.get(target, {}).get(group, [])
            saved_count = manager._remaining.get(target, {}).get(group, 0)
            enqueued[target][group] = manager._enqueued_any.get(target, {}).get(group, False)
            remaining[target][group] = saved_count if sources == saved_sources else len(sources)
            is_changed_join = (
                sources != saved_sources and manager._activation[target][group] == "all"
            )
            if is_changed_join and target in pending_nodes - ready_nodes:
                skipped_nodes = sorted(set(sources) - pending_nodes)
                if skipped_nodes:
                    raise TeamChanged(
                        f"the graph's edges to {target} have changed, and it would wait for "
                        f"{skipped_nodes[0]}, which has no turn left in this run"
                    )
    manager._remaining, manager._enqueued_any = remaining, enqueued
    manager._triggered_activation_groups = {
        node: groups & remaining.get(node, {}).keys()
        for node, groups in manager._triggered_activation_groups.items()
    }


def _find_reachable_nodes(manager: Any, start_nodes: set[str]) -> set[str]:
    reachable_nodes, queue = set(start_nodes), deque(start_nodes)
    while queue:
        targets = {edge.target for edge in manager._edges[queue.popleft()]} - reachable_nodes
        reachable_nodes |= targets
        queue.extend(targets)
    return reachable_nodes
