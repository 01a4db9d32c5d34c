"""casty, as a cluster of one node and a client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from casty import ActorSystem, Askable, Client, Cluster, Compression, Context, actor
from casty.stores import SQL

from harness.postgres import Postgres
from peers.server_process import run_server_process

AGENT_COUNT = 1000
# With five times as many activations, casty fails calls on two cores.
ACTIVATION_COUNT = 5000

# Compression, on by default, only costs time on loopback.
UNCOMPRESSED = Compression(codecs=())


@dataclass(frozen=True)
class Echo(Askable[str]):
    text: str


@dataclass(frozen=True)
class Add(Askable[int]):
    pass


@actor(initial=0)
async def echo_actor(ctx: Context[int, Echo]) -> None:
    async for message in ctx.inbox:
        message.reply_to.tell(message.text)


# casty runs SQLite in WAL mode with `synchronous=FULL`, so a reply waits for an fsync.
@actor(initial=0, durable="write")
async def counter_actor(ctx: Context[int, Add]) -> None:
    async for message in ctx.inbox:
        await ctx.state.set(ctx.state.value + 1)
        message.reply_to.tell(ctx.state.value)


class Target:
    """The operations of the workloads, on a casty client."""

    def __init__(self, client: Client) -> None:
        # Caching the refs is faster than creating one for each call.
        self._get_echo_ref = cache(partial(client.ref, echo_actor))
        self._get_counter_ref = cache(partial(client.ref, counter_actor))

    async def echo(self, key: str, text: str) -> str:
        return await self._get_echo_ref(key).ask(Echo(text))

    async def add(self, key: str) -> int:
        return await self._get_counter_ref(key).ask(Add())


@asynccontextmanager
async def serve(address: str, directory: Path) -> AsyncIterator[None]:
    async with (
        SQL((directory / "store").read_text()) as store,
        ActorSystem(cluster=Cluster(bind=address, compression=UNCOMPRESSED), store=store),
    ):
        yield


@asynccontextmanager
async def connect(directory: Path, store: str = "") -> AsyncIterator[Target]:
    (directory / "store").write_text(store or f"sqlite://{directory / 'casty.db'}?mode=rwc")
    async with (
        run_server_process(__name__, directory) as address,
        Client(seeds=(address,), compression=UNCOMPRESSED) as client,
    ):
        yield Target(client)


@asynccontextmanager
async def connect_with_postgres(directory: Path) -> AsyncIterator[Target]:
    with Postgres(wal_segment=16) as postgres:
        async with connect(
            directory, postgres.get_url().replace("postgresql:", "postgres:")
        ) as target:
            yield target
