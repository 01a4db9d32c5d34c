"""Converts the hosted conversations of format 1, whose states held their queues, to runs.

Their journals keep their form. Rows of `step_logs` and `messages` are written literally as format 2
defines them, because the code that normally writes them may change with a later format.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from farro.agent import RUN_REMINDER
from farro.codec import compress, decompress
from farro.conversation import Question
from farro.conversation_agent import EVENT_JOURNAL, RESET_JOURNAL, Respond
from farro.limits import MAX_TIMEOUT
from farro.runs import ErrorDetails, InputRequest
from farro.stored_message import StoredMessage
from farro_client.protocol.idempotency import compute_digest
from farro_silo.store.database import Execute
from farro_silo.store.journals import format_journal_key
from farro_silo.store.messages import encode_metadata, get_key_range
from farro_silo.store.runs import PendingInput, RunRecord

_QUEUE_MESSAGE = "CarryOn"
_SNAPSHOT_JOURNAL = "snapshots"
_PROGRESS_KEYS = ("run", "step", "memos")
# Format 1 kept a failed run until another began. The upgrade doesn't know the silo's settings.
_FAILED_RUN_SECONDS = 30 * 24 * 3600
_PAGE_ROWS = 100
_MAX_POSITION = 2**62

_encode_json = msgspec.json.encode


@dataclass
class _OldRun:
    """An unfinished or failed run. `queued` is the number of the event that has its task."""

    id: str
    queued: int


@dataclass
class _OldState:
    """A conversation's state in format 1. The required fields tell it from any other state."""

    queue: list[_OldRun]
    events: int
    since: int
    life: str
    rested_by: str
    question: Question | None = None
    answers: dict[str, str] = field(default_factory=dict)
    failed: _OldRun | None = None
    failure: str | None = None


async def convert_conversations(execute: Execute, now: float) -> None:
    """Runs in the upgrade's transaction, once the tables have their form of format 2."""
    query = """SELECT s.agent, s.body FROM journals j JOIN states s ON s.agent = j.agent
        WHERE j.journal > $1 AND substr(j.journal, length(j.agent) + 1) = $2
        ORDER BY j.journal LIMIT $3"""
    after, agent_types = b"", set()
    while rows := await execute(query, after, format_journal_key("", EVENT_JOURNAL), _PAGE_ROWS):
        for agent, body in rows:
            address = bytes(agent).decode()
            after = format_journal_key(address, EVENT_JOURNAL)
            try:
                state = msgspec.json.decode(decompress(body), type=_OldState)
            except msgspec.DecodeError:
                continue
            agent_types.add(address.partition("/")[0])
            await _Converter(execute, address, state, now).convert()
    for agent_type in agent_types:
        await _delete_queue_messages(execute, agent_type)


async def _delete_queue_messages(execute: Execute, agent_type: str) -> None:
    """Deletes the messages that made conversations execute their runs, as a reminder now does."""
    key_range, prefix = get_key_range(agent_type), b'["%b",' % _QUEUE_MESSAGE.encode()
    condition = f"target >= $1 AND target < $2 AND substr(metadata, 1, {len(prefix)}) = $3"
    await execute(f"DELETE FROM dead_letters WHERE {condition}", *key_range, prefix)
    for target, size in await execute(
        f"DELETE FROM messages WHERE {condition} RETURNING target, size", *key_range, prefix
    ):
        await execute(
            """UPDATE inboxes SET message_count = message_count - 1, byte_count = byte_count - $1
            WHERE target = $2""",
            size,
            target,
        )
    await execute("DELETE FROM inboxes WHERE message_count = 0")


class _Converter:
    """Converts the conversation `address`."""

    def __init__(self, execute: Execute, address: str, state: _OldState, now: float) -> None:
        self._execute = execute
        self._address = address
        self._state = state
        self._now = now

    async def convert(self) -> None:
        state = self._state
        body = _encode_json({"generation": state.life})
        await self._execute(
            "UPDATE states SET body = $1 WHERE agent = $2", body, self._address.encode()
        )
        if state.since:
            await self._append_entry(RESET_JOURNAL, state.since)
        runs = list(state.queue)
        if state.failed and state.failed not in runs:
            runs.append(state.failed)
        progress = await self._read_progress() if runs else {}
        for position, run in enumerate(runs):
            await self._convert_run(
                run, position, progress if progress.get("run") == run.id else {}
            )

    async def _convert_run(self, run: _OldRun, position: int, progress: dict[str, Any]) -> None:
        state, now = self._state, self._now
        record = RunRecord(run.id, self._address, Respond.__name__, "queued", now, now, position)
        record.is_in_conversation = True
        record.after_event, record.last_event = run.queued - 1, state.events
        if await self._execute("SELECT 1 FROM runs WHERE id = $1", run.id):
            await self._rename_run(record, has_progress=bool(progress))
        step_results = progress.get("memos", {})
        for question_id, answer in state.answers.items():
            barrier_id, _, turn_name = question_id.rpartition("?")[0].partition(" ")
            if barrier_id == progress.get("step") and turn_name not in step_results:
                request = self._create_request(Question(question_id, "", ""))
                record.inputs[question_id] = PendingInput(
                    request, True, _encode_json(answer).decode()
                )
        if run not in state.queue:
            error_type, _, text = (state.failure or "").partition(": ")
            record.state, record.error = "failed", ErrorDetails(error_type, text)
            record.expires_at = now + _FAILED_RUN_SECONDS
        elif position == 0 and state.question:
            record.state = "waiting"
            record.inputs[state.question.id] = PendingInput(self._create_request(state.question))
        elif position == 0:
            record.state, record.due_at = "running", now
            await self._insert_tick(record)
        await self._execute("INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6)", *record.build_row())
        await self._insert_task(record)
        seed = f"{record.id} 0 {self._address}"
        for index, (name, result) in enumerate(step_results.items()):
            key = f"{compute_digest(seed, 'step', name)}-1"
            details = ["step", name, 1, now, now, (index, 0)]
            await self._insert_log_entry(record, compute_digest(seed), key, result, details)

    def _create_request(self, question: Question) -> InputRequest:
        schema = {"type": "string"}
        return InputRequest(question.id, question.source, "str", question.text, schema, self._now)

    async def _rename_run(self, record: RunRecord, has_progress: bool) -> None:
        """Runs that one published event started had the same id, which is now a primary key."""
        old_id, record.id = record.id, compute_digest("run", self._address, record.id)
        for position, event in await self._read_entries(EVENT_JOURNAL, record.after_event):
            if event["run"] == old_id:
                await self._execute(
                    "UPDATE journal_entries SET body = $1 WHERE journal = $2 AND position = $3",
                    compress(_encode_json(event | {"run": record.id})),
                    format_journal_key(self._address, EVENT_JOURNAL),
                    position,
                )
        if has_progress:
            text = _encode_json([["set", ["run"], record.id]]).decode()
            await self._append_entry(_SNAPSHOT_JOURNAL, {"text": text, "is_last": True})

    async def _insert_task(self, record: RunRecord) -> None:
        [(_, event)] = await self._read_entries(EVENT_JOURNAL, record.after_event, 1)
        task = event["data"] and [
            {"source": str(data.get("source", "")), "text": "", "data": data}
            for data in event["data"]
        ]
        details = ["message", record.message, 1, self._now, self._now]
        await self._insert_log_entry(record, f"{record.id} message", "", {"task": task}, details)

    async def _insert_log_entry(
        self, record: RunRecord, log_id: str, key: str, value: Any, details: list[Any]
    ) -> None:
        await self._execute(
            "INSERT INTO step_logs (log_id, scope, expires_at, body) VALUES ($1, $2, $3, $4)",
            log_id,
            record.scope.encode(),
            int(self._now + MAX_TIMEOUT),
            msgspec.msgpack.encode((None, [(key, 0, compress(_encode_json(value)), details)])),
        )

    async def _insert_tick(self, record: RunRecord) -> None:
        await self._execute(
            """INSERT INTO messages (target, id, metadata, sent_at, size, body, reminder, due_at)
            VALUES ($1, $2, $3, $4, 0, $5, $6, $4)""",
            self._address.encode(),
            record.id,
            encode_metadata(StoredMessage(record.id, self._address, record.message, b"")),
            self._now,
            b"{}",
            RUN_REMINDER.encode(),
        )

    async def _read_progress(self) -> dict[str, Any]:
        """Returns the last snapshot's run, barrier id and step results, without its team."""
        progress: dict[str, Any] = {}
        chunk_texts: list[str] = []
        for _, chunk in await self._read_entries(_SNAPSHOT_JOURNAL, 0):
            chunk_texts.append(chunk["text"])
            if chunk["is_last"]:
                for operation, path, *operands in msgspec.json.decode("".join(chunk_texts)):
                    if not path:
                        progress = operands[0]
                    elif path[0] in _PROGRESS_KEYS:
                        _apply_change(progress, operation, path, *operands)
                chunk_texts.clear()
        return progress

    async def _read_entries(
        self, journal: str, after: int, limit: int = _MAX_POSITION
    ) -> list[tuple[int, Any]]:
        rows = await self._execute(
            """SELECT position, body FROM journal_entries WHERE journal = $1 AND position > $2
            ORDER BY position LIMIT $3""",
            format_journal_key(self._address, journal),
            after,
            limit,
        )
        return [(position, msgspec.json.decode(decompress(body))) for position, body in rows]

    async def _append_entry(self, journal: str, entry: Any) -> None:
        key = format_journal_key(self._address, journal)
        [(length,)] = await self._execute(
            """INSERT INTO journals VALUES ($1, $2, 1)
            ON CONFLICT (journal) DO UPDATE SET length = journals.length + 1 RETURNING length""",
            key,
            self._address.encode(),
        )
        await self._execute(
            "INSERT INTO journal_entries VALUES ($1, $2, $3)", key, length, _encode_json(entry)
        )


def _apply_change(document: Any, operation: str, path: list[str], value: Any = None) -> None:
    for key in path[:-1]:
        document = document[key]
    if operation == "set":
        document[path[-1]] = value
    elif operation == "extend":
        document[path[-1]] += value
    else:
        del document[path[-1]]
