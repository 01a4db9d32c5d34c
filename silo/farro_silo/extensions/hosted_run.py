"""A run as a framework's host sees it, which is more than its `RunContext` shows."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from farro.agent import current_turn
from farro.codec import get_codec
from farro.errors import DefinitionError, StepError, TurnEnded
from farro.events import Event
from farro.retry import RetryPolicy
from farro.steps import Step
from farro_silo.activations.context import get_turn_handle
from farro_silo.runs.context import ask_question
from farro_silo.runs.output import create_event
from farro_silo.runs.run_turn import RunTurn

_SINGLE_ATTEMPT = RetryPolicy(max_attempts=1)


class HostedRun:
    """One execution of the run whose handler constructs this object."""

    def __init__(self) -> None:
        self._handle = get_turn_handle()
        turn = self._handle.turn
        if not isinstance(turn, RunTurn):
            raise DefinitionError(f"{turn.handler.function.__qualname__} doesn't handle a Run")
        assert turn.queue and turn.record and turn.output and turn.context
        self._turn, self._queue, self._record = turn, turn.queue, turn.record
        self._output, self.context = turn.output, turn.context

    def bind_turn(self) -> None:
        """Makes `this_agent` act for the run in the calling task, and in those that it creates."""
        current_turn.set(self._handle)

    def call_outside_steps[**P](
        self, function: Callable[P, None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Calls `function` as the handler itself would, so that it may change a journal."""
        context = Context()
        context.run(self.bind_turn)
        context.run(function, *args, **kwargs)

    # Events.

    def stream_event(self, event: Event, *, is_hidden: bool = False) -> None:
        """Streams `event` as a provisional one, and sets its `attempt` and `position`.

        An event that `is_hidden` gets only its `attempt`, so that storing it retracts nothing.
        """
        if is_hidden:
            event.attempt = self._output.attempt_id
        elif not self._turn.is_ended:
            self._output.add_provisional_event(event)

    def retract_tokens(self, source: str) -> None:
        """Makes watchers retract the provisional events of `source` when it streams another."""
        self._output.skip_position(source)

    def stage_event(self, event: Event) -> None:
        """Stores `event` with the next `commit` or checkpoint, or when the run completes.

        Unlike with `emit_event`, an event that a replay stages again is stored again.
        """
        self._output.stage_event(create_event(self._record.id, event))

    async def commit(self) -> None:
        """Commits the turn's changes and staged events. Unlike a checkpoint, keeps the step log."""
        self._turn.check_may_write()
        write = self._turn.build_write()
        self._output.store_staged_events()
        self._queue.take_changes(write)
        await self._handle.operations.writer.commit(write)

    # Steps.

    async def run_step[R](
        self,
        name: str,
        function: Callable[[], Awaitable[R]],
        *,
        result_type: Any = Any,
        identity: str | None = None,
    ) -> R:
        """Runs `function` as a step that doesn't change what the framework's code observes.

        An exception propagates as it is, with no retry. If `function` raised, or its result can't
        be stored, a replay calls it again. `identity` replaces `name` in the step's key. Work
        that a framework leaves running after the handler has returned is not recorded.
        """
        if self._has_returned():
            return await function()
        results: list[R] = []

        async def call_function() -> R:
            results.append(await function())
            return results[0]

        codec = get_codec(result_type)
        step = Step(
            name, call_function, codec, _SINGLE_ATTEMPT, identity=identity, replays_error=False
        )
        try:
            result: R = await self._handle.run_step(step)
            return result
        except StepError as error:
            if results:
                return results[0]
            cause = error.__cause__ or error
        except TurnEnded as error:
            if not self._has_returned():
                raise
            if results:
                return results[0]
            cause = error.__context__ or error
        raise cause

    def _has_returned(self) -> bool:
        return self._turn.is_ended and self._turn.cancel_reason is None

    async def hand_off_if_draining(self) -> None:
        """Suspends the run if its next owner is waiting for it, as the start of any step does."""
        if self.context.draining:
            await self.context.sleep(0)

    # Questions.

    async def ask(
        self,
        prompt: object,
        *,
        source: str,
        response_type: Any = str,
        create_request_id: Callable[[str], str] = str,
    ) -> Any:
        """Does what `wait_for_input` does, for the participant `source`.

        `create_request_id` gets a key that is unique to the question and the same in each replay.
        It isn't called if the answer is already in the step log.
        """
        return await ask_question(self.context, prompt, response_type, source, create_request_id)

    def list_unread_answers(self) -> list[str]:
        """Returns the ids of the questions whose answers no `ask` has returned yet."""
        inputs = self._record.inputs
        return [request_id for request_id, pending in inputs.items() if pending.is_closed]
