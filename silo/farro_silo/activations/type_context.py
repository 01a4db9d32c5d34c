"""What the activations of one agent type share on one silo."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from farro.agent_type import AgentType
from farro.handlers import Handler
from farro.system_messages import PRODUCER_TYPE, RESERVED_PREFIX
from farro_silo.telemetry.turn_stats import TurnStats


class AgentTypeContext[A = Any]:
    """A hosted type: its definition, its statistics, and its activations, of class `A`."""

    __slots__ = (
        "activations",
        "arguments",
        "definition",
        "get_time",
        "handlers",
        "idle_timeout",
        "in_flight_bytes",
        "is_reentrant",
        "is_stateless",
        "is_system",
        "isolates_writes",
        "ordering_window_end",
        "running_keys",
        "state_type",
        "stats",
        "tracks_interleaving",
    )

    def __init__(
        self,
        definition: AgentType,
        arguments: Mapping[str, Any],
        idle_timeout: float,
        builtin_handlers: Mapping[str | None, Handler] = frozendict(),
        get_time: Callable[[], float] = time.time,
    ) -> None:
        self.definition = definition
        self.arguments = arguments
        """The arguments of the agent class's constructor."""
        self.idle_timeout = idle_timeout
        self.get_time = get_time
        """Returns the store's time, or the host's for a type that runs with no store."""
        self.in_flight_bytes = 0
        """This type's part of `Dispatcher.in_flight_bytes`."""
        self.is_system = definition.name.startswith(RESERVED_PREFIX)
        self.handlers = {**definition.handlers, **({} if self.is_system else builtin_handlers)}
        self.state_type = definition.state_type
        self.is_stateless = self.state_type is None and not definition.is_persistent
        self.is_reentrant = definition.reentrant
        self.tracks_interleaving = self.state_type is not None and not definition.is_mirrored
        """Whether the state is observed around each await of an interleaved turn."""
        self.isolates_writes = definition.name == PRODUCER_TYPE
        """A client's tells don't depend on each other, so a rejected one aborts no later one."""
        self.activations: OrderedDict[str, A] = OrderedDict()
        """By address, from the least recently used to the most."""
        self.stats = TurnStats()
        self.ordering_window_end = 0.0
        """The latest deadline of a call that was answered with no stored result."""
        self.running_keys: dict[str, asyncio.Event] = {}
        """For a reentrant type, the keys of its running calls. Each event is set at the end."""

    def extend_ordering_window(self, deadline: float) -> None:
        if deadline > self.ordering_window_end:
            self.ordering_window_end = deadline
