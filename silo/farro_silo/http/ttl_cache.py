"""Caches the result of a cluster-wide query, so that monitors cannot overload the cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from farro.errors import Unavailable

_FETCH_TIMEOUT = 5.0
_TTL_PER_FETCH_SECOND = 10


class TtlCache[T]:
    """A single-flight cache of the one value that `fetch` returns.

    The value's TTL is ten times the duration of its fetch, up to `max_ttl` seconds. Fetching thus
    takes a small fraction of the time, however slow it is and however many callers there are.
    """

    _value: T

    def __init__(self, fetch: Callable[[], Awaitable[T]], max_ttl: float = 30.0) -> None:
        self._fetch = fetch
        self._max_ttl = max_ttl
        self._lock = asyncio.Lock()
        self._expires_at = 0.0

    async def get_value(self) -> T:
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT), self._lock:
                if (started_at := monotonic()) >= self._expires_at:
                    self._value = await self._fetch()
                    now = monotonic()
                    ttl = min(_TTL_PER_FETCH_SECOND * (now - started_at), self._max_ttl)
                    self._expires_at = now + ttl
                return self._value
        except TimeoutError:
            raise Unavailable(
                f"the store or the registry did not respond within {_FETCH_TIMEOUT:g} s"
            ) from None
