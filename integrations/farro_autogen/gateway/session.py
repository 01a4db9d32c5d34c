"""Handles the frames that one worker sends on its stream."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb
from autogen_ext.runtimes.grpc.protos.cloudevent_pb2 import CloudEvent

from farro import AgentError, DeadlineExceeded, FarroError, Overloaded, Unavailable
from farro.ids import get_address_type
from farro_autogen.gateway.protobuf_conversion import (
    create_error_frame,
    create_response_frame,
    extract_trace_headers,
    get_error_text,
    parse_event,
    to_address,
    to_encoded_message,
)
from farro_autogen.gateway.worker import Worker
from farro_autogen.gateway.worker_registry import WorkerRegistry
from farro_client.routing.pending_calls import PendingCall
from farro_silo.extensions import EncodedSender, decode_named_reply

HOST_WAIT_SECONDS = 10.0
"""How long a request waits for a known type to get a host. A worker cannot set a deadline."""

_MAX_PENDING_REQUESTS = 100_000
_MAX_PENDING_PUBLISHES = 1000

log = logging.getLogger("farro.autogen")


class WorkerSession:
    """Forwards the requests and events of `worker` to the cluster, and returns the responses."""

    def __init__(
        self,
        worker: Worker,
        registry: WorkerRegistry,
        encoded_sender: EncodedSender,
    ) -> None:
        self._worker = worker
        self._registry = registry
        self._encoded_sender = encoded_sender
        self._pending_requests: dict[asyncio.Future[Any], str] = {}
        """The future of each unanswered request, with the id that the worker gave the request."""
        self._pending_publishes: set[asyncio.Future[bytes]] = set()
        self._routed_call_counts: Counter[str] = Counter()
        """By target, the calls in the router, which a direct request must not overtake."""
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_idle(self) -> bool:
        """Whether no request from the worker or to it is awaiting a response."""
        return not (self._pending_requests or self._worker.pending_responses)

    async def read_frames(self, frames: AsyncIterable[pb.Message]) -> None:
        async for frame in frames:
            match frame.WhichOneof("message"):
                case "request":
                    self._handle_request(frame)
                case "response":
                    self._worker.receive_response(frame.response)
                case "cloudEvent":
                    self._publish_event(frame.cloudEvent)
                    if len(self._pending_publishes) >= _MAX_PENDING_PUBLISHES:
                        await self.flush_events()
            if self._worker.is_backlogged() and frame.HasField("request"):
                log.error(
                    "the worker %r sends requests but does not read responses; ending its stream",
                    self._worker.id,
                )
                return

    async def wait_until_idle(self) -> None:
        while not self.is_idle:
            future = next(chain(self._pending_requests, self._worker.pending_responses.values()))
            await asyncio.wait([future, self._closed], return_when=asyncio.FIRST_COMPLETED)

    async def flush_events(self) -> None:
        """Waits until every event that the worker has published is stored or has failed."""
        if self._pending_publishes:
            await asyncio.wait(self._pending_publishes)

    def fail_pending_requests(self, error_text: str) -> None:
        """Answers each pending request with `error_text`.

        The calls themselves continue, because a closed connection never cancels a call.
        """
        pending_requests, self._pending_requests = self._pending_requests, {}
        for request_id in pending_requests.values():
            self._send_error_text(request_id, error_text)

    def close(self) -> None:
        """Discards everything that was still to be sent on the stream, which has ended."""
        self._pending_requests.clear()
        self._worker.close_stream()
        self._closed.set_result(None)

    def _handle_request(self, frame: pb.Message) -> None:
        request_id = frame.request.request_id
        try:
            if len(self._pending_requests) >= _MAX_PENDING_REQUESTS:
                raise Overloaded(
                    f"this worker has reached the limit of {_MAX_PENDING_REQUESTS:,} pending "
                    "requests"
                )
            target = to_address(frame.request.target)
            # Between two workers of one gateway, a proxy would only forward the frame.
            if target not in self._routed_call_counts and (
                target_worker := self._registry.find_direct_route(target)
            ):
                future: asyncio.Future[Any] = self._forward_directly(frame, target, target_worker)
            else:
                future = self._route_request(frame.request, target)
        except FarroError as error:
            self._send_error(request_id, error)
            return
        self._pending_requests[future] = request_id
        future.add_done_callback(self._send_response)

    def _forward_directly(
        self, frame: pb.Message, target: str, target_worker: Worker
    ) -> asyncio.Future[pb.RpcResponse]:
        def expire_request() -> None:
            if not future.done():
                reason = f"the worker of {target} did not respond within {timeout:g} s"
                future.set_exception(DeadlineExceeded(reason))

        future, timeout = target_worker.send_request(frame), self._encoded_sender.timeout
        timer = self._encoded_sender.router.loop.call_later(timeout, expire_request)
        future.add_done_callback(lambda _: timer.cancel())
        return future

    def _route_request(self, request: pb.RpcRequest, target: str) -> asyncio.Future[bytes]:
        def decrement_count(_: object) -> None:
            self._routed_call_counts[target] -= 1
            if not self._routed_call_counts[target]:
                del self._routed_call_counts[target]

        sender = to_address(request.source) if request.source.type else None
        headers = extract_trace_headers(request.metadata) or None
        message = to_encoded_message(request.payload)
        call = self._encoded_sender.start_call(target, message, sender, headers)
        self._routed_call_counts[target] += 1
        call.future.add_done_callback(decrement_count)
        if call.silo is None:
            loop = self._encoded_sender.router.loop
            loop.call_later(HOST_WAIT_SECONDS, self._fail_if_unhosted, call)
        return call.future

    def _send_response(self, future: asyncio.Future[Any]) -> None:
        if (request_id := self._pending_requests.pop(future, None)) is None:
            with suppress(asyncio.CancelledError):
                future.exception()  # Marks any exception as retrieved.
            return
        try:
            # A routed call returns bytes, and a direct one returns the other worker's response.
            if isinstance(reply := future.result(), bytes):
                frame = create_response_frame(request_id, decode_named_reply(reply))
            elif error_text := get_error_text(reply):
                self._send_error_text(request_id, error_text)
                return
            else:
                reply.request_id = request_id
                frame = pb.Message(response=reply)
            self._worker.send_frame(frame)
        except FarroError as error:
            self._send_error(request_id, error)

    def _fail_if_unhosted(self, call: PendingCall) -> None:
        router, target = self._encoded_sender.router, call.request.target
        if call.silo is None and not call.future.done() and router.view.get_owner(target) is None:
            call.fail(Unavailable(f"no worker or silo hosts the type {get_address_type(target)}"))
            router.cancel_call(call)

    def _send_error(self, request_id: str, error: FarroError) -> None:
        if isinstance(error, AgentError):
            # Another worker's error keeps its text, as it does through AutoGen's host.
            error_text = error.text if error.type == "Exception" and error.text else str(error)
        else:
            error_text = f"{type(error).__name__}: {error}"
        self._send_error_text(request_id, error_text)

    def _send_error_text(self, request_id: str, error_text: str) -> None:
        try:
            self._worker.send_frame(create_error_frame(request_id, error_text))
        except FarroError as error:  # The worker is a .NET one, or `request_id` is too large.
            log.error(
                "the request %.255r failed with %.2000r, and gets no response: %s",
                request_id,
                error_text,
                error,
            )

    def _publish_event(self, event: CloudEvent) -> None:
        try:
            topic, message, sender, headers = parse_event(event)
            stored = self._encoded_sender.publish(topic, message, sender, headers, None).future
        except FarroError as error:
            _log_lost_event(event.type, error)
            return
        self._pending_publishes.add(stored)
        stored.add_done_callback(partial(self._finish_publish, event.type))

    def _finish_publish(self, topic_type: str, stored: asyncio.Future[bytes]) -> None:
        self._pending_publishes.discard(stored)
        if error := stored.exception():
            _log_lost_event(topic_type, error)


def _log_lost_event(topic_type: str, error: BaseException) -> None:
    """Logs `error`, because the protocol cannot report it to the publisher."""
    log.error("a worker's event for the topic type %.255r was rejected: %s", topic_type, error)
