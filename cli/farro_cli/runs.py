"""`farro runs`."""

import re
import time
from contextlib import aclosing
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farro import AgentError, FarroError, InvalidMessage, RunHandle, RunStatus
from farro.ids import get_address_type
from farro.runs import BusyPolicy, RunState
from farro_cli.connection import AsJson, SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.event_printer import EventPrinter
from farro_cli.message_commands import (
    Body,
    IdempotencyKey,
    MessageName,
    Target,
    Timeout,
    parse_message,
    read_json_argument,
)
from farro_cli.output import escape_text, print_json
from farro_cli.run_report import print_run, print_runs

if TYPE_CHECKING:
    from farro_client import Client

_PAGE_SIZE = 1000
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}

RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]


def create_runs_app() -> typer.Typer:
    app = typer.Typer(help="Start, list, show, watch and control runs.", rich_markup_mode=None)
    app.command("list")(list_runs)
    app.command("show")(show_run)
    app.command("start")(start_run)
    app.command("watch")(watch_run)
    # With this setting, a negative number is an answer instead of an unknown option.
    app.command("answer", context_settings={"ignore_unknown_options": True})(answer_question)
    app.command("cancel")(cancel_run)
    app.command("resume")(resume_run)
    return app


def add_default_subcommand(arguments: list[str]) -> list[str]:
    """Returns the command line `arguments`, in which `runs` with no subcommand is `runs list`."""
    match arguments:
        case ["runs"]:
            return ["runs", "list"]
        case ["runs", option, *rest] if option.startswith("-") and option != "--help":
            return ["runs", "list", option, *rest]
    return arguments


def list_runs(
    agent_type: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help="Only this agent type's runs.")
    ] = None,
    key_prefix: Annotated[
        str, typer.Option(metavar="PREFIX", help="Only the keys with this prefix; needs --type.")
    ] = "",
    state: Annotated[RunState | None, typer.Option(help="Only the runs in this state.")] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The earliest start: an ISO time, or an age such as 2h."),
    ] = None,
    before: Annotated[str | None, typer.Option(metavar="ID", help="List older runs.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The maximum number to list.")] = 100,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """List runs, newest first."""
    if key_prefix and agent_type is None:
        raise typer.BadParameter("--key-prefix needs --type")
    since_timestamp = None if since is None else _parse_since(since)

    async def fetch_statuses(client: Client) -> list[RunStatus]:
        """Fetches one run more than `limit`, which shows whether there is a next page."""
        statuses: list[RunStatus] = []
        while page_size := min(limit + 1 - len(statuses), _PAGE_SIZE):
            page = await client.list_runs(
                agent_type=agent_type,
                key_prefix=key_prefix,
                state=state,
                since=since_timestamp,
                before=statuses[-1].id if statuses else before,
                limit=page_size,
            )
            statuses += page
            if len(page) < page_size:
                break
        return statuses

    statuses = run_with_client(silo, env_file, fetch_statuses)
    if as_json:
        return print_json(statuses[:limit])
    print_runs(statuses[:limit])
    if len(statuses) > limit:
        print(f"There are more: add --before {statuses[limit - 1].id}")


def show_run(
    run_id: RunId, as_json: AsJson = False, silo: SiloAddress = None, env_file: EnvFile = None
) -> None:
    """Show a run's status, pending questions and history."""

    async def print_report(client: Client) -> None:
        handle = client.get_run(run_id)
        status, history = await handle.get_status(), await handle.get_history()
        if as_json:
            print_json({"status": status, "history": history})
        else:
            print_run(status, history)

    run_with_client(silo, env_file, print_report)


def start_run(
    target: Target,
    name: MessageName,
    body: Body = "{}",
    if_busy: Annotated[
        BusyPolicy, typer.Option(help="What happens if the agent has unfinished runs.")
    ] = "enqueue",
    follow: Annotated[
        bool, typer.Option("--follow", help="Then print the run's events and its result.")
    ] = False,
    timeout: Timeout = None,
    idempotency_key: IdempotencyKey = None,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Start a run, and print its id."""
    message = parse_message(name, body)

    async def start_and_print(client: Client) -> None:
        handle = await client.start_run(
            target, message, if_busy=if_busy, timeout=timeout, idempotency_key=idempotency_key
        )
        _print_outcome(as_json, {"id": handle.id}, handle.id)
        if follow:
            await _follow_run(handle, 0, as_json)

    run_with_client(silo, env_file, start_and_print)


def watch_run(
    run_id: RunId,
    after: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Skip the events up to this number.")
    ] = 0,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Print a run's events until it finishes, and then its result."""
    run_with_client(
        silo, env_file, lambda client: _follow_run(client.get_run(run_id), after, as_json)
    )


def answer_question(
    run_id: RunId,
    answer: Annotated[
        str, typer.Argument(metavar="JSON", help="@FILE reads a file, and - standard input.")
    ],
    request_id: Annotated[
        str | None, typer.Option(help="The question to answer; by default the only one.")
    ] = None,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Answer a run's question with JSON, such as true, 5 or '"text"'."""
    try:
        value = read_json_argument(answer)
    except InvalidMessage as error:
        raise InvalidMessage(f"""{error}; an answer is JSON, such as true or '"text"'""") from None

    async def send_answer(client: Client) -> None:
        await client.get_run(run_id).send_input(value, request_id=request_id, response_type=Any)

    run_with_client(silo, env_file, send_answer)
    _print_outcome(as_json, {"answered": run_id}, f"answered {run_id}")


def cancel_run(
    run_id: RunId, as_json: AsJson = False, silo: SiloAddress = None, env_file: EnvFile = None
) -> None:
    """Cancel a run. No step starts after this command has succeeded."""
    if not run_with_client(silo, env_file, lambda client: client.get_run(run_id).cancel()):
        raise FarroError(f"the run {run_id} has already finished")
    _print_outcome(as_json, {"cancelled": run_id}, f"cancelled {run_id}")


def resume_run(
    run_id: RunId, as_json: AsJson = False, silo: SiloAddress = None, env_file: EnvFile = None
) -> None:
    """Queue a failed run again. Its finished steps are not repeated."""
    run_with_client(silo, env_file, lambda client: client.get_run(run_id).resume())
    _print_outcome(as_json, {"resumed": run_id}, f"resumed {run_id}")


async def _follow_run(handle: RunHandle[Any], after: int, as_json: bool) -> None:
    printer = EventPrinter(get_address_type((await handle.get_status()).agent), as_json)
    async with aclosing(handle.stream_events(after)) as events:
        async for event in events:
            printer.print_event(event)
            if event.kind == "question" and not as_json:
                pending_ids = [request.id for request in (await handle.get_status()).requests]
                if event.data in pending_ids:
                    printer.print_hint(
                        f"farro runs answer {handle.id} JSON --request-id {event.data}"
                    )
    try:
        result = await handle.get_result()
    except AgentError as error:
        raise FarroError(f"the run {handle.id} failed: {error}") from None
    print_json({"result": result} if as_json else result)


def _print_outcome(as_json: bool, fields: dict[str, str], text: str) -> None:
    if as_json:
        print_json(fields)
    else:
        print(escape_text(text), flush=True)


def _parse_since(text: str) -> float:
    """Returns the timestamp of `text`, which is an age or an ISO 8601 time, by default local."""
    if age := re.fullmatch(r"([0-9]{1,9})([smhd])", text):
        return time.time() - int(age[1]) * _SECONDS_BY_UNIT[age[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError:
        raise typer.BadParameter(
            f"--since is {text!r}; expected an ISO 8601 time, or an age such as 30s, 5m, 2h or 7d"
        ) from None
