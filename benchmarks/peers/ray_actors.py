"""Ray, with one async actor per key.

The server process starts Ray's daemons, and each actor takes a further process. Run this in a
network namespace that has only loopback: by default Ray looks for outside addresses at start.
"""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from peers.server_process import run_server_process

# Ray reads these on import. The second keeps it on loopback, on Linux too.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Ray authenticates by default. The server process inherits this token.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())

import ray

# Each actor is a process, so only a few fit in memory.
AGENT_COUNT = 1
ACTIVATION_COUNT = 8


# Reserving no CPU lets actors outnumber cores.
@ray.remote(num_cpus=0)
class Echo:
    async def echo(self, text: str) -> str:
        return text


class Target:
    """The operations of the workloads, on a Ray cluster."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    async def echo(self, key: str, text: str) -> str:
        if key not in self._actors:
            self._actors[key] = Echo.remote()
        return await self._actors[key].echo.remote(text)


@asynccontextmanager
async def serve(address: str, directory: Path) -> AsyncIterator[None]:
    # Without this file Ray queries cloud metadata services, even with usage statistics off.
    os.environ["HOME"] = str(directory)
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray picks its own port. It puts Unix sockets in the directory, so that path must be short.
    context = ray.init("local", include_dashboard=False, _temp_dir=str(directory))
    try:
        (directory / "address").write_text(context.address_info["gcs_address"])
        yield
    finally:
        ray.shutdown()


@asynccontextmanager
async def connect(directory: Path) -> AsyncIterator[Target]:
    async with run_server_process(__name__, directory):
        with ray.init((directory / "address").read_text(), log_to_driver=False):
            yield Target()
