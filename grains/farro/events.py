"""The events by which a run reports its progress.

A stored event has a positive `number`. An event whose `number` is 0 is provisional: it costs no
commit, and a retraction may invalidate it.
"""

from dataclasses import dataclass
from typing import Any, Literal

from farro.codec import PLAIN_CODEC, get_codec


@dataclass
class Message:
    """One chat message, written by the participant `source`."""

    source: str
    text: str
    data: dict[str, Any] | None = None
    """The framework's own representation of the message, if there is one."""


EventKind = Literal[
    "queued",
    "token",
    "message",
    "event",
    "retraction",
    "question",
    "answer",
    "end",
    "failure",
    "reset",
]


@dataclass
class Event:
    """One event of a run.

    A `retraction` invalidates the provisional events since the last stored event.
    """

    kind: EventKind
    run: str
    number: int = 0
    source: str = ""
    text: str = ""
    """For an `end`, why the run stopped. For a `failure`, the error."""
    data: Any = None
    """For a `question` or an `answer`, the id of the request. For a `failure`, the error's type."""
    attempt: str = ""
    position: int = 0
    """The 1-based index among the provisional events of `source` in `attempt`, or 0 if this event
    was never provisional.
    """
    name: str = ""
    """The class of `value`. For an `end`, "completed" or "cancelled"."""
    value: Any = None
    """As plain JSON: the emitted object, the question's prompt, the answer, or the run's result."""

    def decode_value[T](self, value_type: type[T]) -> T:
        """Returns `value` as an instance of `value_type`."""
        decoded: T = get_codec(value_type).decode(PLAIN_CODEC.encode(self.value))
        return decoded
