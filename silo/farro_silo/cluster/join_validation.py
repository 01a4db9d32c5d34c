"""Checks that a joining silo's configuration matches the cluster's, before it owns any agent."""

import asyncio
from collections.abc import Sequence

from farro.errors import ConfigurationError, Unauthorized
from farro_client.addresses import is_loopback, split_address
from farro_client.transport.connection_factory import ConnectFailed, ConnectionFactory
from farro_placement import Member, View
from farro_silo.store import Store
from farro_silo.store.fence import Registration

_PROBE_TIMEOUT_SECONDS = 1.0


async def validate_store_sharing(joining: Registration, store: Store) -> list[str]:
    """Returns the incarnations that have a fence row in `store`.

    Raises `ConfigurationError` if a live silo outside the cluster of `joining` is using the store.
    """
    registrations = await store.fence.list_registrations()
    for other in registrations:
        is_same_cluster = joining.cluster and other.cluster == joining.cluster
        if (
            other != joining
            and not is_same_cluster
            and await store.fence.is_alive(other.incarnation)
        ):
            raise ConfigurationError(
                f"the silo at {other.address} is using the store {store.database.location}; "
                "start both with --etcd to share it, or give this one another --store"
            )
    return [registration.incarnation for registration in registrations]


async def validate_members(
    joining: Registration,
    view: View,
    registered_incarnations: Sequence[str],
    connection_factory: ConnectionFactory,
) -> None:
    """Raises `ConfigurationError` unless `joining` is compatible with every member of `view`.

    `view` must have been read before `registered_incarnations`, so that every member that hosts
    types had already added its fence row.
    """
    other_members = [
        member
        for member in view.members
        if member.types and member.incarnation != joining.incarnation
    ]
    for member in other_members:
        if _is_loopback_address(member.address) != _is_loopback_address(joining.address):
            raise ConfigurationError(
                f"this silo is at {joining.address} and another at {member.address}, and other "
                "hosts can't reach a loopback address; set --listen or --advertise on each"
            )
    probes = (
        _probe_member(member, registered_incarnations, connection_factory)
        for member in other_members
    )
    for error_message in await asyncio.gather(*probes):
        if error_message:
            raise ConfigurationError(error_message)


async def _probe_member(
    member: Member, registered_incarnations: Sequence[str], connection_factory: ConnectionFactory
) -> str | None:
    """Connects to `member`, and returns an error message if its configuration is incompatible."""
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            handshake = await connection_factory.fetch_handshake(member.address)
    except Unauthorized:
        return f"the silo at {member.address} has another secret; give each the same FARRO_SECRET"
    except ConnectFailed as error:
        return f"this silo can't join: {error}" if error.is_incompatible else None
    except TimeoutError:
        return None  # The member may be dead, which failover handles.
    responder = handshake.view.by_incarnation.get(handshake.incarnation)
    is_serving = responder == member and not member.draining
    if is_serving and member.incarnation not in registered_incarnations:
        return (
            f"the silo at {member.address} uses another copy of this store; silos on one host "
            "need the same SQLite file, and silos on several need one PostgreSQL"
        )
    return None


def _is_loopback_address(address: str) -> bool:
    return is_loopback(split_address(address)[0])
