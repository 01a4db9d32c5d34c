"""Reads a journal as one turn sees it: the stored entries, and then the turn's own."""

from farro_silo.activations.activation import Turn
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.store.journals import Journals, format_journal_key


class JournalReader:
    """Gives each turn a read-your-writes view of its agent's journals."""

    def __init__(self, journals: Journals, writer: TurnWriter) -> None:
        self._journals = journals
        self._writer = writer

    async def get_length(self, turn: Turn, name: str) -> int:
        stored_count, appended = await self._get_parts(turn, name)
        return stored_count + len(appended)

    async def read(self, turn: Turn, name: str, after: int, limit: int | None) -> list[bytes]:
        stored_count, appended = await self._get_parts(turn, name)
        end = stored_count + len(appended) if limit is None else after + limit
        key = format_journal_key(turn.activation.address, name)
        stored = await self._journals.read_entries(key, after, min(end, stored_count))
        return stored + appended[max(after - stored_count, 0) : max(end - stored_count, 0)]

    async def _get_parts(self, turn: Turn, name: str) -> tuple[int, list[bytes]]:
        """Returns the number of stored entries that `turn` sees, and its uncommitted entries."""
        turn.check_running()
        effects = turn.pending_effects
        changes = effects.journals.get(name) if effects else None
        appended = list(changes.entries) if changes else []
        if (effects and effects.deletes_agent) or (changes and changes.is_cleared):
            return 0, appended
        if not turn.uses_snapshot:
            await self._writer.flush_writes(turn)
        key = format_journal_key(turn.activation.address, name)
        return await self._journals.get_length(key), appended
