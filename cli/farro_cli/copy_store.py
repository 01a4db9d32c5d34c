"""`farro copy-store`."""

import asyncio
from typing import Annotated

import typer

from farro.errors import ConfigurationError
from farro_cli.connection import AsJson
from farro_cli.env_file import EnvFile, load_env_file
from farro_cli.output import print_json, print_table
from farro_cli.silo.flags import reject_store_password
from farro_silo.store import copy


def copy_store(
    source: Annotated[str, typer.Argument(help="sqlite:///FILE or postgresql://...")],
    target: Annotated[str, typer.Argument(help="A new, empty store. PGPASSWORD has its password.")],
    as_json: AsJson = False,
    env_file: EnvFile = None,
) -> None:
    """Copy a stopped cluster's data to another store, as from SQLite to PostgreSQL."""
    load_env_file(env_file)
    try:
        for url in (source, target):
            reject_store_password(url)
    except ConfigurationError:
        raise ConfigurationError(
            "a store's URL holds a password, which a process listing would show; "
            "put the password in PGPASSWORD or ~/.pgpass"
        ) from None
    row_counts = asyncio.run(copy.copy_store(source, target))
    if as_json:
        print_json(row_counts)
    else:
        print_table(
            "Copied",
            ("table", "rows"),
            ((name, f"{count:,}") for name, count in row_counts.items()),
        )
