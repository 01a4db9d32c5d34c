"""The agents that the scalability cases call."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic import BaseModel

from farro import Agent, App, Ask, Stream, handler
from farro_silo.system_grains.benchmark import Add, CounterGrain, EchoGrain


@dataclass
class LineItem:
    name: str
    price: float


@dataclass
class Order(Ask[int]):
    items: list[LineItem]


class PydanticLineItem(BaseModel):
    name: str
    price: float


class PydanticOrder(BaseModel, Ask[int]):
    items: list[PydanticLineItem]


@dataclass
class AppendText(Ask[int]):
    text: str


@dataclass
class Sleep(Ask[None]):
    seconds: float


@dataclass
class CountTo(Stream[int]):
    limit: int


@dataclass
class SetReminder(Ask[None]):
    delay: float


class Worker(Agent[list[str]]):
    """An agent with handlers that decode, commit, sleep and stream."""

    @handler
    async def count_items(self, message: Order | PydanticOrder) -> int:
        return len(message.items)

    @handler
    async def append_text(self, message: AppendText) -> int:
        self.state.append(message.text)
        return len(self.state)

    @handler
    async def run_sleep(self, message: Sleep) -> None:
        await asyncio.sleep(message.seconds)

    @handler
    async def stream_numbers(self, message: CountTo) -> AsyncIterator[int]:
        for number in range(message.limit):
            yield number


class ReminderCounter(CounterGrain):
    """A counter that increments itself through a reminder."""

    @handler
    async def set_reminder(self, message: SetReminder) -> None:
        await self.remind("increment", Add(1), after=message.delay)


app = App()
app.agent("echo")(EchoGrain)
app.agent("counter", topics=["sales"])(CounterGrain)
app.agent("worker")(Worker)
app.agent("reminder")(ReminderCounter)
