"""Input for type checkers, never run. They must report exactly the lines marked `type error`."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import assert_type

from farro import Agent, App, Ask, Context, Stream, handler
from farro_client import BlockingClient, Client

app = App()


@dataclass
class Add(Ask[int]):
    amount: int


@dataclass
class Draft(Stream[str]):
    pass


@dataclass
class CounterState:
    total: int = 0


@app.agent("counter")
class Counter(Agent[CounterState]):
    @handler
    async def add(self, message: Add, ctx: Context) -> int:
        assert_type(await self.call("counter/a", message), int)
        assert_type(await self.call("counter/a", CounterState(), reply=bytes), bytes)
        assert_type(await anext(self.stream("writer/a", Draft())), str)
        (await self.call("counter/a", message)).upper()  # type error
        print(self.state.totl)  # type error
        return self.state.total

    @handler(readonly=True)
    async def draft(self, message: Draft) -> AsyncIterator[str]:
        total = await self.call("counter/a", Add(1))
        yield total  # type error


async def use_async_client(client: Client) -> None:
    assert_type(await client.call("counter/a", Add(1), timeout=5), int)
    assert_type(await client.call("counter/a", CounterState(), reply=list[int]), list[int])
    assert_type([chunk async for chunk in client.stream("writer/a", Draft())], list[str])
    assert_type(await anext(client.stream("writer/a", CounterState(), reply=bytes)), bytes)
    await client.call(7, Add(1))  # type error


def use_blocking_client(client: BlockingClient) -> None:
    assert_type(client.call("counter/a", Add(1), timeout=5), int)
    assert_type(client.call("counter/a", CounterState(), reply=bytes), bytes)
    assert_type(list(client.stream("writer/a", Draft())), list[str])
    assert_type(next(client.stream("writer/a", CounterState(), reply=bytes)), bytes)
    BlockingClient("127.0.0.1:7420").tell("counter/a", Add(1))
    client.call("counter/a", Add(1)).upper()  # type error
    client.call("counter/a", Add(1), timeuot=5)  # type error
    client.tell(7, Add(1))  # type error
