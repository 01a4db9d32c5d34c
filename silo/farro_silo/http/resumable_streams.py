"""Buffers the chunks of streaming calls, so that an HTTP client can resume after a disconnect.

A stream's id is ``{incarnation}.{random token}``, which names the silo that buffers the stream.
An event's id is ``{stream id}:{offset}``, where the offset counts the chunks up to that event.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from farro.codec import decompress
from farro.errors import FarroError, OutcomeUnknown
from farro.limits import MIB
from farro_client.routing.router import Router
from farro_silo.http.sse import ServerSentEvent

_RESUME_TIMEOUT = 30.0
_MAX_DETACHED_STREAMS = 1000
_MAX_UNREAD_CHUNKS = 64
# A chunk that was written to the socket may not have reached the client, so some are retained.
_MAX_BUFFERED_CHUNKS = 4096
_MAX_BUFFERED_BYTES = MIB


def parse_event_id(event_id: str) -> tuple[str, int]:
    """Return the stream id and the offset in `event_id`. The offset is -1 if it is malformed."""
    stream_id, _, digits = event_id.partition(":")
    is_valid = digits.isascii() and digits.isdigit() and len(digits) < 19
    return stream_id, int(digits) if is_valid else -1


def parse_incarnation(stream_id: str) -> str:
    """Return the incarnation of the silo that buffers the stream `stream_id`."""
    return stream_id.partition(".")[0]


class _ReplayBuffer:
    """The most recent chunks of one streaming call to the agent `target`."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.chunks: deque[bytes] = deque()
        self.start_offset = 0
        """The offset of `chunks[0]`, which is the number of chunks that have been evicted."""
        self.read_offset = 0
        """The number of chunks that the furthest reader has read."""
        self.reader_count = 0
        self.is_finished = False
        self.error: FarroError | None = None
        self.changed = asyncio.Event()
        self._buffered_bytes = 0

    def notify_waiters(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def receive_chunks(self, chunks: AsyncGenerator[bytes]) -> None:
        """Buffer `chunks` until they end, pausing while too many of them are unread."""
        is_complete = False
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    self.chunks.append(chunk := decompress(chunk))
                    self._buffered_bytes += len(chunk)
                    self.notify_waiters()
                    while not self._free_capacity():
                        await self.changed.wait()
            is_complete = True
        except FarroError as error:
            self.error = error
        finally:
            if not is_complete and self.error is None:
                self.error = OutcomeUnknown(f"the stream from {self.target} was cancelled")
            self.is_finished = True
            self.notify_waiters()

    def _free_capacity(self) -> bool:
        """Evict the read chunks that exceed the limits. Return True if another chunk fits."""
        while self.start_offset < self.read_offset - 1 and (
            len(self.chunks) > _MAX_BUFFERED_CHUNKS or self._buffered_bytes > _MAX_BUFFERED_BYTES
        ):
            self._buffered_bytes -= len(self.chunks.popleft())
            self.start_offset += 1
        unread_count = self.start_offset + len(self.chunks) - self.read_offset
        return unread_count == 0 or (
            unread_count < _MAX_UNREAD_CHUNKS and self._buffered_bytes <= _MAX_BUFFERED_BYTES
        )


class ResumableStreams:
    """The streams that one silo buffers, by stream id.

    A stream with no reader is detached. It is cancelled and removed if no client resumes it within
    `_RESUME_TIMEOUT` seconds.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._buffers: dict[str, _ReplayBuffer] = {}
        self._receive_tasks: dict[str, asyncio.Task[None]] = {}
        # The expiry timers of detached streams. The two kinds are limited separately, so that
        # streams that were read to their end cannot evict streams that were interrupted.
        self._interrupted_timers: dict[str, asyncio.TimerHandle] = {}
        self._completed_timers: dict[str, asyncio.TimerHandle] = {}

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._buffers

    def add_stream(self, incarnation: str, target: str, chunks: AsyncGenerator[bytes]) -> str:
        """Start to buffer `chunks`, which the agent `target` sends, and return the stream's id."""
        stream_id = f"{incarnation}.{secrets.token_hex(12)}"
        buffer = self._buffers[stream_id] = _ReplayBuffer(target)
        self._receive_tasks[stream_id] = self._router.spawn_task(buffer.receive_chunks(chunks))
        return stream_id

    async def read_events(
        self, stream_id: str, target: str, offset: int
    ) -> AsyncGenerator[ServerSentEvent]:
        """Yield a ``chunk`` event for each chunk after the first `offset`, and then ``end``."""
        buffer = self._buffers.get(stream_id)
        if (
            buffer is None
            or buffer.target != target
            or not buffer.start_offset <= offset <= buffer.read_offset
        ):
            raise web.HTTPGone(
                text=f"the stream from {target} cannot be resumed at this Last-Event-ID;"
                " send the request again without that header"
            )
        for timers in (self._interrupted_timers, self._completed_timers):
            if timer := timers.pop(stream_id, None):
                timer.cancel()
        buffer.reader_count += 1
        try:
            while offset < buffer.start_offset + len(buffer.chunks) or not buffer.is_finished:
                index = offset - buffer.start_offset
                if index < 0:
                    raise OutcomeUnknown(f"another reader has taken over the stream from {target}")
                if index == len(buffer.chunks):
                    await buffer.changed.wait()
                    continue
                offset += 1
                buffer.read_offset = max(buffer.read_offset, offset)
                buffer.notify_waiters()
                yield ServerSentEvent("chunk", f"{stream_id}:{offset}", buffer.chunks[index])
            if buffer.error is not None:
                raise buffer.error
            yield ServerSentEvent("end", f"{stream_id}:{offset}", b"null")
        finally:
            buffer.reader_count -= 1
            if not buffer.reader_count:
                end_offset = buffer.start_offset + len(buffer.chunks)
                self._detach_stream(stream_id, buffer.is_finished and offset == end_offset)

    def _detach_stream(self, stream_id: str, is_fully_read: bool) -> None:
        timers = self._completed_timers if is_fully_read else self._interrupted_timers
        timers[stream_id] = self._router.loop.call_later(
            _RESUME_TIMEOUT, self._remove_stream, stream_id, timers
        )
        if len(timers) > _MAX_DETACHED_STREAMS:
            oldest_stream_id = next(iter(timers))
            self._remove_stream(oldest_stream_id, timers)

    def _remove_stream(self, stream_id: str, timers: dict[str, asyncio.TimerHandle]) -> None:
        timers.pop(stream_id).cancel()
        del self._buffers[stream_id]
        self._receive_tasks.pop(stream_id).cancel()
