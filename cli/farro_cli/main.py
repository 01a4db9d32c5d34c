"""The `farro` command. It reports each error as one line on stderr."""

import gc
import io
import sys
from collections.abc import Callable

import typer

from farro.errors import FarroError
from farro_cli.agents import agents, delete, inspect
from farro_cli.chat import chat
from farro_cli.dead_letters import dead_letters
from farro_cli.inbox import inbox
from farro_cli.message_commands import call, publish, tell
from farro_cli.output import escape_text
from farro_cli.runs import add_default_subcommand, create_runs_app
from farro_cli.status import forget, status

_CLIENT_COMMANDS: dict[str, Callable[..., None]] = {
    "call": call,
    "tell": tell,
    "publish": publish,
    "chat": chat,
    "status": status,
    "agents": agents,
    "inspect": inspect,
    "delete": delete,
    "inbox": inbox,
    "dead-letters": dead_letters,
    "forget": forget,
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.freeze()  # otherwise, collecting the modules at exit takes longer than a call
    arguments = add_default_subcommand(sys.argv[1:] or ["--help"])
    try:
        sys.exit(_create_app(arguments[0])(arguments, prog_name="farro", standalone_mode=False))
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except FarroError as error:
        _exit_with_error(str(error), 1)


def _create_app(command_name: str) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Farro: a virtual-actor server for AI agents.")(lambda: None)
    # These commands import the silo, which would slow the start of a client command.
    if command_name not in (*_CLIENT_COMMANDS, "runs"):
        from farro_cli.bench.command import bench
        from farro_cli.certs import certs
        from farro_cli.copy_store import copy_store
        from farro_cli.demo.command import demo
        from farro_cli.gateway import gateway
        from farro_cli.silo.command import silo

        for server_command in (silo, gateway, demo, bench, certs, copy_store):
            app.command()(server_command)
    for name, command in _CLIENT_COMMANDS.items():
        app.command(name)(command)
    app.add_typer(create_runs_app(), name="runs")
    return app


def _exit_with_error(message: str, exit_code: int) -> None:
    print(f"farro: {escape_text(message)}", file=sys.stderr)
    sys.exit(exit_code)
