"""A cluster inside a test: ``async with LocalCluster(app, silos=3) as cluster``."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from farro.app import App
from farro.ids import AgentId, format_agent_address
from farro_client import Client
from farro_client.credentials import derive_client_token
from farro_client.protocol.frames import FromSilo
from farro_client.routing.router import Router
from farro_client.routing.silo_connection import SiloConnection
from farro_placement import View
from farro_silo.settings import Settings, get_default_settings
from farro_silo.silo import Silo
from farro_silo.testing.in_memory_membership import InMemoryMembership

_VIEW_TIMEOUT_SECONDS = 30


class LocalCluster:
    """Real silos in this process, on loopback ports and a temporary SQLite file.

    The cluster starts with `silos` silos, two by default, and passes `settings` to each. Membership
    is in memory unless `settings` includes ``etcd``. ``FARRO_*`` variables are ignored, so that a
    test can't reach a real cluster by accident.
    """

    client: Client

    def __init__(self, app: App, silos: int = 2, **settings: Any) -> None:
        self.app = app
        self.silos: list[Silo] = []
        self._initial_silo_count = silos
        self._settings = settings
        self._membership = InMemoryMembership()
        self._last_removed_address = ""
        self._is_client_connected = False

    async def __aenter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="farro-"))
        self._settings = {
            **get_default_settings(),
            "listen": "127.0.0.1:0",
            "cluster": f"test-{secrets.token_hex(4)}",
            "store": f"sqlite:///{self._directory / 'state.db'}",
            **self._settings,
        }
        try:
            for _ in range(self._initial_silo_count):
                await self.add_silo()
            self.client = await self.connect()
            self._is_client_connected = True
        except BaseException:
            await self._stop_and_clean_up()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.client.close()
        await self._stop_and_clean_up()

    async def connect(self) -> Client:
        """Returns an additional client, which the caller must close."""
        settings = Settings(**self._settings)
        token = derive_client_token(settings.secret) if settings.secret else ""
        seeds = [silo.address for silo in self.silos]
        return await Client(seeds, token=token, tls_ca=settings.tls_ca).connect()

    async def add_silo(self, app: App | None = None, **settings: Any) -> Silo:
        """Starts a silo, and returns once it is in the view of every silo and of `client`."""
        if not self.silos and self._last_removed_address:
            # Clients are still trying to reconnect to this address.
            settings.setdefault("listen", self._last_removed_address)
        return await self._start_silo(app or self.app, self._settings | settings)

    async def _start_silo(self, app: App, settings: Mapping[str, Any]) -> Silo:
        silo = Silo(app, membership_factory=self._membership.bind_store, **settings)
        self.silos.append(await silo.start())
        routers = [running_silo.router for running_silo in self.silos]
        # The client can learn of the new silo only from another silo, or at a known address.
        is_discoverable = len(self.silos) > 1 or silo.address == self._last_removed_address
        if self._is_client_connected and is_discoverable:
            routers.append(self.client.router)
        async with asyncio.timeout(_VIEW_TIMEOUT_SECONDS):
            await _wait_for_view(silo.router, routers)
        return silo

    async def stop_silo(self, silo: Silo) -> None:
        self._remove_silo(silo)
        await silo.stop()

    async def crash_silo(self, silo: Silo) -> None:
        """Stops `silo` without a handoff, so the others fail over as for a killed process."""
        self._remove_silo(silo)
        await silo.crash()

    async def restart(self) -> None:
        """Stops every silo, and starts each again with the same address, settings and store."""
        silos, self.silos = self.silos, []
        await asyncio.gather(*(silo.stop() for silo in silos))
        for silo in silos:
            await self._start_silo(silo.app, vars(silo.settings) | {"listen": silo.address})

    def silo_of(self, agent: AgentId | str) -> Silo:
        """Returns the silo that owns `agent`."""
        view = max((silo.client.view for silo in self.silos), key=lambda view: view.version)
        member = view.by_incarnation[view.get_owner(format_agent_address(agent)) or ""]
        return next(silo for silo in self.silos if silo.address == member.address)

    def _remove_silo(self, silo: Silo) -> None:
        self.silos.remove(silo)
        self._last_removed_address = silo.address

    async def _stop_and_clean_up(self) -> None:
        silos, self.silos = self.silos, []
        await asyncio.gather(*(silo.stop(drain=False) for silo in silos))
        shutil.rmtree(self._directory)


class _ViewObserver:
    """A `RouterObserver` that sets the event `view_changed`, and ignores everything else."""

    def __init__(self) -> None:
        self.view_changed = asyncio.Event()

    def on_view_changed(self, view: View) -> None:
        self.view_changed.set()

    def on_connection_opened(self, peer: SiloConnection) -> None:
        pass

    def on_connection_failed(self, peer: SiloConnection, error: Exception | None) -> None:
        pass

    def on_frame_received(self, peer: SiloConnection, frame: FromSilo) -> None:
        pass


async def _wait_for_view(source: Router, routers: Sequence[Router]) -> None:
    """Waits until each of `routers` has a view that is at least as new as that of `source`."""
    observer = _ViewObserver()
    for router in routers:
        router.observers = [*router.observers, observer]
    try:
        while any(router.view.version < source.view.version for router in routers):
            observer.view_changed.clear()
            await observer.view_changed.wait()
    finally:
        for router in routers:
            router.observers = [other for other in router.observers if other is not observer]
