"""The methods of the gRPC service `agents.AgentRpc`."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import grpc
from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb

from farro import ConfigurationError, DefinitionError, FarroError, InvalidMessage
from farro_autogen.gateway.auth import SecurityPolicy
from farro_autogen.gateway.protobuf_conversion import (
    to_farro_subscription,
    to_protobuf_subscription,
)
from farro_autogen.gateway.session import WorkerSession
from farro_autogen.gateway.type_registration import TypeRegistrar
from farro_autogen.gateway.unconfirmed_resolver import UnconfirmedResolver
from farro_autogen.gateway.worker import Worker
from farro_autogen.gateway.worker_records import WorkerRecords
from farro_autogen.gateway.worker_registry import WorkerRegistry
from farro_silo import Silo
from farro_silo.extensions import EncodedSender

type RpcContext = grpc.aio.ServicerContext[Any, Any]

# A worker may register before it opens its stream, which it must then do within this time.
_STREAM_OPEN_TIMEOUT_SECONDS = 30.0
_MAX_QUEUED_CONTROL_MESSAGES = 100

log = logging.getLogger("farro.autogen")


@dataclass(frozen=True)
class ClusterServices:
    """The parts of a gateway that exist only once its silo has joined the cluster."""

    silo: Silo
    encoded_sender: EncodedSender
    registrar: TypeRegistrar
    records: WorkerRecords
    resolver: UnconfirmedResolver


class AgentRpcServicer:
    """Authenticates workers and serves their RPCs. The protocol defines the CamelCase names.

    Workers can connect before the silo has joined, so each RPC waits for `cluster_services`.
    """

    def __init__(
        self,
        *,
        security: SecurityPolicy,
        registry: WorkerRegistry,
        cluster_services: asyncio.Future[ClusterServices],
        max_frame_bytes: int,
        max_workers: int,
    ) -> None:
        self._security = security
        self._registry = registry
        self._cluster_services = cluster_services
        self._max_frame_bytes = max_frame_bytes
        self._max_workers = max_workers
        self._sessions: set[WorkerSession] = set()
        self._session_ended = asyncio.Event()
        self._control_queues: dict[str, asyncio.Queue[pb.ControlMessage]] = {}
        self._is_stopping = False

    async def drain_workers(self, grace_seconds: float) -> None:
        """Waits up to `grace_seconds` for pending requests, fails the rest, and ends streams."""
        self._is_stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while active := [session for session in self._sessions if not session.is_idle]:
                    await active[0].wait_until_idle()
        for session in self._sessions:
            session.fail_pending_requests("OutcomeUnknown: the gateway stopped")
        for worker in list(self._registry.workers.values()):
            self._registry.disconnect_worker(worker)

    async def wait_until_sessions_end(self) -> None:
        """Waits until every stream has ended and its events are stored."""
        while self._sessions:
            self._session_ended.clear()
            await self._session_ended.wait()

    async def OpenChannel(self, frames: AsyncIterable[pb.Message], rpc: RpcContext) -> None:
        worker = await self._admit_worker(rpc)
        # A worker may open a new stream before the gateway has seen its previous one end.
        while worker.has_stream or worker.is_disconnected:
            self._registry.disconnect_worker(worker)
            worker = await self._admit_worker(rpc)
        self._registry.mark_stream_open(worker)
        encoded_sender, records = self._cluster.encoded_sender, self._cluster.records
        self._sessions.add(session := WorkerSession(worker, self._registry, encoded_sender))
        tasks = [
            asyncio.create_task(_write_stream(worker, rpc)),
            asyncio.create_task(session.read_frames(frames)),
            asyncio.create_task(records.renew_registrations(worker)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._registry.disconnect_worker(worker)
            encoded_sender.router.spawn_task(self._end_session(session, tasks))
        # A .NET worker reconnects after an error, but never after the status OK.
        rpc.set_code(grpc.StatusCode.UNAVAILABLE)
        rpc.set_details("the gateway is stopping" if self._is_stopping else "the stream has ended")

    async def OpenControlChannel(
        self, messages: AsyncIterable[pb.ControlMessage], rpc: RpcContext
    ) -> AsyncIterator[pb.ControlMessage]:
        client_id = (await self._admit_worker(rpc)).id
        queue = self._control_queues[client_id] = asyncio.Queue(_MAX_QUEUED_CONTROL_MESSAGES)
        reader = asyncio.create_task(self._forward_control_messages(messages))
        try:
            while True:
                yield await queue.get()
        finally:
            reader.cancel()
            if self._control_queues.get(client_id) is queue:
                del self._control_queues[client_id]

    async def RegisterAgent(
        self, request: pb.RegisterAgentTypeRequest, rpc: RpcContext
    ) -> pb.RegisterAgentTypeResponse:
        async with self._serve_unary_rpc(rpc) as worker:
            await self._cluster.registrar.register_type(worker, request.type)
            await self._cluster.records.save_registrations(worker)
        return pb.RegisterAgentTypeResponse()

    async def AddSubscription(
        self, request: pb.AddSubscriptionRequest, rpc: RpcContext
    ) -> pb.AddSubscriptionResponse:
        async with self._serve_unary_rpc(rpc) as worker:
            await self._cluster.registrar.add_subscription(
                worker, request.subscription.id, to_farro_subscription(request.subscription)
            )
            await self._cluster.records.save_registrations(worker)
        return pb.AddSubscriptionResponse()

    async def RemoveSubscription(
        self, request: pb.RemoveSubscriptionRequest, rpc: RpcContext
    ) -> pb.RemoveSubscriptionResponse:
        async with self._serve_unary_rpc(rpc) as worker:
            await self._cluster.registrar.remove_subscription(worker, request.id)
            await self._cluster.records.save_registrations(worker)
        return pb.RemoveSubscriptionResponse()

    async def GetSubscriptions(
        self, request: pb.GetSubscriptionsRequest, rpc: RpcContext
    ) -> pb.GetSubscriptionsResponse:
        async with self._serve_unary_rpc(rpc) as caller:
            subscriptions = await self._cluster.silo.client.subscriptions()
        # The caller comes last, so that its own ids take precedence.
        ids = {
            subscription: subscription_id
            for worker in (*self._registry.workers.values(), caller)
            for subscription_id, subscription in worker.subscriptions.items()
        }
        return pb.GetSubscriptionsResponse(
            subscriptions=[
                to_protobuf_subscription(ids.get(subscription, str(subscription)), subscription)
                for subscription in subscriptions
            ]
        )

    @property
    def _cluster(self) -> ClusterServices:
        """The cluster services, which are available once `_admit_worker` has returned."""
        return self._cluster_services.result()

    @asynccontextmanager
    async def _serve_unary_rpc(self, rpc: RpcContext) -> AsyncIterator[Worker]:
        """Yields the calling worker, and converts Farro's errors to gRPC statuses."""
        worker = await self._admit_worker(rpc)
        async with _convert_errors(rpc):
            yield worker

    async def _admit_worker(self, rpc: RpcContext) -> Worker:
        """Authenticates the caller of `rpc`, and returns its `Worker`, creating one if needed."""
        metadata: dict[str, str | bytes] = dict(tuple(rpc.invocation_metadata() or ()))
        if not self._security.is_authenticated(metadata):
            reason = "the cluster's token (FARRO_TOKEN) is missing or wrong"
            await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
        if not (client_id := str(metadata.get("client-id", ""))):
            await rpc.abort(grpc.StatusCode.INVALID_ARGUMENT, "client-id metadata not found.")
        cluster = await asyncio.shield(self._cluster_services)
        if (worker := self._registry.workers.get(client_id)) is None:
            if self._is_stopping:
                await rpc.abort(grpc.StatusCode.UNAVAILABLE, "the gateway is stopping")
            if len(self._registry.workers) >= self._max_workers:
                reason = (
                    f"the gateway is full: max_connections allows {self._max_workers:,} workers"
                )
                await rpc.abort(grpc.StatusCode.UNAVAILABLE, reason)
            is_dotnet = "grpc-dotnet/" in str(metadata.get("user-agent", ""))
            tracker = cluster.resolver.create_tracker()
            worker = Worker(client_id, self._max_frame_bytes, tracker, is_dotnet=is_dotnet)
            self._registry.add_worker(worker)
            cluster.encoded_sender.router.spawn_task(self._enforce_stream_timeout(worker))
        async with _convert_errors(rpc):
            await cluster.registrar.restore_registrations(worker)
        return worker

    async def _enforce_stream_timeout(self, worker: Worker) -> None:
        await asyncio.sleep(_STREAM_OPEN_TIMEOUT_SECONDS)
        if not worker.has_stream:
            self._registry.disconnect_worker(worker)
            await self._cluster.registrar.withdraw_unserved_types()

    async def _end_session(self, session: WorkerSession, tasks: list[asyncio.Task[None]]) -> None:
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
            session.close()
            await self._cluster.registrar.withdraw_unserved_types()
            await session.flush_events()
        finally:
            self._sessions.discard(session)
            self._session_ended.set()

    async def _forward_control_messages(self, messages: AsyncIterable[pb.ControlMessage]) -> None:
        async for message in messages:
            # A destination is "clientid=ID" or "agentid=TYPE/KEY".
            kind, _, destination_id = message.destination.partition("=")
            client_id = destination_id
            if kind == "agentid":
                agent_type, _, key = destination_id.partition("/")
                worker = self._registry.place_agent(agent_type, key)
                client_id = worker.id if worker else ""
            if queue := self._control_queues.get(client_id):
                await queue.put(message)
            else:
                log.warning(
                    "dropping a control message for %.300r: no worker on this gateway has a "
                    "control channel for that destination",
                    message.destination,
                )


async def _write_stream(worker: Worker, rpc: RpcContext) -> None:
    # Until it has the headers, a Python worker would resend all its frames after UNAVAILABLE.
    await rpc.send_initial_metadata(())
    await worker.write_frames(rpc.write)


@asynccontextmanager
async def _convert_errors(rpc: RpcContext) -> AsyncIterator[None]:
    """Ends `rpc` with the gRPC status that corresponds to any Farro error from the block."""
    try:
        yield
    except (InvalidMessage, DefinitionError, ConfigurationError) as error:
        await rpc.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except FarroError as error:
        await rpc.abort(grpc.StatusCode.UNAVAILABLE, str(error))
