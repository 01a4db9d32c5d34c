"""The silo's listening socket, which serves both WebSocket connections and the HTTP API."""

import asyncio
import errno
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from farro.errors import ConfigurationError
from farro.limits import MAX_VALUE_BYTES
from farro_client.addresses import join_address, split_address
from farro_client.protocol.frames import CONNECTION_PATH, MAX_BATCH_BYTES, PROTOCOL, decode_to_silo
from farro_client.transport.websocket import HEARTBEAT_SECONDS, WebSocketConnection
from farro_silo.calls.caller import Caller
from farro_silo.http.routes import STARTUP_WAIT_SECONDS, Routes
from farro_silo.security import Security, create_rejection
from farro_silo.settings import AddressInUse, Settings

_is_router_id = re.compile(r"[\w-]{1,64}", re.ASCII).fullmatch


async def stop_listening(listener: asyncio.Server) -> None:
    """Closes `listener` after its accepted connections have been given transports.

    With a plain ``close()``, asyncio's selector loop leaks a connection that it has just accepted.
    """
    try:
        if isinstance(loop := listener.get_loop(), asyncio.SelectorEventLoop):
            for socket in listener.sockets:
                loop.remove_reader(socket)
            await asyncio.sleep(0)
    finally:
        listener.close()


class Server:
    """The aiohttp server. It passes each authorized WebSocket connection to `serve_caller`."""

    def __init__(
        self,
        security: Security,
        settings: Settings,
        serve_caller: Callable[[Caller], Awaitable[None]],
        routes: Routes,
    ) -> None:
        self._ready = asyncio.Event()
        self._security = security
        self._max_connections = settings.max_connections
        self._busy_poll = settings.busy_poll
        self._serve_caller = serve_caller
        self._client_count = 0
        self._listener: asyncio.Server | None = None
        application = web.Application(client_max_size=MAX_VALUE_BYTES + 1)
        application.router.add_get(CONNECTION_PATH, self._handle_websocket)
        routes.add_routes(application.router)
        self._runner = web.AppRunner(
            application, access_log=None, shutdown_timeout=0.5, max_line_size=32 * 1024
        )

    async def start(self, listen: str) -> str:
        """Listens on the address `listen`, and returns it with the port that was bound."""
        host, port = split_address(listen)
        await self._runner.setup()
        # With port 0, each address that the name resolves to would get a different port.
        bind_host = "127.0.0.1" if host == "localhost" and not port else host
        assert self._runner.server is not None
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                self._runner.server,
                bind_host,
                port,
                ssl=self._security.server_ssl_context,
                backlog=1024,
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise (AddressInUse if error.errno == errno.EADDRINUSE else ConfigurationError)(
                f"can't listen on {listen}: {cause}; pick another address with --listen"
            ) from None
        return join_address(bind_host, self._listener.sockets[0].getsockname()[1])

    def admit_clients(self) -> None:
        """Ends the startup period, during which only other silos' connections are served."""
        self._ready.set()

    async def stop(self) -> None:
        if self._listener is not None:
            await stop_listening(self._listener)
        if self._runner.server is not None:
            await self._runner.cleanup()

    async def _handle_websocket(self, request: web.Request) -> web.StreamResponse:
        is_silo = request.query.get("role") == "silo"
        self._security.authorize(request, as_silo=is_silo)
        if request.query.get("protocol") != str(PROTOCOL):
            reason = (
                f"the silo uses protocol {PROTOCOL}; use the same release of Farro on both ends"
            )
            raise create_rejection(web.HTTPBadRequest, reason)
        if not _is_router_id(sender := request.query.get("sender", "")):
            raise create_rejection(
                web.HTTPBadRequest, "the `sender` parameter is missing or invalid"
            )
        if not is_silo and self._client_count >= self._max_connections:
            reason = (
                f"the silo has {self._client_count:,} client connections already (max_connections)"
            )
            raise create_rejection(web.HTTPServiceUnavailable, reason)
        self._client_count += not is_silo
        try:
            if not is_silo and not self._ready.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(STARTUP_WAIT_SECONDS):
                        await self._ready.wait()
                if not self._ready.is_set():
                    raise create_rejection(
                        web.HTTPServiceUnavailable, "the silo is still joining its cluster"
                    )
            socket = web.WebSocketResponse(
                heartbeat=HEARTBEAT_SECONDS, max_msg_size=MAX_BATCH_BYTES, compress=False
            )
            try:
                await socket.prepare(request)
            except ConnectionError:
                return web.Response()  # The peer has already disconnected.
            connection = WebSocketConnection(
                socket, request.transport, decode_to_silo, self._busy_poll
            )
            # The suffix keeps a client from using a silo's id to replace that silo's connection
            # and receive its replies.
            name = sender if is_silo else f"{sender}.c"
            try:
                await self._serve_caller(Caller(name, connection, is_silo))
            finally:
                await connection.close()
            return socket
        finally:
            self._client_count -= not is_silo
