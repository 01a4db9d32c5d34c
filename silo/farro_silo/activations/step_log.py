"""A turn's step log: the results of its steps and nested calls, which a re-run gets again.

Results are buffered, and flushed before the turn's next effect leaves. So a turn that only reads,
or whose one nested call is an effect, writes no log: that call's result is stored by its target.
A step's result is not buffered: it commits at once, as a row of its own.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Final, NamedTuple

import msgspec

from farro.codec import compress
from farro.limits import MIB
from farro.runs import HistoryKind
from farro_client.protocol.idempotency import compute_digest
from farro_silo.activations.replay_order import ReplayOrder
from farro_silo.store.step_logs import LogRow, StepLogs

# The kinds of entry.
REPLY: Final = 0
ERROR: Final = 1
CHUNKS: Final = 2
"""The body is a stream's packed entries: a reply for each chunk, and then any error."""

_MAX_BUFFER_BYTES = 8 * MIB
_ENTRY_OVERHEAD_BYTES = 200
# Lower than for other values, since an uncompressed row of 2 to 4 KiB takes a whole page of SQLite.
_MIN_COMPRESSED_BYTES = 1024


class Scope(NamedTuple):
    """How long the stored results of a turn's nested calls last."""

    name: str | None
    """The message whose completion deletes them; None if only `expires_at` does."""
    expires_at: int

    def make_row(self, log_id: str, body: bytes) -> LogRow:
        return LogRow(log_id, self.name.encode() if self.name else None, self.expires_at, body)


class EntryDetails(msgspec.Struct, array_like=True, gc=False):
    """What a step's replay, or a run's history, needs beside the result."""

    kind: HistoryKind
    name: str
    attempt: int
    started_at: float
    ended_at: float
    order: tuple[int, int] = (0, 0)
    """For a step, the result of `ReplayOrder.record_finish`."""
    retry_at: float = 0.0
    """For a failed attempt at a step, when the next one is due."""


class Entry(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """The result of one step or nested call, or one chunk of a stream."""

    key: str
    """Empty for an entry that no replay looks up."""
    kind: int
    body: bytes
    details: EntryDetails | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[str | None, list[Entry]]).decode


class KeySequence:
    """Derives the keys of one scope's steps and calls, which each attempt derives again."""

    __slots__ = ("_counts", "_replay_order", "seed")

    def __init__(self, seed: str) -> None:
        self.seed = seed
        self._counts: dict[str, int] = {}
        self._replay_order: ReplayOrder | None = None

    def derive_key(self, *content: str | bytes) -> str:
        """Returns a hash of `content`, with the number of times that it has been given."""
        digest = compute_digest(self.seed, *content)
        count = self._counts[digest] = self._counts.get(digest, 0) + 1
        return f"{digest}-{count}"

    def get_replay_order(self) -> ReplayOrder:
        self._replay_order = self._replay_order or ReplayOrder()
        return self._replay_order


class EntryBuffer:
    """A list of entries in bounded memory: a full buffer is moved to overflow rows in the store.

    Only the result of `pack` refers to those rows, so they have no meaning until that is stored.
    """

    __slots__ = ("_entries", "_overflow_id", "_size")

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._size = 0
        self._overflow_id: str | None = None

    def append(self, entry: Entry) -> bool:
        """Returns whether the buffer is full, in which case the caller stores `take_overflow`."""
        self._entries.append(entry)
        self._size += _ENTRY_OVERHEAD_BYTES + len(entry.body)
        return self._size > _MAX_BUFFER_BYTES

    def take_overflow(self, scope: Scope, create_id: Callable[[], str]) -> LogRow:
        self._overflow_id = self._overflow_id or create_id()
        entries, self._entries, self._size = self._entries, [], 0
        return scope.make_row(self._overflow_id, pack_entries(entries))

    def pack(self, *more_entries: Entry) -> bytes:
        return pack_entries([*self._entries, *more_entries], self._overflow_id)

    def list_entries(self) -> list[Entry]:
        """Returns the entries that are still in memory."""
        return list(self._entries)


def pack_entries(entries: list[Entry], overflow_id: str | None = None) -> bytes:
    for entry in entries:
        if entry.kind == REPLY:
            entry.body = compress(entry.body, min_bytes=_MIN_COMPRESSED_BYTES)
    return _encode((overflow_id, entries))


def decode_row(packed: bytes) -> list[Entry]:
    """Returns the row's own entries, without those of its overflow rows."""
    return _decode(packed)[1]


async def read_entries(store: StepLogs, packed: bytes) -> AsyncGenerator[Entry]:
    """Yields the entries of a packed buffer, in the order that they were appended."""
    overflow_id, entries = _decode(packed)
    if overflow_id is not None:
        async for row in store.read_rows(overflow_id):
            for entry in _decode(row)[1]:
                yield entry
    for entry in entries:
        yield entry


class StepLog:
    """The log of one attempt at a turn, from its start or its last checkpoint."""

    __slots__ = (
        "_buffer",
        "_effect_entries",
        "_flushed_count",
        "_id",
        "_is_flushing",
        "_lock",
        "_recorded",
        "_waiter_count",
        "entry_count",
        "is_new",
        "keys",
        "scope",
    )

    def __init__(self, key_seed: str, scope: Scope, is_new: bool) -> None:
        self.keys = KeySequence(key_seed)
        """Its seed identifies the message, its agent and its checkpoint count."""
        self.scope = scope
        self.is_new = is_new
        """Whether no earlier attempt can have reached this log."""
        self.entry_count = self._flushed_count = 0
        self._id = ""
        self._waiter_count = 0
        self._is_flushing = False
        self._lock: asyncio.Lock | None = None
        self._recorded: dict[str, Entry] | None = {} if is_new else None
        self._buffer = EntryBuffer()
        self._effect_entries: list[Entry] = []
        """The effects that succeeded, which are kept even if the turn fails without another."""

    @property
    def id(self) -> str:
        self._id = self._id or compute_digest(self.keys.seed)
        return self._id

    def make_row(self, *entries: Entry) -> LogRow:
        return self.scope.make_row(self.id, pack_entries(list(entries)))

    @asynccontextmanager
    async def acquire_send_lock(self) -> AsyncIterator[None]:
        """Makes the turn's later calls wait for the block, so that they leave in their order."""
        self._lock = self._lock or asyncio.Lock()
        self._waiter_count += 1
        try:
            async with self._lock:
                yield
        finally:
            self._waiter_count -= 1

    def is_ready(self, is_effect: bool, entry_key: str | None) -> bool:
        """Returns whether a call can leave with no lookup, flush or wait."""
        if self._waiter_count or self._recorded is None or entry_key in self._recorded:
            return False
        return not (is_effect and (self._is_flushing or self.entry_count > self._flushed_count))

    async def pop_recorded(self, store: StepLogs, key: str) -> Entry | None:
        """Returns the entry that an earlier attempt stored under `key`."""
        if self._recorded is None:
            recorded: dict[str, Entry] = {}
            if await store.exists(self.id):
                async for row in store.read_rows(self.id):
                    async for entry in read_entries(store, row):
                        # A step's later attempt may have repeated a call that had failed.
                        if entry.key and recorded.setdefault(entry.key, entry).kind == ERROR:
                            recorded[entry.key] = entry
            self._recorded = recorded
        return self._recorded.pop(key, None)

    def has_recorded_entries(self) -> bool:
        return bool(self._recorded)

    def keep_for_retry(self, entry: Entry) -> None:
        """Lets the next attempt at the step that encloses a successful `entry` replay it."""
        if self._recorded is not None and entry.kind == REPLY:
            self._recorded[entry.key] = entry

    def append(self, entry: Entry, is_successful_effect: bool) -> EntryBuffer | None:
        """Returns the buffer if it is full."""
        self.entry_count += 1
        if is_successful_effect:
            self._effect_entries.append(entry)
            return None
        return self._buffer if self._buffer.append(entry) else None

    async def flush(
        self, min_count: int, commit: Callable[[LogRow | None], Awaitable[None]]
    ) -> None:
        """Waits until at least the first `min_count` entries have committed."""
        row = self.take_all_entries() if self._flushed_count < min_count else None
        # If the previous flush was cancelled, its write may not have committed yet.
        if row or self._is_flushing:
            self._is_flushing = True
            await commit(row)
            self._is_flushing = False

    def take_all_entries(self) -> LogRow | None:
        """Returns the row of the entries that have not been flushed."""
        if self._flushed_count == self.entry_count:
            return None
        row = self.scope.make_row(self.id, self._buffer.pack(*self._effect_entries))
        self._buffer, self._effect_entries = EntryBuffer(), []
        self._flushed_count = self.entry_count
        return row

    def take_effect_entries(self) -> LogRow | None:
        """Returns the row that a failed attempt leaves."""
        entries, self._effect_entries = self._effect_entries, []
        return self.make_row(*entries) if entries else None

    def take_history_entries(self) -> LogRow | None:
        """Returns a row of the entries that have not been flushed, which no replay will use."""
        entries = [*self._buffer.list_entries(), *self._effect_entries]
        self._buffer, self._effect_entries = EntryBuffer(), []
        self._flushed_count = self.entry_count
        history = [Entry("", entry.kind, entry.body, entry.details) for entry in entries]
        return self.make_row(*history) if history else None
