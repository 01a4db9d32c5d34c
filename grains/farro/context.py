"""The contexts that a handler receives."""

from collections.abc import Awaitable
from datetime import timedelta
from typing import Any, Protocol, overload

from farro.ids import AgentId, TopicId


class Context(Protocol):
    """Describes the message that a handler is processing."""

    @property
    def agent(self) -> AgentId:
        """The id of the agent that is running this turn."""
        ...

    @property
    def message_id(self) -> str:
        """The same on every attempt, so it can be the idempotency key for work outside Farro."""
        ...

    @property
    def sender(self) -> AgentId | None:
        """The agent that sent the message, or None if a client sent it."""
        ...

    @property
    def topic(self) -> TopicId | None:
        """The topic that the message was published to, or None if it is not an event."""
        ...

    @property
    def reminder(self) -> str | None:
        """The reminder's name, or None if the message is not a reminder's tick."""
        ...

    @property
    def deadline(self) -> float:
        """When the turn will be cancelled, on the clock of ``time.monotonic``."""
        ...

    @property
    def attempt(self) -> int:
        """Counts from 1, and rises each time that a stored message or a run has failed."""
        ...

    @property
    def resumed(self) -> bool:
        """Whether an earlier attempt at this message made a checkpoint."""
        ...

    @property
    def draining(self) -> bool:
        """Whether a drain or a handoff is waiting for this turn to end."""
        ...

    def wait[R](self, work: Awaitable[R]) -> R:
        """Replaces ``await`` in a plain ``def`` handler, which runs on a thread."""
        ...


class RunContext(Context, Protocol):
    """The context of a run. Its `message_id` is the run's id."""

    @overload
    async def wait_for_input[R = str](
        self, prompt: object, *, response_type: type[R] = ..., timeout: None = None
    ) -> R: ...
    @overload
    async def wait_for_input[R = str](
        self, prompt: object, *, response_type: type[R] = ..., timeout: float | timedelta | None
    ) -> R | None: ...
    @overload
    async def wait_for_input(
        self, prompt: object, *, response_type: Any, timeout: float | timedelta | None = None
    ) -> Any: ...
    async def wait_for_input(
        self, prompt: object, *, response_type: Any = str, timeout: float | timedelta | None = None
    ) -> Any:
        """Asks `prompt`, and returns the answer, or None if there is none within `timeout`.

        An answer belongs to its prompt: a replay that has another prompt asks again.
        """

    async def sleep(self, duration: float | timedelta) -> None:
        """Waits for `duration`, which counts from the first attempt that got here."""

    def emit_token(self, text: str, *, source: str | None = None) -> None:
        """Streams provisional text. `source` defaults to the agent's type.

        The tokens of a step, or else of the run, are stored as one message when it succeeds.
        """

    def emit_event(self, event: object) -> None:
        """Stores a numbered event. Inside a step, it is stored with the step's result."""
