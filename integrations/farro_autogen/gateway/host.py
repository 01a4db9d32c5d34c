"""The gateway's entry point, which runs a silo and a gRPC server together."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc
from autogen_ext.runtimes.grpc.protos.agent_worker_pb2_grpc import add_AgentRpcServicer_to_server

from farro import App
from farro.limits import DEFAULT_TIMEOUT, MIB
from farro_autogen.cluster.embedded_silo import start_silo
from farro_autogen.gateway.auth import SecurityPolicy
from farro_autogen.gateway.servicer import AgentRpcServicer, ClusterServices
from farro_autogen.gateway.subscription_records import create_subscription_record_type
from farro_autogen.gateway.type_registration import TypeRegistrar
from farro_autogen.gateway.unconfirmed_resolver import UNCONFIRMED_STORE_TYPE, UnconfirmedResolver
from farro_autogen.gateway.worker_records import WORKER_RECORD_TYPE, WorkerRecords
from farro_autogen.gateway.worker_registry import WorkerRegistry
from farro_autogen.lifecycle import wait_for_signal
from farro_client.addresses import join_address, split_address
from farro_silo import Settings, Silo
from farro_silo.extensions import EncodedSender

_DEFAULT_MAX_FRAME_BYTES = 4 * MIB
_DEFAULT_GRPC_OPTIONS = {
    # Far above Farro's own limit, so that an oversized message is rejected but its stream survives.
    "grpc.max_receive_message_length": 256 * MIB,
    # A second gateway on the same port must fail, and not receive half of the connections.
    "grpc.so_reuseport": 0,
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}

log = logging.getLogger("farro.autogen")


class GrpcHost:
    """A silo with a gRPC port, which replaces AutoGen's `GrpcWorkerAgentRuntimeHost`.

    Args:
        address: The ``HOST:PORT`` that workers connect to. Port 0 selects a free port.
        extra_grpc_config: Options for the gRPC server. Set ``grpc.max_send_message_length`` if the
            workers accept frames larger than 4 MiB.
        exclusive: If True, a second worker for a type is rejected, as it is by AutoGen's host.
        timeout: The seconds that a worker's request may take, and for which an event that a
            worker was sent becomes a dead letter if that worker's stream ends.
        app: Native agents for the gateway's silo to host as well.
        settings: Settings of a `Silo`, such as `etcd` and `store`.
    """

    silo: Silo
    """The gateway's silo, which exists once `start` has completed."""

    def __init__(
        self,
        address: str,
        extra_grpc_config: Sequence[tuple[str, Any]] | None = None,
        *,
        exclusive: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        app: App | None = None,
        **settings: Any,
    ) -> None:
        self.address = address
        self._grpc_options = {**_DEFAULT_GRPC_OPTIONS, **dict(extra_grpc_config or ())}
        self._is_exclusive = exclusive
        self._timeout = timeout
        self._app = app or App()
        self._silo_options = settings
        # The constructor validates `settings`, so that the traceback shows the caller's line.
        self._settings: Settings = Silo(self._app, **settings).settings
        self._security = SecurityPolicy(address, self._settings)
        self._startup: asyncio.Task[None] | None = None

    def start(self) -> Awaitable[None]:
        """Binds the port at once. Awaiting the result waits until the silo has joined."""
        if self._startup is not None:
            raise RuntimeError("Host runtime is already started.")
        limit = self._grpc_options.get("grpc.max_send_message_length", _DEFAULT_MAX_FRAME_BYTES)
        registry = WorkerRegistry()
        cluster_services = asyncio.get_running_loop().create_future()
        servicer = AgentRpcServicer(
            security=self._security,
            registry=registry,
            cluster_services=cluster_services,
            max_frame_bytes=limit if limit > 0 else 2**31,  # To gRPC, -1 means no limit.
            max_workers=self._settings.max_connections,
        )
        server = grpc.aio.server(options=list(self._grpc_options.items()))
        add_AgentRpcServicer_to_server(servicer, server)  # type: ignore[arg-type]
        port = self._security.bind_port(server)
        self.address = join_address(split_address(self.address)[0], port)
        self._server, self._servicer = server, servicer
        self._startup = asyncio.create_task(self._start_serving(registry, cluster_services))
        return self._startup

    async def stop(self, grace: float = 5) -> None:
        """Stops the gateway, after giving pending requests `grace` seconds to complete."""
        startup, self._startup = self._startup, None
        if startup is None:
            raise RuntimeError("Host runtime is not started.")
        await startup
        try:
            await self._servicer.drain_workers(grace)
            await self._server.stop(1)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.drain_timeout):
                    await self._servicer.wait_until_sessions_end()
                    await self._resolver.flush_changes()
        finally:
            self._resolver_task.cancel()
            await self.silo.stop()

    async def stop_when_signal(
        self, grace: float = 5, signals: Sequence[signal.Signals] = (signal.SIGTERM, signal.SIGINT)
    ) -> None:
        if self._startup is None:
            raise RuntimeError("Host runtime is not started.")
        await wait_for_signal(signals, self._startup)
        await self.stop(grace)

    async def _start_serving(
        self, registry: WorkerRegistry, cluster_services: asyncio.Future[ClusterServices]
    ) -> None:
        await self._server.start()
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(self._server.stop, None)
            silo = self.silo = await start_silo(self._app, self._silo_options)
            on_failure.push_async_callback(silo.stop)
            subscription_record_type = create_subscription_record_type(silo.client)
            await silo.host(WORKER_RECORD_TYPE, UNCONFIRMED_STORE_TYPE, subscription_record_type)
            on_failure.pop_all()
        records = WorkerRecords(silo.client)
        encoded_sender = EncodedSender(silo.router, self._timeout, is_silo=True)
        registrar = TypeRegistrar(silo, registry, records, exclusive=self._is_exclusive)
        resolver = self._resolver = UnconfirmedResolver(silo.client, registry, self._timeout)
        self._resolver_task = asyncio.create_task(resolver.run())
        cluster_services.set_result(
            ClusterServices(silo, encoded_sender, registrar, records, resolver)
        )
        log.info("serving gRPC workers on %s", self.address)
