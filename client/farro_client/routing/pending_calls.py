"""A router's outstanding calls: their results, their timeouts and the chunks of their streams."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable
from copy import copy

import msgspec

from farro.errors import (
    DeadlineExceeded,
    FarroError,
    NotDelivered,
    OutcomeUnknown,
    RunConflict,
    RunNotFound,
    Unavailable,
)
from farro_client.deadline_timer import DeadlineTimer
from farro_client.protocol import frames
from farro_client.protocol.frames import (
    RETRY,
    STREAM_WINDOW_BYTES,
    STREAM_WINDOW_CHUNKS,
    Frame,
    Request,
)
from farro_client.routing.silo_connection import SiloConnection


class HandlerNotReadonly(Exception):
    """A nested call was sent as a read, and must be sent again as an effect."""


class ChunkBuffer:
    """The received and unread chunks of a streaming call, with the credit owed for read ones."""

    __slots__ = ("_uncredited_bytes", "_uncredited_chunks", "changed", "has_received", "unread")

    def __init__(self, result: asyncio.Future[bytes]) -> None:
        self.unread: deque[bytes] = deque()
        self.has_received = False
        self.changed = asyncio.Event()
        """Set when a chunk arrives, and when the call's `result` is done."""
        self._uncredited_chunks = self._uncredited_bytes = 0
        result.add_done_callback(lambda _: self.changed.set())

    def add_chunk(self, chunk: bytes) -> None:
        self.has_received = True
        self.unread.append(chunk)
        self.changed.set()

    def pop_chunk(self) -> bytes:
        chunk = self.unread.popleft()
        self._uncredited_chunks += 1
        self._uncredited_bytes += len(chunk)
        return chunk

    def collect_credit(self) -> tuple[int, int] | None:
        """Returns the counts of chunks and bytes that were read since the last credit.

        Returns None until either count reaches a quarter of the flow-control window.
        """
        chunk_count, byte_count = self._uncredited_chunks, self._uncredited_bytes
        if 4 * chunk_count < STREAM_WINDOW_CHUNKS and 4 * byte_count < STREAM_WINDOW_BYTES:
            return None
        self._uncredited_chunks = self._uncredited_bytes = 0
        return chunk_count, byte_count


class PendingCall(msgspec.Struct, eq=False):
    """A request whose result has not arrived yet."""

    request: Request
    deadline: float
    """When the call expires, on the monotonic clock."""
    future: asyncio.Future[bytes]
    silo: SiloConnection | None
    """The silo that the request was sent to, or None while it waits to be sent or resent."""
    stream: ChunkBuffer | None = None
    is_committed: bool = False
    """For a nested call, whether its target stored the result."""

    def fail(self, error: FarroError) -> None:
        """Fails the call with `error`, unless the call is already done.

        After a retry, NotDelivered would be a false promise, so it becomes OutcomeUnknown. The
        errors about a run are exempt: a silo raises them only if no earlier attempt has committed.
        """
        is_ambiguous = not isinstance(error, RunConflict | RunNotFound)
        if isinstance(error, NotDelivered) and self.request.flags & RETRY and is_ambiguous:
            cause = error
            error = OutcomeUnknown(f"an attempt may have run, and the next failed: {cause}")
            error.__cause__ = cause
        if not self.future.done():
            self.future.set_exception(error)

    def expire(self, routing_failure: str) -> None:
        """Fails the call at its deadline. `routing_failure` says why an unsent call is unsent."""
        label = f"{self.request.name} to {self.request.target}"
        if self.silo is not None:
            self.fail(DeadlineExceeded(f"{label} got no reply before its deadline"))
        elif self.request.flags & RETRY:
            self.fail(DeadlineExceeded(f"{label} timed out awaiting a retry: {routing_failure}"))
        else:
            self.fail(
                Unavailable(f"{label} was not delivered before its deadline: {routing_failure}")
            )

    def send_control_frame(self, frame: Frame) -> None:
        """Sends `frame` to the silo that has the request. Does nothing if no silo has it."""
        if self.silo is not None and self.silo.connection is not None:
            self.silo.connection.send(frame)


class PendingCalls:
    """The table of a router's outstanding calls. It ends them, and never chooses their silos.

    Args:
        describe_routing_failure: Given a target, returns why calls to it can't be sent.
        on_unsent_call_cancelled: Called when a call is cancelled while it waits to be sent.
    """

    def __init__(
        self,
        describe_routing_failure: Callable[[str], str],
        on_unsent_call_cancelled: Callable[[], None],
    ) -> None:
        self.by_sequence: dict[int, PendingCall] = {}
        """The calls, in the order in which they were started."""
        self.deadline_timer = DeadlineTimer(self._expire_calls)
        self._describe_routing_failure = describe_routing_failure
        self._on_unsent_call_cancelled = on_unsent_call_cancelled

    def complete_call(
        self, frame: frames.CommittedReply | frames.NotReadonly | frames.ErrorReply
    ) -> None:
        """Ends the call that `frame` answers, if that call is still pending."""
        call = self.by_sequence.pop(frame.sequence, None)
        if call is None or call.future.done():
            return
        match frame:
            case frames.CommittedReply():
                call.is_committed = True
                call.future.set_result(frame.body)
            case frames.NotReadonly():
                call.future.set_exception(HandlerNotReadonly())
            case frames.ErrorReply():
                call.fail(frame.error.to_error())

    async def receive_chunks(self, call: PendingCall) -> AsyncGenerator[bytes]:
        """Yields the chunks of a streaming `call`, and sends credit as they are consumed."""
        stream, request = call.stream, call.request
        assert stream is not None
        try:
            while stream.unread or not call.future.done():
                if not stream.unread:
                    stream.changed.clear()
                    await stream.changed.wait()
                    continue
                chunk = stream.pop_chunk()
                if credit := stream.collect_credit():
                    call.send_control_frame(
                        frames.Credit(request.sequence, request.target, *credit)
                    )
                yield chunk
            call.future.result()
        finally:
            self.cancel_call(call)

    def cancel_call(self, call: PendingCall) -> None:
        request = call.request
        if self.by_sequence.pop(request.sequence, None) is not None:
            call.send_control_frame(frames.Cancel(request.sequence, request.target))
            if call.silo is None:
                self._on_unsent_call_cancelled()
        if not call.future.cancel() and not call.future.cancelled():
            call.future.exception()  # stops asyncio from logging an exception that nobody awaits

    def requeue_calls(self, silo: SiloConnection) -> list[PendingCall]:
        """Marks the calls that were sent to `silo` as unsent retries, and returns them.

        A stream that has already received a chunk fails instead, as a retry would repeat chunks.
        """
        calls = [call for call in self.by_sequence.values() if call.silo is silo]
        for call in calls:
            call.silo = None
            call.request = msgspec.structs.replace(call.request, flags=call.request.flags | RETRY)
            if call.stream and call.stream.has_received:
                del self.by_sequence[call.request.sequence]
                call.fail(OutcomeUnknown(f"the stream from {call.request.target} was interrupted"))
        return calls

    def fail_unsent_calls(self, matches_target: Callable[[str], bool], error: FarroError) -> None:
        """Fails each unsent call whose target satisfies `matches_target` with a copy of `error`."""
        for call in list(self.by_sequence.values()):
            if call.silo is None and matches_target(call.request.target):
                del self.by_sequence[call.request.sequence]
                call.fail(copy(error))

    def close(self) -> None:
        """Fails every call, and stops the timer."""
        self.deadline_timer.cancel()
        for call in self.by_sequence.values():
            error_class = Unavailable if call.silo is None else OutcomeUnknown
            label = f"{call.request.name} to {call.request.target}"
            call.fail(error_class(f"the client closed while {label} was pending"))
        self.by_sequence.clear()

    def _expire_calls(self, now: float) -> float:
        """Fails the calls whose deadline is not after `now`, and returns the next deadline."""
        calls = self.by_sequence
        for call in [call for call in calls.values() if call.deadline <= now]:
            request = call.request
            del calls[request.sequence]
            call.expire(self._describe_routing_failure(request.target))
            call.send_control_frame(frames.Cancel(request.sequence, request.target))
        return min((call.deadline for call in calls.values()), default=math.inf)
