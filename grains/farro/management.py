"""The management messages, which report a silo's statistics and inspect stored agents."""

from dataclasses import dataclass, field
from typing import Any

from farro.messages import Ask

DELETE_MESSAGE = "$delete"
"""The name of the built-in message that deletes any agent, without running its handlers."""

LATENCY_BOUNDS = tuple(
    float(f"{digits}e{power}") for power in range(-5, 3) for digits in ("1", "2", "3", "5", "7")
)
"""The upper bounds of a latency histogram's buckets, in seconds. An overflow bucket follows."""


@dataclass
class TypeStats:
    """One silo's counters for one agent type."""

    activations: int
    turns: int
    failures: int
    latencies: list[int]
    """A histogram of the time from a message's arrival to its reply, since the silo joined."""


@dataclass
class HotAgent:
    """One of a silo's busiest agents, with its rate of turns."""

    agent: str
    per_second: float


@dataclass
class LongTurn:
    """One of a silo's longest-running turns, with its duration so far."""

    agent: str
    handler: str
    seconds: float


@dataclass
class SiloStats:
    """A snapshot of one silo's statistics."""

    clock: float
    types: dict[str, TypeStats]
    hottest: list[HotAgent]
    longest: list[LongTurn]


@dataclass
class GetStats(Ask[SiloStats]):
    """Requests a silo's statistics."""


@dataclass
class Reminder:
    """A scheduled reminder, as an `AgentReport` lists it."""

    name: str
    message: str
    due: float
    every: float | None


@dataclass
class WaitingMessage:
    """A stored message in an agent's inbox."""

    number: int
    """Identifies the message to `RemoveWaitingMessage`."""
    message: str
    sent_at: float
    sender: str | None
    topic: str | None
    attempts: int
    data: Any
    """The message's JSON, or None if it exceeds 4 KiB."""


@dataclass
class ListWaitingMessages(Ask[list[WaitingMessage]]):
    """Requests up to `limit` messages in the inbox of `agent` with numbers greater than `after`."""

    agent: str
    after: int = 0
    limit: int = 100


@dataclass
class RemoveWaitingMessage(Ask[bool]):
    """Turns the message `number` in the inbox of `agent` into a dead letter.

    The reply is False if that inbox has no such message.
    """

    agent: str
    number: int


@dataclass
class AgentReport:
    """An agent's owner, stored state, journals, reminders and inbox."""

    agent: str
    owner: str | None
    """The name of the agent's silo, or None while no silo hosts its type."""
    is_active: bool
    version: int
    """The number of times that the state has been stored; 0 if there is no stored state."""
    state: Any
    journals: dict[str, int] = field(default_factory=dict)
    reminders: list[Reminder] = field(default_factory=list)
    waiting_count: int = 0
    waiting: list[WaitingMessage] = field(default_factory=list)
    """The first few of the `waiting_count` messages in the inbox."""


@dataclass
class InspectAgent(Ask[AgentReport]):
    """Requests the report on the agent whose address is `agent`."""

    agent: str


@dataclass
class ListAgents(Ask[list[str]]):
    """Requests a page of the stored agents of `agent_type`, starting after the cursor `after`."""

    agent_type: str
    after: str = ""
    limit: int = 100


@dataclass
class DeleteUnhosted(Ask[bool]):
    """Deletes the stored data of an agent whose type no silo hosts."""

    agent: str
