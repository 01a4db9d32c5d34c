"""Writes a response as server-sent events (SSE)."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from farro.errors import FarroError
from farro_silo.http.problem_details import build_problem

CONTENT_TYPE = "text/event-stream"

_HEADERS = {"Content-Type": CONTENT_TYPE, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
# A keep-alive comment stops proxies from closing an idle stream, and a failure to write it tells
# the silo that the client has disconnected.
_KEEPALIVE_INTERVAL = 10.0


class ServerSentEvent(NamedTuple):
    """The `event`, `id` and `data` fields of one event in a stream."""

    kind: str
    id: str
    data: bytes
    """JSON that contains no newline."""


def is_accepted(request: web.Request) -> bool:
    """Return True if the Accept header of `request` names server-sent events."""
    return CONTENT_TYPE in request.headers.get("Accept", "").lower()


async def stream_events(
    request: web.Request,
    events: AsyncGenerator[ServerSentEvent],
    headers: dict[str, str] | None = None,
) -> web.StreamResponse:
    """Write `events` as the response to `request`.

    If `events` raises before its first event and within one keep-alive interval, the error
    propagates, so that it can set the HTTP status. A later error is written as the last event.
    """
    response = web.StreamResponse(headers=_HEADERS | (headers or {}))
    async with aclosing(events):
        first_event = asyncio.ensure_future(anext(events, None))
        tasks: list[asyncio.Future[Any]] = [first_event]
        try:
            if await _wait_one_interval(first_event):
                first_event.result()
            with suppress(ConnectionError):
                await response.prepare(request)
                write_task = asyncio.create_task(_write_events(response, first_event, events))
                tasks.append(write_task)
                while not await _wait_one_interval(write_task):
                    await response.write(b":\n\n")
                write_task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    return response


async def _wait_one_interval(task: asyncio.Future[Any]) -> bool:
    """Wait for `task` for at most one keep-alive interval, and return True if it is done."""
    done, _ = await asyncio.wait([task], timeout=_KEEPALIVE_INTERVAL)
    return bool(done)


async def _write_events(
    response: web.StreamResponse,
    first_event: Awaitable[ServerSentEvent | None],
    later_events: AsyncGenerator[ServerSentEvent],
) -> None:
    try:
        event = await first_event
        while event is not None:
            fields = (event.kind.encode(), event.id.encode(), event.data)
            await response.write(b"event: %b\nid: %b\ndata: %b\n\n" % fields)
            event = await anext(later_events, None)
    except FarroError as error:
        problem = msgspec.json.encode(build_problem(error))
        await response.write(b"event: error\ndata: %b\n\n" % problem)
