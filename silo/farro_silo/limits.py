"""Limits on a silo's memory that both calls and stored messages count against."""

from farro.limits import MIB

MAX_IN_FLIGHT_BYTES = 512 * MIB
"""The total estimated size of the turns that a silo has accepted and not yet answered."""

RESERVED_BYTES = 128 * MIB
"""Capacity beyond `MAX_IN_FLIGHT_BYTES`, which is divided equally among a silo's types.

A type that has less than its share in flight may add a turn, whatever the other types have.
"""

TURN_OVERHEAD_BYTES = 4096
"""A turn's estimated size, without its message. So 131,072 turns fill `MAX_IN_FLIGHT_BYTES`."""

MAX_UNREAD_BYTES = 256 * MIB
"""The replies and events that the other end of one connection may leave unread."""


def get_reserved_bytes(type_count: int) -> int:
    """Returns one type's share of `RESERVED_BYTES`, on a silo that hosts `type_count` types."""
    return RESERVED_BYTES // type_count
