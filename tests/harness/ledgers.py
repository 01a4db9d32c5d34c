"""Agents whose handlers a test writes inline.

For example: ``client.call("ledger/a", create_inline_message(handle))``.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from farro import Agent, App, Ask, Context, Journal, Stream, handler
from farro_silo.store import open_store

_inline_handlers = []


@dataclass
class Append(Ask[int]):
    value: Any


@dataclass
class Read(Ask[list[Any]]):
    pass


@dataclass
class Run(Ask[Any]):
    """Runs an inline handler in an ordinary turn."""

    body: int


@dataclass
class RunReadonly(Ask[Any]):
    """Runs an inline handler in a readonly turn."""

    body: int


@dataclass
class RunOnThread(Ask[Any]):
    """Runs a synchronous inline handler on a thread."""

    body: int


@dataclass
class RunStream(Stream[Any]):
    """Runs an inline async generator as a streaming handler."""

    body: int


@dataclass
class LedgerState:
    values: list[Any] = field(default_factory=list)


class Ledger(Agent[LedgerState]):
    """An agent that stores a list of values, and runs inline handlers."""

    @handler
    async def append(self, message: Append) -> int:
        self.state.values.append(message.value)
        return len(self.state.values)

    @handler(readonly=True)
    async def read(self, message: Read) -> list[Any]:
        return self.state.values

    @handler
    async def run(self, message: Run, ctx: Context) -> Any:
        return await _inline_handlers[message.body](self, ctx)

    @handler(readonly=True)
    async def run_readonly(self, message: RunReadonly, ctx: Context) -> Any:
        return await _inline_handlers[message.body](self, ctx)

    @handler
    def run_on_thread(self, message: RunOnThread, ctx: Context) -> Any:
        return _inline_handlers[message.body](self, ctx)

    @handler
    async def run_stream(self, message: RunStream, ctx: Context) -> AsyncIterator[Any]:
        async for chunk in _inline_handlers[message.body](self, ctx):
            yield chunk


def get_inline_handler(message):
    return _inline_handlers[message.body]


def create_inline_message(handle, message_class=Run):
    """Returns a `message_class` instance whose turn runs ``handle(agent, ctx)``."""
    _inline_handlers.append(handle)
    return message_class(len(_inline_handlers) - 1)


def create_ledger_app(cls=Ledger, **options):
    app = App()
    app.agent("ledger", **options)(cls)
    return app


class Gate:
    """Blocks the turns that call `wait` until the test calls `open`.

    `reached` is set by the first call of `wait`, and `cancelled` when a waiting turn is cancelled.
    """

    def __init__(self):
        self.arrival_count = 0
        self.reached = asyncio.Event()
        self.cancelled = asyncio.Event()
        self._opened = asyncio.Event()

    async def wait(self):
        self.arrival_count += 1
        self.reached.set()
        try:
            await self._opened.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise

    def open(self):
        self._opened.set()


async def start_blocked_turn(client, target, value="blocked", **options):
    """Starts a turn that appends `value` and blocks. Returns its gate and the call's task."""
    gate = Gate()

    async def handle(agent, ctx):
        agent.state.values.append(value)
        await gate.wait()
        return agent.state.values

    call = asyncio.create_task(client.call(target, create_inline_message(handle), **options))
    await gate.reached.wait()
    return gate, call


def send_all(client, target, messages):
    """Starts a call for each of `messages`, in order, and returns the calls' tasks."""
    return [asyncio.create_task(client.call(target, message)) for message in messages]


def iterate_ledgers_on(cluster, silo):
    """Returns an infinite iterator over the addresses of ledgers that `silo` owns."""
    addresses = (f"ledger/{key}" for key in itertools.count())
    return (address for address in addresses if cluster.silo_of(address) is silo)


async def find_ledger_moving_to(cluster, name):
    """Returns the address of a ledger that a silo called `name` will own when it joins."""
    silo = await cluster.add_silo(name=name)
    address = next(iterate_ledgers_on(cluster, silo))
    await cluster.stop_silo(silo)
    return address


def drop_connections(client, to=None):
    """Aborts the TCP connections of `client` to the silo `to`, or to every silo."""
    for silo_connection in client._get_transport().router.silos.values():
        if silo_connection.connection is not None and (
            to is None or silo_connection.member.address == to.address
        ):
            silo_connection.connection._socket._response.connection.transport.abort()


class JournalLedger(Agent):
    """A ledger with a journal and no state."""

    entries = Journal(Any)
    run = Ledger.run

    @handler
    async def append(self, message: Append) -> int:
        self.entries.append(message.value)
        return await self.entries.length()

    @handler(readonly=True)
    async def read(self, message: Read) -> list[Any]:
        return await self.entries.read()


class StatelessRunner(Agent):
    """An agent that runs inline handlers, and has neither state nor a journal."""

    run = Ledger.run
    run_stream = Ledger.run_stream


def create_mixed_app(**options):
    """Returns an app with one type for each kind of persistence."""
    app = create_ledger_app(**options)
    app.agent("journal", **options)(JournalLedger)
    app.agent("stateless", **options)(StatelessRunner)
    app.agent("reentrant", reentrant=True, **options)(Ledger)
    return app


async def count_rows(store_url, table):
    store = await open_store(store_url)
    try:
        return (await store.database.fetch(f"SELECT count(*) FROM {table}"))[0][0]
    finally:
        await store.close()
