"""The membership view: an immutable snapshot of the cluster's members."""

from functools import cached_property

import msgspec

from farro.system_messages import SILO_CONTROL_TYPE
from farro_placement.ring import Ring, get_ring

Version = tuple[int, int]
"""The store's epoch, which increases when etcd is rebuilt, and etcd's revision."""


class Member(msgspec.Struct, frozen=True):
    """One incarnation of a silo."""

    incarnation: str
    """Later incarnations sort after earlier ones."""
    name: str
    """The seed of the silo's ring tokens, so that a restarted silo regains its previous share."""
    address: str
    types: dict[str, str | None] = {}
    """The hosted types, each with its group."""
    draining: bool = False
    store_lost: bool = False
    lease: int = 0


class View(msgspec.Struct, frozen=True, dict=True):
    """The cluster's members at one `version`, from which every agent's owner is computed."""

    cluster: str = ""
    """The identity of the cluster's store."""
    version: Version = (0, 0)
    members: tuple[Member, ...] = ()

    @cached_property
    def by_incarnation(self) -> dict[str, Member]:
        return {member.incarnation: member for member in self.members}

    @cached_property
    def placements(self) -> dict[str, tuple[Ring, str | None]]:
        """The ring and the group of each hosted type."""
        hosts: dict[str, list[Member]] = {}
        for member in sorted(self.members, key=lambda member: member.incarnation):
            for agent_type in member.types:
                hosts.setdefault(agent_type, []).append(member)
        return {name: _compute_placement(name, members) for name, members in hosts.items()}

    def get_owner(self, address: str) -> str | None:
        """Returns the incarnation that owns `address`, or None if no silo hosts its type."""
        agent_type, _, key = address.partition("/")
        placement = self.placements.get(agent_type)
        if placement is None:
            return key if agent_type == SILO_CONTROL_TYPE and key in self.by_incarnation else None
        ring, group = placement
        return ring.sole_owner or ring.get_owner(f"{group}/{key}" if group else address)


def _compute_placement(agent_type: str, hosts: list[Member]) -> tuple[Ring, str | None]:
    # A type's last hosts keep it while they drain: their turns may still need to call it.
    serving = [member for member in hosts if not member.draining] or hosts
    latest_incarnations = {member.name: member.incarnation for member in serving}
    return get_ring(tuple(sorted(latest_incarnations.items()))), serving[-1].types[agent_type]
