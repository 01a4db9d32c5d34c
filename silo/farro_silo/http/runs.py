"""The endpoints that start, read, watch and control runs.

As on every other route, an error has its class and text, and no traceback.
"""

import asyncio
from dataclasses import replace
from typing import Any, get_args

import msgspec
from aiohttp import web

from farro import HistoryEntry, InvalidMessage, RawMessage, RunHandle, RunNotFound, RunStatus
from farro.ids import get_address_type
from farro.runs import FINISHED_STATES, BusyPolicy, RunState
from farro_silo.http import event_streams, requests, sse
from farro_silo.http.backend import Backend
from farro_silo.http.event_streams import StreamPosition
from farro_silo.http.request_sender import HttpRequestSender
from farro_silo.http.requests import create_json_response

DEFAULT_POLL_SECONDS = 30.0
MAX_POLL_SECONDS = 300.0
"""A long poll counts as a request in flight until it ends, even if its client has disconnected."""


class RunInput(msgspec.Struct, forbid_unknown_fields=True):
    """The answer `value` to the question `request_id`, by default the run's only one."""

    value: Any
    request_id: str | None = None


def is_stream_request(request: web.Request) -> bool:
    """Return True if `RunHandlers.start_run` responds to `request` with the run's events."""
    return "Last-Event-ID" in request.headers or sse.is_accepted(request)


class RunHandlers:
    """The handlers of the routes under ``/v1/runs``."""

    def __init__(self, backend: Backend, drain_started: asyncio.Event) -> None:
        self._router = backend.router
        self._client = backend.client
        self._drain_started = drain_started

    async def start_run(self, request: web.Request) -> web.StreamResponse:
        """Start a run, or resume the stream of one if `request` has a Last-Event-ID."""
        address = requests.parse_agent_address(request)
        if "Last-Event-ID" in request.headers:
            return await self._resume_start_stream(request, address)
        if_busy = requests.parse_query_choice(request, "if_busy", get_args(BusyPolicy))
        message = RawMessage(request.match_info["message"], await requests.read_json(request))
        sender = HttpRequestSender(self._router, request)
        handle = await sender.start_run(address, message, if_busy=if_busy or "enqueue")
        headers = {"Location": f"/v1/runs/{handle.id}"}
        if sse.is_accepted(request):
            position = StreamPosition(0, handle.id)
            events = handle.stream_events()
            return await event_streams.stream_events(request, position, events, headers)
        return create_json_response({"id": handle.id}, 202, headers)

    async def list_runs(self, request: web.Request) -> web.Response:
        statuses = await HttpRequestSender(self._router, request).list_runs(
            agent_type=request.query.get("agent_type"),
            key_prefix=request.query.get("key_prefix", ""),
            state=requests.parse_query_choice(request, "state", get_args(RunState)),
            since=requests.parse_query_number(request, "since", float),
            before=request.query.get("before"),
            limit=requests.parse_limit(request),
        )
        return create_json_response(list(map(_remove_traceback, statuses)))

    async def get_status(self, request: web.Request) -> web.Response:
        return create_json_response(_remove_traceback(await self._get_run(request).get_status()))

    async def get_history(self, request: web.Request) -> web.Response:
        history = await self._get_run(request).get_history()
        return create_json_response(list(map(_remove_traceback, history)))

    async def get_result(self, request: web.Request) -> web.Response:
        """Wait for the result. After the timeout or in a drain, respond with the status."""
        timeout = requests.parse_timeout(request)
        timeout = DEFAULT_POLL_SECONDS if timeout is None else timeout
        if timeout > MAX_POLL_SECONDS:
            raise InvalidMessage(
                f"query parameter timeout is {timeout:g}; the limit is {MAX_POLL_SECONDS:g}"
            )
        handle = self._client.get_run(request.match_info["run"])
        status = await handle.get_status()
        _check_declared_message(request, status)
        if status.state not in FINISHED_STATES:
            if (response := await self._wait_for_result(handle, timeout)) is not None:
                return response
            status = await handle.get_status()
        if status.state in FINISHED_STATES:
            # This doesn't wait, unless the run has failed and has just been resumed.
            if (response := await self._wait_for_result(handle, MAX_POLL_SECONDS)) is not None:
                return response
            status = await handle.get_status()
        return create_json_response(_remove_traceback(status), 202)

    async def watch_events(self, request: web.Request) -> web.StreamResponse:
        """Stream the events that follow the Last-Event-ID header, or else ``?after=``."""
        handle = self._get_run(request)
        position = event_streams.parse_position(request, f"the run {handle.id}")
        if position.run_id not in (None, handle.id):
            raise event_streams.create_event_id_error(request, f"the run {handle.id}")
        return await _stream_after(request, handle, await handle.get_status(), position)

    async def send_input(self, request: web.Request) -> web.Response:
        answer = await requests.read_object(request, RunInput)
        await self._get_run(request).send_input(
            answer.value, request_id=answer.request_id, response_type=Any
        )
        return web.Response(status=204)

    async def cancel_run(self, request: web.Request) -> web.Response:
        return create_json_response(await self._get_run(request).cancel())

    async def resume_run(self, request: web.Request) -> web.Response:
        await self._get_run(request).resume()
        return web.Response(status=204)

    def _get_run(self, request: web.Request) -> RunHandle[Any]:
        return HttpRequestSender(self._router, request).get_run(request.match_info["run"])

    async def _resume_start_stream(self, request: web.Request, address: str) -> web.StreamResponse:
        position = event_streams.parse_position(request, f"a run of {address}")
        if position.run_id is not None:
            handle = self._client.get_run(position.run_id)
            if (status := await handle.get_status()).agent == address:
                return await _stream_after(request, handle, status, position)
        raise event_streams.create_event_id_error(request, f"a run of {address}")

    async def _wait_for_result(self, handle: RunHandle[Any], timeout: float) -> web.Response | None:
        """Return None if `timeout` expires or a drain starts before the run has finished."""
        result = asyncio.create_task(handle.get_result())
        tasks = (result, asyncio.create_task(self._drain_started.wait()))
        try:
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            return create_json_response(result.result()) if result.done() else None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _stream_after(
    request: web.Request, handle: RunHandle[Any], status: RunStatus, position: StreamPosition
) -> web.StreamResponse:
    if status.state in FINISHED_STATES and position.after >= status.last_event:
        return event_streams.create_end_response()
    events = handle.stream_events(position.after)
    return await event_streams.stream_events(request, position._replace(run_id=handle.id), events)


def _check_declared_message(request: web.Request, status: RunStatus) -> None:
    """A path that names an agent type and a message only serves the results of that handler."""
    if "message" in request.match_info:
        expected = request.match_info["type"], request.match_info["message"]
        if expected != (get_address_type(status.agent), status.message):
            raise RunNotFound(
                f"the run {status.id} is a {status.message} of {status.agent}, "
                f"not a {expected[1]:.100} of the type {expected[0]:.100}"
            )


def _remove_traceback[T: (RunStatus, HistoryEntry)](report: T) -> T:
    return replace(report, error=replace(report.error, traceback="")) if report.error else report
