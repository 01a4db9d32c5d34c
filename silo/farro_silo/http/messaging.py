"""The endpoints that call an agent, stream its reply, tell it a message or publish an event."""

from contextlib import suppress

from aiohttp import web

from farro.codec import decompress, parse_external_json
from farro.errors import IdempotencyKeyReused
from farro.ids import TopicId
from farro.messages import RawMessage, encode_message
from farro.sender import EncodingMode
from farro_client.protocol.frames import STREAM, Envelope
from farro_client.request_sender import create_call_envelope, create_enqueue_envelope
from farro_silo.http import cloud_events, requests, sse
from farro_silo.http.backend import Backend
from farro_silo.http.resumable_streams import ResumableStreams, parse_event_id, parse_incarnation

_RAW_ENCODING = int(EncodingMode.RAW)


class MessagingHandlers:
    """The handlers that send the body of a request as a message, through the silo's router."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._router = backend.router
        self._streams = ResumableStreams(backend.router)

    async def call_agent(self, request: web.Request) -> web.StreamResponse:
        target = requests.parse_agent_address(request)
        message_name = request.match_info["message"]
        body = await requests.read_body(request)
        # A body that starts like a UTF-8 JSON object is forwarded unparsed. Any other may have a
        # byte-order mark or another encoding, or may not be an object.
        if body[0] != ord("{"):
            _, body = encode_message(RawMessage(message_name, parse_external_json(body)))
        envelope, headers = None, request.headers
        if "Idempotency-Key" in headers or "traceparent" in headers:
            envelope = create_call_envelope(
                target,
                message_name,
                requests.parse_idempotency_key(request),
                requests.parse_trace_headers(request),
            )
        agent_type = request.match_info["type"]
        streaming_messages = self._backend.get_streaming_messages(agent_type)
        if streaming_messages is None:
            streaming_messages = await self._backend.fetch_streaming_messages(agent_type)
        if message_name in streaming_messages:
            if "Last-Event-ID" in headers:
                return await self._resume_stream(request, target)
            return await self._start_stream(request, target, message_name, body, envelope)
        call = self._router.start_call(
            target, message_name, body, _RAW_ENCODING, requests.parse_timeout(request), envelope
        )
        reply = await self._router.wait_for_reply(call)
        return web.Response(body=decompress(reply), content_type="application/json")

    async def tell_agent(self, request: web.Request) -> web.Response:
        message = RawMessage(request.match_info["message"], await requests.read_json(request))
        idempotency_key = requests.parse_idempotency_key(request)
        target = requests.parse_agent_address(request)
        return await self._enqueue_message(
            request, target, message, idempotency_key, is_event=False
        )

    async def publish_event(self, request: web.Request) -> web.Response:
        topic = TopicId(request.match_info["type"], requests.parse_key(request))
        message = RawMessage(request.match_info["message"], await requests.read_json(request))
        idempotency_key = requests.parse_idempotency_key(request)
        return await self._enqueue_message(
            request, str(topic), message, idempotency_key, is_event=True
        )

    async def publish_cloud_event(self, request: web.Request) -> web.Response:
        event = await cloud_events.read_cloud_event(request)
        name = cloud_events.select_message_name(event, await self._backend.fetch_registry())
        envelope = Envelope(
            key=event.deduplication_key,
            destination=str(event.topic),
            is_event=True,
            headers=requests.parse_trace_headers(request),
        )
        # An event with a known source and id is a duplicate, even if its data differs.
        with suppress(IdempotencyKeyReused):
            await self._call_producer(request, RawMessage(name, event.data), envelope)
        return web.Response(status=202)

    async def _enqueue_message(
        self,
        request: web.Request,
        address: str,
        message: RawMessage,
        idempotency_key: str | None,
        *,
        is_event: bool,
    ) -> web.Response:
        """Store `message` for `address`, which is a topic if `is_event` and otherwise an agent."""
        envelope = create_enqueue_envelope(
            address, is_event, message.name, idempotency_key, requests.parse_trace_headers(request)
        )
        await self._call_producer(request, message, envelope)
        return web.Response(status=202)

    async def _call_producer(
        self, request: web.Request, message: RawMessage, envelope: Envelope
    ) -> None:
        await self._backend.send_request(
            self._router.producer_address, message, envelope, requests.parse_timeout(request)
        )

    async def _start_stream(
        self,
        request: web.Request,
        target: str,
        message_name: str,
        body: bytes,
        envelope: Envelope | None,
    ) -> web.StreamResponse:
        timeout = requests.parse_timeout(request)
        call = self._router.start_call(
            target, message_name, body, _RAW_ENCODING | STREAM, timeout, envelope
        )
        stream_id = self._streams.add_stream(
            self._backend.incarnation, target, self._router.receive_chunks(call)
        )
        return await sse.stream_events(request, self._streams.read_events(stream_id, target, 0))

    async def _resume_stream(self, request: web.Request, target: str) -> web.StreamResponse:
        """Continue after the request's Last-Event-ID, through the silo that buffers the stream."""
        stream_id, offset = parse_event_id(request.headers["Last-Event-ID"])
        if stream_id not in self._streams:
            response = await self._backend.proxy_request(request, parse_incarnation(stream_id))
            if response is not None:
                return response
        events = self._streams.read_events(stream_id, target, offset)
        return await sse.stream_events(request, events)
