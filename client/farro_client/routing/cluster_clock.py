"""A router's copy of the store's time, which the silos send to it."""

import time
from collections.abc import Callable
from functools import partial

# Unlike `time.monotonic`, this clock keeps running while the host is suspended.
read_clock: Callable[[], float] = (
    partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    if hasattr(time, "clock_gettime")
    else time.monotonic
)


class ClusterClock:
    """Advances from the last `set_time`, whatever happens to the host's wall clock."""

    __slots__ = ("offset",)

    def __init__(self) -> None:
        self.set_time(time.time())

    def get_time(self) -> float:
        return read_clock() + self.offset

    def set_time(self, cluster_time: float) -> None:
        self.offset = cluster_time - read_clock()
