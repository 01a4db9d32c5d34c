"""Converts the ways in which a delay can be written to seconds."""

import math
import time
from contextlib import suppress
from datetime import timedelta
lazy from email.utils import parsedate_to_datetime


def convert_to_seconds(duration: float | timedelta, label: str, minimum: float = 0.0) -> float:
    """Raises `ValueError`, naming `label`, unless `duration` is finite and at least `minimum`."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
    if not minimum <= seconds < math.inf:
        raise ValueError(f"{label} must be {minimum:g} s or more, not {seconds:g}")
    return seconds


def parse_retry_after(header: str) -> float:
    """Returns the seconds that an HTTP Retry-After header asks for, as a number or as a date."""
    with suppress(ValueError):
        return convert_to_seconds(float(header), "Retry-After")
    with suppress(ValueError):
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    raise ValueError(f"Retry-After must be a number of seconds or a date, not {header!r:.80}")
