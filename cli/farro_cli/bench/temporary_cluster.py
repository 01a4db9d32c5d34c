"""A temporary cluster of silo processes with default settings, for a benchmark."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_silo.testing import LocalEtcd

APP_SPEC = "farro_cli.bench.app:app"


@asynccontextmanager
async def start_temporary_cluster(
    directory: Path, silo_count: int = 1, store: str = ""
) -> AsyncIterator[Client]:
    flags = ["--store", store] if store else []
    async with AsyncExitStack() as stack:
        if silo_count > 1:
            flags += ["--etcd", stack.enter_context(LocalEtcd()).url]
        for _ in range(silo_count):
            silo = await SiloProcess.start(APP_SPEC, *flags, cwd=directory)
            stack.push_async_callback(silo.kill)
        yield await stack.enter_async_context(Client(silo.address, token="", tls_ca=""))
