"""Builds the requests for a client's calls, streams, tells and events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable

from farro_client.protocol.frames import STREAM, Envelope
from farro_client.protocol.idempotency import hash_idempotency_key
from farro_client.routing.router import Router
from farro_client.tracing import find_trace_header_source


class ClientTransport:
    """The Transport of a Client, which sends each encoded message as a request through `router`."""

    __slots__ = ("_get_trace_headers", "router")

    outgoing_middleware = ()

    def __init__(self, router: Router) -> None:
        self.router = router
        self._get_trace_headers = find_trace_header_source()

    async def call(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> bytes:
        if key is None and self._get_trace_headers is None:
            envelope = None
        else:
            envelope = self._create_envelope(target, name, key)
        call = self.router.start_call(target, name, body, flags, timeout, envelope)
        # This is `Router.wait_for_reply`, inlined to save a stack frame on every call.
        try:
            return await call.future
        except asyncio.CancelledError:
            self.router.cancel_call(call)
            raise

    def stream(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> AsyncGenerator[bytes]:
        envelope = self._create_envelope(target, name, key)
        call = self.router.start_call(target, name, body, flags | STREAM, timeout, envelope)
        return self.router.receive_chunks(call)

    def enqueue(
        self,
        address: str,
        is_event: bool,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> Awaitable[bytes]:
        """Sends a tell or an event for `address` to the producer grain, which stores it."""
        headers = self._get_trace_headers() if self._get_trace_headers else None
        envelope = create_enqueue_envelope(address, is_event, name, key, headers)
        call = self.router.start_call(
            self.router.producer_address, name, body, flags, timeout, envelope
        )
        return self.router.wait_for_reply(call)

    def _create_envelope(self, target: str, name: str, key: str | None) -> Envelope:
        headers = self._get_trace_headers() if self._get_trace_headers else None
        return create_call_envelope(target, name, key, headers)


def create_call_envelope(
    target: str, name: str, key: str | None, headers: dict[str, str] | None
) -> Envelope:
    hashed_key = None if key is None else hash_idempotency_key("call", target, name, key)
    return Envelope(key=hashed_key, headers=headers)


def create_enqueue_envelope(
    address: str, is_event: bool, name: str, key: str | None, headers: dict[str, str] | None
) -> Envelope:
    hashed_key = (
        None
        if key is None
        else hash_idempotency_key(get_enqueue_kind(is_event), address, name, key)
    )
    return Envelope(key=hashed_key, destination=address, is_event=is_event, headers=headers)


def get_enqueue_kind(is_event: bool) -> str:
    return "publish" if is_event else "tell"
