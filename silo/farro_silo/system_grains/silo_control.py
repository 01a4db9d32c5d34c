"""The grain that answers management requests for one silo. Its key is the silo's incarnation."""

import heapq
from operator import attrgetter, itemgetter
from time import monotonic
from typing import Any

from farro import Agent, InvalidMessage, handler
from farro.agent import RUN_REMINDER
from farro.codec import PLAIN_CODEC
from farro.conversation_agent import RESET_JOURNAL
from farro.ids import check_agent_type, format_agent_address, get_address_type
from farro.management import (
    AgentReport,
    DeleteUnhosted,
    GetStats,
    HotAgent,
    InspectAgent,
    ListAgents,
    LongTurn,
    Reminder,
    SiloStats,
    TypeStats,
)
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.cluster.ownership import OwnershipTracker
from farro_silo.store import Store
from farro_silo.system_grains.message_registry import describe_waiting_message

_RANKING_LENGTH = 10
_INBOX_PREVIEW_LENGTH = 20
_MAX_LIST_LIMIT = 10_000


class SiloControlGrain(Agent[None]):
    """Reports on its silo and on stored agents, without activating any."""

    def __init__(
        self, catalog: Catalog, dispatcher: Dispatcher, ownership: OwnershipTracker, store: Store
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._ownership = ownership
        self._store = store

    @handler
    async def get_stats(self, message: GetStats) -> SiloStats:
        now, type_stats, hot_agents = monotonic(), {}, []
        for name, type_context in self._catalog.types.items():
            if not type_context.is_system:
                stats, activation_count = type_context.stats, len(type_context.activations)
                type_stats[name] = TypeStats(
                    activation_count, stats.turn_count, stats.failure_count, list(stats.latencies)
                )
                hot_agents += stats.list_hottest(_RANKING_LENGTH)
        # A readonly stream, or a wait for a run's result, is long by design.
        running_turns = (
            turn
            for activation in self._dispatcher.busy_activations
            if not activation.type_context.is_system
            for turn in activation.iterate_running_turns()
            if not (
                turn.handler.is_readonly and (turn.handler.is_streaming or turn.handler.is_control)
            )
        )
        return SiloStats(
            now,
            type_stats,
            [
                HotAgent(*pair)
                for pair in heapq.nlargest(_RANKING_LENGTH, hot_agents, itemgetter(1))
            ],
            [
                LongTurn(
                    turn.activation.address, turn.handler.function.__name__, now - turn.arrived_at
                )
                for turn in heapq.nsmallest(
                    _RANKING_LENGTH, running_turns, attrgetter("arrived_at")
                )
            ],
        )

    @handler
    async def inspect_agent(self, message: InspectAgent) -> AgentReport:
        address, view, messages = (
            format_agent_address(message.agent),
            self._ownership.view,
            self._store.messages,
        )
        owner = view.by_incarnation.get(view.get_owner(address) or "")
        activation = self._catalog.find(address)
        stored = await self._store.load_state(address)
        journals = await self._store.journals.get_lengths(address)
        return AgentReport(
            address,
            owner.name if owner else None,
            activation is not None and activation.agent is not None,
            stored.version if stored else 0,
            _decode_body(stored.body if stored else b""),
            {name: length for name, length in journals.items() if name != RESET_JOURNAL},
            [
                Reminder(tick.reminder or "", tick.name, tick.due_at or 0.0, tick.period)
                for tick in await messages.list_reminders(address)
                if tick.reminder != RUN_REMINDER
            ],
            (await messages.get_inbox_sizes([address])).get(address, (0, 0))[0],
            [
                describe_waiting_message(row)
                for row in await messages.list_inbox(address, 0, _INBOX_PREVIEW_LENGTH)
            ],
        )

    @handler
    async def list_agents(self, message: ListAgents) -> list[str]:
        check_agent_type(message.agent_type)
        if not 0 < message.limit <= _MAX_LIST_LIMIT:
            raise InvalidMessage(f"limit is 1 to {_MAX_LIST_LIMIT:,}, not {message.limit:,}")
        return await self._store.agents.list_keys(message.agent_type, message.after, message.limit)

    @handler
    async def delete_unhosted(self, message: DeleteUnhosted) -> bool:
        address = format_agent_address(message.agent)
        if self._ownership.view.get_owner(address) is not None:
            raise InvalidMessage(f"a silo has begun to host {get_address_type(address)}; try again")
        existed = await self._store.agents.exists(address)
        await self._store.agents.delete(address)
        return existed


def _decode_body(body: bytes) -> Any:
    return PLAIN_CODEC.decode(body) if body else None
