"""Keeps a silo's leases and liveness lock from a thread that a blocked event loop can't stall."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from farro.errors import ConfigurationError
from farro_client.routing.cluster_clock import read_clock
from farro_placement.etcd import Etcd, EtcdConfig, EtcdUnavailable, LeaseLost
from farro_silo.cluster.etcd_lease import EtcdLease
from farro_silo.cluster.lease_keeper import LeaseKeeper
from farro_silo.cluster.watchdog import Watchdog
from farro_silo.fence_lease import FENCE_LEASE_SECONDS, FenceLease
from farro_silo.settings import Settings
from farro_silo.store import Store, StoreUnavailable, open_store
from farro_silo.store.fence import Fenced

_FENCE_CHECK_INTERVAL_SECONDS = FENCE_LEASE_SECONDS / 5
_ETCD_RENEWAL_INTERVAL_SECONDS = 0.5


class Heartbeat:
    """A thread with its own event loop and its own connections to the store and to etcd.

    The thread holds the liveness lock, renews the fence lease and the etcd lease, and runs the
    `Watchdog` and the `LeaseKeeper`. If the incarnation is fenced or its event loop stays blocked,
    `on_failure` is called on the silo's event loop.
    """

    def __init__(
        self,
        incarnation: str,
        store_url: str,
        etcd_config: EtcdConfig | None,
        fence_lease: FenceLease,
        etcd_lease: EtcdLease,
        settings: Settings,
        kill_on_stall: bool,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._incarnation = incarnation
        self._store_url = store_url
        self._etcd_config = etcd_config
        self._fence_lease = fence_lease
        self._on_failure = on_failure
        self._etcd_lease = etcd_lease
        self._lease_keeper = LeaseKeeper(settings, kill_on_stall=kill_on_stall)
        self._is_renewing_fence_lease = False
        self._silo_loop = asyncio.get_running_loop()
        self._watchdog = Watchdog(
            can_fail_over=etcd_config is not None, kill_on_stall=kill_on_stall
        )
        self._is_started = False
        self._lock_acquired: Future[None] = Future()
        self._stop_requested: Future[None] = Future()
        self._stopped: Future[None] = Future()

    async def start(self) -> None:
        """Starts the thread, and returns once it holds the liveness lock."""
        threading.Thread(target=self._run_thread, name="farro-heartbeat", daemon=True).start()
        self._is_started = True
        await asyncio.shield(asyncio.wrap_future(self._lock_acquired))

    def notify_lease_keeper(self) -> None:
        """Sends the `LeaseKeeper` the current etcd lease, if there is one."""
        if self._etcd_config and self._etcd_lease.id:
            self._lease_keeper.send_heartbeat(self._etcd_lease.id)

    def start_renewing_fence_lease(self) -> None:
        """Requires the fence row to exist, because a missing row is treated as fenced."""
        self._is_renewing_fence_lease = True

    async def stop(self) -> None:
        """Waits for the thread to release the lock and exit. Does nothing before `start`."""
        if self._is_started:
            self._stop_requested.set_result(None)
            await asyncio.shield(asyncio.wrap_future(self._stopped))

    def _run_thread(self) -> None:
        try:
            asyncio.run(self._run_tasks())
        except Exception as error:
            if not self._lock_acquired.done():
                self._lock_acquired.set_exception(error)
        finally:
            self._lease_keeper.close()
            self._stopped.set_result(None)

    async def _run_tasks(self) -> None:
        store = await open_store(self._store_url)
        try:
            await store.fence.acquire_liveness_lock(self._incarnation)
            self._lock_acquired.set_result(None)
            stop_requested = self._watch_stop_request()
            tasks = [
                asyncio.create_task(self._renew_fence_lease(store)),
                asyncio.create_task(self._renew_etcd_lease()),
                asyncio.create_task(self._notify_lease_keeper_periodically()),
                asyncio.create_task(self._watchdog.run()),
            ]
            done, _ = await asyncio.wait(
                [stop_requested, *tasks], return_when=asyncio.FIRST_COMPLETED
            )
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._fence_lease.revoke()
            for error in filter(None, (future.exception() for future in done)):
                with suppress(RuntimeError):  # The silo's event loop has closed.
                    self._silo_loop.call_soon_threadsafe(self._on_failure, error)
        finally:
            await store.close()

    def _watch_stop_request(self) -> asyncio.Future[None]:
        """Unlike `wrap_future`, this tolerates a request that arrives as this loop is closing."""
        loop = asyncio.get_running_loop()
        stop_requested: asyncio.Future[None] = loop.create_future()

        def on_stop_requested(_: Future[None]) -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(stop_requested.set_result, None)

        self._stop_requested.add_done_callback(on_stop_requested)
        return stop_requested

    async def _renew_fence_lease(self, store: Store) -> None:
        while True:
            with suppress(StoreUnavailable, TimeoutError):
                async with asyncio.timeout(2 * FENCE_LEASE_SECONDS):
                    await store.fence.acquire_liveness_lock(self._incarnation)
                    read_started_at = read_clock()
                    if self._is_renewing_fence_lease:
                        if await store.fence.get_last_batch(self._incarnation) is None:
                            raise Fenced
                        self._fence_lease.renew(read_started_at)
            await asyncio.sleep(_FENCE_CHECK_INTERVAL_SECONDS)

    async def _renew_etcd_lease(self) -> None:
        if self._etcd_config is None:
            return await asyncio.Future()
        self._etcd_lease.record_renewal()
        async with Etcd(self._etcd_config) as etcd:
            while True:
                await asyncio.sleep(_ETCD_RENEWAL_INTERVAL_SECONDS)
                if lease_id := self._etcd_lease.id:
                    try:
                        await etcd.keep_alive(lease_id)
                    except LeaseLost:
                        self._etcd_lease.record_loss(lease_id)
                    except EtcdUnavailable, ConfigurationError:
                        pass
                    else:
                        self._etcd_lease.record_renewal()

    async def _notify_lease_keeper_periodically(self) -> None:
        while True:
            await asyncio.sleep(_ETCD_RENEWAL_INTERVAL_SECONDS)
            self.notify_lease_keeper()
