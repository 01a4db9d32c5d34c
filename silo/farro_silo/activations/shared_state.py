"""Tracks which of a reentrant agent's running turns have changed the state that they share.

A turn that is the only one with uncommitted changes can be undone whole. Otherwise its changes
commit with the next write of any turn, which marks it as *partial*: it must not run again.
"""

from collections.abc import Hashable

PARTIAL_COMMIT = (
    "part of its changes is committed, as its agent's turns interleave, so it is not run again"
)


class SharedState[T: Hashable]:
    """The writers, of class `T`, of one activation's uncommitted changes.

    A *snapshot* is the encoded state, or None if the state can't be encoded.
    """

    __slots__ = ("_current", "_running", "_snapshot", "_threaded", "_writers")

    def __init__(self, snapshot: bytes | None) -> None:
        self._writers: set[T] = set()
        self._running: set[T] = set()
        self._threaded: set[T] = set()
        self._snapshot = snapshot
        self._current: T | None = None
        """The turn whose code has been running since `_snapshot` was taken."""

    def start(self, turn: T, snapshot: bytes | None, is_threaded: bool) -> None:
        self.resume(turn, snapshot)
        self._running.add(turn)
        if is_threaded:
            self._threaded.add(turn)

    def resume(self, turn: T, snapshot: bytes | None) -> None:
        self._attribute_change(snapshot, None)
        self._current = turn

    def suspend(self, turn: T, snapshot: bytes | None) -> None:
        self._attribute_change(snapshot, turn)
        self._current = None

    def finish(self, turn: T) -> None:
        self._running.discard(turn)
        self._threaded.discard(turn)

    def add_writer(self, turn: T) -> None:
        self._writers.add(turn)

    def remove_writer(self, turn: T) -> bool:
        """Returns whether `turn` had uncommitted changes."""
        was_writer = turn in self._writers
        self._writers.discard(turn)
        return was_writer

    def pop_other_writers(self, turn: T, state: bytes | None) -> set[T]:
        """Returns the other turns whose changes are in `state`, which `turn` is committing."""
        self._attribute_change(state, turn if self._current is turn else None)
        writers, self._writers = self._writers, set()
        return writers - {turn}

    def undo(self, turn: T, submitted: bytes) -> bytes:
        """Returns the state to restore after `turn` has failed.

        That is `submitted`, unless others have changes too: then it is the state at its last await.
        """
        if self._writers <= {turn}:
            self.reset(submitted)
        return self._snapshot or submitted

    def reset(self, state: bytes) -> None:
        self._writers.clear()
        self._snapshot = state

    def _attribute_change(self, snapshot: bytes | None, writer: T | None) -> None:
        """Attributes any change to `writer`, or if that is None, to every running turn."""
        if snapshot is None or snapshot != self._snapshot:
            self._snapshot = snapshot
            self._writers |= self._running if writer is None else {writer, *self._threaded}
