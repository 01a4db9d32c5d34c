"""The `RunContext` that a run's handler receives."""

import asyncio
import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from farro.codec import PLAIN_CODEC, get_codec
from farro.durations import convert_to_seconds
from farro.errors import InvalidValue, TurnEnded
from farro.events import Event
from farro.runs import InputRequest
from farro.steps import Step
from farro_silo.activations.context import TurnContext
from farro_silo.activations.step_attempt import StepAttempt, find_current_step
from farro_silo.activations.step_runner import StepRunner
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.runs.inputs import check_input_size, format_prompt, generate_response_schema
from farro_silo.runs.output import RunOutput, create_event
from farro_silo.runs.queue import RunQueue
from farro_silo.store.runs import RunRecord

_MAX_NAME_LENGTH = 200
_ANSWER_CODEC = get_codec(str | None)
_TIME_CODEC = get_codec(float)


class RunTurnContext(TurnContext, frozen=True, eq=False):
    """Implements `farro.RunContext` for one execution of a run."""

    _queue: RunQueue
    _record: RunRecord
    _output: RunOutput
    _steps: StepRunner
    _writer: TurnWriter
    _loop: asyncio.AbstractEventLoop

    async def wait_for_input(
        self, prompt: object, *, response_type: Any = str, timeout: float | timedelta | None = None
    ) -> Any:
        return await self._ask(prompt, response_type, timeout, self.agent.type, str)

    async def sleep(self, duration: float | timedelta) -> None:
        seconds = convert_to_seconds(duration, "the duration of sleep")

        async def compute_wake_time() -> float:
            return self._get_time() + seconds

        step = Step(f"{seconds:g} s", compute_wake_time, _TIME_CODEC, kind="sleep", identity="")
        wake_at = await self._steps.run(self._dispatcher, self._turn, step)
        async with self._steps.replay_cancellation(self._turn, repr(wake_at)):
            while self._get_time() < wake_at:
                await self._wait(wake_at, None)

    def emit_token(self, text: str, *, source: str | None = None) -> None:
        step = self._find_emitting_step()
        source = self.agent.type if source is None else source
        if not (isinstance(text, str) and isinstance(source, str)):
            raise InvalidValue(
                f"a token and its source must be str, not {text!r:.80} and {source!r:.80}"
            )
        self._output.count_text(step, text)
        if text:
            # A token may end in the middle of a surrogate pair, which JSON can't encode.
            text = text.encode(errors="replace").decode()
            self._call_on_loop(partial(self._output.add_token, step, source, text))

    def emit_event(self, event: object) -> None:
        step, stored_event = self._find_emitting_step(), create_event(self._record.id, event)

        def add_event() -> None:
            self._output.add_event(step, stored_event)
            if step is None:
                self._submit_changes()

        self._call_on_loop(add_event)

    async def _ask(
        self,
        prompt: object,
        response_type: Any,
        timeout: float | timedelta | None,
        source: str,
        create_request_id: Callable[[str], str],
    ) -> Any:
        """A replay matches the question by its source and its prompt."""
        codec, prompt_body = get_codec(response_type), get_codec(type(prompt)).encode(prompt)
        check_input_size(prompt_body, "the prompt")
        seconds = None if timeout is None else convert_to_seconds(timeout, "timeout=")
        while True:
            now = self._get_time()
            request = InputRequest(
                "",
                source,
                type(prompt).__name__,
                PLAIN_CODEC.decode(prompt_body),
                generate_response_schema(codec),
                now,
                None if seconds is None else now + seconds,
            )
            step = Step(
                format_prompt(request)[:_MAX_NAME_LENGTH],
                partial(self._wait_for_answer, request, create_request_id),
                _ANSWER_CODEC,
                kind="input",
                identity=b"%b %b %b" % (source.encode(), request.name.encode(), prompt_body),
            )
            answer = await self._steps.run(self._dispatcher, self._turn, step)
            try:
                return None if answer is None else codec.decode(answer.encode())
            except InvalidValue:
                continue  # the answer matched the schema and its class rejected it, so ask again

    async def _wait_for_answer(
        self, request: InputRequest, create_request_id: Callable[[str], str]
    ) -> str | None:
        step = find_current_step(self._turn)
        assert step is not None
        request.id = create_request_id(step.key)
        async with self._steps.replay_cancellation(self._turn, request.id):
            return await self._wait_for_request(request, step)

    async def _wait_for_request(self, request: InputRequest, step: StepAttempt) -> str | None:
        record = self._record
        if (pending := record.inputs.get(request.id)) is None:
            text = format_prompt(request)
            event = Event("question", record.id, source=request.source, text=text, data=request.id)
            event.name, event.value = (
                request.name,
                None if text is request.prompt else request.prompt,
            )
            pending = self._queue.ask(record, request, event)
            self._submit_changes()
        step.started_at, expires_at = (
            pending.request.asked_at,
            pending.request.expires_at or math.inf,
        )
        while not pending.is_closed:
            if self._get_time() < expires_at:
                await self._wait(expires_at, request.id)
            else:
                self._queue.close_input(record, request.id, None)
        # This is stored with the step's result, which has the answer from then on.
        self._turn.check_running()
        del record.inputs[request.id]
        self._queue.mark_changed(record)
        return pending.answer

    async def _wait_for_signal(self, signal_id: str) -> None:
        if signal_id not in self._record.signals:  # one signal wakes every task that waits for it
            await self._wait(math.inf, signal_id)
        self._record.signals.discard(signal_id)

    async def _wait(self, wake_at: float, awaited_id: str | None) -> None:
        turn = self._turn
        turn.check_running()
        suspender = self._steps.get_suspender(self._dispatcher, turn)
        await suspender.wait(
            find_current_step(turn), wake_at, wake_at - self._get_time(), awaited_id
        )
        turn.check_running()

    def _find_emitting_step(self) -> StepAttempt | None:
        """Raises in a task or a thread that has outlived its step's attempt."""
        self._turn.check_running()
        step = find_current_step(self._turn)
        if step is not None and step.is_ended:
            raise TurnEnded("the step that started this task or thread has ended, so it can't emit")
        return step

    def _submit_changes(self) -> None:
        self._queue.take_changes(write := self._turn.build_empty_write())
        if write.records:
            self._writer.submit(write)

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        """Calls `function` now, or from a thread soon, unless the turn has ended by then."""

        def call_if_running() -> None:
            if not self._turn.is_ended:
                function()

        if asyncio._get_running_loop() is self._loop:
            function()
        else:
            self._loop.call_soon_threadsafe(call_if_running)

    def _get_time(self) -> float:
        return self._writer.store.clock.get_time()


async def ask_question(
    context: RunTurnContext,
    prompt: object,
    response_type: Any,
    source: str,
    create_request_id: Callable[[str], str],
) -> Any:
    """Implements `HostedRun.ask`. A method would be visible to every run's handler."""
    return await context._ask(prompt, response_type, None, source, create_request_id)
