"""Runs a turn's steps: replays a recorded result, or else attempts the step and commits one."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from farro.errors import FarroError, InvalidValue, NonRetryableError, StepError, TooLarge
from farro.steps import Step, current_step
from farro_client.protocol.frames import decode_error, encode_error
from farro_silo.activations.activation import Turn
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.handler_threads import HandlerThreads
from farro_silo.activations.nested_calls import NestedCallSender
from farro_silo.activations.step_attempt import StepAttempt, find_current_step, qualify_key
from farro_silo.activations.step_log import ERROR, REPLY, Entry, EntryDetails, KeySequence, StepLog
from farro_silo.activations.suspension import Suspender
from farro_silo.activations.turn_writer import TurnWriter

MAX_IN_MEMORY_DELAY_SECONDS = 5.0
"""A longer delay between a step's attempts suspends a stored message or a run."""

type StartSpan = Callable[[Step, StepAttempt], AbstractContextManager[object]]


class StepRunner:
    """Implements `run_step` for all of a silo's turns."""

    def __init__(
        self,
        nested_calls: NestedCallSender,
        writer: TurnWriter,
        threads: HandlerThreads,
        start_span: StartSpan | None,
    ) -> None:
        self._nested_calls = nested_calls
        self._writer = writer
        self._threads = threads
        self._start_span = start_span
        self._get_time = writer.store.clock.get_time

    async def run(self, dispatcher: Dispatcher, turn: Turn, step: Step) -> Any:
        turn.check_may_write()
        tracker, log = self._nested_calls.open_step_log(turn)
        parent = find_current_step(turn)
        keys = log.keys if parent is None else parent.keys
        key = keys.derive_key(step.kind, step.name if step.identity is None else step.identity)
        attempt = StepAttempt(key, turn, parent, KeySequence(key))
        order = keys.get_replay_order()
        order.record_start()
        tracker.effect_count += 1
        tracker.active_steps[key] = asyncio.current_task()
        try:
            waiting_tasks = tracker.suspender.list_waiting_tasks() if tracker.suspender else ()
            if any(task and task.cancelling() for task in waiting_tasks):
                await asyncio.sleep(0)  # so that this step flushes the record of the cancellation
            entry = await self._nested_calls.replay_or_begin_effect(turn, log, key)
            if (error_key := _get_error_key(turn, attempt)) != key and (
                entry is None or entry.kind == ERROR
            ):
                # An error under `key` belongs to the first attempt at an enclosing step.
                entry = await self._nested_calls.replay_or_begin_effect(turn, log, error_key)
            if entry:
                assert entry.details is not None
                await order.wait_for_counts(*entry.details.order)
                order.record_finish()
                if parent is not None:
                    log.keep_for_retry(entry)
                return _decode_result(step, entry)
            return await self._execute(dispatcher, turn, step, attempt, log, keys)
        finally:
            tracker.active_steps.pop(key, None)
            if tracker.suspender is not None:
                tracker.suspender.schedule_check()

    @asynccontextmanager
    async def replay_cancellation(self, turn: Turn, wait_id: str) -> AsyncIterator[None]:
        """Keeps a wait that the handler has cancelled, as in a race, from finishing in a replay."""
        log = self._nested_calls.open_step_log(turn)[1]
        key = qualify_key(f"cancelled {wait_id}", find_current_step(turn), turn.get_attempt_id())
        if await log.pop_recorded(self._writer.store.step_logs, key):
            await asyncio.Event().wait()
        try:
            yield
        except asyncio.CancelledError:
            if not turn.is_ended:
                log.append(Entry(key, REPLY, b"null"), False)
            raise

    def get_suspender(self, dispatcher: Dispatcher, turn: Turn) -> Suspender:
        tracker = self._nested_calls.open_step_log(turn)[0]
        if tracker.suspender is None:

            def cancel_turn(reason: FarroError) -> None:
                if not turn.is_ended:
                    dispatcher.cancel(turn, reason)

            tracker.suspender = Suspender(
                cancel_turn,
                tracker.active_steps,
                tracker.pending_calls,
                lambda: tracker.preparing_call_count,
            )
        return tracker.suspender

    async def _execute(
        self,
        dispatcher: Dispatcher,
        turn: Turn,
        step: Step,
        attempt: StepAttempt,
        log: StepLog,
        keys: KeySequence,
    ) -> Any:
        retry_at = 0.0
        while log.has_recorded_entries() and (
            failure := await log.pop_recorded(
                self._writer.store.step_logs, _format_failure_key(turn, attempt)
            )
        ):
            assert failure.details is not None
            attempt, retry_at = attempt.create_next_attempt(), failure.details.retry_at
        while True:
            if retry_at or (turn.handler.is_run and dispatcher.is_waiting_for(turn)):
                await self._wait_for_attempt(dispatcher, turn, attempt, retry_at)
            attempt.started_at = self._get_time()
            try:
                result, body = await self._call_function(turn, step, attempt)
                break
            except Exception as cause:
                turn.check_running()
                turn.on_step_failed(attempt)
                error, delay = _apply_retry_policy(step, attempt.number, cause)
                details = self._describe_attempt(step, attempt)
                if delay is None:
                    details.order = keys.get_replay_order().record_finish()
                    entry_key = _get_error_key(turn, attempt) if step.replays_error else ""
                    entry = Entry(entry_key, ERROR, encode_error(error), details)
                    if buffer := log.append(entry, False):
                        await self._writer.store_overflow(turn, buffer, log.scope)
                    raise error from cause
            details.retry_at = retry_at = details.ended_at + delay
            entry = Entry(_format_failure_key(turn, attempt), ERROR, encode_error(error), details)
            await self._writer.commit_log_row(turn, log.make_row(entry))
            attempt = attempt.create_next_attempt()
        turn.check_running()
        details = self._describe_attempt(step, attempt)
        details.order = keys.get_replay_order().record_finish()
        entry, write = Entry(attempt.key, REPLY, body, details), turn.build_empty_write()
        write.add_record(log.make_row(entry))
        write.effects = attempt.effects
        turn.on_step_succeeded(attempt, write)
        if attempt.parent is not None:
            log.keep_for_retry(entry)
        await self._writer.commit(write)
        return result

    async def _wait_for_attempt(
        self, dispatcher: Dispatcher, turn: Turn, attempt: StepAttempt, retry_at: float
    ) -> None:
        delay = retry_at - self._get_time()
        if delay > MAX_IN_MEMORY_DELAY_SECONDS and turn.can_suspend:
            await self.get_suspender(dispatcher, turn).wait(attempt, retry_at, delay)
        elif delay > 0:
            await asyncio.sleep(delay)
        await self._writer.wait_for_output_gate(turn)
        if turn.handler.is_run and dispatcher.is_waiting_for(turn):
            # The agent's next owner continues the run from this step.
            await self.get_suspender(dispatcher, turn).wait(attempt, self._get_time(), math.inf)

    async def _call_function(
        self, turn: Turn, step: Step, attempt: StepAttempt
    ) -> tuple[Any, bytes]:
        """Returns the result, and its encoding."""
        token = current_step.set(attempt)
        try:
            with self._start_span(step, attempt) if self._start_span else nullcontext():
                if step.timeout is None:
                    result = await self._start_function(turn, step)
                else:
                    result = await self._await_with_timeout(turn, step)
                try:
                    return result, step.codec.encode(result)
                except (InvalidValue, TooLarge) as error:
                    raise NonRetryableError(
                        f"the result of the step {step.name!r} can't be stored: {error}; "
                        "check its function's return annotation, or pass result_type="
                    ) from None
        finally:
            attempt.is_ended = True
            current_step.reset(token)

    async def _await_with_timeout(self, turn: Turn, step: Step) -> Any:
        timeout = asyncio.timeout(step.timeout)
        try:
            async with timeout:
                return await self._start_function(turn, step)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise TimeoutError(
                f"the step {step.name!r} took longer than its timeout of {step.timeout:g} s"
            ) from None

    def _start_function(self, turn: Turn, step: Step) -> Awaitable[Any]:
        awaitable: Awaitable[Any] = (
            step.function() if step.is_async else self._run_on_thread(turn, step)
        )
        return awaitable

    async def _run_on_thread(self, turn: Turn, step: Step) -> Any:
        # A thread can't be interrupted, so a timeout or a cancellation abandons it.
        pool_key = (turn.activation.type_context, len(turn.call_chain), "step")
        task = asyncio.create_task(self._threads.run(pool_key, partial(_call_plain, turn, step)))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        result = task.result()
        return await result if inspect.isawaitable(result) else result

    def _describe_attempt(self, step: Step, attempt: StepAttempt) -> EntryDetails:
        return EntryDetails(
            step.kind, step.name, attempt.number, attempt.started_at, self._get_time()
        )


def _get_error_key(turn: Turn, attempt: StepAttempt) -> str:
    return qualify_key(attempt.key, attempt.parent, turn.get_attempt_id())


def _format_failure_key(turn: Turn, attempt: StepAttempt) -> str:
    """A step's count of attempts outlasts an interruption of its turn, but not a failure."""
    return f"{_get_error_key(turn, attempt)} {turn.get_attempt_id()} {attempt.number}"


def _call_plain(turn: Turn, step: Step) -> Any:
    turn.check_running()  # the turn may have been cancelled while this waited for a thread
    return step.function()


def _apply_retry_policy(
    step: Step, attempt_number: int, cause: Exception
) -> tuple[StepError, float | None]:
    """Returns the attempt's error, and the delay before the next attempt if there is one."""
    error, policy = StepError.from_exception(cause), step.retry
    if not error.is_retryable or (
        error.retry_after is None and not isinstance(cause, policy.retry_on)
    ):
        return error, None
    if attempt_number >= policy.max_attempts:
        error.is_retryable = False  # otherwise each attempt at its message would start again
        return error, None
    if error.retry_after is not None:
        return error, error.retry_after
    return error, policy.compute_delay(attempt_number)


def _decode_result(step: Step, entry: Entry) -> Any:
    if entry.kind == ERROR:
        raise StepError.from_exception(decode_error(entry.body))
    try:
        return step.codec.decode(entry.body)
    except InvalidValue as error:
        raise InvalidValue(
            f"the stored result of the step {step.name!r} doesn't match its type: {error}"
        ) from None
