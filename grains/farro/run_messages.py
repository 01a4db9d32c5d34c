"""The messages behind `RunHandle`. The wire name of each that goes to an agent starts with "$"."""

from collections.abc import Callable
from dataclasses import dataclass

from farro.events import Event
from farro.messages import Ask, Stream
from farro.runs import BusyPolicy, ErrorDetails, HistoryEntry, RunState, RunStatus

RUNS_TYPE = "farro.runs"
"""The type of the system grains that read runs from the store."""

BUILTIN_PREFIX = "$"


def set_wire_name[C: type](name: str) -> Callable[[C], C]:
    def rename_class(cls: C) -> C:
        cls.__name__ = BUILTIN_PREFIX + name
        return cls

    return rename_class


def get_reader_address(run_id: str) -> str:
    """Returns one of a few grains, so that reads are spread over the silos."""
    return f"{RUNS_TYPE}/{sum(map(ord, run_id[-4:])) % 16}"


# Messages to a run's agent.


@set_wire_name("enqueue_run")
@dataclass
class EnqueueRun(Ask[str]):
    """Queues a run of the message `name`, whose JSON is `body`. The reply is the run's id."""

    name: str
    body: str
    is_raw: bool = False
    if_busy: BusyPolicy = "enqueue"


@set_wire_name("send_input")
@dataclass
class SendInput(Ask[None]):
    """Answers a run's question with the JSON `body`."""

    run_id: str
    body: str
    request_id: str | None = None


@set_wire_name("cancel_run")
@dataclass
class StopRun(Ask[bool]):
    """Cancels a run. The reply is whether the run was unfinished."""

    run_id: str


@set_wire_name("resume_run")
@dataclass
class ResumeRun(Ask[None]):
    """Queues a failed run again."""

    run_id: str


@set_wire_name("watch_run")
@dataclass
class WatchRun(Stream[Event | None]):
    """Streams a run's events after the number `after`, and then None once the run has finished.

    The silo may end the stream earlier.
    """

    run_id: str
    after: int = 0


@dataclass
class RunOutcome:
    """How a run finished."""

    state: RunState
    result_json: str = "null"
    error: ErrorDetails | None = None


@set_wire_name("wait_for_run")
@dataclass
class WaitForRun(Ask[RunOutcome | None]):
    """Waits for a run to finish. The silo may reply earlier, with None."""

    run_id: str


@set_wire_name("subscribe_to_run")
@dataclass
class SubscribeToRun(Ask[RunOutcome | None]):
    """If the run is unfinished, replies with None, and later sends the sender `RunFinished`."""

    run_id: str


@set_wire_name("run_finished")
@dataclass
class RunFinished:
    """Wakes the receiving agent's current run, which may be waiting for the run `run_id`."""

    run_id: str


# Messages to the grains of `RUNS_TYPE`.


@dataclass
class GetRun(Ask[RunStatus]):
    """Requests the status of a run."""

    run_id: str


@dataclass
class HistoryPage:
    """A part of a run's history. `cursor` requests the next part, and is None after the last."""

    entries: list[HistoryEntry]
    cursor: int | None


@dataclass
class GetRunHistory(Ask[HistoryPage]):
    """Requests a page of a run's history."""

    run_id: str
    cursor: int = 0


@dataclass
class ListRuns(Ask[list[RunStatus]]):
    """Requests up to `limit` runs, newest first, that were created before the run `before`."""

    agent_type: str | None = None
    key_prefix: str = ""
    state: RunState | None = None
    since: float | None = None
    before: str | None = None
    limit: int = 100
