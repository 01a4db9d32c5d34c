"""The base class of agents, and the operations of a running turn."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, overload

from farro.codec import get_codec
from farro.codec.generics import UNDECLARED
from farro.context import Context
from farro.durations import convert_to_seconds
from farro.effects import Effects
from farro.errors import AgentError, DefinitionError, InvalidMessage, TurnEnded
from farro.ids import AgentId, check_key
from farro.limits import MAX_NAME_LENGTH, MIN_REMINDER_PERIOD
from farro.messages import encode_message
from farro.retry import DEFAULT_POLICY, RetryPolicy
from farro.run_handle import RunSender, poll_for_outcome
from farro.run_messages import RunOutcome, SubscribeToRun
from farro.sender import Transport
from farro.steps import Step, find_result_codec

RUN_REMINDER = "$run"
"""The reminder whose tick executes an agent's current run."""


class RunningTurn(Transport, Protocol):
    """The operations that the silo implements for the agent whose turn is running."""

    def get_effects(self) -> Effects: ...

    def set_reminder(
        self, name: str, message_name: str, body: bytes, after: float, every: float | None
    ) -> None: ...

    async def checkpoint(self) -> None: ...

    def get_journal_length(self, name: str) -> Awaitable[int]: ...

    def read_journal(self, name: str, after: int, limit: int | None) -> Awaitable[list[bytes]]: ...

    async def flush_writes(self) -> None:
        """Waits until the agent's earlier turns have committed."""

    def deactivate(self) -> None: ...

    async def delete(self) -> None: ...

    def get_context(self) -> Context: ...

    def run_step(self, step: Step) -> Awaitable[Any]: ...

    @property
    def is_run(self) -> bool: ...

    async def wait_for_signal(self, name: str) -> None:
        """Suspends a run until its agent receives `RunFinished(name)`."""


current_turn: ContextVar[RunningTurn] = ContextVar("farro.turn")


def get_running_turn() -> RunningTurn:
    try:
        return current_turn.get()
    except LookupError:
        raise TurnEnded(
            "no turn is running: an agent can act only inside a handler or a hook"
        ) from None


class TurnSender(RunSender):
    """A sender that acts as the agent whose turn is running."""

    __slots__ = ()

    @overload
    async def run_step[R](
        self,
        name: str,
        function: Callable[..., Awaitable[R]],
        /,
        *args: Any,
        retry: RetryPolicy | None = None,
        timeout: float | timedelta | None = None,
        result_type: Any = ...,
        **kwargs: Any,
    ) -> R: ...
    @overload
    async def run_step[R](
        self,
        name: str,
        function: Callable[..., R],
        /,
        *args: Any,
        retry: RetryPolicy | None = None,
        timeout: float | timedelta | None = None,
        result_type: Any = ...,
        **kwargs: Any,
    ) -> R: ...
    async def run_step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        retry: RetryPolicy | None = None,
        timeout: float | timedelta | None = None,
        result_type: Any = UNDECLARED,
        **kwargs: Any,
    ) -> Any:
        """Calls `function`, and commits its result, which a replay of the turn gets again.

        A plain function runs on a thread. `timeout` limits each attempt. `result_type` defaults to
        the function's return annotation, or else to plain JSON. A failure raises `StepError`.
        """
        check_key(name, "a step's name", MAX_NAME_LENGTH)
        if not callable(function):
            raise DefinitionError(
                f"the step {name!r} needs a function, not a {type(function).__name__}; "
                "write run_step(name, function, *args)"
            )
        is_declared = result_type is not UNDECLARED
        step = Step(
            name,
            partial(function, *args, **kwargs),
            get_codec(result_type) if is_declared else find_result_codec(name, function),
            retry or DEFAULT_POLICY,
            None if timeout is None else _convert_to_seconds(timeout, "a step's timeout=", 0.0),
            inspect.iscoroutinefunction(function),
        )
        return await self._get_transport().run_step(step)

    async def _wait_for_run(self, agent: str, run_id: str) -> RunOutcome:
        turn = self._get_transport()
        if not turn.is_run:
            return await poll_for_outcome(self, agent, run_id)

        async def wait_suspended() -> RunOutcome:
            while not (outcome := await self.call(agent, SubscribeToRun(run_id), replay=False)):
                await turn.wait_for_signal(run_id)
            return outcome

        outcome: RunOutcome = await turn.run_step(
            Step(f"result of {run_id}", wait_suspended, get_codec(RunOutcome), kind="call")
        )
        return outcome

    def _get_transport(self) -> RunningTurn:
        return get_running_turn()


class _ThisAgent(TurnSender):
    """The class of `this_agent`."""

    @property
    def context(self) -> Context:
        """The context of the running turn. For a run, it is a `RunContext`."""
        return get_running_turn().get_context()


this_agent = _ThisAgent()
"""Acts as the agent whose turn is running, for middleware and tools, which have no `self`."""


class Agent[S](TurnSender):
    """The base class of agents.

    Subclass ``Agent[State]`` for an agent with stored state, or ``Agent`` for one without. The
    app's resources are passed to the constructor's parameters by name.
    """

    id: AgentId
    state: S

    async def on_activate(self) -> None:
        """Runs before an activation's first turn, with the state loaded."""

    async def on_deactivate(self) -> None:
        """Runs as a last turn when the agent is deactivated or moved. A crash skips this hook."""

    async def on_dead_letter(self, message: Any, error: AgentError) -> None:
        """Runs as a turn of its own, after the last attempt at a stored `message` has failed."""

    async def remind(
        self,
        name: str,
        message: object,
        *,
        after: float | timedelta | None = None,
        every: float | timedelta | None = None,
    ) -> None:
        """Schedules `message` for this agent, `after` a delay and then once `every` period.

        Both are seconds or a timedelta. Any existing reminder called `name` is replaced. With
        `every` alone, the first tick comes after one period.
        """
        _check_reminder_name(name)
        period = (
            None
            if every is None
            else _convert_to_seconds(every, "a reminder's every=", MIN_REMINDER_PERIOD)
        )
        delay = period if after is None else _convert_to_seconds(after, "a reminder's after=", 0.0)
        if delay is None:
            raise InvalidMessage(f"the reminder {name!r} needs after=, every= or both")
        message_type, body = encode_message(message)
        self._get_transport().set_reminder(name, message_type.name, body, delay, period)

    async def cancel_reminder(self, name: str) -> None:
        _check_reminder_name(name)
        self._get_transport().get_effects().reminders[name] = None

    async def checkpoint(self) -> None:
        """Commits the turn's changes so far.

        If the turn is interrupted, the handler runs again on this state, with `ctx.resumed` set.
        """
        await self._get_transport().checkpoint()

    async def deactivate(self) -> None:
        """Deactivates the agent after this turn. Its stored state is kept."""
        self._get_transport().deactivate()

    async def delete(self) -> None:
        """Deletes the agent's state, journals and reminders with this turn, and deactivates it.

        Its other unfinished runs are cancelled.
        """
        await self._get_transport().delete()


def _check_reminder_name(name: str) -> None:
    check_key(name, "a reminder's name", MAX_NAME_LENGTH)
    if name == RUN_REMINDER:
        raise InvalidMessage(f"the reminder name {RUN_REMINDER!r} is reserved for runs")


def _convert_to_seconds(duration: float | timedelta, label: str, minimum: float) -> float:
    try:
        return convert_to_seconds(duration, label, minimum)
    except ValueError as error:
        raise InvalidMessage(str(error)) from None
