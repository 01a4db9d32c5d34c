"""Opens connections to silos, and describes why an attempt failed."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp

from farro.errors import Unauthorized
from farro_client.addresses import is_loopback, split_address
from farro_client.protocol.frames import (
    CONNECTION_PATH,
    MAX_BATCH_BYTES,
    PROTOCOL,
    FromSilo,
    Handshake,
    decode_from_silo,
)
from farro_client.protocol.ids import create_unique_id
from farro_client.transport.connection import Connection, ConnectionClosed
from farro_client.transport.websocket import HEARTBEAT_SECONDS, WebSocketConnection

_CONNECT_TIMEOUT_SECONDS = 5.0
_TLS_PROBE_TIMEOUT_SECONDS = 1.0


class ConnectFailed(Exception):
    """An attempt to connect to the silo at `address` failed, for the reason in `cause`."""

    def __init__(
        self, address: str, cause: str, *, is_refused: bool = False, is_incompatible: bool = False
    ) -> None:
        super().__init__(f"can't reach a silo at {address}: {cause}")
        self.is_refused = is_refused
        """Whether the silo's process is known to be gone from the address."""
        self.is_incompatible = is_incompatible
        """Whether the two ends differ in TLS or in protocol version, so that no retry can work."""


class ConnectionFactory:
    """Opens connections to silos, with one set of credentials.

    Args:
        token: The bearer token to present.
        tls: Verifies the silos' certificates. With None, connections are not encrypted.
        as_silo: Connects in the role of a silo, rather than of a client.
        trusts_network: Allows `token` to go to another host without TLS.
        busy_poll: Enables busy polling on the connections.
        local_addresses: Maps each address that this process serves to a function that takes a
            router's id and opens an in-process connection.
    """

    def __init__(
        self,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        as_silo: bool = False,
        trusts_network: bool = False,
        busy_poll: bool = False,
        local_addresses: Mapping[str, Callable[[str], Connection[Any]]] | None = None,
    ) -> None:
        self._busy_poll = busy_poll
        self._is_loopback_only = bool(token) and not (tls or trusts_network)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._scheme = "wss" if tls else "ws"
        self._role = "silo" if as_silo else "client"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or False, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.local_addresses = dict(local_addresses or {})

    async def connect(
        self, address: str, router_id: str
    ) -> tuple[Connection[FromSilo], Handshake, list[FromSilo]]:
        """Returns a connection to `address`, its handshake, and the frames batched with that."""
        connection = None
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                if open_local_connection := self.local_addresses.get(address):
                    connection = open_local_connection(router_id)
                else:
                    connection = await self._open_websocket(address, router_id)
                batch = await connection.receive()
            if not batch or not isinstance(handshake := batch[0], Handshake):
                raise ConnectionClosed("it sent no handshake")
        except BaseException as error:
            if connection:
                await connection.close()
            if isinstance(error, aiohttp.ClientError | OSError | ConnectionClosed):
                is_disconnect = isinstance(
                    error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError
                )
                was_connected = is_disconnect and not isinstance(
                    error, aiohttp.ClientConnectorError
                )
                if was_connected and self._scheme == "ws" and await _is_tls_server(address):
                    cause = "it uses TLS, so set FARRO_TLS_CA to its CA's certificate"
                    raise ConnectFailed(address, cause, is_incompatible=True) from error
                raise _translate_error(address, error) from error
            raise
        return connection, handshake, batch[1:]

    async def fetch_handshake(self, address: str) -> Handshake:
        """Returns the handshake of the silo at `address`, from a temporary connection."""
        # A new id, because a silo closes a router's connection when that router opens another.
        connection, handshake, _ = await self.connect(address, create_unique_id())
        await connection.close()
        return handshake

    async def close(self) -> None:
        await self._session.close()

    async def _open_websocket(self, address: str, router_id: str) -> Connection[FromSilo]:
        # A view can contain remote addresses even if all the seeds were loopback addresses.
        if self._is_loopback_only and not is_loopback(split_address(address)[0]):
            raise Unauthorized(format_plaintext_error(address))
        websocket = await self._session.ws_connect(
            f"{self._scheme}://{address}{CONNECTION_PATH}",
            params={"protocol": PROTOCOL, "sender": router_id, "role": self._role},
            headers=self._headers,
            heartbeat=HEARTBEAT_SECONDS,
            max_msg_size=MAX_BATCH_BYTES,
        )
        return WebSocketConnection(websocket, None, decode_from_silo, self._busy_poll)


def format_plaintext_error(address: str) -> str:
    return (
        f"the token would go to {address} in the clear; set FARRO_TLS_CA (tls_ca=), or "
        "FARRO_NETWORK_IS_ENCRYPTED=true (network_is_encrypted=) if the network is encrypted"
    )


async def _is_tls_server(address: str) -> bool:
    """Returns whether the server at `address` presents a TLS certificate.

    A silo that requires TLS closes a plaintext connection just as a crashing silo does, so only
    this probe can distinguish them.
    """
    context_without_cas = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        async with asyncio.timeout(_TLS_PROBE_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(
                *split_address(address), ssl=context_without_cas
            )
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    writer.close()
    return True


def _translate_error(address: str, error: Exception) -> Exception:
    if isinstance(error, aiohttp.WSServerHandshakeError):
        reason = error.headers.get("Farro-Refusal") if error.headers else None
        if reason and error.status in (401, 403):
            return Unauthorized(f"the silo at {address} refused this client: {reason}")
        if reason:
            return ConnectFailed(address, reason, is_incompatible=error.status == 400)
        return ConnectFailed(address, f"it answers HTTP {error.status}, so it isn't a silo")
    if isinstance(error, aiohttp.ClientSSLError):
        return ConnectFailed(address, _describe_tls_error(error.__cause__), is_incompatible=True)
    if isinstance(error, aiohttp.ClientConnectorError):
        is_refused = isinstance(error.os_error, ConnectionRefusedError)
        cause = "connection refused" if is_refused else str(error.os_error)
        return ConnectFailed(address, cause, is_refused=is_refused)
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return ConnectFailed(address, "it closed the connection")
    return ConnectFailed(
        address, str(error) or f"no response within {_CONNECT_TIMEOUT_SECONDS:g} s"
    )


def _describe_tls_error(error: BaseException | None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its TLS certificate is refused: {error.verify_message.rstrip('.')}"
    if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
        return "it doesn't use TLS, and this end does"
    return f"TLS failed: {error}"
