"""Deduplication of calls to agents that save no state."""

import asyncio

import pytest

from farro import OutcomeUnknown
from farro.messages import Encoded
from farro_autogen.cluster import reply_cache
from farro_autogen.cluster.reply_cache import ReplyCache
from farro_silo.extensions import SequencedCall


@pytest.mark.parametrize("reply", [Encoded("Text", b"{}"), None], ids=["success", "failure"])
async def test_duplicates_wait_for_outcome_of_running_call(reply):
    cache = ReplyCache()
    cache.begin_call("id")
    duplicates = asyncio.gather(cache.find_reply("id", None), cache.find_reply("id", None))
    await asyncio.sleep(0)
    assert not duplicates.done()
    cache.end_call("id", None, reply)
    assert await duplicates == [reply, reply]


async def test_retry_of_evicted_call_fails_until_call_expires(monkeypatch):
    monkeypatch.setattr(reply_cache, "_MAX_CACHE_BYTES", 0)
    cache, call = ReplyCache(), SequencedCall("router", 5, "chat/a", 0, 10)
    cache.end_call("router-5", call, Encoded("Text", b"{}"))
    with pytest.raises(OutcomeUnknown, match="chat/a may have run already"):
        await cache.find_reply("router-5", call)
    for identity in [("router", 6, "chat/a"), ("router", 4, "chat/b"), ("other", 5, "chat/a")]:
        assert await cache.find_reply("new", SequencedCall(*identity, 0, 10)) is None
    cache.end_call("other-1", SequencedCall("other", 1, "chat/a", 11, 20), Encoded("Text", b"{}"))
    assert await cache.find_reply("router-5", call) is None
