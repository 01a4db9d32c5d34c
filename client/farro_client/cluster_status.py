"""Queries the status of a cluster, for `farro status` and the dashboard."""

import asyncio
from dataclasses import dataclass

from farro.errors import FarroError
from farro.management import GetStats, SiloStats
from farro.subscriptions import Subscription
from farro.system_messages import (
    REGISTRY_TYPE,
    RESERVED_PREFIX,
    SILO_CONTROL_TYPE,
    Backlog,
    TypeRecord,
)
from farro_client.client import Client
from farro_placement import Member, View

_STATS_TIMEOUT_SECONDS = 1.0


@dataclass
class SiloStatus:
    """One silo's membership and statistics. The field names are those of the JSON output."""

    name: str
    address: str
    state: str
    share: float
    """The fraction of ids that the silo owns, for a type that every silo hosts."""
    types: dict[str, float]
    """The fraction of ids that the silo owns, for each type that it hosts."""
    figures: SiloStats | None
    """The silo's statistics, or None if it didn't reply within _STATS_TIMEOUT_SECONDS."""


@dataclass
class ClusterStatus:
    """A cluster's silos, registered types, subscriptions and stored-message counts."""

    silos: list[SiloStatus]
    types: list[TypeRecord]
    subscriptions: list[Subscription]
    backlog: Backlog


async def fetch_cluster_status(client: Client) -> ClusterStatus:
    silos, types, subscriptions, backlog = await asyncio.gather(
        fetch_silo_statuses(client), client.agent_types(), client.subscriptions(), client.backlog()
    )
    return ClusterStatus(silos, types, subscriptions, backlog)


async def fetch_silo_statuses(client: Client) -> list[SiloStatus]:
    view = client.view
    members = sorted(view.members, key=lambda member: member.name)
    all_stats = await asyncio.gather(*(_fetch_stats(client, member) for member in members))
    return [
        SiloStatus(
            name=member.name,
            address=member.address,
            state=_describe_state(member),
            share=_get_ring_share(view, member, REGISTRY_TYPE),
            types={
                agent_type: _get_ring_share(view, member, agent_type)
                for agent_type in member.types
                if not agent_type.startswith(RESERVED_PREFIX)
            },
            figures=stats,
        )
        for member, stats in zip(members, all_stats, strict=True)
    ]


async def _fetch_stats(client: Client, member: Member) -> SiloStats | None:
    try:
        address = f"{SILO_CONTROL_TYPE}/{member.incarnation}"
        return await client.call(address, GetStats(), timeout=_STATS_TIMEOUT_SECONDS)
    except FarroError:
        return None


def _get_ring_share(view: View, member: Member, agent_type: str) -> float:
    if agent_type not in member.types:
        return 0.0
    return round(view.placements[agent_type][0].shares.get(member.incarnation, 0.0), 6)


def _describe_state(member: Member) -> str:
    if member.store_lost:
        return "store lost"
    return "draining" if member.draining else "serving" if member.types else "joining"
