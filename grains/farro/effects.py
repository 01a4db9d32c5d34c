"""A turn's write set: everything that commits together with its state."""

from dataclasses import dataclass, field

import msgspec

from farro.errors import TooLarge
from farro.limits import MIB
from farro.stored_message import (
    DeadLetterEntry,
    StoredEvent,
    StoredMessage,
    StreamRange,
    UnconfirmedEntry,
)

MAX_EFFECT_BYTES = 128 * MIB
"""The maximum total size of the messages, reminders and journal entries that one write stores."""
_ROW_OVERHEAD_BYTES = 128


@dataclass(slots=True)
class JournalChanges:
    """The changes that a turn makes to one journal."""

    entries: list[bytes] = field(default_factory=list)
    is_cleared: bool = False


class Effects(msgspec.Struct):
    """The changes that commit in the same transaction as a turn's state."""

    outbox: list[StoredMessage] = []
    reminders: dict[str, StoredMessage | None] = {}
    """Reminders by name. None cancels the reminder."""
    deletes_agent: bool = False
    """Deletes the agent's state, and its earlier reminders and journal entries."""
    journals: dict[str, JournalChanges] = {}
    acknowledged: list[StoredMessage] = []
    updated: list[StoredMessage] = []
    """Messages that remain stored, with new attempt and checkpoint counts."""
    dead_lettered: list[DeadLetterEntry] = []
    removed_dead_letters: list[int] = []
    unconfirmed: list[UnconfirmedEntry] = []
    removed_unconfirmed: list[StreamRange] = []
    delivered_events: list[StoredEvent] = []
    dropped_event_ids: list[int] = []
    """The row ids of retained events that no future subscriber will receive."""
    dropped_dead_letter_count: int = 0
    """How many of `removed_dead_letters` exceeded the limits, rather than being cleared."""
    closed_scopes: list[str] = []
    """The scopes whose step logs and nested calls' results are deleted."""
    registry_entries: dict[str, bytes | None] = {}
    """Registry entries by key. None deletes the entry."""
    reserved_bytes: int = 0
    """Includes the reminders and journal entries that have been replaced or cleared since."""

    def reserve_row(self, body_bytes: int) -> None:
        """Raises `TooLarge` if one more body of `body_bytes` would exceed `MAX_EFFECT_BYTES`."""
        row_bytes = body_bytes + _ROW_OVERHEAD_BYTES
        if self.reserved_bytes + row_bytes > MAX_EFFECT_BYTES:
            self.reserved_bytes = self._count_bytes()
            if (total_bytes := self.reserved_bytes + row_bytes) > MAX_EFFECT_BYTES:
                raise TooLarge(
                    f"this turn would store {total_bytes:,} bytes of messages, reminders and "
                    f"journal entries; the limit for one commit is {MAX_EFFECT_BYTES:,}, so call "
                    "checkpoint() between parts"
                )
        self.reserved_bytes += row_bytes

    def _count_bytes(self) -> int:
        sizes = [message.size for message in (*self.outbox, *self.reminders.values()) if message]
        sizes += (len(entry) for changes in self.journals.values() for entry in changes.entries)
        return sum(sizes) + len(sizes) * _ROW_OVERHEAD_BYTES
