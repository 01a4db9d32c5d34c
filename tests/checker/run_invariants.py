"""Compares what one run of `checker.app.Workflow` did with what its clients observed."""

from dataclasses import dataclass, field
from typing import NamedTuple

VALUE_TYPES = ("run_ledger", "workflow", "run_mirror")
_STEP_NAMES = ("first", "left", "right")


class StoredEvent(NamedTuple):
    """A numbered event. The `label` of a step's message is the step's name, and else the kind."""

    number: int
    label: str
    text: str


class StepStart(NamedTuple):
    """One call of a step's function."""

    name: str
    idempotency_key: str
    started_at: float


@dataclass
class RunObservation:
    """What is known about one run. Times are from the monotonic clock that all processes share."""

    key: str
    id: str = ""
    state: str = "unfinished"
    result: str | None = None
    error: str | None = None
    """The timeout or unexpected error that ended its client's task."""
    followed_events: list[StoredEvent] = field(default_factory=list)
    """What a reader got while the run was in progress."""
    stored_events: list[StoredEvent] = field(default_factory=list)
    """What a reader gets afterwards."""
    event_times: dict[str, float] = field(default_factory=dict)
    """By label, when the first reader got the event."""
    accepted_answers: list[str] = field(default_factory=list)
    rejected_answer_count: int = 0
    cancelled_at: float | None = None
    """When `cancel()` returned True."""
    step_starts: list[StepStart] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)
    """By agent type, the values that the run has appended."""


def find_violations(run):
    """Yields a description of each violation."""
    if run.error:
        violations = [f"it did not finish: {run.error}; its events are {run.followed_events}"]
    else:
        violations = [*_check_events(run), *_check_outcome(run), *_check_steps(run)]
    for violation in violations:
        yield f"the run {run.id} of workflow/{run.key}: {violation}"


def _check_events(run):
    events, texts = run.stored_events, _get_texts(run)
    if run.followed_events != events:
        yield f"its reader got {run.followed_events}, but it stored {events}"
    stored_answers = [event.text for event in events if event.label == "answer"]
    if len(stored_answers) > 1 or run.accepted_answers != stored_answers:
        yield f"the accepted answers are {run.accepted_answers}, but it stored {stored_answers}"
    parallel_steps = ("right", "left") if _is_right_first(events) else ("left", "right")
    expected = [
        ("event", "started"),
        ("first", texts.get("first")),
        ("question", texts.get("first")),
        *(("answer", answer) for answer in stored_answers[:1]),
        ("event", f"got {texts.get('answer')}"),
        *((name, texts.get(name)) for name in parallel_steps),
    ]
    if run.state == "cancelled":
        expected = expected[: len(events) - 1]
    expected.append(("end", run.state))
    if events != [(number, *fields) for number, fields in enumerate(expected, 1)]:
        yield f"it stored the wrong events: {events}"


def _check_outcome(run):
    expected_state = "completed" if run.cancelled_at is None else "cancelled"
    if run.state != expected_state:
        yield f"it is {run.state}, expected {expected_state}"
    texts, is_completed = _get_texts(run), run.state == "completed"
    result = " ".join(str(texts.get(label)) for label in ("first", "answer", "left", "right"))
    if is_completed and run.result != result:
        yield f"its result is {run.result!r}, but its events give {result!r}"
    for agent_type in VALUE_TYPES:
        values, expected = run.values.get(agent_type, []), [result] * is_completed
        if agent_type == "run_ledger":
            # A cancel that precedes the question may or may not precede the nested call.
            expected = [texts.get("first")] if values or "question" in texts else []
        if values != expected:
            yield f"{agent_type} has {values}, expected {expected}"


def _check_steps(run):
    for name in _STEP_NAMES:
        if (
            len(keys := {start.idempotency_key for start in run.step_starts if start.name == name})
            > 1
        ):
            yield f"the step {name} had {len(keys)} idempotency keys"
    for name, _, started_at in run.step_starts:
        if started_at > run.event_times.get(name, started_at):
            yield f"the step {name} started again after its result was stored"
        if run.cancelled_at is not None and started_at > run.cancelled_at:
            delay = started_at - run.cancelled_at
            yield f"the step {name} started {delay:.3f} s after cancel() returned"


def _get_texts(run):
    return {event.label: event.text for event in run.stored_events}


def _is_right_first(events):
    return (
        next((event.label for event in events if event.label in ("left", "right")), "") == "right"
    )
