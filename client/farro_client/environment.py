"""Parses the ``FARRO_*`` environment variables, for both silos and clients."""

import os
import re
lazy from difflib import get_close_matches

import msgspec

from farro.errors import ConfigurationError

SILO_SETTING_NAMES = frozenset(
    {
        "listen",
        "max_dead_letters",
        "max_dead_letter_bytes",
        "advertise",
        "name",
        "etcd",
        "cluster",
        "store",
        "idle",
        "max_activations",
        "max_activation_bytes",
        "drain_timeout",
        "max_connections",
        "busy_poll",
        "attempts",
        "backoff",
        "retention",
        "run_retention",
        "hold_events",
        "inbox_messages",
        "inbox_bytes",
        "secret",
        "tls_cert",
        "tls_key",
        "tls_ca",
        "network_is_encrypted",
        "etcd_user",
        "etcd_password",
        "etcd_ca",
        "etcd_cert",
        "etcd_key",
    }
)
"""The fields of the silo's `Settings`. A client may share its environment with a silo."""
_KNOWN_NAMES = SILO_SETTING_NAMES | {"silo", "token", "control_channel"}
# Kubernetes defines these in every pod, for a service called "farro" or "farro-...".
_SERVICE_LINK = re.compile(
    r"FARRO_(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_(TCP|UDP|SCTP)\w*)"
)


def format_variable_name(name: str) -> str:
    return f"FARRO_{name.upper()}"


def check_variable_names() -> None:
    """Raises `ConfigurationError` if a ``FARRO_*`` variable is set that Farro doesn't read."""
    for variable in os.environ:
        if not variable.startswith("FARRO_"):
            continue
        name, value = variable.removeprefix("FARRO_").lower(), os.environ[variable]
        is_known = name in _KNOWN_NAMES and variable.isupper()
        is_service_link = _SERVICE_LINK.fullmatch(variable) or (
            variable.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))
        )
        if value and not is_known and not is_service_link:
            matches = get_close_matches(name, _KNOWN_NAMES, n=1, cutoff=0.7) or sorted(
                _KNOWN_NAMES.intersection(name.split("_"))
            )
            advice = f"did you mean {format_variable_name(matches[0])}?" if matches else "unset it"
            raise ConfigurationError(f"{variable} is not a Farro setting; {advice}")


def read_variable[T: (str, int, float, bool)](name: str, default: T) -> T:
    """Returns the variable for the setting `name` as the type of `default`, or else `default`."""
    text = os.environ.get(format_variable_name(name), "").strip()
    try:
        return msgspec.convert(text, type(default), strict=False) if text else default
    except msgspec.ValidationError:
        expected = {bool: "true or false", int: "a whole number"}.get(type(default), "a number")
        raise ConfigurationError(
            f"{format_variable_name(name)} must be {expected}, not {text!r}"
        ) from None
