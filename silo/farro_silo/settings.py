"""A silo's settings. Each is a `Silo` argument, a ``FARRO_*`` variable and a `farro silo` flag."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from farro.errors import ConfigurationError, InvalidMessage
from farro.ids import check_agent_type
from farro.limits import MIB
from farro_client.addresses import DEFAULT_ADDRESS, split_address
from farro_client.environment import check_variable_names, read_variable
from farro_silo.container_memory import (
    MAX_DEFAULT_ACTIVATION_BYTES,
    compute_default_activation_bytes,
)


class AddressInUse(ConfigurationError):
    """Another socket is already bound to the `listen` address."""


def _define_setting[T: (str, int, float, bool)](
    name: str,
    default: T,
    help: str,
    *,
    is_secret: bool = False,
    compute_default: Callable[[], T] | None = None,
) -> T:
    """Returns a dataclass field that is read from the environment, or else is `default`.

    A secret setting has no command-line flag, because a process listing would show its value.
    `compute_default` replaces `default` with a value that depends on the host.
    """

    def read_from_environment() -> T:
        check_variable_names()
        return read_variable(name, compute_default() if compute_default else default)

    metadata = {"default": default, "help": help, "secret": is_secret}
    # A store's URL may contain a password.
    is_in_repr = not is_secret and name != "store"
    return dataclasses.field(
        default_factory=read_from_environment, metadata=metadata, repr=is_in_repr
    )


@dataclass(kw_only=True, eq=False)
class Settings:
    """The configuration of a silo, validated on construction."""

    listen: str = _define_setting(
        "listen", DEFAULT_ADDRESS, "HOST:PORT to serve on; port 0 picks one."
    )
    advertise: str = _define_setting(
        "advertise", "", "HOST:PORT that others connect to, if it differs from --listen."
    )
    name: str = _define_setting(
        "name", "", "Determines the silo's share of the ring; by default its address."
    )
    etcd: str | Sequence[str] = _define_setting(
        "etcd", "", "etcd's URLs, separated by commas; omit for a standalone silo."
    )
    cluster: str = _define_setting("cluster", "default", "The cluster's name in etcd.")
    store: str = _define_setting(
        "store", "sqlite:///.farro/state.db", "sqlite:///FILE or postgresql://..."
    )

    idle: float = _define_setting(
        "idle", 900.0, "Seconds without a message until an agent is deactivated."
    )
    max_activations: int = _define_setting(
        "max_activations",
        1_000_000,
        "Above this count, the least recently used agents are deactivated.",
    )
    max_activation_bytes: int = _define_setting(
        "max_activation_bytes",
        MAX_DEFAULT_ACTIVATION_BYTES,
        "Above this estimated memory, the least recently used agents are deactivated. "
        "The default is at most a third of a container's memory limit.",
        compute_default=compute_default_activation_bytes,
    )
    drain_timeout: float = _define_setting(
        "drain_timeout", 300.0, "Seconds that running turns get to finish as the silo stops."
    )
    max_connections: int = _define_setting(
        "max_connections", 10_000, "Maximum number of client connections."
    )
    busy_poll: bool = _define_setting(
        "busy_poll", True, "Poll the socket briefly after a reply while calls arrive back to back."
    )

    attempts: int = _define_setting(
        "attempts", 5, "Delivery attempts before a stored message becomes a dead letter."
    )
    backoff: float = _define_setting(
        "backoff", 1.0, "Seconds before the second attempt; the delay then doubles."
    )
    retention: float = _define_setting(
        "retention", 7 * 86400.0, "Seconds that a message waits before it becomes a dead letter."
    )
    run_retention: float = _define_setting(
        "run_retention", 7 * 86400.0, "Seconds that a finished run and its history are kept."
    )
    hold_events: float = _define_setting(
        "hold_events", 3600.0, "Seconds that an event with no subscriber is retained."
    )
    inbox_messages: int = _define_setting(
        "inbox_messages", 100_000, "Maximum number of messages in one agent's inbox."
    )
    inbox_bytes: int = _define_setting(
        "inbox_bytes", 1024 * MIB, "Maximum number of bytes in one agent's inbox."
    )
    max_dead_letters: int = _define_setting(
        "max_dead_letters", 1_000_000, "Above this count, the oldest dead letters are deleted."
    )
    max_dead_letter_bytes: int = _define_setting(
        "max_dead_letter_bytes", 4096 * MIB, "Above this size, the oldest dead letters are deleted."
    )

    secret: str = _define_setting(
        "secret", "", "The secret that the cluster's silos share.", is_secret=True
    )
    tls_cert: str = _define_setting("tls_cert", "", "The silo's certificate file.")
    tls_key: str = _define_setting("tls_key", "", "The private key file for --tls-cert.")
    tls_ca: str = _define_setting(
        "tls_ca", "", "The certificate of the CA that signed the silos' certificates."
    )
    network_is_encrypted: bool = _define_setting(
        "network_is_encrypted", False, "Serve other hosts without TLS, as on a VPN or a mesh."
    )
    etcd_user: str = _define_setting("etcd_user", "", "The user in etcd.")
    etcd_password: str = _define_setting(
        "etcd_password", "", "The etcd user's password.", is_secret=True
    )
    etcd_ca: str = _define_setting(
        "etcd_ca", "", "The certificate of the CA that signed etcd's certificate."
    )
    etcd_cert: str = _define_setting("etcd_cert", "", "A client certificate file for etcd.")
    etcd_key: str = _define_setting("etcd_key", "", "The private key file for --etcd-cert.")

    def __post_init__(self) -> None:
        split_address(self.listen)
        if self.advertise:
            split_address(self.advertise)
        try:
            check_agent_type(self.cluster)
        except InvalidMessage:
            raise ConfigurationError(
                f"{self.cluster!r} can't name a cluster: use letters, digits, '_', '.' and '-'"
            ) from None
        for setting in dataclasses.fields(Settings):
            value: Any = getattr(self, setting.name)
            is_numeric = type(setting.metadata["default"]) in (int, float)
            if is_numeric and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ConfigurationError(f"{setting.name} must be a number above 0, not {value!r}")

    def parse_etcd_endpoints(self) -> tuple[str, ...]:
        """Returns the URLs in `etcd`, each with a scheme. A standalone silo has none."""
        raw_urls = self.etcd.split(",") if isinstance(self.etcd, str) else self.etcd
        urls = [url.strip().rstrip("/") for url in raw_urls if url.strip()]
        scheme = "https" if self.etcd_ca or self.etcd_cert else "http"
        endpoints = tuple(url if "://" in url else f"{scheme}://{url}" for url in urls)
        for endpoint in endpoints:
            if "@" in endpoint:
                raise ConfigurationError(
                    "give etcd's user and password as FARRO_ETCD_USER and FARRO_ETCD_PASSWORD"
                )
            if not endpoint.startswith((f"{scheme}://", "https://")):
                raise ConfigurationError(
                    f"{endpoint} is not a valid etcd URL: write {scheme}://HOST:2379"
                )
        return endpoints


def get_default_settings() -> dict[str, Any]:
    """Returns the default value of every setting, ignoring environment variables."""
    return {field.name: field.metadata["default"] for field in dataclasses.fields(Settings)}
