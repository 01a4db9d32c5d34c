"""`farro status` and `farro forget`, which show a cluster and unregister an agent type."""

import asyncio
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from farro.errors import FarroError
from farro.management import SiloStats
from farro.system_messages import RESERVED_PREFIX, TypeRecord
from farro_cli.connection import AsJson, SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.output import escape_text, print_json, print_table
from farro_client.cluster_status import ClusterStatus, SiloStatus, fetch_cluster_status

if TYPE_CHECKING:
    from farro_client import Client

_REFRESH_INTERVAL_SECONDS = 1.0
_QUERY_TIMEOUT_SECONDS = 5.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Show the silos, agent types, subscriptions and stored messages."""
    if watch:
        run_with_client(silo, env_file, partial(_watch_status, as_json))
    else:
        (print_json if as_json else _print_status)(
            run_with_client(silo, env_file, fetch_cluster_status)
        )


def forget(
    agent_type: Annotated[str, typer.Argument(metavar="TYPE")],
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Retire an agent type that no silo hosts.

    Its subscriptions end, and the messages that wait for it become dead letters.
    """
    run_with_client(silo, env_file, lambda client: client.forget(agent_type))
    print(f"forgot {escape_text(agent_type)}")


async def _watch_status(as_json: bool, client: Client) -> None:
    previous_silos: dict[str, SiloStatus] = {}
    while True:
        try:
            cluster = await asyncio.wait_for(fetch_cluster_status(client), _QUERY_TIMEOUT_SECONDS)
        except TimeoutError, FarroError:
            print("farro: the cluster doesn't answer; still trying", file=sys.stderr)
        else:
            if as_json:
                print_json(cluster)
            else:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n" * bool(previous_silos), end="")
                _print_status(cluster, previous_silos)
            previous_silos = {silo.name: silo for silo in cluster.silos}
        await asyncio.sleep(_REFRESH_INTERVAL_SECONDS)


def _format_activation_count(silo: SiloStatus) -> str:
    if silo.figures is None:
        return "?"
    return f"{sum(stats.activations for stats in silo.figures.types.values()):,}"


def _format_turn_rate(silo: SiloStatus, previous: SiloStatus | None) -> str:
    """Returns the turns per second between `previous` and `silo`, or "-" if that is unknown."""
    new_stats, old_stats = silo.figures, previous.figures if previous else None
    if not (new_stats and old_stats):
        return "-"
    turn_count = _count_turns(new_stats) - _count_turns(old_stats)
    elapsed_seconds = new_stats.clock - old_stats.clock
    # A restarted silo counts from 0 again.
    is_same_incarnation = elapsed_seconds > 0 and turn_count >= 0
    return f"{turn_count / elapsed_seconds:,.0f}" if is_same_incarnation else "-"


def _count_turns(silo_stats: SiloStats) -> int:
    return sum(stats.turns for stats in silo_stats.types.values())


def _print_status(
    cluster: ClusterStatus, previous_silos: dict[str, SiloStatus] | None = None
) -> None:
    """Prints `cluster`. With `previous_silos`, it adds a column for each silo's turn rate."""
    rate_heading = [] if previous_silos is None else ["turns/s"]
    rows = []
    for silo in cluster.silos:
        row = [silo.name, silo.address, silo.state, f"{silo.share:.1%}"]
        row.append(_format_activation_count(silo))
        if previous_silos is not None:
            row.append(_format_turn_rate(silo, previous_silos.get(silo.name)))
        rows.append([*row, ", ".join(sorted(silo.types))])
    headings = ("name", "address", "state", "ring share", "activations", *rate_heading, "types")
    print_table("Silos", headings, rows)
    waiting = cluster.backlog.waiting
    undeclared = {name: TypeRecord(name, "(not declared)") for name in waiting}
    records = undeclared | {record.name: record for record in cluster.types}
    print()
    print_table(
        "Agent types",
        ("type", "silos", "waiting", "messages", "description"),
        (
            (
                name,
                sum(name in silo.types for silo in cluster.silos),
                f"{waiting.get(name, 0):,}",
                ", ".join(record.messages + ["*"] * record.catch_all),
                record.description.partition("\n")[0],
            )
            for name, record in sorted(records.items())
            if not name.startswith(RESERVED_PREFIX)
        ),
    )
    print()
    print_table(
        "Subscriptions",
        ("topic", "agent type"),
        (
            (subscription.topic_type + "*" * subscription.prefix, subscription.agent_type)
            for subscription in cluster.subscriptions
        ),
    )
    counts_by_heading = {
        "waiting": sum(waiting.values()),
        "held events": cluster.backlog.held_events,
        "dead letters": cluster.backlog.dead_letters,
        "dropped events": cluster.backlog.dropped_events,
        "dropped dead letters": cluster.backlog.dropped_dead_letters,
    }
    print()
    print_table(
        "Backlog", list(counts_by_heading), [[f"{count:,}" for count in counts_by_heading.values()]]
    )
