"""Watches an event loop from another thread, and logs which handler is blocking it."""

import asyncio
import logging
import os
import signal
import sys
import threading
import traceback

from farro.agent import Agent

_CHECK_INTERVAL_SECONDS = 0.5
_WARN_AFTER_SECONDS = 2.0
STALL_LIMIT_SECONDS = 60.0

log = logging.getLogger("farro.cluster")


class EventLoopBlocked(Exception):
    """The silo's event loop has been blocked for so long that other silos should take over."""


class Watchdog:
    """Detects that an event loop is blocked.

    Construct it on the event loop to watch, and await `run` on another thread. `run` raises
    `EventLoopBlocked` only if `can_fail_over`, as a standalone silo has no other to replace it.
    If `kill_on_stall` is also set, it kills the process instead, since the block may never end.
    """

    def __init__(self, *, can_fail_over: bool, kill_on_stall: bool) -> None:
        self._kill_on_stall = kill_on_stall
        self._can_fail_over = can_fail_over
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()

    async def run(self) -> None:
        while True:
            await self._probe_loop()

    async def _probe_loop(self) -> None:
        """Schedules a callback on the watched loop, and returns after it has run."""
        responded = threading.Event()
        self._loop.call_soon_threadsafe(responded.set)
        blocked_seconds, has_warned = 0.0, False
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
            if responded.is_set():
                return
            # Intervals are summed, and no clock is read, so that a pause of the whole process is
            # not attributed to the event loop.
            blocked_seconds += _CHECK_INTERVAL_SECONDS
            if blocked_seconds >= _WARN_AFTER_SECONDS and not has_warned:
                has_warned = True
                log.warning(
                    "the event loop has been blocked for %g s by %s; "
                    "await slow work, or make the handler a plain `def`",
                    blocked_seconds,
                    self._describe_blocking_frame(),
                )
            if blocked_seconds >= STALL_LIMIT_SECONDS and self._can_fail_over:
                cause = f"the event loop was blocked for {blocked_seconds:g} s"
                if self._kill_on_stall:
                    log.critical("%s, which is the limit; killing this process", cause)
                    os.kill(os.getpid(), signal.SIGKILL)
                    os._exit(128 + signal.SIGKILL)  # A container's first process ignores SIGKILL.
                raise EventLoopBlocked(cause)

    def _describe_blocking_frame(self) -> str:
        stack = list(traceback.walk_stack(sys._current_frames()[self._thread_id]))
        innermost_frame, line_number = stack[0]
        location = f"{innermost_frame.f_code.co_filename}:{line_number}"
        for frame, _ in reversed(stack):
            if isinstance(agent := frame.f_locals.get("self"), Agent):
                return f"{frame.f_code.co_qualname} of {agent.id}, at {location}"
        return f"{innermost_frame.f_code.co_qualname}, at {location}"
