"""The entries of a run's step logs that only the run itself and its history read."""

import msgspec

from farro.codec import PLAIN_CODEC, decompress
from farro.errors import AgentError, FarroError, RunNotFound
from farro.limits import MAX_TIMEOUT, MIB
from farro.run_messages import HistoryPage, RunOutcome
from farro.runs import ErrorDetails, HistoryEntry, HistoryKind
from farro_client.protocol.frames import ErrorInfo, decode_error
from farro_silo.activations.step_log import (
    ERROR,
    REPLY,
    Entry,
    EntryDetails,
    Scope,
    decode_row,
    pack_entries,
)
from farro_silo.store import Store
from farro_silo.store.runs import RunRecord
from farro_silo.store.step_logs import LogRow

MAX_HISTORY_VALUE_BYTES = MIB
_MAX_PAGE_BYTES = 4 * MIB
_ENTRY_OVERHEAD_BYTES = 512
_MAX_ERROR_TEXT_LENGTH = 2000


def get_run_scope(record: RunRecord) -> Scope:
    """The run's deletion deletes these rows. Their own expiry is only for those that come later."""
    return Scope(record.scope, int(record.updated_at + MAX_TIMEOUT))


def make_row(record: RunRecord, kind: HistoryKind, body: bytes, started_at: float) -> LogRow:
    """Returns the row of a run's message, of its result, or of a failed attempt's error."""
    details = EntryDetails(kind, record.message, record.attempt, started_at, record.updated_at)
    entry = Entry("", ERROR if kind == "attempt" else REPLY, body, details)
    return get_run_scope(record).make_row(f"{record.id} {kind}", pack_entries([entry]))


def describe_error(error: FarroError) -> ErrorDetails:
    info = ErrorInfo.from_error(error)
    error_type = info.type if isinstance(error, AgentError) else info.kind
    return ErrorDetails(error_type, info.text[:_MAX_ERROR_TEXT_LENGTH], info.traceback)


async def find_run(store: Store, run_id: str, agent: str | None = None) -> RunRecord:
    record = await store.runs.find(run_id)
    if record is None or agent not in (None, record.agent):
        raise RunNotFound(f"there is no run {run_id!r:.100}; its history may have expired")
    return record


async def read_value(store: Store, run_id: str, kind: HistoryKind) -> bytes:
    """Returns the JSON of a run's message or result."""
    row = await store.step_logs.find_only_row(f"{run_id} {kind}")
    if row is None:
        raise RunNotFound(f"the history of the run {run_id} has expired")
    return decompress(decode_row(row)[0].body)


async def read_outcome(store: Store, record: RunRecord) -> RunOutcome:
    if record.state != "completed":
        return RunOutcome(record.state, error=record.error)
    return RunOutcome(record.state, (await read_value(store, record.id, "result")).decode())


async def read_history(store: Store, record: RunRecord, cursor: int) -> HistoryPage:
    """`cursor` combines a row id with an index among that row's entries."""
    (row_id, index), byte_count = divmod(cursor, 2**20), 0
    entries: list[HistoryEntry] = []
    async for next_row_id, row in store.step_logs.read_scope(record.scope, row_id):
        start = index if next_row_id == row_id else 0
        for next_index, entry in enumerate(decode_row(row)[start:], start):
            if byte_count > _MAX_PAGE_BYTES:
                return HistoryPage(entries, next_row_id * 2**20 + next_index)
            if entry.details is not None:
                entries.append(history_entry := _convert_entry(entry, entry.details))
                byte_count += _ENTRY_OVERHEAD_BYTES + len(msgspec.json.encode(history_entry))
    return HistoryPage(entries, None)


def _convert_entry(entry: Entry, details: EntryDetails) -> HistoryEntry:
    converted = HistoryEntry(
        details.kind, details.name, details.attempt, details.started_at, details.ended_at
    )
    if entry.kind == ERROR:
        converted.error = describe_error(decode_error(entry.body))
    elif entry.kind == REPLY and len(body := decompress(entry.body)) <= MAX_HISTORY_VALUE_BYTES:
        converted.value = PLAIN_CODEC.decode(body)
        if details.kind == "input" and converted.value is not None:
            converted.value = PLAIN_CODEC.decode(converted.value.encode())  # the answer's JSON
    else:
        converted.is_truncated = True
    return converted
