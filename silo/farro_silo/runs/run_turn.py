"""The turn that executes an agent's first run, until that run finishes, fails or is suspended."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, ClassVar

from farro.agent_type import create_no_handler_error
from farro.codec import get_codec
from farro.context import Context
from farro.conversation_agent import Respond, Response
from farro.errors import AgentError, FarroError, OutcomeUnknown, RunCancelled
from farro.events import Event
from farro.ids import AgentId
from farro.stored_message import StoredMessage
from farro_client.protocol.frames import decode_error, encode_error
from farro_silo.activations.activation import SKIP_HANDLER, Turn, TurnIO, TurnWrite
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.shared_state import PARTIAL_COMMIT
from farro_silo.activations.step_attempt import StepAttempt
from farro_silo.activations.step_log import Entry, Scope
from farro_silo.activations.step_runner import StepRunner
from farro_silo.activations.suspension import Suspended
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.delivery.delivery_turn import MISSING_HANDLER, DeliveryConfig
from farro_silo.runs import run_log
from farro_silo.runs.context import RunTurnContext
from farro_silo.runs.output import RunOutput
from farro_silo.runs.queue import RunQueue
from farro_silo.runs.queue_loader import QueueLoader
from farro_silo.store.runs import RunRecord, RunRow

log = logging.getLogger("farro.runs")


@dataclass(frozen=True)
class RunTurnConfig:
    """What all of a silo's run turns share."""

    dispatcher: Dispatcher
    writer: TurnWriter
    steps: StepRunner
    queues: QueueLoader
    delivery: DeliveryConfig
    on_finished: Callable[[RunTurn], None]


class RunTurn(Turn, kw_only=True):
    """Is started by a tick, and does nothing if the tick's run is no longer first and due."""

    tick: StoredMessage
    config: RunTurnConfig
    unrecorded_error: FarroError | None = None
    """The rejection of one of its writes, which closed the queue. The next turn records it."""
    queue: RunQueue | None = None
    record: RunRecord | None = None
    output: RunOutput | None = None
    context: RunTurnContext | None = None
    body: bytes = b""
    started_at: float = 0.0

    can_suspend: ClassVar[bool] = True

    # The run.

    @property
    def message_id(self) -> str:
        return self.tick.id

    @property
    def sender(self) -> AgentId | None:
        return AgentId.parse(self.record.sender) if self.record and self.record.sender else None

    @property
    def headers(self) -> dict[str, str] | None:
        return self.record.headers if self.record else None

    @property
    def attempt(self) -> int:
        return self.record.attempt if self.record else 1

    def get_scope(self) -> Scope:
        assert self.record is not None
        return run_log.get_run_scope(self.record)

    def may_have_crashed(self, last_crash_at: float) -> bool:
        return self.tick.sent_at <= last_crash_at

    def get_context(self) -> Context | None:
        return self.context

    def retries_error(self, entry: Entry) -> bool:
        """A resumed run would otherwise get the error that failed it again."""
        assert self.record is not None
        if entry.details is None or entry.details.ended_at > self.record.resumed_at:
            return False
        error = run_log.describe_error(decode_error(entry.body))
        return (error.type, error.text) == self.record.resumed_error

    async def wait_for_signal(self, signal_id: str) -> None:
        assert self.context is not None
        await self.context._wait_for_signal(signal_id)

    async def prepare(self, io: TurnIO) -> bytes | None:
        config, definition = self.config, self.activation.type_context.definition
        self.queue = self.record = self.output = self.context = None
        unrecorded_error, self.unrecorded_error = self.unrecorded_error, None
        await io.flush_writes(self)
        queue = self.queue = await config.queues.get_queue(self)
        record, self.started_at = queue.get_first(), config.delivery.get_time()
        if not (record and record.id == self.tick.id and record.due_at == self.tick.due_at):
            return SKIP_HANDLER
        self.record, self.output, queue.execution = record, RunOutput(queue, record), self
        self.resume_from(record.checkpoint_count, record.is_partial)
        if unrecorded_error is not None:
            raise unrecorded_error
        if record.is_partial:
            raise OutcomeUnknown(f"an earlier attempt did not finish; {PARTIAL_COMMIT}")
        if self.handler is MISSING_HANDLER:
            raise create_no_handler_error(definition.record, record.message)
        self.body = await run_log.read_value(io.store, record.id, "message")
        self.check_running()
        self.context = RunTurnContext(
            self,
            config.dispatcher,
            queue,
            record,
            self.output,
            config.steps,
            config.writer,
            asyncio.get_running_loop(),
        )
        queue.mark_executing(record)  # the run's next write stores this
        self.set_deadline(monotonic() + definition.turn_limit)
        return None

    def decode_message(self) -> Any:
        body, self.body = self.body, b""
        return self.handler.decode_message(self.tick.name, body, False)

    def encode_reply(self, reply: Any) -> bytes:
        return self.handler.reply_codec.encode(reply)

    # The methods of `Execution`.

    def notify(self, awaited_id: str) -> None:
        if self.call_tracker is not None and self.call_tracker.suspender is not None:
            self.call_tracker.suspender.notify(awaited_id)

    def stop(self) -> None:
        self.config.dispatcher.cancel(self, RunCancelled(f"the run {self.tick.id} was cancelled"))

    # The records that its writes store.

    def on_step_succeeded(self, step: StepAttempt, write: TurnWrite) -> None:
        assert self.queue is not None and self.output is not None
        if step.output is not None:
            self.output.store_pending(step)
        self.queue.take_changes(write)
        self.set_deadline(monotonic() + self.activation.type_context.definition.turn_limit)

    def on_step_failed(self, step: StepAttempt) -> None:
        assert self.output is not None
        self.output.discard_pending(step)

    def record_progress(self, write: TurnWrite, is_final: bool) -> None:
        queue, record, output = self.queue, self.record, self.output
        if queue is None or record is None or output is None:
            return
        queue.mark_changed(record)
        if is_final:
            output.store_pending(None)
            self._end_execution(queue, write)
            queue.add_row(run_log.make_row(record, "result", write.reply, self.started_at))
            record.error, event = None, Event("end", record.id, name="completed")
            if record.message == Respond.__name__:
                event.text = get_codec(Response).decode(write.reply).stop_reason
            queue.finish(record, "completed", event)
        else:
            record.checkpoint_count, record.is_partial = self.checkpoint_count, False
            output.on_checkpoint()
            if self.call_tracker is not None:
                self.call_tracker.record_history(write)
            self.set_deadline(monotonic() + self.activation.type_context.definition.turn_limit)
        queue.take_changes(write)

    def record_failure(self, write: TurnWrite, error: FarroError) -> None:
        queue, record = self.queue, self.record
        if queue is None or record is None:
            return
        if queue.is_closed:
            self.unrecorded_error = None if isinstance(error, Suspended | RunCancelled) else error
            return
        if record.is_finished:
            write.error = None  # the run has been cancelled, which is no failure of its agent
            if self.call_tracker is not None:
                self.call_tracker.record_history(write)
            return
        if isinstance(error, Suspended) and not self.is_partial:
            write.error = None
            self._record_suspension(queue, record, write, error)
        else:
            self._record_failed_attempt(queue, record, write, error)
        queue.take_changes(write)

    def record_partial_commit(self) -> RunRow:
        assert self.record is not None
        self.record.is_partial = True
        return self.record.build_row()

    def _record_suspension(
        self, queue: RunQueue, record: RunRecord, write: TurnWrite, suspended: Suspended
    ) -> None:
        assert self.call_tracker is not None
        self.call_tracker.record_all_results(write)
        self._end_execution(queue, write)
        closed_ids = {
            request_id for request_id, pending in record.inputs.items() if pending.is_closed
        }
        # A question that the run no longer asks can't be answered.
        for request_id in record.inputs.keys() - closed_ids - suspended.awaited_ids:
            if suspended.wake_at > self.config.delivery.get_time():
                del record.inputs[request_id]
        is_woken = not suspended.awaited_ids.isdisjoint(closed_ids | record.signals)
        wake_at = 0.0 if is_woken else suspended.wake_at
        queue.suspend(record, None if wake_at == math.inf else wake_at)
        activation = self.activation
        # A deactivation would queue every new turn behind the reentrant turns that are running.
        is_in_use = activation.has_interleaved_writers(excluded=self)
        if record.state == "waiting" and not (
            is_in_use or activation.type_context.definition.pinned
        ):
            activation.request_deactivation()

    def _record_failed_attempt(
        self, queue: RunQueue, record: RunRecord, write: TurnWrite, error: FarroError
    ) -> None:
        if self.is_partial:
            error = AgentError("OutcomeUnknown", f"{error}; {PARTIAL_COMMIT}", is_retryable=False)
        if self.call_tracker is not None:
            self.call_tracker.record_effects(write)
        self._end_execution(queue, write)
        queue.mark_changed(record)
        queue.add_row(run_log.make_row(record, "attempt", encode_error(error), self.started_at))
        record.error, record.is_partial = run_log.describe_error(error), False
        definition = self.activation.type_context.definition
        attempt_count = record.attempt - record.first_attempt + 1
        delay = self.config.delivery.compute_retry_delay(definition, attempt_count, error)
        description = f"the run {record.id} of {record.agent}"
        if delay is None:
            queue.fail(record, record.error)
            log.error("%s failed: %s\n%s", description, error, record.error.traceback)
        else:
            record.attempt += 1
            queue.suspend(record, record.updated_at + delay)
            log.warning("%s failed, and will be tried again in %g s: %s", description, delay, error)

    def _end_execution(self, queue: RunQueue, write: TurnWrite) -> None:
        if self.call_tracker is not None:
            self.call_tracker.record_history(write)
        queue.execution = None
        queue.feed.discard_all_provisional_events()

    # Its outcome, which has no caller to go to.

    def send_reply(self, reply: bytes) -> None:
        self._finish()

    def send_error(self, error: FarroError) -> None:
        self._finish()

    def redirect(self, holder: str | None = None) -> None:
        self._finish()

    def _finish(self) -> None:
        # These refer back to the turn, which would keep its memory until a garbage collection.
        self.context = None
        if self.call_tracker is not None:
            self.call_tracker.suspender = None
        self.config.on_finished(self)
