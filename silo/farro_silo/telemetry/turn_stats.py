"""Counts one agent type's turns exactly, and samples their latency."""

from bisect import bisect_left
from collections import Counter
from time import monotonic

from farro.management import LATENCY_BOUNDS

# Timing a turn adds a tenth to the cost of a short turn. So the sample interval, which is a number
# of turns, grows while samples are less than this many seconds apart.
_MIN_SECONDS_BETWEEN_SAMPLES = 0.001
_MAX_SAMPLE_INTERVAL = 61
_WINDOW_SECONDS = 5.0


class TurnStats:
    """One agent type's turn and failure counts, latency histogram and most active agents.

    Every turn is timed at low rates. At high rates only a sample is timed, and each sample is
    weighted by the number of turns that it stands for.

    When a turn succeeds, the caller decrements `turns_until_sample`, and calls `record_sample` if
    the result is 0. That saves a method call for each turn that is not sampled.
    """

    __slots__ = (
        "_current_window",
        "_previous_window",
        "_sample_interval",
        "_sampled_at",
        "_turn_count_at_sample",
        "_window_started_at",
        "failure_count",
        "latencies",
        "total_seconds",
        "turns_until_sample",
    )

    def __init__(self) -> None:
        self.turns_until_sample = self._sample_interval = 1
        self.failure_count = self._turn_count_at_sample = 0
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)
        """The number of turns in each bucket of the histogram."""
        self.total_seconds = 0.0
        self._window_started_at = self._sampled_at = monotonic()
        # Turn counts by agent address, in two consecutive windows of `_WINDOW_SECONDS`.
        self._current_window: Counter[str] = Counter()
        self._previous_window: Counter[str] = Counter()

    @property
    def turn_count(self) -> int:
        return self._turn_count_at_sample + self._sample_interval - self.turns_until_sample

    def record_sample(self, address: str, arrived_at: float) -> None:
        """Record a turn of the agent `address` that ends now, and schedule the next sample."""
        now, interval = monotonic(), self._sample_interval
        latency = now - arrived_at
        self._turn_count_at_sample += interval
        self.latencies[bisect_left(LATENCY_BOUNDS, latency)] += interval
        self.total_seconds += latency * interval
        self._rotate_windows(now)
        self._current_window[address] += interval
        seconds_since_sample, self._sampled_at = now - self._sampled_at, now
        if seconds_since_sample < _MIN_SECONDS_BETWEEN_SAMPLES:
            # The interval stays odd, to avoid aliasing with callers that alternate.
            interval = min(interval + 2, _MAX_SAMPLE_INTERVAL)
        elif seconds_since_sample > 4 * _MIN_SECONDS_BETWEEN_SAMPLES:
            interval = 1
        self.turns_until_sample = self._sample_interval = interval

    def record_failure(self, address: str, arrived_at: float) -> None:
        self.failure_count += 1
        self.turns_until_sample -= 1
        if not self.turns_until_sample:
            self.record_sample(address, arrived_at)

    def list_hottest(self, limit: int) -> list[tuple[str, float]]:
        """Return the address and turns per second of the `limit` most active agents.

        The rates cover the last five to ten seconds.
        """
        now = monotonic()
        self._rotate_windows(now)
        previous_seconds = _WINDOW_SECONDS if self._previous_window else 0.0
        seconds = max(now - self._window_started_at + previous_seconds, 1.0)
        turn_counts = self._current_window + self._previous_window
        return [(address, count / seconds) for address, count in turn_counts.most_common(limit)]

    def _rotate_windows(self, now: float) -> None:
        if (age := now - self._window_started_at) > _WINDOW_SECONDS:
            self._previous_window = self._current_window if age < 2 * _WINDOW_SECONDS else Counter()
            self._current_window, self._window_started_at = Counter(), now
