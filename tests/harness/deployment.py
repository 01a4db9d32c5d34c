"""Runs a multi-host deployment, for the checker and the failure benchmarks."""

import asyncio
import secrets
import subprocess
import tempfile
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from farro import ConfigurationError
from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_client.credentials import derive_client_token
from farro_silo.testing import find_free_port
from harness import network
from harness.etcd import EtcdCluster
from harness.polling import wait_until
from harness.postgres import Postgres, Standby

TESTS_DIRECTORY = Path(__file__).parent.parent


@dataclass(eq=False)
class Machine:
    """A host and port on which a silo can run. `silo` is None while no silo runs there."""

    host: network.Host | network.LoopbackNetwork
    port: int
    silo: SiloProcess | None = None

    @property
    def address(self):
        return f"{self.host.ip}:{self.port}"


class Deployment:
    """Silo processes on separate hosts, a three-member etcd cluster, and a store.

    `app` is the silos' "module:attribute", and `store` is "sqlite" or "postgres". With
    `small_disk`, the store is on a 1 GiB tmpfs, which `fill_disk` can fill.
    """

    def __init__(self, app, store, silos=3, env=None, small_disk=False):
        self.app, self.store_kind, self._silo_count = app, store, silos
        self.small_disk = small_disk and network.is_isolated()
        self._secret = secrets.token_hex(16)
        self._env = {
            "FARRO_SECRET": self._secret,
            "PYTHONPATH": str(TESTS_DIRECTORY),
            **(env or {}),
        }
        self.postgres = None
        self.processes = []

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farro-")))
            self.directory.chmod(0o755)
            if self.small_disk:
                subprocess.run(
                    ["mount", "-t", "tmpfs", "-o", "size=1g", "disk", self.directory], check=True
                )
                stack.callback(subprocess.run, ["umount", "--lazy", self.directory])
            self.network = network.Network() if network.is_isolated() else network.LoopbackNetwork()
            stack.callback(self.network.close)
            self.etcd = await stack.enter_async_context(EtcdCluster(self.network.bridge_ip))
            self.store_url = f"sqlite:///{self.directory}/state.db"
            if self.store_kind == "postgres":
                self.postgres = Postgres(self.network.bridge_ip, self.directory).__enter__()
                stack.callback(lambda: self.postgres.__exit__())  # A failover replaces it.
                self._standby_port = find_free_port()
                self.store_url = self.postgres.get_url().replace(
                    "/postgres", f",{self.postgres.host}:{self._standby_port}/postgres"
                )
            # Two machines are spare, for silos that join later.
            self.machines = [
                Machine(self.network.add_host(), find_free_port())
                for _ in range(self._silo_count + 2)
            ]
            stack.push_async_callback(self._kill_all)
            await self.start(*self.machines[: self._silo_count])
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.aclose()

    @property
    def running_machines(self):
        return [machine for machine in self.machines if machine.silo]

    @property
    def spare_machines(self):
        return [machine for machine in self.machines if not machine.silo]

    def create_client(self):
        seeds = [machine.address for machine in self.machines]
        return Client(seeds, token=derive_client_token(self._secret), network_is_encrypted=True)

    def get_owner_machine(self, client, agent):
        member = client.view.by_incarnation[client.view.get_owner(agent)]
        return next(machine for machine in self.machines if machine.address == member.address)

    async def start(self, *machines):
        await asyncio.gather(*map(self._start_silo, machines))

    async def kill(self, *machines):
        await asyncio.gather(
            *(self._terminate_silo(machine, SiloProcess.kill) for machine in machines)
        )

    async def stop(self, *machines):
        exit_codes = await asyncio.gather(
            *(self._terminate_silo(machine, SiloProcess.stop) for machine in machines)
        )
        assert not any(exit_codes), (
            f"silos exited with codes {exit_codes} after draining; expected 0"
        )

    async def fail_over_store(self):
        """Adds a synchronous standby, crashes the primary, and promotes the standby."""
        primary = self.postgres
        with ExitStack() as cleanup:
            standby = Standby(primary, self._standby_port)
            await asyncio.to_thread(cleanup.enter_context, standby)
            await primary.set_parameter("synchronous_standby_names", "*")
            sql = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"
            await wait_until(lambda: primary.run_sql(sql))
            await standby.wait_for_replay()
            cleanup.pop_all()
        self.postgres, self._standby_port = standby, primary.port
        await asyncio.to_thread(primary.__exit__)
        await standby.promote()

    @asynccontextmanager
    async def fill_disk(self):
        """Keeps the store's file system full. Requires `small_disk`."""
        filler_path = self.directory / "filler_path"
        dd_process = await asyncio.create_subprocess_exec(
            "dd", "if=/dev/zero", f"of={filler_path}", "bs=1M", stderr=subprocess.DEVNULL
        )
        await dd_process.wait()
        try:
            yield
        finally:
            filler_path.unlink()

    async def _start_silo(self, machine):
        flags = ("--listen", machine.address, "--etcd", self.etcd.urls, "--store", self.store_url)
        # Retry while etcd or the store is unavailable, as a service manager would.
        for remaining_attempts in reversed(range(20)):
            try:
                machine.silo = await SiloProcess.start(
                    self.app,
                    *flags,
                    "--network-is-encrypted",
                    env=self._env,
                    prefix=machine.host.prefix,
                )
            except ConfigurationError as error:
                if not remaining_attempts or not str(error).startswith(
                    ("can't join", "can't open")
                ):
                    raise
                await asyncio.sleep(0.5)
            else:
                self.processes.append(machine.silo)
                return

    async def _terminate_silo(self, machine, terminate):
        exit_code = await terminate(machine.silo)
        machine.silo = None
        return exit_code

    async def _kill_all(self):
        await self.kill(*self.running_machines)
