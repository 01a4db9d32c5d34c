"""Decides what becomes of the tells and events that a worker was sent, and may not have handled."""

import secrets
from collections import OrderedDict, deque
from collections.abc import Callable
from time import monotonic

from farro.stored_message import MAX_STREAM_SEQUENCE, StreamRange


class UnconfirmedTracker:
    """Tracks one stream's rows in the store, by the sequence numbers of their frames.

    A row is deleted once the worker confirms it, or after `window_seconds`. A row that remains when
    the stream ends becomes a dead letter, however the stream ends: a Python worker that stops sends
    the same frames as one whose program fails, and it discards the events that arrive meanwhile.

    `on_change` is called whenever `take_ranges` has something new to return.
    """

    def __init__(
        self, window_seconds: float, on_change: Callable[[UnconfirmedTracker], None]
    ) -> None:
        self.stream_id = secrets.token_hex(8)
        self._window_seconds = window_seconds
        self._on_change = on_change
        self._last_stored = self._last_confirmed = 0
        self._samples: deque[tuple[float, int]] = deque()
        """Earlier values of `_last_stored`, each after the monotonic time when it was read."""
        self._unanswered_tells: OrderedDict[int, bool] = OrderedDict()
        """By sequence number, whether the tell's row has been stored."""
        self._early_responses: dict[int, StreamRange] = {}
        """The outcomes of the tells that were answered before their rows were stored."""
        self._tell_ranges: list[StreamRange] = []
        self._has_confirmed_rows = False
        self._close_reason: str | None = None

    def add_tell(self, sequence: int) -> None:
        self._unanswered_tells[sequence] = False

    def mark_stored(self, sequence: int) -> None:
        """Records that a row with `sequence` has committed, which may follow its confirmation."""
        self._last_stored = max(self._last_stored, sequence)
        if sequence in self._unanswered_tells:
            self._unanswered_tells[sequence] = True
        if outcome := self._early_responses.pop(sequence, None):
            self._tell_ranges.append(outcome)
        elif sequence <= self._last_confirmed:
            self._has_confirmed_rows = True
        elif self._close_reason is None:
            return
        self._on_change(self)

    def resolve_tell(self, sequence: int, failure_reason: str | None) -> None:
        """Confirms the tell `sequence`, or makes it a dead letter if it has a `failure_reason`."""
        if (is_stored := self._unanswered_tells.pop(sequence, None)) is None:
            return
        outcome = StreamRange(self.stream_id, sequence, sequence, failure_reason)
        if is_stored:
            self._tell_ranges.append(outcome)
            self._on_change(self)
        else:
            self._early_responses[sequence] = outcome

    def confirm_through(self, sequence: int) -> None:
        """Confirms every frame up to and including `sequence`."""
        if sequence <= self._last_confirmed:
            return
        if self._last_stored > self._last_confirmed:
            self._has_confirmed_rows = True
            self._on_change(self)
        self._last_confirmed = sequence
        while self._unanswered_tells and next(iter(self._unanswered_tells)) <= sequence:
            self._unanswered_tells.popitem(last=False)

    def expire_rows(self) -> None:
        """Confirms the rows that a call at least `window_seconds` ago found in the store."""
        now = monotonic()
        while self._samples and self._samples[0][0] + self._window_seconds <= now:
            self.confirm_through(self._samples.popleft()[1])
        if self._last_stored > self._last_confirmed:
            self._samples.append((now, self._last_stored))

    def close(self, reason: str) -> None:
        """Makes each unconfirmed row a dead letter with `reason`, including any stored later."""
        self.expire_rows()
        self._close_reason = reason
        if self._last_stored > self._last_confirmed:
            self._on_change(self)

    def take_ranges(self) -> list[StreamRange]:
        """Returns the ranges of rows to remove from the store, in the order in which to do so."""
        ranges, self._tell_ranges = self._tell_ranges, []
        if self._has_confirmed_rows:
            self._has_confirmed_rows = False
            ranges.append(StreamRange(self.stream_id, 1, self._last_confirmed))
        if (reason := self._close_reason) is not None:
            first = self._last_confirmed + 1
            ranges.append(StreamRange(self.stream_id, first, MAX_STREAM_SEQUENCE, reason))
        return ranges
