"""The agents that the tests of the HTTP API and the dashboard call."""

import asyncio
import enum
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Literal

import msgspec
from pydantic import BaseModel

from farro import Agent, App, Ask, Journal, Stream, handler

app = App()


@dataclass
class Add(Ask[int]):
    amount: Annotated[int, msgspec.Meta(ge=-1000, le=1000)]


@dataclass
class GetTotal(Ask[int]):
    pass


@dataclass
class CounterState:
    total: int = 0


@app.agent("counter", topics=["sales", "com.example.Add"])
class Counter(Agent[CounterState]):
    @handler(tool=True)
    async def add_amount(self, message: Add) -> int:
        """Adds to a counter, and returns its total."""
        self.state.total += message.amount
        return self.state.total

    @handler(readonly=True)
    async def get_total(self, message: GetTotal) -> int:
        return self.state.total


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class LineItem(BaseModel, extra="forbid"):
    name: str


class Basket(BaseModel, extra="forbid"):
    lines: list[LineItem]


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    barks: bool


@dataclass
class AllFieldTypes:
    key: str
    pet: Cat | Dog | None = None
    colour: Colour = Colour.RED
    size: Literal["S", "L"] = "S"
    day: date | None = None
    pair: tuple[int, str] = (0, "")
    stock: dict[int, bool] = field(default_factory=dict)
    basket: Basket | None = None
    nested: AllFieldTypes | None = None


@app.agent("echo")
class EchoAgent(Agent):
    @handler(tool=True)
    async def echo_message(self, message: AllFieldTypes) -> AllFieldTypes:
        return message


@dataclass
class CountTo(Stream[int]):
    limit: int
    fail_at_end: bool = False


@dataclass
class RunAction(Ask[str]):
    """Runs `action`, and returns the agent's key."""

    action: Literal["none", "raise", "remind", "relay", "sleep"]
    seconds: float = 0.0


class ScriptedAgent(Agent):
    """An agent that streams, fails, sleeps or sends messages on request."""

    history = Journal(str)

    @handler
    async def stream_numbers(self, message: CountTo) -> AsyncIterator[int]:
        for number in range(message.limit):
            yield number
        if message.fail_at_end:
            raise ValueError("stream failed")

    @handler
    async def run_action(self, message: RunAction) -> str:
        match message.action:
            case "raise":
                raise ValueError("handler failed")
            case "remind":
                self.history.append("reminded")
                await self.remind("later", RunAction("raise"), every=3600)
            case "relay":
                total = await self.call("counter/a", Add(1))
                await self.publish(f"sales/{total}", Add(1))
            case "sleep":
                await asyncio.sleep(message.seconds)
        return self.id.key


def create_extended_app():
    """Return an app with the types of `app`, and `ScriptedAgent` as the type "scripted"."""
    extended_app = App()
    for agent_type in app.types.values():
        extended_app.add(agent_type)
    extended_app.agent("scripted")(ScriptedAgent)
    return extended_app
