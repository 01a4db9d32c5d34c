"""Logs the exceptions that the handlers of calls raise, at a bounded rate."""

import logging
from dataclasses import dataclass
from time import monotonic

LOG_INTERVAL_SECONDS = 10.0

log = logging.getLogger("farro.turns")


@dataclass(slots=True)
class _Interval:
    """The period after a log record, in which equivalent failures are only counted."""

    ends_at: float
    suppressed_count: int = 0


class FailureLog:
    """Logs one record per interval for each agent type, handler and exception class."""

    def __init__(self) -> None:
        self._intervals: dict[tuple[str, str, str], _Interval] = {}

    def record_failure(self, address: str, handler_name: str, error: BaseException) -> None:
        key = (address.partition("/")[0], handler_name, type(error).__name__)
        interval, now = self._intervals.get(key), monotonic()
        if interval is not None and now < interval.ends_at:
            interval.suppressed_count += 1
            log.debug("%s of %s raised %s", handler_name, address, key[2], exc_info=error)
            return
        self._intervals[key] = _Interval(now + LOG_INTERVAL_SECONDS)
        count = interval.suppressed_count if interval else 0
        suffix = f" ({count:,} more since the previous record)" if count else ""
        log.warning("%s of %s raised %s%s", handler_name, address, key[2], suffix, exc_info=error)
