"""Stores a conversation's snapshots in a journal, each as a diff from the previous one."""

from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from farro import InvalidValue, Journal, TooLarge
from farro.codec import PLAIN_CODEC
from farro.limits import MIB
from farro_autogen.teams import json_diff
from farro_autogen.teams.value_escaping import ESCAPE_KEY, escape_value, unescape_value

_MAX_CHUNK_LENGTH = 2 * MIB
_MIN_COMPACTION_LENGTH = 256 * 1024

# For each field of `Snapshot`, its key in the stored JSON document. Stored diffs refer to these
# keys, so they must not change.
_STORED_KEYS = {
    "team_state": "crew",
    "termination_state": "termination",
    "run_id": "run",
    "barrier_id": "step",
    "committed_counts": "kept",
    "rejection_counts": "rejected",
}


@dataclass(frozen=True)
class Snapshot:
    """Everything from which a team is restored, and an unfinished run is resumed."""

    team_state: dict[str, Any] = field(default_factory=dict)
    """The result of `TeamAdapter.save_state` at the last barrier; empty before the first one."""
    termination_state: dict[str, Any] = field(default_factory=dict)
    run_id: str | None = None
    """The run to which the following fields belong."""
    barrier_id: str | None = None
    """A random id of the run's last barrier, or None if the run has not reached one."""
    committed_counts: dict[str, int] = field(default_factory=dict)
    """See `TranscriptBuffer.committed_counts`."""
    rejection_counts: dict[str, int] = field(default_factory=dict)
    """See `StepScope`."""


@dataclass
class SnapshotChunk:
    """A part of the JSON text of one diff, which can be too long for a single journal entry."""

    text: str
    is_last: bool


_JOURNAL: Journal[SnapshotChunk] = Journal(SnapshotChunk, "snapshots")


class SnapshotJournal:
    """The stored snapshots of the conversation whose turn is running."""

    def __init__(self, document: dict[str, Any], stored_length: int) -> None:
        self._document = document
        """The latest snapshot, in its stored form."""
        self._stored_length = stored_length
        """The total length of the chunks in the journal, in characters."""
        self._compaction_threshold = _MIN_COMPACTION_LENGTH

    @property
    def latest_snapshot(self) -> Snapshot:
        document = self._document
        fields = {name: document[key] for name, key in _STORED_KEYS.items() if key in document}
        return Snapshot(**fields)

    @classmethod
    async def load(cls) -> Self:
        document: dict[str, Any] = {}
        chunk_texts: list[str] = []
        stored_length = 0
        for chunk in await _JOURNAL.read():
            chunk_texts.append(chunk.text)
            stored_length += len(chunk.text)
            if chunk.is_last:
                text = "".join(chunk_texts)
                changes = msgspec.json.decode(text)
                if ESCAPE_KEY in text:
                    changes = unescape_value(changes)
                document = json_diff.apply_changes(document, changes)
                chunk_texts.clear()
        return cls(document, stored_length)

    @staticmethod
    def clear() -> None:
        _JOURNAL.clear()

    def append_snapshot(self, snapshot: Snapshot) -> None:
        """The next diff is computed from `snapshot`, so its contents must not be mutated later."""
        document = {key: getattr(snapshot, name) for name, key in _STORED_KEYS.items()}
        changes = json_diff.compute_changes(self._document, document)
        text = (b"[%b]" % b",".join(map(_encode_change, changes))).decode()
        self._document = document
        # Values that agents have replaced or removed accumulate in the journal, and would slow
        # each activation. So the journal is compacted when most of it is obsolete.
        if self._stored_length + len(text) > self._compaction_threshold:
            document_length = _estimate_length(document)
            if self._stored_length > 3 * document_length:
                text = f"[{_encode_change(['set', [], document]).decode()}]"
                self.clear()
                self._stored_length = 0
            self._compaction_threshold = max(4 * document_length, _MIN_COMPACTION_LENGTH)
        self._stored_length += len(text)
        for start in range(0, len(text), _MAX_CHUNK_LENGTH):
            end = start + _MAX_CHUNK_LENGTH
            _JOURNAL.append(SnapshotChunk(text[start:end], is_last=end >= len(text)))


def _estimate_length(document: dict[str, Any]) -> int:
    """Returns about the length of the JSON text of `document`. Escaping it would take longer."""
    try:
        return len(msgspec.json.encode(document).decode())
    except TypeError, ValueError, OverflowError:
        return len(_encode_change(["set", [], document]).decode())


def _encode_change(change: json_diff.Change) -> bytes:
    escaped_change = escape_value(change)
    try:
        return PLAIN_CODEC.encode(escaped_change)
    except TooLarge:
        # The change is valid, and it is stored in chunks, so the limit on a value doesn't apply.
        return msgspec.json.encode(escaped_change)
    except InvalidValue as error:
        path = ".".join(change[1])
        raise InvalidValue(
            f"an agent's saved state must be plain JSON, but the value at {path} isn't: {error}"
        ) from None
