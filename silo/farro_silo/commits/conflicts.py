"""Reads the rows that a batch depends on, after the store has rolled that batch back."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from farro.effects import Effects
from farro_silo.commits.write import AgentRow
from farro_silo.store import Store
from farro_silo.store.call_results import CallResult


@dataclass
class ConflictState:
    """What the store was found to hold. It is empty for a batch's first attempt."""

    stale_agents: set[str] = field(default_factory=set)
    """The agents whose state has another version than their writes expect."""
    results: dict[str, CallResult] = field(default_factory=dict)
    inbox_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By agent, the count and the bytes of its stored messages."""
    missing_messages: set[int] = field(default_factory=set)
    missing_events: set[int] = field(default_factory=set)
    missing_dead_letters: set[int] = field(default_factory=set)

    async def load(
        self,
        store: Store,
        agents: Iterable[AgentRow],
        result_keys: Iterable[str],
        inboxes: Iterable[str],
        all_effects: Iterable[Effects],
    ) -> None:
        """Adds the current values of the given rows, and of those that `all_effects` refer to."""
        expected_versions = {agent.address: agent.version for agent in agents}
        versions = await store.get_versions(expected_versions)
        self.stale_agents.update(
            address
            for address, version in expected_versions.items()
            if versions.get(address, 0) != version
        )
        self.results.update(await store.results.find_by_keys(result_keys))
        self.inbox_sizes.update(await store.messages.get_inbox_sizes(inboxes))
        message_ids: list[int] = []
        event_ids: list[int] = []
        dead_letter_ids: list[int] = []
        for effects in all_effects:
            message_ids += (message.row_id for message in (*effects.acknowledged, *effects.updated))
            event_ids += (event.message.row_id for event in effects.delivered_events)
            dead_letter_ids += effects.removed_dead_letters
        find_missing_ids = store.messages.find_missing_ids
        self.missing_messages |= await find_missing_ids("messages", message_ids)
        self.missing_events |= await find_missing_ids("events", event_ids)
        self.missing_dead_letters |= await find_missing_ids("dead_letters", dead_letter_ids)
