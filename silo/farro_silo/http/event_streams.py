"""Sends the events of a run or of a conversation as server-sent events.

An event's id holds all the state that resuming needs, so a client can resume on any silo.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

import msgspec
from aiohttp import web

from farro.errors import InvalidMessage
from farro.events import Event
from farro_silo.http import requests, sse
from farro_silo.http.sse import ServerSentEvent

_EVENT_ID = re.compile(r"(?P<after>[0-9]{1,18})(?P<provisional>\+?)(?::(?P<run_id>[!-~]+))?")


class StreamPosition(NamedTuple):
    """What a client has received, as an event's id records it."""

    after: int
    """The number of the last stored event."""
    run_id: str | None
    """Is set if the stream has the events of only one run."""
    has_provisional_events: bool = False
    """Whether provisional events followed the last stored event."""

    def format_id(self) -> str:
        run_suffix = f":{self.run_id}" if self.run_id else ""
        return f"{self.after}{'+' if self.has_provisional_events else ''}{run_suffix}"


def parse_position(request: web.Request, owner: str) -> StreamPosition:
    """Return the position in the Last-Event-ID header, or else in ``?after=``."""
    after = requests.parse_query_number(request, "after", int) or 0
    if (last_event_id := request.headers.get("Last-Event-ID")) is None:
        return StreamPosition(after, None)
    if not (id_parts := _EVENT_ID.fullmatch(last_event_id)):
        raise create_event_id_error(request, owner)
    return StreamPosition(int(id_parts["after"]), id_parts["run_id"], bool(id_parts["provisional"]))


def create_event_id_error(request: web.Request, owner: str) -> InvalidMessage:
    last_event_id = request.headers["Last-Event-ID"]
    return InvalidMessage(
        f"Last-Event-ID {last_event_id[:100]!r} is not the id of an event of {owner}"
    )


def create_end_response() -> web.Response:
    """Return the response to a client that has a run's last event, which stops its reconnecting."""
    return web.Response(status=204)


async def stream_events(
    request: web.Request,
    position: StreamPosition,
    events: AsyncGenerator[Event],
    headers: dict[str, str] | None = None,
) -> web.StreamResponse:
    """Write `events`, which follow `position`, as the response to `request`."""
    return await sse.stream_events(request, _convert_events(position, events), headers)


async def _convert_events(
    position: StreamPosition, events: AsyncGenerator[Event]
) -> AsyncGenerator[ServerSentEvent]:
    """Yield ``open``, or a ``retraction`` of the client's provisional events, and then `events`."""
    after, run_id, has_provisional_events = position
    first_id = StreamPosition(after, run_id).format_id()
    async with aclosing(events):
        if has_provisional_events:
            retraction = Event("retraction", run_id or "")
            yield ServerSentEvent("retraction", first_id, msgspec.json.encode(retraction))
        else:
            yield ServerSentEvent("open", first_id, msgspec.json.encode({"run": run_id}))
        async for event in events:
            after = event.number or after
            is_provisional = not event.number and event.kind != "retraction"
            event_id = StreamPosition(after, run_id, is_provisional).format_id()
            yield ServerSentEvent(event.kind, event_id, msgspec.json.encode(event))
