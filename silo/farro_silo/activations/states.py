"""The states of an activation and of a turn. activation.py has the transitions between them."""

import enum
from typing import Final

from farro.errors import FarroError


class Ownership(enum.Enum):
    """Whether this silo may run an activation's turns."""

    OWNED = enum.auto()
    ACQUIRING = enum.auto()
    """The ring gives the agent to this silo, but another silo may still be running it."""
    RELEASING = enum.auto()
    """The ring gives the agent to another silo, which waits for this one's turns to commit."""
    RELEASED = enum.auto()
    """The handoff is complete, and only readonly turns are left."""


class Lifecycle(enum.IntEnum):
    """How far an activation's deactivation has got. A higher value replaces a lower one."""

    VALID = 0
    DEACTIVATION_REQUESTED = 1
    DELETED = 2
    """Deactivation is requested, and `on_deactivate` must not store the state again."""
    DEACTIVATING = 3
    """`on_deactivate` is running."""


class TurnState(enum.Enum):
    """How far a turn has got."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    ACTIVATING = enum.auto()
    """It is running the agent's `on_activate`."""
    CANCELLED = enum.auto()
    """Its handler may still be running, but can no longer act."""
    COMPLETED = enum.auto()
    """Its outcome is sent, or waits for its last write to commit."""


# A module's constant is read faster than a class's attribute, and each call reads several.
OWNED: Final = Ownership.OWNED
ACQUIRING: Final = Ownership.ACQUIRING
RELEASING: Final = Ownership.RELEASING
RELEASED: Final = Ownership.RELEASED
VALID: Final = Lifecycle.VALID
DEACTIVATION_REQUESTED: Final = Lifecycle.DEACTIVATION_REQUESTED
DELETED: Final = Lifecycle.DELETED
DEACTIVATING: Final = Lifecycle.DEACTIVATING
QUEUED: Final = TurnState.QUEUED
RUNNING: Final = TurnState.RUNNING
ACTIVATING: Final = TurnState.ACTIVATING
CANCELLED: Final = TurnState.CANCELLED
COMPLETED: Final = TurnState.COMPLETED

REEXECUTE: Final = FarroError("the turn has to run again")
"""The cancel reason of a turn that has to run again, as a write that it built on was rejected."""
