"""`farro certs`: a private CA, a secret, and a directory for each host and for clients."""

import ipaddress
import os
import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farro.errors import ConfigurationError
from farro_cli.connection import AsJson
from farro_cli.output import escape_text, print_json
from farro_client.addresses import is_loopback, is_wildcard, join_address
from farro_client.credentials import derive_client_token

if TYPE_CHECKING:
    from farro_cli.certificate_authority import CertificateAuthority

_is_host_name = re.compile(r"(?!-)[a-z0-9-]{1,63}(\.(?!-)[a-z0-9-]{1,63})*").fullmatch
_MAX_HOST_NAME_LENGTH = 253
_RESERVED_DIRECTORY_NAMES = ("authority", "client")


def certs(
    hosts: Annotated[list[str], typer.Argument(metavar="HOST...", help="Names or IP addresses.")],
    out: Annotated[Path, typer.Option(metavar="DIRECTORY")] = Path("farro-certs"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="The silos' port.")] = 7420,
    as_json: AsJson = False,
) -> None:
    """Create the secret and the certificates that silos on several hosts need.

    Run it again on the same directory to add hosts or to renew their certificates.
    """
    hosts = [_normalize_host(host) for host in hosts]
    try:
        authority, secret = _load_or_create_authority(out / "authority")
        shared_variables = {"FARRO_TLS_CA": "ca.pem", "FARRO_TOKEN": derive_client_token(secret)}
        for host in hosts:
            certificate, key = authority.issue_certificate(host)
            address = join_address(host, port)
            wildcard_address = join_address("::" if ":" in host else "0.0.0.0", port)
            variables = {
                "FARRO_LISTEN": address if is_loopback(host) else wildcard_address,
                "FARRO_ADVERTISE": address,
                "FARRO_SECRET": secret,
                "FARRO_TLS_CERT": "cert.pem",
                "FARRO_TLS_KEY": "key.pem",
                "FARRO_SILO": address,
            }
            files = {"cert.pem": certificate, "key.pem": key, "ca.pem": authority.certificate_pem}
            _write_private_files(
                out / host, {**files, "silo.env": _format_env_file(variables | shared_variables)}
            )
        seeds = ",".join(join_address(host, port) for host in hosts)
        if not (out / "client").exists():
            client_env = _format_env_file({"FARRO_SILO": seeds, **shared_variables})
            _write_private_files(
                out / "client", {"ca.pem": authority.certificate_pem, "client.env": client_env}
            )
    except OSError as error:
        raise ConfigurationError(f"can't use {error.filename or out}: {error.strerror}") from None
    if as_json:
        reserved_directories = {name: str(out / name) for name in _RESERVED_DIRECTORY_NAMES}
        return print_json(
            {"hosts": {host: str(out / host) for host in hosts}, **reserved_directories}
        )
    directory = escape_text(str(out))
    print(f"Copy {directory}/HOST to each host, and start its silo with --env-file HOST/silo.env.")
    print(f"Give {directory}/client to clients. Keep {directory}/authority to yourself.")


def _normalize_host(host: str) -> str:
    try:
        address = str(ipaddress.ip_address(host))
        if not is_wildcard(address) and "%" not in address:
            return address
    except ValueError:
        name = host.lower()
        is_mistyped_ip = name.rpartition(".")[2].isdigit()
        if name in _RESERVED_DIRECTORY_NAMES:
            raise ConfigurationError(
                f"the host name {name!r} is reserved for another directory; use a longer name"
            ) from None
        if _is_host_name(name) and len(name) <= _MAX_HOST_NAME_LENGTH and not is_mistyped_ip:
            return name
    raise ConfigurationError(f"{host!r} is not a host's name or IP address; leave out any port")


def _load_or_create_authority(directory: Path) -> tuple[CertificateAuthority, str]:
    from farro_cli.certificate_authority import CertificateAuthority

    if not directory.exists():
        authority, secret = CertificateAuthority.create(), secrets.token_urlsafe(32).encode()
        files = {"ca.pem": authority.certificate_pem, "ca-key.pem": authority.key_pem}
        _write_private_files(directory, {**files, "secret": secret})
    try:
        authority = CertificateAuthority(
            certificate_pem=(directory / "ca.pem").read_bytes(),
            key_pem=(directory / "ca-key.pem").read_bytes(),
        )
        stored_secret = (directory / "secret").read_text().strip()
        if not stored_secret:
            raise ValueError("the secret file is empty")
    except ValueError, TypeError:
        raise ConfigurationError(
            f"the CA in {directory} is damaged; restore it, or use another --out"
        ) from None
    return authority, stored_secret


def _format_env_file(variables: dict[str, str]) -> bytes:
    return "".join(f"{name}={value}\n" for name, value in variables.items()).encode()


def _write_private_files(directory: Path, files: dict[str, bytes]) -> None:
    for path in (directory.parent, directory):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        with open(
            directory / name, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            file.write(content)
