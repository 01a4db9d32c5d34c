"""The options and the client setup shared by all commands that connect to a cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farro_cli.env_file import load_env_file

if TYPE_CHECKING:
    from farro_client import Client


SiloAddress = Annotated[
    str | None,
    typer.Option(
        "--silo",
        metavar="HOST:PORT",
        help="One silo or more, with commas.  [FARRO_SILO; default: 127.0.0.1:7420]",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def run_with_client[T](
    silo: str | None, env_file: Path | None, operation: Callable[[Client], Awaitable[T]]
) -> T:
    """Loads `env_file`, connects to `silo`, and returns the result of `operation`."""
    from farro_client import Client

    async def connect_and_run() -> T:
        async with Client(silo or ()) as client:
            return await operation(client)

    load_env_file(env_file)
    return asyncio.run(connect_and_run())
