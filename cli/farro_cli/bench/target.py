"""The adapter through which the workloads call a Farro cluster."""

import asyncio
import secrets
from itertools import count

from farro.ids import get_address_type
from farro_client import Client
from farro_silo.system_grains.benchmark import Add, Echo, Erase, Relay


class FarroTarget:
    """Implements the workloads' operations with a Client. `type_prefix` precedes each type."""

    def __init__(self, client: Client, type_prefix: str = "") -> None:
        self._client = client
        self._echo_prefix = f"{type_prefix}echo/"
        # A random key prefix, so that two runs on one cluster don't share counters.
        self._counter_prefix = f"{type_prefix}tally/{secrets.token_hex(3)}-"
        self._relay_targets: dict[str, str] = {}

    async def echo(self, key: str, text: str) -> str:
        return await self._client.call(self._echo_prefix + key, Echo(text))

    async def add(self, key: str) -> int:
        return await self._client.call(self._counter_prefix + key, Add(1))

    async def tell(self, key: str) -> None:
        await self._client.tell(self._counter_prefix + key, Add(1))

    async def has_handled_all(self) -> bool:
        return get_address_type(self._counter_prefix) not in (await self._client.backlog()).waiting

    async def relay(self, key: str, text: str) -> str:
        """Calls an agent that calls another, which is on another silo if there are several."""
        address = self._echo_prefix + key
        if address not in self._relay_targets:
            view = self._client.view
            sole_owner = view.placements[self._echo_prefix[:-1]][0].sole_owner
            candidates = (f"{address}+{index}" for index in count())
            self._relay_targets[address] = next(
                candidate
                for candidate in candidates
                if sole_owner or view.get_owner(candidate) != view.get_owner(address)
            )
        return await self._client.call(address, Relay(self._relay_targets[address], text))

    async def erase(self, keys: list[str]) -> None:
        await asyncio.gather(
            *(self._client.call(self._counter_prefix + key, Erase()) for key in keys)
        )
