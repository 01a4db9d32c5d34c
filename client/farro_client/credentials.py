"""The tokens that authenticate a connection to a silo, and the TLS context that verifies one."""

import hashlib
import hmac
import os
import ssl

from farro.errors import ConfigurationError


def derive_client_token(secret: str) -> str:
    """Returns the clients' token. `secret`, which authenticates silos, can't be derived from it."""
    return hmac.new(secret.encode(), b"farro client", hashlib.sha256).hexdigest()


def derive_silo_token(secret: str) -> str:
    return hmac.new(secret.encode(), b"farro silo", hashlib.sha256).hexdigest()


def create_client_ssl_context(ca: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Returns a context that trusts the certificate file `ca`; with None, the system's CAs."""
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise ConfigurationError(f"can't use {ca} as a CA's certificate: {error}") from None
