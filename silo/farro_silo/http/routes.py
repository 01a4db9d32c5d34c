"""The table of HTTP routes, and the checks that run before their handlers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from mimetypes import guess_type
from typing import Any

from aiohttp import web

from farro.errors import FarroError, Overloaded, Unavailable
from farro_silo.http.admin import AdminHandlers
from farro_silo.http.backend import Backend
from farro_silo.http.conversations import ConversationHandlers
from farro_silo.http.mcp import McpHandlers
from farro_silo.http.messaging import MessagingHandlers
from farro_silo.http.problem_details import create_problem_response
from farro_silo.http.runs import RunHandlers, is_stream_request
from farro_silo.security import Security

type _Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
type _HandlerMethod = Callable[[Any, web.Request], Awaitable[web.StreamResponse]]

STARTUP_WAIT_SECONDS = 4.0
"""How long a request or a client's connection waits for a silo that is joining its cluster."""

_ADDRESS = "{type}/{key:[^/]+}"
_API_ROUTES: dict[type, list[tuple[str, str, _HandlerMethod]]] = {
    MessagingHandlers: [
        ("POST", f"/v1/agents/{_ADDRESS}/{{message}}", MessagingHandlers.call_agent),
        ("POST", f"/v1/inboxes/{_ADDRESS}/{{message}}", MessagingHandlers.tell_agent),
        ("POST", f"/v1/topics/{_ADDRESS}/{{message}}", MessagingHandlers.publish_event),
        ("POST", "/v1/events", MessagingHandlers.publish_cloud_event),
    ],
    ConversationHandlers: [
        ("POST", f"/v1/conversations/{_ADDRESS}/runs", ConversationHandlers.start_run),
        ("GET", f"/v1/conversations/{_ADDRESS}/events", ConversationHandlers.watch_events),
    ],
    RunHandlers: [
        ("POST", f"/v1/runs/{_ADDRESS}/{{message}}", RunHandlers.start_run),
        ("GET", "/v1/runs", RunHandlers.list_runs),
        ("GET", "/v1/runs/{run}", RunHandlers.get_status),
        ("GET", "/v1/runs/{run}/result", RunHandlers.get_result),
        ("GET", "/v1/runs/{run}/result/{type}/{message}", RunHandlers.get_result),
        ("GET", "/v1/runs/{run}/history", RunHandlers.get_history),
        ("GET", "/v1/runs/{run}/events", RunHandlers.watch_events),
        ("POST", "/v1/runs/{run}/input", RunHandlers.send_input),
        ("POST", "/v1/runs/{run}/cancel", RunHandlers.cancel_run),
        ("POST", "/v1/runs/{run}/resume", RunHandlers.resume_run),
    ],
    AdminHandlers: [
        ("GET", "/v1/cluster", AdminHandlers.get_cluster_status),
        ("GET", "/v1/agents/{type}", AdminHandlers.list_agents),
        ("GET", f"/v1/agents/{_ADDRESS}", AdminHandlers.inspect_agent),
        ("DELETE", f"/v1/agents/{_ADDRESS}", AdminHandlers.delete_agent),
        ("GET", f"/v1/inboxes/{_ADDRESS}", AdminHandlers.list_waiting_messages),
        (
            "DELETE",
            f"/v1/inboxes/{_ADDRESS}/{{number:[0-9]{{1,19}}}}",
            AdminHandlers.remove_waiting_message,
        ),
        ("GET", "/v1/dead-letters", AdminHandlers.list_dead_letters),
        ("POST", "/v1/dead-letters/replay", AdminHandlers.replay_dead_letters),
        ("GET", "/metrics", AdminHandlers.get_metrics),
        ("GET", "/openapi.json", AdminHandlers.get_openapi_document),
    ],
    McpHandlers: [("POST", "/mcp", McpHandlers.handle_rpc)],
}
_STATIC_FILE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Routes:
    """A silo's HTTP routes, with authentication, a limit on concurrent requests, and draining.

    The silo listens before it joins its cluster, so the routes exist before their `Backend` does.
    Until `attach_backend` is called, the health checks and the dashboard's files are served, and
    a request to an API route waits for up to `STARTUP_WAIT_SECONDS`.
    """

    def __init__(
        self, security: Security, max_requests: int, is_ready: Callable[[], Awaitable[bool]]
    ) -> None:
        self._security = security
        self._max_requests = max_requests
        self._is_ready = is_ready
        self._handlers_by_class: dict[type, object] = {}
        self._joined = asyncio.Event()
        self._in_flight_count = 0
        self._drainable_count = 0
        """The number of requests in flight that `drain_requests` waits for."""
        self._drain_started = asyncio.Event()
        self._drained = asyncio.Event()

    def add_routes(self, router: web.UrlDispatcher) -> None:
        for handler_class, routes in _API_ROUTES.items():
            for http_method, path, handler_method in routes:
                handler = self._wrap_handler(handler_class, handler_method)
                router.add_route(http_method, path, handler)
        router.add_get("/healthz", self._report_liveness)
        router.add_get("/readyz", self._report_readiness)
        router.add_get("/", self._serve_static_file)
        router.add_get(r"/dashboard/{file:[a-z-]+\.(?:js|css|svg)}", self._serve_static_file)
        router.add_route("*", "/{path:(?s:.*)}", _reject_unmatched_request)

    def attach_backend(self, backend: Backend) -> None:
        """Start to serve the API routes from `backend`."""
        self._handlers_by_class = {
            MessagingHandlers: MessagingHandlers(backend),
            ConversationHandlers: ConversationHandlers(backend),
            RunHandlers: RunHandlers(backend, self._drain_started),
            AdminHandlers: AdminHandlers(backend),
            McpHandlers: McpHandlers(backend),
        }
        self.resume_requests()

    def pause_requests(self) -> None:
        """Make new requests wait for up to `STARTUP_WAIT_SECONDS`, while the silo rejoins."""
        self._joined.clear()

    def resume_requests(self) -> None:
        self._joined.set()

    async def drain_requests(self) -> None:
        """Reject new requests, and wait for those in flight, which other silos may be running.

        A request that resumes a stream is still accepted.
        """
        self._drain_started.set()
        while self._drainable_count:
            self._drained.clear()
            await self._drained.wait()

    def _wrap_handler(self, handler_class: type, handler_method: _HandlerMethod) -> _Handler:
        """Add the common checks and error handling to `handler_method`.

        An aiohttp middleware could do this, but would add a tenth to the cost of a request.
        """
        # The events of a conversation or a run may never end, so draining does not wait for them.
        always_streams = (
            handler_class is ConversationHandlers or handler_method is RunHandlers.watch_events
        )
        may_stream = handler_method is RunHandlers.start_run

        async def handle_request(request: web.Request) -> web.StreamResponse:
            is_drainable = not (always_streams or (may_stream and is_stream_request(request)))
            self._in_flight_count += 1
            self._drainable_count += is_drainable
            try:
                self._security.authorize(request)
                if self._in_flight_count > self._max_requests:
                    raise Overloaded(
                        f"silo overloaded: {self._in_flight_count:,} HTTP requests in flight;"
                        f" the limit is {self._max_requests:,}"
                    )
                if self._drain_started.is_set() and "Last-Event-ID" not in request.headers:
                    raise Unavailable("the silo is stopping")
                if not self._joined.is_set():
                    await self._wait_until_joined()
                return await handler_method(self._handlers_by_class[handler_class], request)
            except (FarroError, web.HTTPError) as error:
                return create_problem_response(error)
            except web.RequestPayloadError as error:
                detail = f"the request body is malformed: {error}"
                return create_problem_response(web.HTTPBadRequest(text=detail))
            except ConnectionError:
                return web.Response()  # The client has disconnected.
            finally:
                self._in_flight_count -= 1
                self._drainable_count -= is_drainable
                if self._drain_started.is_set() and not self._drainable_count:
                    self._drained.set()

        return handle_request

    async def _wait_until_joined(self) -> None:
        """After the timeout, a rejoining silo still serves the routes that need no runtime."""
        with suppress(TimeoutError):
            async with asyncio.timeout(STARTUP_WAIT_SECONDS):
                await self._joined.wait()
        if not self._handlers_by_class:
            raise Unavailable(
                f"the silo is still joining its cluster after {STARTUP_WAIT_SECONDS:g} s"
            )

    async def _report_liveness(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _report_readiness(self, request: web.Request) -> web.Response:
        if await self._is_ready():
            return web.Response(text="ok\n")
        return create_problem_response(
            Unavailable("the silo is joining, is draining or cannot commit to its store")
        )

    async def _serve_static_file(self, request: web.Request) -> web.Response:
        """Serve one of the dashboard's files.

        No token is required, as the files contain no cluster data. The page prompts for the token.
        """
        name = request.match_info.get("file", "index.html")
        try:
            self._security.check_origin(request)
            file = files("farro_silo.http") / "static" / name
            if not file.is_file():
                raise web.HTTPNotFound(text=f"the dashboard has no file named {name}")
        except web.HTTPError as error:
            return create_problem_response(error)
        return web.Response(
            body=file.read_bytes(),
            content_type="text/javascript" if name.endswith(".js") else guess_type(name)[0],
            charset="utf-8",
            headers=_STATIC_FILE_HEADERS,
        )


async def _reject_unmatched_request(request: web.Request) -> web.Response:
    """Respond with 405 if a route matches the path with another method, and otherwise with 404."""
    allowed_methods: set[str] = set()
    *resources, _catch_all = request.app.router.resources()
    for resource in resources:
        _, methods = await resource.resolve(request)
        allowed_methods |= methods
    if allowed_methods:
        return create_problem_response(web.HTTPMethodNotAllowed(request.method, allowed_methods))
    return create_problem_response(
        web.HTTPNotFound(text="no route matches this path; see /openapi.json")
    )
