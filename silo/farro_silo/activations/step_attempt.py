"""One attempt at a step, which is the scope of all that its function does."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from farro.effects import Effects
from farro.events import Event
from farro.steps import current_step
from farro_silo.activations.step_log import KeySequence


@dataclass(slots=True)
class PendingOutput:
    """The events and tokens that are stored once the code that emitted them has succeeded."""

    events: list[Event] = field(default_factory=list)
    tokens: dict[str, list[Event]] = field(default_factory=dict)
    """The provisional events, by source."""
    text_length: int = 0


@dataclass(slots=True, eq=False)
class StepAttempt:
    """Is the value of `current_step` while a step's function runs."""

    key: str
    turn: object
    parent: StepAttempt | None
    keys: KeySequence
    """The keys of its nested calls and steps. A replay of the step derives none of them."""
    started_at: float = 0.0
    number: int = 1
    output: PendingOutput | None = None
    effects: Effects | None = None
    """The tells and events that its function has sent, which commit with its result."""
    is_ended: bool = False
    """Whether its function has returned or raised, though a task or a thread may outlive that."""

    def create_next_attempt(self) -> StepAttempt:
        keys = KeySequence(self.key)
        return StepAttempt(self.key, self.turn, self.parent, keys, number=self.number + 1)

    def iterate_ancestry(self) -> Iterator[StepAttempt]:
        """Yields this step, and then each step that encloses it."""
        step: StepAttempt | None = self
        while step is not None:
            yield step
            step = step.parent


def qualify_key(key: str, step: StepAttempt | None, turn_attempt_id: str) -> str:
    """Returns the log key of a result that a later attempt at `step` must not replay."""
    numbers = [attempt.number for attempt in step.iterate_ancestry()] if step else []
    return f"{key} {turn_attempt_id} {numbers}" if max(numbers, default=1) > 1 else key


def find_current_step(turn: object) -> StepAttempt | None:
    """Returns the step of `turn` that the calling code is inside."""
    step = current_step.get(None)
    return step if isinstance(step, StepAttempt) and step.turn is turn else None
