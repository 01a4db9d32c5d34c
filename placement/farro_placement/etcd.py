"""A client for etcd's v3 API, through its JSON gateway.

The gateway writes 64-bit integers as strings, omits fields that are false or zero, and reports a
stream's errors inside the stream.
"""

import asyncio
import ssl
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from farro.errors import ConfigurationError, FarroError

_REQUEST_TIMEOUT_SECONDS = 1.0
_NOT_FOUND, _PERMISSION_DENIED, _UNAUTHENTICATED = 5, 7, 16

Json = dict[str, Any]


class EtcdUnavailable(FarroError):
    """No endpoint responded successfully. The request may still have taken effect."""


class LeaseLost(FarroError):
    """The lease has expired or was revoked."""


@dataclass(frozen=True)
class EtcdConfig:
    """The endpoints and the credentials of an etcd cluster."""

    endpoints: tuple[str, ...]
    tls: ssl.SSLContext | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Snapshot:
    """The values of all keys under a prefix, at one etcd `revision`."""

    revision: int
    values: dict[str, bytes]


class Etcd:
    """An etcd client that fails over between endpoints. Use it as an async context manager."""

    def __init__(self, config: EtcdConfig) -> None:
        self._config = config
        self._endpoints = list(config.endpoints)
        self._token: str | None = None
        self._has_responded = False

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._config.tls or True),
            timeout=aiohttp.ClientTimeout(total=None),
            # Without this, a member that has lost its quorum keeps a watch open and silent.
            headers={"Grpc-Metadata-hasleader": "true"},
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.close()

    async def grant_lease(self, ttl_seconds: int) -> int:
        return int((await self._send_request("lease/grant", {"TTL": ttl_seconds}))["ID"])

    async def keep_alive(self, lease: int) -> None:
        result = await self._send_request("lease/keepalive", {"ID": str(lease)})
        if int(result.get("TTL", 0)) <= 0:
            raise LeaseLost(f"the silo's etcd lease {lease} has expired or was revoked")

    async def revoke_lease(self, lease: int) -> None:
        await self._send_request("lease/revoke", {"ID": str(lease)})

    async def compare_and_swap(
        self, key: str, expected: bytes | None, value: bytes, lease: int = 0
    ) -> bool:
        """Sets `key` to `value` if its current value is `expected`, and returns whether it did.

        If `expected` is None, `key` must be absent.
        """
        compare = (
            {"key": _encode_base64(key), "target": "CREATE", "create_revision": "0"}
            if expected is None
            else {**_encode_pair(key, expected), "target": "VALUE"}
        )
        put = {**_encode_pair(key, value), "lease": str(lease)}
        transaction = {"compare": [compare], "success": [{"request_put": put}]}
        return bool((await self._send_request("kv/txn", transaction)).get("succeeded"))

    async def get_snapshot(self, prefix: str) -> Snapshot:
        result = await self._send_request("kv/range", _encode_prefix_range(prefix))
        values = {
            _decode_key(pair): b64decode(pair.get("value", "")) for pair in result.get("kvs", ())
        }
        return Snapshot(int(result["header"]["revision"]), values)

    async def watch(self, prefix: str, start: Snapshot) -> AsyncGenerator[Snapshot]:
        """Yields a snapshot of `prefix` after each change since `start`, until the watch fails."""
        request = {
            "create_request": {
                **_encode_prefix_range(prefix),
                "start_revision": str(start.revision + 1),
            }
        }
        values = dict(start.values)
        async with self._post_request("watch", request, None) as response:
            partial_line = b""
            async for data in response.content.iter_any():
                *lines, partial_line = (partial_line + data).split(b"\n")
                for result in (self._unwrap_result(_decode_response(line)) for line in lines):
                    if result.get("canceled"):
                        self._token = None
                        raise EtcdUnavailable("etcd cancelled the watch")
                    for event in result.get("events", ()):
                        if event.get("type") == "DELETE":
                            values.pop(_decode_key(event["kv"]), None)
                        else:
                            values[_decode_key(event["kv"])] = b64decode(
                                event["kv"].get("value", "")
                            )
                    if events := result.get("events"):
                        yield Snapshot(int(events[-1]["kv"]["mod_revision"]), dict(values))
            raise EtcdUnavailable("etcd ended the watch")

    async def _send_request(self, path: str, request: Json) -> Json:
        for attempts_left in reversed(range(len(self._endpoints) + 1)):
            try:
                async with self._post_request(path, request, _REQUEST_TIMEOUT_SECONDS) as response:
                    return self._unwrap_result(_decode_response(await response.read()))
            except EtcdUnavailable:
                if not attempts_left:
                    raise
        raise AssertionError("unreachable")

    @asynccontextmanager
    async def _post_request(
        self, path: str, request: Json, timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Posts to the first endpoint, and moves it to the end of the list on failure."""
        endpoint = self._endpoints[0]
        try:
            async with asyncio.timeout(2 * _REQUEST_TIMEOUT_SECONDS):
                headers = await self._get_auth_headers(endpoint)
            async with (
                asyncio.timeout(timeout),
                self._session.post(
                    f"{endpoint}/v3/{path}", data=msgspec.json.encode(request), headers=headers
                ) as response,
            ):
                yield response
        except (aiohttp.ClientError, OSError, EtcdUnavailable) as error:
            if self._endpoints[0] == endpoint:
                self._endpoints.append(self._endpoints.pop(0))
            if isinstance(error, TimeoutError):
                # A rebuilt etcd never responds to a request that has a token from its predecessor.
                self._token = None
            cause = str(error) or "the request timed out"
            if _may_be_tls_mismatch(error) and not self._has_responded:
                uses_https = endpoint.startswith("https")
                cause += "; it may need " + ("a client certificate" if uses_https else "https")
            raise EtcdUnavailable(f"etcd at {endpoint} is unavailable: {cause}") from error

    async def _get_auth_headers(self, endpoint: str) -> dict[str, str]:
        if self._config.user and self._token is None:
            login = {"name": self._config.user, "password": self._config.password or ""}
            async with self._session.post(
                f"{endpoint}/v3/auth/authenticate", json=login
            ) as response:
                result = _decode_response(await response.read())
            # Tolerated, so that silos can be given a password before etcd enables authentication.
            is_auth_disabled = "authentication is not enabled" in str(result.get("message"))
            self._token = "" if is_auth_disabled else self._unwrap_result(result)["token"]
        return {"Authorization": self._token} if self._token else {}

    def _unwrap_result(self, body: Json) -> Json:
        self._has_responded = True
        if "error" not in body and "code" not in body:
            return dict(body.get("result", body))
        error = body["error"] if isinstance(body.get("error"), dict) else body
        code, text = error.get("grpc_code", error.get("code")), str(error.get("message"))
        if code == _NOT_FOUND and "lease" in text:
            raise LeaseLost("the silo's etcd lease has expired or was revoked")
        is_anonymous = "user name is empty" in text
        if (
            code == _PERMISSION_DENIED
            or "password" in text
            or (is_anonymous and not self._config.user)
        ):
            raise ConfigurationError(
                f"etcd rejected this silo ({text}); check its user and password"
            )
        if code == _UNAUTHENTICATED or is_anonymous or "auth store" in text:
            self._token = None
        raise EtcdUnavailable(text)


def _may_be_tls_mismatch(error: Exception) -> bool:
    """etcd closes the connection, with no error, if a client doesn't meet its TLS settings."""
    is_disconnected = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
    return is_disconnected and not isinstance(error, aiohttp.ClientConnectorError)


def _encode_base64(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


def _encode_pair(key: str, value: bytes) -> Json:
    return {"key": _encode_base64(key), "value": _encode_base64(value)}


def _encode_prefix_range(prefix: str) -> Json:
    return {"key": _encode_base64(prefix), "range_end": _encode_base64(prefix.encode() + b"\xff")}


def _decode_key(pair: Json) -> str:
    return b64decode(pair["key"]).decode()


def _decode_response(body: bytes) -> Json:
    try:
        return msgspec.json.decode(body, type=dict)
    except msgspec.DecodeError:
        text = body.strip()[:200].decode(errors="replace")
        hint = "; etcd needs `enable-grpc-gateway: true`" if "404 page" in text else ""
        raise EtcdUnavailable(f"the response is not JSON: {text}{hint}") from None
