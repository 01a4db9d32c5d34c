"""Commits, in one transaction, all the writes that arrived during the previous transaction."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from farro.errors import FarroError
from farro.limits import MIB
from farro_silo.commits.batch import Batch
from farro_silo.commits.conflicts import ConflictState
from farro_silo.commits.message_rows import MessageLimits
from farro_silo.commits.write import CommitReport, JournalEntry, Rejection, Write
from farro_silo.store import Conflict, Store
from farro_silo.store.database import BoundStatement, StoreFull, StoreUnavailable, count_body_bytes
from farro_silo.store.fence import Fenced
from farro_silo.store.registry_cache import RegistryCache
from farro_silo.store.retry import RETRY_DELAY_SECONDS, StoreRetrier
from farro_silo.store.statements import CHECK_FENCE, COMMIT
from farro_silo.store.step_logs import LogRow

_MAX_BATCH_WRITES = 2048
_MAX_QUEUED_BYTES = 64 * MIB
_MAX_CONFLICTS = 100
_MAX_COMMIT_ATTEMPTS = 3
# A disk that has no space for a commit of this size is full for every agent, which is an outage.
_MIN_FREE_DISK_BYTES = MIB
_EMPTY_COMMIT: Sequence[BoundStatement] = [(statement, ()) for statement in COMMIT]
_BACKFILL_POLL_SECONDS = 0.01
# A commit of messages is delayed while the number of queued writes grows within these bounds.
_MIN_DELAYED_WRITES, _MAX_DELAYED_WRITES = 8, 400
_LOOP_ITERATIONS_PER_TURN = 3
_FULL_BATCH_WRITES = 64
"""The writes that one full batch of request frames makes."""

log = logging.getLogger("farro.store")

type CommitListener[W: Write] = Callable[[CommitReport[W]], None]


class GroupCommitter[W: Write]:
    """The one writer of an incarnation. Each write is reported to the listeners of `run`."""

    def __init__(
        self, incarnation: str, store: Store, registry: RegistryCache, limits: MessageLimits
    ) -> None:
        self.is_backpressured = False
        """While this is True, no turn may start."""
        self._incarnation = incarnation
        self._store = store
        self._registry = registry
        self._limits = limits
        self._retry_until_available = StoreRetrier("write to")
        self._batch_number = 0
        self._queue: list[W] = []
        self._queued_bytes = 0
        self._write_arrived: asyncio.Future[None] | None = None
        self._capacity_freed = asyncio.Event()

    def submit(self, write: W) -> None:
        self._queue.append(write)
        size = self._queued_bytes + len(write.state or b"") + len(write.reply)
        if (effects := write.effects) is not None:
            for message in effects.outbox:
                size += message.size
            for changes in effects.journals.values():
                size += sum(map(len, changes.entries))
        if write.records:
            for row in write.records:
                if type(row) is LogRow or type(row) is JournalEntry:
                    size += len(row.body)
        self._queued_bytes = size
        if size > _MAX_QUEUED_BYTES:
            self.is_backpressured = True
        if (write_arrived := self._write_arrived) is not None:
            self._write_arrived = None
            if not write_arrived.done():
                write_arrived.set_result(None)

    async def wait_for_capacity(self) -> None:
        while self.is_backpressured:
            self._capacity_freed.clear()
            await self._capacity_freed.wait()

    async def run(self, *listeners: CommitListener[W]) -> None:
        """Commits until it is cancelled, or raises `Fenced`. runtime.py lists the `listeners`."""
        deferred: list[W] = []
        previous_count = 0
        while True:
            if not self._queue:
                await self._wait_for_write(_BACKFILL_POLL_SECONDS if deferred else None)
            else:
                await asyncio.sleep(0)  # the previous commit may not have yielded to the loop
            if len(self._queue) < 2 * _FULL_BATCH_WRITES and (
                min(len(self._queue), previous_count) >= _FULL_BATCH_WRITES
            ):
                await asyncio.sleep(0)  # more requests are probably waiting to be read
            await self._delay_message_commit()
            if deferred:
                await self._registry.refresh()
            writes = deferred + self._queue[:_MAX_BATCH_WRITES]
            del self._queue[:_MAX_BATCH_WRITES]
            previous_count = len(writes)
            if not self._queue:
                self._queued_bytes = 0
            deferred = await self._commit_or_isolate(writes, listeners)
            del writes  # so that an idle committer keeps no states or replies in memory
            if self.is_backpressured and self._queued_bytes <= _MAX_QUEUED_BYTES:
                self.is_backpressured = False
                self._capacity_freed.set()

    async def _wait_for_write(self, timeout: float | None) -> None:
        self._write_arrived = write_arrived = asyncio.get_running_loop().create_future()
        if timeout is None:
            await write_arrived
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await write_arrived
        self._write_arrived = None

    async def _delay_message_commit(self) -> None:
        """Delays the commit while message writes keep arriving, to amortize index-page writes."""
        previous_count, queue = _MIN_DELAYED_WRITES, self._queue
        while previous_count < len(queue) < _MAX_DELAYED_WRITES and queue[-1].effects is not None:
            previous_count = len(queue)
            for _ in range(_LOOP_ITERATIONS_PER_TURN):
                await asyncio.sleep(0)

    async def _commit_or_isolate(
        self, writes: list[W], listeners: Sequence[CommitListener[W]]
    ) -> list[W]:
        """Returns the deferred writes. A write that the database rejects fails no other agent's."""
        deferred: list[W] = []
        try:
            batch = await self._commit(writes)
        except Fenced:
            raise
        except Exception as error:
            if len(writes) > 1:
                for write in writes:
                    if any(earlier.agent is write.agent for earlier in deferred):
                        deferred.append(write)
                    else:
                        deferred += await self._commit_or_isolate([write], listeners)
                return deferred
            address = writes[0].agent.address
            log.exception("the store rejected a write of %s", address)
            rejection = Rejection(FarroError(f"the store rejected a write of {address}: {error}"))
            report = CommitReport([(writes[0], rejection)])
        else:
            if batch.messages.registry_entries:
                await self._registry.refresh()
            for agent, body in batch.states.items():
                agent.version = 0 if body is None else agent.version + 1
            report, deferred = batch.build_report(), batch.deferred
        for listener in listeners:
            listener(report)
        return [write for write in deferred if not write.is_aborted]

    async def _commit(self, writes: list[W]) -> Batch[W]:
        conflicts = ConflictState()
        for _ in range(_MAX_CONFLICTS):
            batch = Batch(
                writes, self._registry, self._limits, conflicts, self._store.clock.get_time()
            )
            if not (statements := batch.build_statements()) or await self._transact(statements):
                return batch
            await self._registry.refresh()
            await conflicts.load(
                self._store,
                agents=batch.states,
                result_keys=batch.results.by_key,
                inboxes=batch.messages.inbox_deltas,
                all_effects=[write.effects for write, _ in batch.outcomes if write.effects],
            )
        raise Conflict(f"the commit conflicted with others {_MAX_CONFLICTS} times")

    async def _transact(self, statements: list[BoundStatement]) -> bool:
        """Returns whether `statements` committed. If they did not, they never will."""
        try:
            return await self._attempt_commit(statements)
        except StoreUnavailable as error:
            log.warning("a commit failed (%s); retrying", error)
        self._store.readiness.set_commit_failing(True)
        try:
            return await self._retry_commit(statements)
        finally:
            self._store.readiness.set_commit_failing(False)

    async def _retry_commit(self, statements: list[BoundStatement]) -> bool:
        """Waits out an outage, but raises if `statements` fail while an empty commit succeeds."""
        store, retry = self._store, self._retry_until_available
        failure_count, last_error = 1, None
        while True:
            # An attempt that got no answer may have committed, or may still be in flight.
            batch_number = self._batch_number + 1
            self._set_batch_number(
                await retry(store.fence.resolve_in_doubt_commit, self._incarnation, batch_number)
            )
            if self._batch_number == batch_number:
                return True
            await retry(store.database.transact, _EMPTY_COMMIT)
            if failure_count == _MAX_COMMIT_ATTEMPTS:
                raise FarroError(
                    f"its commit failed {failure_count} times while the store was available: "
                    f"{last_error}"
                )
            try:
                return await self._attempt_commit(statements)
            except StoreUnavailable as error:
                last_error = str(error)
                if (
                    isinstance(error, StoreFull)
                    and count_body_bytes(statements) <= _MIN_FREE_DISK_BYTES
                ):
                    await asyncio.sleep(RETRY_DELAY_SECONDS)
                else:
                    failure_count += 1

    async def _attempt_commit(self, statements: list[BoundStatement]) -> bool:
        """Returns False after a conflict. After `StoreUnavailable`, the outcome is unknown."""
        batch_number = self._batch_number + 1
        try:
            await self._store.database.transact(
                [(CHECK_FENCE, [(self._incarnation, batch_number)]), *statements]
            )
        except Conflict:
            get_last_batch = self._store.fence.get_last_batch
            self._set_batch_number(
                await self._retry_until_available(get_last_batch, self._incarnation)
            )
            return False
        self._batch_number = batch_number
        return True

    def _set_batch_number(self, stored_number: int | None) -> None:
        if stored_number is None:
            raise Fenced
        self._batch_number = stored_number
