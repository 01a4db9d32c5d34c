"""The interface through which the HTTP handlers reach their silo and its cluster."""

from collections.abc import Callable, Collection
from contextlib import suppress

import aiohttp
from aiohttp import web
from yarl import URL

from farro.errors import FarroError, Unavailable
from farro.messages import RawMessage, encode_message
from farro.sender import EncodingMode
from farro.system_messages import TypeRecord
from farro_client import Client
from farro_client.protocol.frames import Envelope
from farro_client.routing.router import Router
from farro_silo.http.ttl_cache import TtlCache
from farro_silo.runtime import SiloRuntime
from farro_silo.security import Security
from farro_silo.store.registry_cache import RegistryCache

_PROXIED_HEADERS = ("Authorization", "Last-Event-ID")
_PROXY_TIMEOUT = aiohttp.ClientTimeout(connect=5, sock_read=60)


class Backend:
    """The HTTP handlers' facade over the silo's router and its current runtime.

    A silo builds a new runtime each time it rejoins its cluster, so `get_runtime` returns the
    current one, or None while the silo is joining.
    """

    def __init__(
        self, router: Router, security: Security, get_runtime: Callable[[], SiloRuntime | None]
    ) -> None:
        self.router = router
        self.client = Client.from_router(router)
        self.get_runtime = get_runtime
        self.backlog_cache = TtlCache(self.client.backlog)
        self.subscription_cache = TtlCache(self.client.subscriptions)
        self.requires_token = security.silo_token is not None
        self._security = security

    @property
    def incarnation(self) -> str:
        return self._require_runtime().ownership.incarnation

    async def send_request(
        self, target: str, message: RawMessage, envelope: Envelope, timeout: float | None = None
    ) -> bytes:
        """Call `target` with an HTTP client's `message`, and return the encoded reply."""
        _, body = encode_message(message)
        call = self.router.start_call(
            target, message.name, body, int(EncodingMode.RAW), timeout, envelope
        )
        return await self.router.wait_for_reply(call)

    async def fetch_registry(self) -> RegistryCache:
        registry = self._require_runtime().registry
        await registry.refresh()
        return registry

    async def fetch_types(self) -> list[TypeRecord]:
        """Return every registered agent type, sorted by name."""
        registry = await self.fetch_registry()
        return [record for _, record in sorted(registry.types.items())]

    def get_streaming_messages(self, agent_type: str) -> Collection[str] | None:
        """Return the names of the messages that `agent_type` answers with a stream.

        Return None if this silo does not host `agent_type`; use `fetch_streaming_messages` then.
        """
        type_context = self._require_runtime().catalog.types.get(agent_type)
        if type_context is None:
            return None
        if type_context.definition.local:
            raise web.HTTPNotFound(text=f"agent type {agent_type} is local to its silo's process")
        return type_context.definition.streaming_messages

    async def fetch_streaming_messages(self, agent_type: str) -> Collection[str]:
        """Read from the registry the names of the messages that `agent_type` streams replies to."""
        registry = await self.fetch_registry()
        record = registry.types.get(agent_type)
        if record is None:
            return ()
        return [handler.message for handler in record.handlers if handler.streams]

    async def proxy_request(
        self, request: web.Request, incarnation: str
    ) -> web.StreamResponse | None:
        """Forward `request`, without its body, to another silo, and stream the response back.

        Return None if `incarnation` is this silo, has left the cluster or is unreachable.
        """
        member = self.router.view.by_incarnation.get(incarnation)
        if member is None or incarnation == self.incarnation:
            return None
        ssl_context = self._security.client_ssl_context
        scheme = "https" if ssl_context else "http"
        url = URL(f"{scheme}://{member.address}{request.raw_path}", encoded=True)
        headers = {
            name: request.headers[name] for name in _PROXIED_HEADERS if name in request.headers
        }
        response = None
        with suppress(aiohttp.ClientError, OSError, FarroError):
            async with (
                aiohttp.ClientSession(timeout=_PROXY_TIMEOUT) as session,
                session.post(url, headers=headers, ssl=ssl_context or True) as upstream,
            ):
                response = web.StreamResponse(
                    status=upstream.status,
                    headers={"Content-Type": upstream.content_type, "X-Accel-Buffering": "no"},
                )
                await response.prepare(request)
                async for data in upstream.content.iter_any():
                    await response.write(data)
        return response

    def _require_runtime(self) -> SiloRuntime:
        if (runtime := self.get_runtime()) is None:
            raise Unavailable("the silo is joining its cluster")
        return runtime
