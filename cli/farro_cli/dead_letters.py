"""`farro dead-letters`."""

import enum
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from farro import FarroError
from farro.system_messages import DeadLetter
from farro_cli.connection import AsJson, SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.output import escape_text, format_local_time, print_json, print_table

if TYPE_CHECKING:
    from farro_client import Client

_MAX_NUMBER = 2**63 - 1


class Action(enum.StrEnum):
    """The first argument of `farro dead-letters`."""

    LIST = "list"
    SHOW = "show"
    REPLAY = "replay"
    PURGE = "purge"


def dead_letters(
    action: Annotated[Action, typer.Argument(metavar="ACTION")] = Action.LIST,
    numbers: Annotated[
        list[int] | None,
        typer.Argument(metavar="NUMBER...", min=1, max=_MAX_NUMBER, help="As shown by list."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="TYPE[/KEY]", help="Only a type's, or one agent's.")
    ] = None,
    purge_all: Annotated[bool, typer.Option("--all", help="Allow a purge of all.")] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Replay without the nested calls' recorded results.")
    ] = False,
    limit: Annotated[
        int, typer.Option(min=1, max=_MAX_NUMBER, help="The maximum number to list.")
    ] = 100,
    after: Annotated[int, typer.Option(min=0, max=_MAX_NUMBER, help="List after this number.")] = 0,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """List, show, replay or purge undeliverable messages."""
    selected_numbers = numbers or None
    if action is Action.LIST and selected_numbers:
        raise typer.BadParameter("list takes no numbers; use show NUMBER, or --after")
    if action is Action.SHOW and len(selected_numbers or ()) != 1:
        raise typer.BadParameter("show takes one number, as in `farro dead-letters show 7`")
    if action is Action.PURGE and not (selected_numbers or target is not None or purge_all):
        raise typer.BadParameter("purge requires numbers, --target or --all")
    if purge_all and (selected_numbers or target is not None):
        raise typer.BadParameter("--all can't be combined with numbers or --target")
    if fresh and action is not Action.REPLAY:
        raise typer.BadParameter(f"--fresh is an option of replay, not of {action}")

    async def run_action(client: Client) -> None:
        if action is Action.LIST:
            await _list_dead_letters(client, target, after, limit, as_json)
        elif action is Action.SHOW and selected_numbers:
            (print_json if as_json else _print_dead_letter)(
                await _fetch_dead_letter(client, target, selected_numbers[0])
            )
        else:
            await _replay_or_purge(
                client,
                is_replay=action is Action.REPLAY,
                target=target,
                numbers=selected_numbers,
                fresh=fresh,
                as_json=as_json,
            )

    run_with_client(silo, env_file, run_action)


async def _list_dead_letters(
    client: Client, target: str | None, after: int, limit: int, as_json: bool
) -> None:
    records: list[DeadLetter] = []
    while len(records) <= limit and (page := await client.dead_letters(target, after=after)):
        records += page
        after = page[-1].number
    listed_records = records[:limit]
    if as_json:
        return print_json(listed_records)
    print_table(
        "Dead letters",
        ("number", "target", "message", "died", "reason"),
        (
            (
                record.number,
                record.target,
                record.message,
                format_local_time(record.died_at),
                _summarize_reason(record.reason),
            )
            for record in listed_records
        ),
    )
    if len(records) > limit:
        print(f"There are more: add --after {listed_records[-1].number}")


async def _fetch_dead_letter(client: Client, target: str | None, number: int) -> DeadLetter:
    page = await client.dead_letters(target, after=number - 1, limit=1)
    if not page or page[0].number != number:
        raise FarroError(f"there is no dead letter {number}" + f" for {target}" * bool(target))
    return page[0]


async def _replay_or_purge(
    client: Client,
    is_replay: bool,
    target: str | None,
    numbers: list[int] | None,
    fresh: bool,
    as_json: bool,
) -> None:
    clear = (
        partial(client.replay_dead_letters, fresh=fresh) if is_replay else client.purge_dead_letters
    )
    verb = "replayed" if is_replay else "purged"
    count = await clear(target, numbers=numbers)
    if numbers and count < (requested_count := len(set(numbers))):
        raise FarroError(f"{verb} {count} of {requested_count}: no dead letter matches the rest")
    if as_json:
        print_json({verb: count})
    else:
        print(f"{verb} {count:,}")


def _print_dead_letter(record: DeadLetter) -> None:
    values = {
        field.name: getattr(record, field.name) for field in fields(record) if field.name != "data"
    }
    for name, value in {**values, "died_at": format_local_time(record.died_at)}.items():
        if value is not None:
            lines = map(escape_text, str(value).rstrip("\n").split("\n"))
            print(f"{name:12}" + f"\n{'':12}".join(lines))
    print(f"{'data':12}", end="")
    print_json(record.data)


def _summarize_reason(reason: str) -> str:
    line = reason.partition("\n")[0]
    return line if len(line) <= 200 else f"{line[:197]}..."
