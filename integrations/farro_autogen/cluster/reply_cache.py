"""Deduplicates calls to agents that save no state, and therefore commit no unkeyed call's result.

The cache is in memory only. If the process dies, those agents lose their state too, so a repeated
call should then run again.
"""

import asyncio
from collections import OrderedDict

from farro.errors import OutcomeUnknown
from farro.limits import MIB
from farro.messages import Encoded
from farro_silo.extensions import SequencedCall

_MAX_CACHE_BYTES = 64 * MIB
_ENTRY_OVERHEAD_BYTES = 512


class ReplyCache:
    """The most recent replies by message id, and the ids of the calls that are running.

    An evicted reply leaves its sequence number behind, so that its call never runs twice.
    """

    def __init__(self) -> None:
        self._running_calls: dict[str, asyncio.Event | None] = {}
        """A call gets an event only when a duplicate has to wait for it."""
        self._replies: OrderedDict[str, tuple[Encoded, SequencedCall | None]] = OrderedDict()
        self._size_bytes = 0
        self._evicted_calls: OrderedDict[tuple[str, str], tuple[int, float]] = OrderedDict()
        """By sender and target, the highest sequence number and expiry time of an evicted call."""

    async def find_reply(self, message_id: str, call: SequencedCall | None) -> Encoded | None:
        """Waits for any running call with `message_id`, and returns the cached reply, if any.

        Raises `OutcomeUnknown` if the reply of `call` may have been evicted.
        """
        while message_id in self._running_calls:
            call_ended = self._running_calls[message_id] or asyncio.Event()
            self._running_calls[message_id] = call_ended
            await call_ended.wait()
        if entry := self._replies.get(message_id):
            return entry[0]
        if call and call.sequence <= self._evicted_calls.get((call.sender, call.target), (-1,))[0]:
            raise OutcomeUnknown(
                f"the retried call to {call.target} may have run already, and its reply is not "
                f"among the {_MAX_CACHE_BYTES:,} bytes of cached replies"
            )
        return None

    def begin_call(self, message_id: str) -> None:
        self._running_calls.setdefault(message_id)

    def end_call(self, message_id: str, call: SequencedCall | None, reply: Encoded | None) -> None:
        """Caches `reply`, which is None if the call failed, and wakes the call's duplicates."""
        if call_ended := self._running_calls.pop(message_id, None):
            call_ended.set()
        if reply is not None and message_id not in self._replies:
            self._replies[message_id] = reply, call
            self._size_bytes += _ENTRY_OVERHEAD_BYTES + len(reply.body)
        while self._size_bytes > _MAX_CACHE_BYTES:
            _, (evicted_reply, evicted_call) = self._replies.popitem(last=False)
            self._size_bytes -= _ENTRY_OVERHEAD_BYTES + len(evicted_reply.body)
            if evicted_call is not None:
                self._record_eviction(evicted_call)

    def _record_eviction(self, call: SequencedCall) -> None:
        evicted_calls, key = self._evicted_calls, (call.sender, call.target)
        sequence, expires_at = evicted_calls.pop(key, (0, 0))
        while evicted_calls and next(iter(evicted_calls.values()))[1] < call.started_at:
            evicted_calls.popitem(last=False)
        evicted_calls[key] = max(sequence, call.sequence), max(expires_at, call.expires_at)
