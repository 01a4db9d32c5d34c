"""The messages of a conversation, independent of the framework that runs its agents.

A conversation is an agent whose runs carry text, and whose events are numbered across its runs.
"""

from dataclasses import dataclass, field
from typing import Literal

from farro.events import Event as Event
from farro.events import Message as Message
from farro.messages import Ask, Stream


@dataclass
class Started:
    """The reply to `StartRun`, which identifies the queued run."""

    run: str
    after: int
    """Every event of the run has a number greater than this."""


@dataclass
class StartRun(Ask[Started]):
    """Queues a run. With no `task`, resumes a failed run, or else continues the conversation."""

    task: str | list[Message] | None = None
    resumes: str | None = None
    """If this is the id of the failed run, that run is resumed and `task` is ignored."""


@dataclass
class WatchEvents(Stream[Event]):
    """Streams the events whose numbers are greater than `after`.

    The silo may end the stream at any time. `farro.following.follow` then requests a new one.
    """

    after: int = 0


@dataclass
class Question:
    """A request for user input, which a run is waiting on."""

    id: str
    source: str
    text: str


@dataclass
class Status:
    """The state of a conversation and of its run queue."""

    state: Literal["idle", "running", "waiting", "failed"]
    events: int
    runs: list[str] = field(default_factory=list)
    """The ids of the current run and of the runs queued after it."""
    question: Question | None = None
    failure: str | None = None


@dataclass
class GetRunStatus(Ask[Status]):
    """Requests the conversation's `Status`."""


@dataclass
class GetTranscript(Ask[list[Event]]):
    """Requests a page of the messages since the last reset. An empty page marks the end."""

    after: int = 0


@dataclass
class AnswerQuestion(Ask[None]):
    """Answers the pending `Question` with `text`."""

    text: str
    question: str | None = None
    """If set, the answer applies only to the question with this id."""


@dataclass
class CancelRun(Ask[bool]):
    """Cancels `run`, by default the current run. The reply is whether there was such a run."""

    run: str | None = None


@dataclass
class ResetConversation(Ask[None]):
    """Resets the conversation, so that the next run starts with an empty transcript."""


@dataclass
class YourTurn(Ask[Message]):
    """Asks a native agent for its next message. `messages` are those since its previous turn."""

    conversation: str
    messages: list[Message]
