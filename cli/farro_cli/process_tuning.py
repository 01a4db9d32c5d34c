"""Tunes a process that runs only Farro. A `Silo` embedded in a program changes none of this."""

import asyncio
import gc
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

# Calls in flight are many short-lived objects, which the default thresholds rescan too often.
_GC_THRESHOLDS = (50_000, 20, 100)
# An unlimited hard limit can't become the soft limit, and macOS may allow only 10,240.
_FALLBACK_OPEN_FILE_LIMITS = (1_048_576, 10_240)


def run_tuned[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, on uvloop where it exists, and with fewer garbage collections."""
    gc.set_threshold(*_GC_THRESHOLDS)
    gc.freeze()
    if sys.platform == "win32":
        return asyncio.run(coroutine)
    import uvloop

    return uvloop.run(coroutine)


def raise_open_file_limit() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard_limit, *_FALLBACK_OPEN_FILE_LIMITS):
        with suppress(ValueError, OSError):
            if limit > soft_limit != resource.RLIM_INFINITY:
                return resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
