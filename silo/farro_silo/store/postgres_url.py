"""Converts a libpq connection URL into one URL for each host, in the form that asyncpg accepts."""

import ssl
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit

from farro.errors import ConfigurationError

_DEFAULT_CONNECT_TIMEOUT = 3.0
# Options of libpq and of other drivers. asyncpg would send them to the server as settings.
_IGNORED_PARAMETERS = frozenset(
    {
        "fallback_application_name",
        "gssdelegation",
        "gssencmode",
        "keepalives",
        "keepalives_count",
        "keepalives_idle",
        "keepalives_interval",
        "load_balance_hosts",
        "pgbouncer",
        "sslcompression",
        "sslsni",
        "target_session_attrs",
        "tcp_user_timeout",
    }
)


@dataclass(frozen=True)
class PostgresUrl:
    """A parsed URL of a PostgreSQL store."""

    location: str
    """The URL without its user, password and parameters, for use in messages."""
    host_urls: dict[str, str]
    """By host, a URL that names only that host."""
    connect_timeout: float
    """The timeout for connecting to one host, in seconds."""


def parse_postgres_url(url: str) -> PostgresUrl:
    """Raises `ValueError`, whose message may quote the password, if `url` is malformed."""
    parts = urlsplit(url)
    # An unescaped '/', '?', '#' or '@' would make part of the password parse as the host.
    if url.count("@") != min(parts.netloc.count("@"), 1):
        raise ValueError("the URL has an unescaped delimiter")
    credentials, separator, hosts = parts.netloc.rpartition("@")
    parameters = dict(parse_qsl(parts.query, strict_parsing=True))
    if parameters.get("gssencmode") == "require":
        raise ConfigurationError(
            "the store's URL has gssencmode=require, which Farro doesn't support; "
            "use sslmode=verify-full"
        )
    connect_timeout = float(parameters.pop("connect_timeout", 0))
    _translate_tls_parameters(parameters)
    parameters = {
        name: value for name, value in parameters.items() if name not in _IGNORED_PARAMETERS
    }

    def format_url(host: str, /, **overrides: str) -> str:
        query = urlencode(parameters | overrides)
        return f"postgresql://{credentials}{separator}{host}{parts.path}?{query}"

    if not hosts and "," in parameters.get("host", ""):
        names, ports = parameters["host"].split(","), parameters.get("port", "").split(",")
        host_urls = {
            f"{name}:{port}": format_url("", host=name, **({"port": port} if port else {}))
            for name, port in zip(
                names, ports * len(names) if len(ports) == 1 else ports, strict=True
            )
        }
    else:
        host_urls = {host: format_url(host) for host in hosts.split(",")}
    return PostgresUrl(
        f"postgresql://{hosts}{parts.path}",
        host_urls,
        connect_timeout if connect_timeout > 0 else _DEFAULT_CONNECT_TIMEOUT,
    )


def _translate_tls_parameters(parameters: dict[str, str]) -> None:
    """Replaces ``channel_binding`` and ``sslrootcert=system``, which asyncpg lacks.

    Channel binding authenticates the server, so a URL that requires it gets certificate
    verification instead.
    """
    requires_binding = parameters.pop("channel_binding", None) == "require"
    if requires_binding and not parameters.get("sslmode", "").startswith("verify-"):
        parameters["sslmode"] = "verify-full"
        parameters.setdefault("sslrootcert", "system")
    if parameters.get("sslrootcert") == "system":
        parameters["sslmode"] = "verify-full"
        paths = ssl.get_default_verify_paths()
        parameters["sslrootcert"] = paths.cafile or paths.openssl_cafile
