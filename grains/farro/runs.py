"""What a caller can learn about a run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from farro.errors import AgentError

RunState = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]
BusyPolicy = Literal["enqueue", "reject", "interrupt"]

FINISHED_STATES: tuple[RunState, ...] = ("completed", "failed", "cancelled")


@dataclass
class ErrorDetails:
    """An exception that a run, a step or a nested call raised."""

    type: str
    text: str
    traceback: str = ""

    def to_error(self) -> AgentError:
        return AgentError(self.type, self.text, self.traceback)


@dataclass
class InputRequest:
    """A question that a run is waiting on."""

    id: str
    source: str
    name: str
    """The class of the prompt."""
    prompt: Any
    """The prompt, as plain JSON."""
    response_schema: dict[str, Any]
    """The JSON Schema that an answer must match."""
    asked_at: float
    expires_at: float | None = None


@dataclass
class RunStatus:
    """The last committed state of a run. Times are seconds since the Unix epoch."""

    id: str
    agent: str
    message: str
    """The class of the message that started the run."""
    state: RunState
    created_at: float
    updated_at: float
    attempt: int
    last_event: int
    """The number of the run's last stored event."""
    requests: list[InputRequest] = field(default_factory=list)
    """The questions that have no answer yet."""
    wake_at: float | None = None
    """When a waiting run continues, unless an answer comes first."""
    error: ErrorDetails | None = None
    """The error of the last attempt that failed, until the run completes."""


HistoryKind = Literal["message", "step", "call", "input", "sleep", "attempt", "result"]


@dataclass
class HistoryEntry:
    """One thing that a run has done. A step has an entry for each of its attempts."""

    kind: HistoryKind
    name: str
    attempt: int
    started_at: float
    ended_at: float
    value: Any = None
    """The result as plain JSON, unless `is_truncated`."""
    is_truncated: bool = False
    error: ErrorDetails | None = None
