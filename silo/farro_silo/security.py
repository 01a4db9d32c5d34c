"""Authentication, TLS and the checks on unsafe network settings.

A silo on loopback with no secret accepts any local program, but no web page from another origin.
On any other address a silo needs an encrypted network and a secret. The client token and the silo
token are both derived from that secret.
"""

import hmac
import ssl
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from farro.errors import ConfigurationError
from farro_client.addresses import is_loopback, is_wildcard, split_address
from farro_client.credentials import (
    create_client_ssl_context,
    derive_client_token,
    derive_silo_token,
)
from farro_placement.etcd import EtcdConfig
from farro_silo.settings import Settings

MIN_SECRET_LENGTH = 16


class Security:
    """A silo's tokens and TLS contexts, and the authorization of incoming requests."""

    def __init__(self, settings: Settings) -> None:
        _check_network_settings(settings)
        secret = settings.secret
        self.silo_token = derive_silo_token(secret) if secret else None
        self._client_token = derive_client_token(secret) if secret else None
        self.server_ssl_context: ssl.SSLContext | None = None
        self.client_ssl_context: ssl.SSLContext | None = None
        """The TLS context for connections to other silos."""
        if settings.tls_cert:
            self.server_ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            _load_certificate(self.server_ssl_context, settings.tls_cert, settings.tls_key)
            self.client_ssl_context = create_client_ssl_context(settings.tls_ca or None)
            if settings.etcd:
                _check_certificate(self.server_ssl_context, self.client_ssl_context, settings)

    def check_origin(self, request: web.BaseRequest) -> None:
        """Rejects a request that a web page from another site sent through the user's browser."""
        host = request.headers.get("Host", "")
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != host:
            raise create_rejection(
                web.HTTPForbidden, "a page from another origin can't use this silo"
            )
        # DNS rebinding lets a page resolve its name to loopback, but not change its Host header.
        if self.silo_token is None and not _is_loopback_host(host):
            raise create_rejection(
                web.HTTPForbidden, "a silo with no secret accepts only a loopback Host header"
            )

    def authorize(self, request: web.BaseRequest, *, as_silo: bool = False) -> None:
        """Raises an HTTP error unless `request` is authorized. `as_silo` requires a silo token."""
        self.check_origin(request)
        if self.silo_token is None or self._client_token is None:
            # A silo that has a secret would join, and then reject this silo's connections.
            if as_silo and "Authorization" in request.headers:
                raise create_rejection(web.HTTPUnauthorized, "this cluster has no secret")
            return
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        tokens = (self.silo_token,) if as_silo else (self._client_token, self.silo_token)
        if not any(
            hmac.compare_digest(authorization, f"Bearer {token}".encode()) for token in tokens
        ):
            credential = "secret (FARRO_SECRET)" if as_silo else "token (FARRO_TOKEN)"
            raise create_rejection(
                web.HTTPUnauthorized, f"the cluster's {credential} is missing or wrong"
            )


def create_rejection(error_class: type[web.HTTPError], reason: str) -> web.HTTPError:
    # A WebSocket client can read the headers of a rejected handshake, but not its body.
    return error_class(text=f"{reason}\n", headers={"Farro-Refusal": reason})


def create_etcd_config(settings: Settings) -> EtcdConfig | None:
    """Returns the endpoints and credentials for etcd, or None for a standalone silo."""
    if not (endpoints := settings.parse_etcd_endpoints()):
        return None
    if settings.etcd_password and not settings.network_is_encrypted:
        for endpoint in endpoints:
            scheme, _, host = endpoint.partition("://")
            if scheme == "http" and not is_loopback(_parse_host_name(host)):
                raise ConfigurationError(
                    f"etcd's password would be sent to {endpoint} unencrypted; "
                    "use https:// and --etcd-ca, or --network-is-encrypted"
                )
    uses_tls = any(endpoint.startswith("https") for endpoint in endpoints)
    tls = create_client_ssl_context(settings.etcd_ca or None) if uses_tls else None
    if tls and settings.etcd_cert:
        _load_certificate(tls, settings.etcd_cert, settings.etcd_key)
    return EtcdConfig(endpoints, tls, settings.etcd_user or None, settings.etcd_password or None)


def check_listen_address(address: str, settings: Settings) -> None:
    """Raises unless `address` is loopback, or `settings` has both a secret and encryption."""
    is_encrypted = settings.tls_cert or settings.network_is_encrypted
    if not is_loopback(split_address(address)[0]) and not (settings.secret and is_encrypted):
        raise ConfigurationError(
            f"other hosts can reach {address}, so the silo needs FARRO_SECRET, and either TLS "
            "or --network-is-encrypted; `farro certs HOST...` generates the secret and certificates"
        )


def _check_network_settings(settings: Settings) -> None:
    if settings.secret and len(settings.secret) < MIN_SECRET_LENGTH:
        raise ConfigurationError(
            f"the secret needs {MIN_SECRET_LENGTH} characters or more; `farro certs` generates one"
        )
    if settings.tls_key and not settings.tls_cert:
        raise ConfigurationError("--tls-key needs --tls-cert")
    for address in filter(None, (settings.listen, settings.advertise)):
        check_listen_address(address, settings)
    advertised_address = settings.advertise or settings.listen
    if is_wildcard(split_address(advertised_address)[0]):
        raise ConfigurationError(
            f"{advertised_address} is a wildcard address; pass the address that others connect to "
            "as --advertise HOST:PORT"
        )


def _check_certificate(
    server_context: ssl.SSLContext, client_context: ssl.SSLContext, settings: Settings
) -> None:
    """Runs a TLS handshake in memory, and raises if other silos would reject the certificate.

    A silo that the others can't connect to would otherwise still be assigned agents.
    """
    host = split_address(settings.advertise or settings.listen)[0]
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(to_client, to_server, server_hostname=host)
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    try:
        for endpoint in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                endpoint.do_handshake()
    except ssl.SSLError as error:
        cause = str(getattr(error, "verify_message", error)).rstrip(".")
        raise ConfigurationError(
            f"other silos would reject the certificate {settings.tls_cert}: {cause}; "
            f"check --tls-ca, or create a new one with `farro certs {host}`"
        ) from None


def _load_certificate(context: ssl.SSLContext, certificate: str, key: str) -> None:
    try:
        context.load_cert_chain(certificate, key or None, password="")
    except OSError as error:
        files = " and ".join(filter(None, (certificate, key)))
        raise ConfigurationError(
            f"can't use {files} as a certificate and its key: {error}"
        ) from None


@lru_cache(maxsize=64)
def _is_loopback_host(host: str) -> bool:
    return is_loopback(_parse_host_name(host))


def _parse_host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
