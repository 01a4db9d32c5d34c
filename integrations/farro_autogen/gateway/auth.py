"""Applies the silo's rules on loopback addresses, secrets and TLS to a gateway's gRPC port."""

import hmac
from collections.abc import Mapping
from pathlib import Path

import grpc

from farro import ConfigurationError
from farro_client.addresses import is_loopback, split_address
from farro_client.credentials import derive_client_token
from farro_silo import Settings
from farro_silo.extensions import check_listen_address


class SecurityPolicy:
    """Decides whether the port at `address` uses TLS, and authenticates workers.

    The constructor rejects an `address` that `settings` do not make safe to listen on.
    """

    def __init__(self, address: str, settings: Settings) -> None:
        check_listen_address(address, settings)
        self._address = address
        self._settings = settings
        self._token = derive_client_token(settings.secret) if settings.secret else None

    def bind_port(self, server: grpc.aio.Server) -> int:
        """Binds `server` to the address, and returns the port number."""
        settings = self._settings
        try:
            # AutoGen's Python worker has no TLS, so TLS is omitted wherever the rules allow that.
            if settings.network_is_encrypted or is_loopback(split_address(self._address)[0]):
                return server.add_insecure_port(self._address)
            key = Path(settings.tls_key or settings.tls_cert).read_bytes()
            certificate = Path(settings.tls_cert).read_bytes()
            credentials = grpc.ssl_server_credentials([(key, certificate)])
            return server.add_secure_port(self._address, credentials)
        except RuntimeError:
            raise ConfigurationError(
                f"can't listen on {self._address}: the address is in use, or is not this host's"
            ) from None

    def is_authenticated(self, metadata: Mapping[str, str | bytes]) -> bool:
        if self._token is None:
            return True
        # The user agent is the only header that AutoGen's Python worker lets its user set.
        words = f"{metadata.get('authorization', '')!s} {metadata.get('user-agent', '')!s}".split()
        return any(hmac.compare_digest(word.encode(), self._token.encode()) for word in words)
