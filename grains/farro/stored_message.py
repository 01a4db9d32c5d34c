"""The record of a stored message, and its dead-letter and event forms."""

from dataclasses import dataclass, field

import msgspec

MAX_STREAM_SEQUENCE = 2**53 - 1


class StoredMessage(msgspec.Struct, gc=False):
    """A stored message: a tell, an event, one subscriber's copy of an event, or a reminder."""

    id: str
    target: str
    """Empty for an event that is not yet addressed to a subscriber."""
    name: str
    body: bytes
    sender: str | None = None
    topic: str | None = None
    sent_at: float = 0.0
    """The time of sending. For a reminder, the time for which its tick was scheduled."""
    size: int = 0
    reminder: str | None = None
    period: float | None = None
    due_at: float | None = None
    """The earliest time at which a reminder's tick or a failed message's next attempt may run."""
    attempt_count: int = 0
    checkpoint_count: int = 0
    row_id: int = 0
    """The id of the message's row in the store; 0 until the row exists."""
    idempotency_key: str | None = None
    """Derived from the sender's idempotency key. A second message with this key is dropped."""
    shares_event_body: bool = False
    """Whether the body is stored once, with the event."""
    headers: dict[str, str] | None = None
    fingerprint: bytes | None = None
    """The hash of `body`, which is stored under `idempotency_key`."""
    is_partial: bool = False
    """Whether an interleaved turn has committed part of an unfinished attempt's changes."""
    generation: int = 0
    """The number of fresh replays, each of which gives the message's nested calls new keys."""
    compression_savings: int = 0
    """The number of bytes by which the message's JSON exceeds `size`."""

    @property
    def uncompressed_size(self) -> int:
        return self.size + self.compression_savings

    @property
    def scope(self) -> str:
        """The key of the step logs and nested call results that last as long as this message."""
        return f"{self.id} {self.target}"


@dataclass(slots=True)
class DeadLetterEntry:
    """A message to be stored as a dead letter, with the reason why its delivery failed."""

    message: StoredMessage
    reason: str


@dataclass(slots=True)
class UnconfirmedEntry:
    """A message that `incarnation` wrote to another process, as a stream's frame `sequence`."""

    message: StoredMessage
    stream_id: str
    sequence: int
    incarnation: str


@dataclass(slots=True)
class StreamRange:
    """The unconfirmed messages of a stream with ``first <= sequence <= last``."""

    stream_id: str
    first: int
    last: int
    reason: str | None = None
    """Why the messages become dead letters, or None if they are only deleted."""


@dataclass(slots=True)
class StoredEvent:
    """A published event, with the agent types that it has been delivered to."""

    message: StoredMessage
    delivered_types: list[str]
    pending_types: list[str] = field(default_factory=list)
    """The subscribers that were catching up when it was published, and have yet to get it."""
    is_dropped: bool = False
    """Whether the event exceeded the limits on retained events."""

    @property
    def is_retained(self) -> bool:
        """Whether the event is kept for a future subscriber."""
        return not (self.delivered_types or self.pending_types or self.is_dropped)
