"""The handlers of the messages of `farro.conversation`, for every `ConversationAgent`."""

from collections.abc import AsyncIterator
from contextlib import aclosing

import msgspec

from farro.codec import PLAIN_CODEC, get_codec
from farro.conversation import (
    AnswerQuestion,
    CancelRun,
    GetRunStatus,
    GetTranscript,
    Question,
    ResetConversation,
    Started,
    StartRun,
    Status,
    WatchEvents,
)
from farro.conversation_agent import RESET_JOURNAL, Reset, Respond
from farro.effects import JournalChanges
from farro.events import Event, Message
from farro.handlers import handler
from farro.limits import MIB
from farro_silo.activations.activation import Turn
from farro_silo.runs import inputs
from farro_silo.runs.control import RunControl, get_turn, is_resumed
from farro_silo.runs.output import create_event
from farro_silo.runs.queue import RunQueue
from farro_silo.runs.queue_loader import QueueLoader
from farro_silo.runs.watching import EventReader
from farro_silo.store import Store
from farro_silo.store.journals import format_journal_key
from farro_silo.store.runs import RunRecord

_MAX_TRANSCRIPT_PAGE_LENGTH = MIB
_RESPOND_CODEC = get_codec(Respond)


class ConversationControl:
    """Translates a conversation's messages to transitions of its run queue."""

    def __init__(
        self, store: Store, queues: QueueLoader, runs: RunControl, events: EventReader
    ) -> None:
        self._store = store
        self._queues = queues
        self._runs = runs
        self._events = events

    @handler
    async def start_run(self, message: StartRun) -> Started:
        turn, task = get_turn(), message.task
        if task == []:
            raise ValueError("Task list cannot be empty.")  # This is AgentChat's error text.
        if duplicate := await self._runs.find_duplicate(turn):
            return Started(duplicate.id, duplicate.after_event)
        if is_resumed(turn):
            return await self._find_resumed_run(turn)
        if task is None or message.resumes:
            queue, failed = await self._find_failed_run(turn)
            if failed and (task is None or message.resumes == failed.id):
                queue.resume(failed)
                self._runs.commit(turn, queue)
                return Started(failed.id, queue.last_event)
        messages = [Message("user", task)] if isinstance(task, str) else task
        body = _RESPOND_CODEC.encode(Respond(messages))
        event = create_event("", Event("queued", "", value=msgspec.to_builtins(messages)))
        queue = await self._queues.get_queue(turn)
        record = self._runs.add_run(turn, queue, Respond.__name__, body)
        event.run = record.id
        queue.add_event(record, event)
        self._runs.commit(turn, queue)
        return Started(record.id, record.after_event)

    @handler
    async def answer_question(self, message: AnswerQuestion) -> None:
        if is_resumed(turn := get_turn()):
            return
        queue = await self._queues.get_queue(turn)
        record, now = queue.get_first(), self._queues.config.get_time()
        requests = record.list_requests() if record else []
        if record is None or not requests:
            raise ValueError(f"{queue.address} has no pending question")
        if message.question not in (None, *(request.id for request in requests)):
            raise ValueError(
                f"{queue.address} has no pending question {message.question!r}; "
                f"it is waiting for the answer to {requests[0].id!r}"
            )
        request = inputs.select_request(record, message.question or requests[0].id, now)
        value = inputs.convert_text_answer(request, message.text)
        inputs.accept_answer(queue, record, request, value, message.text)
        self._runs.commit(turn, queue)

    @handler
    async def cancel_run(self, message: CancelRun) -> bool:
        if not is_resumed(turn := get_turn()):
            queue = await self._queues.get_queue(turn)
            matches = (run for run in queue.list_visible() if message.run in (None, run.id))
            if (record := next(matches, None)) is None:
                return False
            queue.cancel(record)
            self._runs.commit(turn, queue)
        return True

    @handler
    async def reset_conversation(self, message: ResetConversation) -> None:
        if is_resumed(turn := get_turn()):
            return
        queue = await self._queues.get_queue(turn)
        if unfinished := queue.list_visible():
            raise RuntimeError(
                f"{queue.address} can't be reset while it has the unfinished run "
                f"{unfinished[0].id}; cancel the run, or wait until it ends"
            )
        self._runs.add_run(turn, queue, Reset.__name__, b"{}")
        queue.add_event(None, Event("reset", run=""))
        number = PLAIN_CODEC.encode(queue.last_event)
        turn.get_effects().journals[RESET_JOURNAL] = JournalChanges([number], is_cleared=True)
        self._runs.commit(turn, queue)

    @handler(readonly=True)
    async def get_status(self, message: GetRunStatus) -> Status:
        turn = get_turn()
        while True:
            queue = await self._queues.get_queue(turn)
            status = _build_status(queue)
            if await self._events.wait_until_committed(turn, queue):
                break
        if not status.runs and (failure := await self._find_failure(queue.address, status.events)):
            status.state, status.failure = "failed", failure.text
        return status

    @handler(readonly=True)
    async def get_transcript(self, message: GetTranscript) -> list[Event]:
        address, journals = get_turn().activation.address, self._store.journals
        resets = await journals.read_entries(format_journal_key(address, RESET_JOURNAL), 0, 1)
        after = max([message.after, 0, *map(PLAIN_CODEC.decode, resets)])
        page: list[Event] = []
        page_length = 0
        async for event in self._events.read_stored(
            address, after, await self._events.get_last_number(address)
        ):
            if event.kind == "message":
                page_length += len(repr(event))
                if page and page_length > _MAX_TRANSCRIPT_PAGE_LENGTH:
                    break
                page.append(event)
        return page

    @handler(readonly=True)
    async def watch_events(self, message: WatchEvents) -> AsyncIterator[Event]:
        queue, after = await self._queues.get_queue(turn := get_turn()), max(message.after, 0)
        if after > queue.last_event:
            raise LookupError(
                f"{queue.address} has no event {after}, as its last is {queue.last_event}; "
                "the conversation may have been deleted"
            )
        events = self._events.watch(turn, queue, queue.address, after, queue.last_event)
        async with aclosing(events):
            async for event in events:
                yield event

    async def _find_failure(self, address: str, last_number: int) -> Event | None:
        """Returns the conversation's last event if that is a failure."""
        async for event in self._events.read_stored(address, max(last_number - 1, 0), last_number):
            if event.kind == "failure":
                return event
        return None

    async def _find_failed_run(self, turn: Turn) -> tuple[RunQueue, RunRecord | None]:
        """Returns the open queue, and the run that can be resumed if the queue is empty."""
        while True:
            queue = await self._queues.get_queue(turn)
            if queue.records:
                return queue, None
            last_number, record = queue.last_event, None
            await self._events.wait_until_committed(turn, queue)
            if failure := await self._find_failure(queue.address, last_number):
                record = await self._store.runs.find(failure.run)
            if not (queue.is_closed or queue.records or queue.last_event != last_number):
                turn.check_running()
                return queue, record if record and self._runs.can_resume(record) else None

    async def _find_resumed_run(self, turn: Turn) -> Started:
        """Returns the reply of a `StartRun` that has resumed a run, and is now handled again."""
        address = turn.activation.address
        for number in range(await self._events.get_last_number(address), 0, -1):
            failure = await self._find_failure(address, number)
            record = failure and await self._store.runs.find(failure.run)
            if record:
                return Started(record.id, number)
        raise LookupError(f"{address} has no run to resume; the conversation may have been deleted")


def _build_status(queue: RunQueue) -> Status:
    records = queue.list_visible()
    if not records:
        return Status("idle", queue.last_event)
    status = Status("running", queue.last_event, [record.id for record in records])
    for request in records[0].list_requests()[:1]:
        status.state = "waiting"
        status.question = Question(request.id, request.source, inputs.format_prompt(request))
    return status
