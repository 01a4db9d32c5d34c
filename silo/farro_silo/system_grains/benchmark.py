"""The grains that benchmarks call. Every silo hosts them, so a live cluster can be measured."""

from dataclasses import dataclass

from farro.agent import Agent
from farro.errors import InvalidMessage
from farro.handlers import handler
from farro.messages import Ask


@dataclass
class Echo(Ask[str]):
    """Asks for `text` to be returned."""

    text: str


@dataclass
class Relay(Ask[str]):
    """Asks for `text` to be echoed by `target`, an agent of the same type, in a nested call."""

    target: str
    text: str


@dataclass
class Add(Ask[int]):
    """Adds `amount` to a counter, and returns the new value."""

    amount: int


@dataclass
class Erase(Ask[None]):
    """Deletes a counter's state."""


@dataclass
class CounterState:
    """The state of a `CounterGrain`."""

    value: int = 0


class EchoGrain(Agent[None]):
    """Returns the text that it receives, and commits nothing."""

    @handler
    async def echo(self, message: Echo) -> str:
        return message.text

    @handler
    async def relay(self, message: Relay) -> str:
        # Otherwise a client could use this grain to reach a type that only agents may call.
        if not message.target.startswith(f"{self.id.type}/"):
            raise InvalidMessage(
                f"Relay.target must be an agent of the type {self.id.type}, not {message.target!r}"
            )
        return await self.call(message.target, Echo(message.text))


class CounterGrain(Agent[CounterState]):
    """Commits its state on every message."""

    @handler
    async def add(self, message: Add) -> int:
        self.state.value += message.amount
        return self.state.value

    @handler
    async def erase(self, message: Erase) -> None:
        await self.delete()
