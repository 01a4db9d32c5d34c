"""Retries operations for as long as the store is unavailable."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from farro_silo.store.database import StoreUnavailable

log = logging.getLogger("farro.store")

RETRY_DELAY_SECONDS = 0.1


class StoreRetrier:
    """A callable that retries an operation on `StoreUnavailable`, and logs each outage once.

    `action` completes the log line "can't ... the store", as in ``"write to"``.
    """

    def __init__(self, action: str) -> None:
        self._action = action
        self._is_failing = False

    async def __call__[T](self, operation: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        while True:
            try:
                result = await operation(*arguments)
            except StoreUnavailable as error:
                if not self._is_failing:
                    log.warning("can't %s the store (%s); retrying", self._action, error)
                self._is_failing = True
                await asyncio.sleep(RETRY_DELAY_SECONDS)
            else:
                if self._is_failing:
                    log.info("can %s the store again", self._action)
                    self._is_failing = False
                return result
