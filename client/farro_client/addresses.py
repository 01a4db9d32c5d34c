"""Parses, formats and classifies HOST:PORT addresses."""

import ipaddress
from urllib.parse import urlsplit

from farro.errors import ConfigurationError

DEFAULT_ADDRESS = "127.0.0.1:7420"


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            parts.hostname.encode("idna")
            if "@" not in address and " " not in address:
                return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigurationError(
        f"{address!r} is not an address: write HOST:PORT, as in {DEFAULT_ADDRESS}"
    )


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
