"""The handlers of the messages that start, answer, cancel, resume and watch an agent's runs.

Their turns run beside any other turn of the agent, and never activate it. A change to the queue
commits as a checkpoint, so a turn that runs again sees `is_resumed`, and changes nothing.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from farro.agent_type import create_no_handler_error
from farro.codec import PLAIN_CODEC
from farro.errors import CallCycle, InvalidMessage, InvalidValue, Overloaded, RunConflict
from farro.events import Event
from farro.handlers import handler
from farro.messages import Encoded
from farro.run_messages import (
    BUILTIN_PREFIX,
    EnqueueRun,
    ResumeRun,
    RunFinished,
    RunOutcome,
    SendInput,
    StopRun,
    SubscribeToRun,
    WaitForRun,
    WatchRun,
)
from farro.runs import BusyPolicy
from farro_client.protocol.idempotency import compute_digest
from farro_silo.activations.activation import Turn
from farro_silo.activations.context import get_turn_handle
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.runs import inputs, run_log
from farro_silo.runs.queue import RunQueue
from farro_silo.runs.queue_loader import QueueLoader
from farro_silo.runs.watching import EventReader
from farro_silo.store.runs import RunRecord

MAX_QUEUED_RUNS = 1000


def get_turn() -> Turn:
    return get_turn_handle().turn


def is_resumed(turn: Turn) -> bool:
    return turn.initial_checkpoint_count > 0


def derive_run_id(turn: Turn) -> str:
    """Returns the same id each time that the message of `turn` is handled."""
    return compute_digest("run", turn.activation.address, turn.message_id)


class RunControl:
    """Implements the messages of `farro.run_messages` for every agent type."""

    def __init__(self, writer: TurnWriter, queues: QueueLoader, events: EventReader) -> None:
        self._writer = writer
        self._store = writer.store
        self._queues = queues
        self._events = events

    @handler
    async def enqueue_run(self, message: EnqueueRun) -> str:
        turn, body = get_turn(), message.body.encode()
        return await self._start(turn, message.name, body, message.is_raw, message.if_busy)

    @handler
    async def start_from_inbox(self, message: Encoded) -> None:
        """Is the handler of a `Run` message that was told, published or set as a reminder."""
        if (turn := get_turn()).is_call:
            raise InvalidMessage(
                f"{message.name} is a Run, so send it with start_run(), `farro runs start` "
                "or POST /v1/runs"
            )
        await self._start(turn, message.name, message.body, False, "enqueue")

    @handler
    async def send_input(self, message: SendInput) -> None:
        if not is_resumed(turn := get_turn()):
            try:
                value = PLAIN_CODEC.decode(message.body.encode())
            except InvalidValue as error:
                raise InvalidMessage.from_invalid_value(error) from None
            queue, record = await self.find_run(turn, message.run_id)
            now = self._queues.config.get_time()
            request = inputs.select_request(record, message.request_id, now)
            inputs.accept_answer(queue, record, request, value, inputs.format_text(value))
            self.commit(turn, queue)

    @handler
    async def cancel_run(self, message: StopRun) -> bool:
        if not is_resumed(turn := get_turn()):
            queue, record = await self.find_run(turn, message.run_id)
            if record.is_finished:
                return False
            queue.cancel(record)
            self.commit(turn, queue)
        return True

    @handler
    async def resume_run(self, message: ResumeRun) -> None:
        if not is_resumed(turn := get_turn()):
            queue, record = await self.find_run(turn, message.run_id)
            if not self.can_resume(record):
                state = "expired" if record.state == "failed" else record.state
                raise RunConflict(f"the run {record.id} is {state}; only a failed run can resume")
            queue.resume(record)
            self.commit(turn, queue)

    @handler
    async def subscribe_to_run(self, message: SubscribeToRun) -> RunOutcome | None:
        turn = get_turn()
        queue, record = await self._find_awaited_run(turn, message.run_id)
        if record.is_finished:
            return await run_log.read_outcome(self._store, record)
        if turn.sender is not None:
            record.subscribers.add(str(turn.sender))
            queue.mark_changed(record)
            self.commit(turn, queue)
        return None

    @handler
    async def on_run_finished(self, message: RunFinished) -> None:
        queue = await self._queues.get_queue(turn := get_turn())
        if record := queue.get_first():
            queue.signal(record, message.run_id)
            self.commit(turn, queue)

    @handler(readonly=True)
    async def wait_for_run(self, message: WaitForRun) -> RunOutcome | None:
        queue, record = await self._find_awaited_run(turn := get_turn(), message.run_id)
        if not record.is_finished:
            async with aclosing(self._events.watch(turn, queue, "", 0, 0)) as events:
                async for event in events:
                    if event.run == record.id and event.kind in ("end", "failure"):
                        break
                else:
                    return None
        # A run that has failed may have been resumed since.
        return await run_log.read_outcome(self._store, record) if record.is_finished else None

    @handler(readonly=True)
    async def watch_run(self, message: WatchRun) -> AsyncIterator[Event | None]:
        queue, record = await self.find_run(turn := get_turn(), message.run_id)
        if not 0 <= message.after <= max(record.last_event, queue.last_event):
            raise InvalidMessage(
                f"after= must be 0 to {record.last_event}, the last event of the run {record.id}, "
                f"not {message.after}"
            )
        owner, after = record.journal_owner, max(message.after, record.after_event)
        if is_finished := record.is_finished:
            events = self._events.read_stored(owner, after, record.last_event)
        else:
            events = self._events.watch(turn, queue, owner, after, record.last_event)
        async for event in events:
            if event.run != record.id:
                continue
            if event.name == "completed" and event.kind == "end":
                result = await run_log.read_value(self._store, record.id, "result")
                if len(result) <= run_log.MAX_HISTORY_VALUE_BYTES:
                    event = replace(event, value=PLAIN_CODEC.decode(result))
            yield event
            if record.is_finished and event.number == record.last_event:
                is_finished = True
                break
        if is_finished:
            yield None

    # The steps that conversations share.

    async def find_run(self, turn: Turn, run_id: str) -> tuple[RunQueue, RunRecord]:
        """Returns the open queue, and an unfinished run in it or a committed, finished one."""
        while True:
            queue = await self._queues.get_queue(turn)
            if record := queue.records.get(run_id):
                return queue, record
            resume_count = queue.resume_count
            await self._writer.flush_writes(turn)
            record = await run_log.find_run(self._store, run_id, queue.address)
            is_current = not queue.is_closed and queue.resume_count == resume_count
            if is_current and run_id not in queue.records:
                turn.check_running()
                return queue, record

    async def find_duplicate(self, turn: Turn) -> RunRecord | None:
        """Returns the run that this message, or one with its idempotency key, has started."""
        if not (is_resumed(turn) or turn.may_have_run()):
            return None
        await self._writer.flush_writes(turn)
        return await self._store.runs.find(derive_run_id(turn))

    def add_run(self, turn: Turn, queue: RunQueue, name: str, body: bytes) -> RunRecord:
        if len(queue.records) >= MAX_QUEUED_RUNS:
            raise Overloaded(
                f"{queue.address} has {len(queue.records):,} queued runs; "
                f"the limit is {MAX_QUEUED_RUNS:,}"
            )
        now, sender = self._queues.config.get_time(), str(turn.sender) if turn.sender else None
        record = RunRecord(derive_run_id(turn), queue.address, name, "queued", now, now)
        record.sender, record.headers = sender, turn.headers
        if turn.activation.type_context.definition.is_conversation:
            record.is_in_conversation = True
            record.after_event = record.last_event = queue.last_event
        queue.add_row(run_log.make_row(record, "message", body, now))
        queue.enqueue(record)
        return record

    def can_resume(self, record: RunRecord) -> bool:
        return (
            record.state == "failed" and (record.expires_at or 0) > self._queues.config.get_time()
        )

    def commit(self, turn: Turn, queue: RunQueue) -> None:
        """The turn's reply waits for this write, as for any earlier write of its agent."""
        queue.take_changes(write := turn.build_checkpoint())
        self._writer.submit(write)

    async def _start(
        self, turn: Turn, name: str, body: bytes, is_raw: bool, if_busy: BusyPolicy
    ) -> str:
        definition = turn.activation.type_context.definition
        run_handler = None if name.startswith(BUILTIN_PREFIX) else definition.handlers.get(name)
        if run_handler is None:
            raise create_no_handler_error(definition.record, name)
        if not run_handler.is_run:
            raise InvalidMessage(f"{name} is not a Run, so send it with call() or tell()")
        message = run_handler.decode_message(name, body, is_raw)
        if duplicate := await self.find_duplicate(turn):
            return duplicate.id
        body = run_handler.message_codec.encode(message) if is_raw else body
        queue = await self._queues.get_queue(turn)
        if if_busy == "reject" and (unfinished := queue.list_visible()):
            raise RunConflict(f"{queue.address} has the unfinished run {unfinished[0].id}")
        for record in reversed(queue.list_visible()) if if_busy == "interrupt" else ():
            queue.cancel(record)
        record = self.add_run(turn, queue, name, body)
        self.commit(turn, queue)
        return record.id

    async def _find_awaited_run(self, turn: Turn, run_id: str) -> tuple[RunQueue, RunRecord]:
        queue, record = await self.find_run(turn, run_id)
        is_blocked = queue.execution is not None or not turn.activation.type_context.is_reentrant
        if not record.is_finished and is_blocked and queue.address in turn.call_chain:
            raise CallCycle(
                f"the run {run_id} can't finish while its agent {queue.address} waits for it"
            )
        return queue, record
