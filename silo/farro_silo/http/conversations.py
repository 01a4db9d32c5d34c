"""The endpoints that stream a conversation's events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from farro import RawMessage
from farro.conversation import Event, GetRunStatus, Started, StartRun, Status
from farro.following import follow
from farro_silo.http import event_streams, requests
from farro_silo.http.backend import Backend
from farro_silo.http.event_streams import StreamPosition
from farro_silo.http.request_sender import HttpRequestSender


class ConversationHandlers:
    """The handlers of the routes under ``/v1/conversations``."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._client = backend.client

    async def start_run(self, request: web.Request) -> web.StreamResponse:
        """Start a run and stream its events, or resume them if `request` has a Last-Event-ID."""
        address = requests.parse_agent_address(request)
        if "Last-Event-ID" in request.headers:
            return await self.watch_events(request)
        message = RawMessage(StartRun.__name__, await requests.read_json(request))
        sender = HttpRequestSender(self._backend.router, request)
        started = await sender.call(address, message, reply=Started)
        return await self._stream_events(
            request, address, StreamPosition(started.after, started.run)
        )

    async def watch_events(self, request: web.Request) -> web.StreamResponse:
        """Stream the events that follow the Last-Event-ID header, or else ``?after=``."""
        address = requests.parse_agent_address(request)
        position = event_streams.parse_position(request, address)
        status = await self._client.call(
            address, GetRunStatus(), timeout=requests.parse_timeout(request)
        )
        if (
            position.run_id
            and position.run_id not in status.runs
            and not await self._has_later_event(address, position.after, position.run_id, status)
        ):
            return event_streams.create_end_response()
        return await self._stream_events(request, address, position)

    async def _has_later_event(self, address: str, after: int, run_id: str, status: Status) -> bool:
        """Return True if the finished run `run_id` has a stored event numbered above `after`."""
        async with aclosing(follow(self._client, address, after)) as events:
            while after < status.events:
                event = await anext(events)
                if event.number and event.run == run_id:
                    return True
                after = event.number or after
        return False

    async def _stream_events(
        self, request: web.Request, address: str, position: StreamPosition
    ) -> web.StreamResponse:
        events = follow(self._client, address, position.after)
        if position.run_id:
            events = _select_run_events(events, position.run_id)
        return await event_streams.stream_events(request, position, events)


async def _select_run_events(events: AsyncGenerator[Event], run_id: str) -> AsyncGenerator[Event]:
    """Yield the events of the run `run_id`, up to its next ``end`` or ``failure``."""
    async with aclosing(events):
        async for event in events:
            if event.run == run_id:
                yield event
                if event.kind in ("end", "failure"):
                    return
