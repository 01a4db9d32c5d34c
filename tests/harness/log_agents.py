"""Agents for the tests of stored messages, which take a `SharedTestState` as a resource."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from farro import Agent, AgentId, App, Ask, Context, TopicId, handler


@dataclass
class Delivery:
    """One execution of a handler: its message, and the fields of its context."""

    message: object
    message_id: str
    sender: AgentId | None
    topic: TopicId | None
    reminder: str | None
    resumed: bool


@dataclass
class SharedTestState:
    """Data that agents share with their test. Unlike agent state, it is never rolled back."""

    deliveries: list[Delivery] = field(default_factory=list)
    has_outage: bool = False
    gates: dict[str, asyncio.Event] = field(default_factory=lambda: defaultdict(asyncio.Event))

    def record_delivery(self, message, ctx):
        self.deliveries.append(
            Delivery(message, ctx.message_id, ctx.sender, ctx.topic, ctx.reminder, ctx.resumed)
        )


@dataclass
class Entry:
    number: int
    text: str = ""
    failure_count: int = 0
    """The number of initial delivery attempts that fail."""
    fails_in_outage: bool = False
    """If True, delivery fails while `SharedTestState.has_outage` is set."""
    gate: str = ""
    """The name of an event in `SharedTestState.gates` that the handler waits for."""


@dataclass
class Read(Ask[list[int]]):
    pass


@dataclass
class Relay(Ask[None]):
    """Sends an `Entry` to `to` for each of `numbers`, with a checkpoint before `checkpoint_at`."""

    to: str
    numbers: list[int]
    publish: bool = False
    key: str | None = None
    checkpoint_at: int | None = None
    gate: str = ""
    fail: bool = False


@dataclass
class LogState:
    numbers: list[int] = field(default_factory=list)


class Log(Agent[LogState]):
    """Stores the number of each entry that it receives."""

    def __init__(self, shared_state):
        self.shared_state = shared_state

    @handler
    async def append(self, message: Entry, ctx: Context) -> None:
        self.shared_state.record_delivery(message, ctx)
        if message.gate:
            await self.shared_state.gates[message.gate].wait()
        self.state.numbers.append(message.number)
        if message.failure_count:
            attempt = sum(
                delivery.message_id == ctx.message_id for delivery in self.shared_state.deliveries
            )
            if attempt <= message.failure_count:
                raise ValueError(f"attempt {attempt}")
        if message.fails_in_outage and self.shared_state.has_outage:
            raise ValueError(f"outage {message.text}")

    @handler
    async def relay(self, message: Relay, ctx: Context) -> None:
        send = self.publish if message.publish else self.tell
        for number in message.numbers:
            if number == message.checkpoint_at and not ctx.resumed:
                await self.checkpoint()
            if not (ctx.resumed and number < message.checkpoint_at):
                await send(message.to, Entry(number), idempotency_key=message.key)
        if message.gate:
            self.shared_state.gates[f"at {message.gate}"].set()
            await self.shared_state.gates[message.gate].wait()
        if message.fail:
            raise ValueError("Relay.fail is set")

    @handler
    async def read(self, message: Read) -> list[int]:
        return self.state.numbers


def create_log_app(*names, **options):
    """Returns an app with a `Log` type for each of `names`."""
    app = App()
    for name in names or ["log"]:
        app.agent(name, **options)(Log)
    return app
