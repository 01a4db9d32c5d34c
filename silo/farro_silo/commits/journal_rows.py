"""The rows of a batch for its writes' journals. The store assigns each entry's position."""

from collections import defaultdict

from farro.effects import Effects
from farro_silo.store import statements as sql
from farro_silo.store.database import Row, Statement
from farro_silo.store.journals import format_journal_key, get_journal_key_range


class JournalRows:
    """Merges the journal changes of a batch's writes, and adds them to `rows`."""

    def __init__(self, rows: defaultdict[Statement, list[Row]]) -> None:
        self._rows = rows
        self._appended: dict[str, dict[str, list[bytes]]] = {}
        """The new entries, by agent and journal name."""

    def add(self, agent: str, effects: Effects) -> None:
        if effects.deletes_agent:
            self._delete_journals(*get_journal_key_range(agent))
            self._appended.pop(agent, None)
        for name, changes in effects.journals.items():
            if changes.is_cleared:
                key = format_journal_key(agent, name)
                self._delete_journals(key, key)
                self._appended.get(agent, {}).pop(name, None)
            self.append(agent, name, changes.entries)

    def append(self, agent: str, name: str, entries: list[bytes]) -> None:
        self._appended.setdefault(agent, {}).setdefault(name, []).extend(entries)

    def finish(self) -> None:
        for agent, journals in self._appended.items():
            for name, entries in journals.items():
                if entries:
                    key = format_journal_key(agent, name)
                    self._rows[sql.APPEND_JOURNAL_ENTRIES] += (
                        (key, offset, body) for offset, body in enumerate(entries, 1)
                    )
                    self._rows[sql.UPDATE_JOURNAL_LENGTHS].append(
                        (key, agent.encode(), len(entries))
                    )

    def _delete_journals(self, first_key: bytes, last_key: bytes) -> None:
        for statement in (sql.DELETE_JOURNAL_ENTRIES, sql.DELETE_JOURNALS):
            self._rows[statement].append((first_key, last_key))
