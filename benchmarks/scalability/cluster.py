"""The temporary cluster that a benchmark case runs on."""

import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from farro_cli.processes import SiloProcess
from farro_client import Client

DEFAULT_APP = "scalability.app:app"


class BenchmarkCluster:
    """Silo processes that share one new SQLite store, and their clients in this process.

    The cluster is empty at first. Whatever a case starts is pushed onto `exit_stack`.
    """

    def __init__(self, directory: Path, exit_stack: AsyncExitStack):
        self.directory = directory
        self.store_path = directory / "state.db"
        self.exit_stack = exit_stack

    async def start_silo(self, app=DEFAULT_APP, *flags) -> SiloProcess:
        silo = await SiloProcess.start(
            app, f"--store=sqlite:///{self.store_path}", *flags, cwd=Path(__file__).parents[1]
        )
        return await self.exit_stack.enter_async_context(silo)

    async def connect_to_new_silo(self, app=DEFAULT_APP, *flags) -> Client:
        silo = await self.start_silo(app, *flags)
        return await self.exit_stack.enter_async_context(Client(silo.address))


@asynccontextmanager
async def create_cluster():
    with tempfile.TemporaryDirectory() as directory:
        async with AsyncExitStack() as exit_stack:
            yield BenchmarkCluster(Path(directory), exit_stack)
