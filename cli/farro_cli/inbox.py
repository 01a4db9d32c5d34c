"""`farro inbox`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from farro.errors import FarroError
from farro.management import WaitingMessage
from farro_cli.connection import AsJson, SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.output import format_json_line, format_local_time, print_json, print_table

_MAX_NUMBER = 2**63 - 1


def inbox(
    agent: Annotated[str, typer.Argument(metavar="TYPE/KEY")],
    remove: Annotated[
        int | None,
        typer.Option(
            metavar="NUMBER", min=1, max=_MAX_NUMBER, help="Turn this message into a dead letter."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=500, help="The maximum number to list.")] = 100,
    after: Annotated[int, typer.Option(min=0, max=_MAX_NUMBER, help="List after this number.")] = 0,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """List the messages that wait for an agent, or remove one."""
    if remove is None:
        messages = run_with_client(
            silo,
            env_file,
            lambda client: client.list_waiting_messages(agent, after=after, limit=limit),
        )
        if as_json:
            print_json(messages)
        else:
            print_waiting_messages("Waiting messages", messages)
    elif not run_with_client(
        silo, env_file, lambda client: client.remove_waiting_message(agent, remove)
    ):
        raise FarroError(f"the inbox of {agent} has no message {remove}")
    elif as_json:
        print_json({"removed": remove})
    else:
        print(f"removed message {remove}, which is now a dead letter")


def print_waiting_messages(title: str, messages: Iterable[WaitingMessage]) -> None:
    print_table(
        title,
        ("number", "message", "sent", "from", "attempts", "data"),
        (
            (
                stored.number,
                stored.message,
                format_local_time(stored.sent_at),
                stored.topic or stored.sender or "a client",
                stored.attempts,
                "(over 4 KiB)" if stored.data is None else format_json_line(stored.data),
            )
            for stored in messages
        ),
    )
