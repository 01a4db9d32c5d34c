"""Commits the writes of a running turn, and holds its output until they have committed."""

import asyncio
from collections.abc import Callable

from farro_client.protocol.ids import create_unique_id
from farro_silo.activations.activation import Turn, TurnWrite
from farro_silo.activations.step_log import EntryBuffer, Scope
from farro_silo.fence_lease import FenceLease
from farro_silo.store import Store
from farro_silo.store.step_logs import LogRow


class TurnWriter:
    """Submits the writes after which a turn continues. The dispatcher submits its final one."""

    def __init__(
        self, store: Store, submit: Callable[[TurnWrite], None], lease: FenceLease
    ) -> None:
        self.store = store
        self.lease = lease
        self._submit = submit

    def submit(self, write: TurnWrite) -> asyncio.Future[None]:
        """Returns a future that is done once `write` has committed."""
        write.waiter = asyncio.get_running_loop().create_future()
        write.turn.activation.add_pending_write(write)
        self._submit(write)
        return write.waiter

    async def commit(self, write: TurnWrite) -> None:
        await self.submit(write)

    async def commit_log_row(self, turn: Turn, row: LogRow | None) -> None:
        write = turn.build_empty_write()
        if row is not None:
            write.add_record(row)
        await self.commit(write)

    async def store_overflow(self, turn: Turn, buffer: EntryBuffer, scope: Scope) -> None:
        row = buffer.take_overflow(scope, create_unique_id)
        if not turn.is_ended:
            await self.commit_log_row(turn, row)

    async def flush_writes(self, turn: Turn) -> None:
        """Waits until the pending writes of the turn's activation have committed."""
        if turn.activation.pending_writes:
            await self.commit(turn.build_empty_write())

    async def wait_for_output_gate(self, turn: Turn) -> None:
        """Waits until all that `turn` has seen is committed, and the silo's lease is valid."""
        turn.check_running()
        if turn.activation.pending_writes and not turn.uses_snapshot:
            await self.flush_writes(turn)
        await self.lease.wait_until_valid()
        turn.check_running()
