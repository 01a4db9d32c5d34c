"""An append-only list stored separately from the state, so that a turn writes only new entries."""

from typing import Any

from farro.agent import get_running_turn
from farro.codec import compress, get_codec
from farro.effects import JournalChanges
from farro.errors import InvalidMessage


class Journal[T]:
    """An append-only list, declared on the agent's class: ``history = Journal(Line)``.

    Each agent has its own entries, which are numbered from 1 and commit with their turn. The
    journal is stored under `name`, which defaults to the attribute's name.
    """

    def __init__(self, entry: type[T], name: str | None = None) -> None:
        annotation: Any = entry
        self._codec = get_codec(annotation)
        self._name = name or ""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = self._name or name

    def append(self, entry: T) -> None:
        body = compress(self._codec.encode(entry))
        effects = get_running_turn().get_effects()
        effects.reserve_row(len(body))
        effects.journals.setdefault(self._name, JournalChanges()).entries.append(body)

    def clear(self) -> None:
        """Removes every entry. Numbering restarts at 1."""
        get_running_turn().get_effects().journals[self._name] = JournalChanges(is_cleared=True)

    async def length(self) -> int:
        return await get_running_turn().get_journal_length(self._name)

    async def read(self, after: int = 0, limit: int | None = None) -> list[T]:
        """Returns up to `limit` entries whose numbers are greater than `after`, oldest first."""
        if after < 0 or (limit is not None and limit < 0):
            raise InvalidMessage(
                f"journal {self._name!r}: after= and limit= can't be negative, "
                f"but got after={after}, limit={limit}"
            )
        bodies = await get_running_turn().read_journal(self._name, after, limit)
        return [self._codec.decode(body) for body in bodies]

    async def last(self, count: int) -> list[T]:
        return await self.read(max(await self.length() - count, 0), count)
