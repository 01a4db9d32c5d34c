"""Sends an HTTP request's calls with its timeout, idempotency key and trace context."""

from aiohttp import web

from farro.run_handle import RunSender
from farro.system_messages import RESERVED_PREFIX
from farro_client.request_sender import ClientTransport
from farro_client.routing.router import Router
from farro_silo.http import requests


class _RequestTransport(ClientTransport):
    """A transport that takes the options of each call from an HTTP request."""

    __slots__ = ("_idempotency_key", "_timeout")

    def __init__(self, router: Router, request: web.Request) -> None:
        super().__init__(router)
        trace_headers = requests.parse_trace_headers(request)
        self._get_trace_headers = lambda: trace_headers
        self._idempotency_key = requests.parse_idempotency_key(request)
        self._timeout = requests.parse_timeout(request)

    async def call(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> bytes:
        # A call to a system grain only reads a run, so the key doesn't apply to it.
        key = None if target.startswith(RESERVED_PREFIX) else self._idempotency_key
        return await super().call(target, name, body, flags, self._timeout, key)


class HttpRequestSender(RunSender):
    """A sender for one HTTP request, which may make one call to an agent."""

    def __init__(self, router: Router, request: web.Request) -> None:
        self._transport = _RequestTransport(router, request)

    def _get_transport(self) -> ClientTransport:
        return self._transport
