"""xoscar, with every actor in the pool's main process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import xoscar

from peers.server_process import run_server_process

AGENT_COUNT = 1000
ACTIVATION_COUNT = 25_000


class Echo(xoscar.Actor):
    async def echo(self, text: str) -> str:
        return text


class Target:
    """The operations of the workloads, on an xoscar pool."""

    def __init__(self, address: str) -> None:
        self._address = address
        # Concurrent first calls to a key share one task, as a second create_actor would fail.
        self._actors: dict[str, asyncio.Task[xoscar.ActorRef]] = {}

    async def echo(self, key: str, text: str) -> str:
        if key not in self._actors:
            creation = xoscar.create_actor(Echo, uid=key, address=self._address)
            self._actors[key] = asyncio.create_task(creation)
        actor = await self._actors[key]
        return await actor.echo(text)


@asynccontextmanager
async def serve(address: str, directory: Path) -> AsyncIterator[None]:
    async with await xoscar.create_actor_pool(address, n_process=0):
        yield


@asynccontextmanager
async def connect(directory: Path) -> AsyncIterator[Target]:
    async with run_server_process(__name__, directory) as address:
        yield Target(address)
