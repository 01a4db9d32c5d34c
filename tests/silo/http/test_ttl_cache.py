import asyncio

from farro import Unavailable
from farro_silo.http import ttl_cache


async def test_callers_of_hung_fetch_time_out_concurrently(monkeypatch):
    monkeypatch.setattr(ttl_cache, "_FETCH_TIMEOUT", 0.05)
    cache = ttl_cache.TtlCache(asyncio.Event().wait)
    async with asyncio.timeout(20):  # In sequence, the timeouts would take 50 s.
        results = await asyncio.gather(
            *(cache.get_value() for _ in range(1000)), return_exceptions=True
        )
    assert set(map(type, results)) == {Unavailable}
