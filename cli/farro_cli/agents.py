"""`farro agents`, `inspect` and `delete`: commands on stored data, which activate no agent."""

from typing import TYPE_CHECKING, Annotated

import typer

from farro.errors import FarroError
from farro.ids import format_agent_address
from farro.management import AgentReport
from farro_cli.connection import AsJson, SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.inbox import print_waiting_messages
from farro_cli.output import (
    escape_text,
    format_json_line,
    format_local_time,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from farro_client import Client

_PAGE_SIZE = 10_000


def agents(
    agent_type: Annotated[str, typer.Argument(metavar="TYPE")],
    after: Annotated[str, typer.Option(metavar="KEY", help="List the keys after this key.")] = "",
    limit: Annotated[int | None, typer.Option(min=1, help="The maximum number to list.")] = None,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """List a type's agents that have a stored state or journal."""

    async def list_keys(client: Client) -> list[str]:
        keys: list[str] = []
        while page_size := min(limit - len(keys), _PAGE_SIZE) if limit else _PAGE_SIZE:
            page = await client.agents(
                agent_type, after=keys[-1] if keys else after, limit=page_size
            )
            keys += page
            if len(page) < page_size:
                break
        return keys

    addresses = [f"{agent_type}/{key}" for key in run_with_client(silo, env_file, list_keys)]
    if as_json:
        print_json(addresses)
    elif addresses:
        print("\n".join(map(escape_text, addresses)))


def inspect(
    agent: Annotated[str, typer.Argument(metavar="TYPE/KEY")],
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Show an agent's owner, state, reminders and waiting messages."""
    report = run_with_client(silo, env_file, lambda client: client.inspect(agent))
    (print_json if as_json else _print_report)(report)


def delete(
    agent_ids: Annotated[list[str], typer.Argument(metavar="TYPE/KEY...")],
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Erase agents' state, journals and reminders. Messages that wait for them stay."""
    addresses = list(map(format_agent_address, agent_ids))

    async def delete_agents(client: Client) -> list[str]:
        return [address for address in addresses if await client.delete(address)]

    deleted = run_with_client(silo, env_file, delete_agents)
    if as_json:
        print_json({"deleted": deleted})
    elif deleted:
        print("\n".join(f"deleted {escape_text(address)}" for address in deleted))
    if missing_addresses := sorted(set(addresses).difference(deleted)):
        raise FarroError(f"nothing was stored for {', '.join(missing_addresses)}")


def _print_report(report: AgentReport) -> None:
    fields = {
        "agent": report.agent,
        "owner": report.owner or "no silo hosts its type",
        "active": "yes" if report.is_active else "no",
        "version": report.version,
        "state": format_json_line(report.state) if report.version else "none is stored",
        "journals": ", ".join(f"{name} ({count:,})" for name, count in report.journals.items())
        or "none",
    }
    for name, value in fields.items():
        print(f"{name:10}{escape_text(str(value))}")
    print()
    print_table(
        "Reminders",
        ("name", "message", "due", "every"),
        (
            (
                reminder.name,
                reminder.message,
                format_local_time(reminder.due),
                f"{reminder.every:g} s" if reminder.every else "",
            )
            for reminder in report.reminders
        ),
    )
    print()
    print_waiting_messages(f"Waiting messages ({report.waiting_count:,})", report.waiting)
