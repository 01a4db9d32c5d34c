"""The gateway's record of one gRPC worker."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from itertools import count
from time import monotonic

from autogen_ext.runtimes.grpc.protos import agent_worker_pb2 as pb

from farro.errors import InvalidMessage, OutcomeUnknown, TooLarge
from farro.limits import MIB
from farro.subscriptions import Subscription, SubscriptionIndex
from farro_autogen.gateway.protobuf_conversion import get_error_text, has_protobuf_payload
from farro_autogen.gateway.unconfirmed import UnconfirmedTracker

MAX_UNSENT_BYTES = 256 * MIB
_MAX_TRACKED_EVENTS = 1_000_000
_MAX_CACHED_TOPIC_TYPES = 1000
_FRAMES_PER_REPORT = 64

type FrameWrite = asyncio.Future[int]
"""Resolves to a frame's sequence number once it is written, or to 0 if it never will be."""


class Worker:
    """One gRPC client: its registrations, its outgoing frames, and the responses that it owes.

    Only `WorkerRegistry` changes a worker's registrations.
    """

    def __init__(
        self,
        client_id: str,
        max_frame_bytes: int,
        unconfirmed: UnconfirmedTracker,
        *,
        is_dotnet: bool,
    ) -> None:
        self.id = client_id
        self.unconfirmed = unconfirmed
        self.restore_lock = asyncio.Lock()
        self.is_restored = False
        """Whether the worker has the registrations that are stored under its client id."""
        self.types: set[str] = set()
        self.ready_at: dict[str, float] = {}
        """By agent type, the monotonic time from which the worker can take messages."""
        self.subscriptions: dict[str, Subscription] = {}
        """By the id that the worker gave each subscription."""
        self.subscription_index = SubscriptionIndex()
        self.recipient_cache: dict[str, frozenset[str]] = {}
        """The results of `find_recipient_types`, until a registration changes."""
        self.topics_by_type: dict[str, set[tuple[str, bool]]] = {}
        """Each type's (topic type, is prefix) pairs, less the prefix that AutoGen gives it."""
        self.assigned_keys: set[str] = set()
        """The keys of the agents that have been placed on this worker."""
        self.has_stream = self.is_disconnected = False
        self.pending_responses: dict[str, asyncio.Future[pb.RpcResponse]] = {}
        self._max_frame_bytes = max_frame_bytes
        self._is_dotnet = is_dotnet
        self._sequences = count(1)
        """Numbers requests and events in the order of their frames. A request's is also its id."""
        self._unsent: deque[tuple[pb.Message, int, int, FrameWrite | None]] = deque()
        """Each frame with its size in bytes, its sequence number, and any future of its write."""
        self._unsent_bytes = 0
        self._unreported_writes: list[tuple[FrameWrite, int]] = []
        """Written frames are reported in groups, so that their turns share a commit."""
        self._writer_wakeup = asyncio.Event()
        self._sent_events: OrderedDict[str, tuple[set[str], FrameWrite]] = OrderedDict()
        """By event id, the types whose copies are still to come, and the future of the write."""

    def is_ready(self, agent_type: str, for_seconds: float = 0.0) -> bool:
        """Returns whether the worker has been ready for `agent_type` for `for_seconds`."""
        is_serving = self.has_stream and agent_type in self.types
        return is_serving and self.ready_at[agent_type] + for_seconds <= monotonic()

    def is_backlogged(self) -> bool:
        return self._unsent_bytes > MAX_UNSENT_BYTES

    def find_recipient_types(self, topic_type: str) -> frozenset[str]:
        """Returns the registered types to which the worker delivers an event of `topic_type`."""
        if (types := self.recipient_cache.get(topic_type)) is None:
            if len(self.recipient_cache) >= _MAX_CACHED_TOPIC_TYPES:
                self.recipient_cache.clear()
            types = frozenset(self.subscription_index.match(topic_type) & self.types)
            self.recipient_cache[topic_type] = types
        return types

    def has_additional_topics(self, other_types: frozenset[str], agent_type: str) -> bool:
        """Returns whether any of `other_types` subscribes to a topic that `agent_type` does not."""
        topics = self.topics_by_type.get(agent_type, set())
        return not all(self.topics_by_type.get(other, topics) <= topics for other in other_types)

    def send_frame(
        self, frame: pb.Message, sequence: int = 0, written: FrameWrite | None = None
    ) -> None:
        # An oversized frame would end the worker's stream, and fail every other call on it.
        if (size := frame.ByteSize()) > self._max_frame_bytes:
            raise TooLarge(
                f"the frame takes {size:,} bytes; "
                f"a gRPC worker's limit is {self._max_frame_bytes:,}"
            )
        # A .NET worker discards its stream, with the frames in it, if it can't decode a payload.
        if self._is_dotnet and not has_protobuf_payload(frame):
            raise InvalidMessage(
                f"the .NET worker {self.id!r:.255} can decode only Protobuf payloads"
            )
        self._unsent.append((frame, size, sequence, written))
        self._unsent_bytes += size
        self._writer_wakeup.set()

    def send_tell(self, frame: pb.Message) -> FrameWrite:
        frame.request.request_id = str(sequence := next(self._sequences))
        self.send_frame(frame, sequence, written := asyncio.get_running_loop().create_future())
        self.unconfirmed.add_tell(sequence)
        return written

    def send_request(self, frame: pb.Message) -> asyncio.Future[pb.RpcResponse]:
        """Sends `frame`, and returns a future of the response, which the caller may cancel."""
        # Every client numbers its requests from 1, so the original ids would collide here.
        request_id = frame.request.request_id = str(next(self._sequences))
        self.send_frame(frame)
        future = self.pending_responses[request_id] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self.pending_responses.pop(request_id))
        return future

    def receive_response(self, response: pb.RpcResponse) -> None:
        if (future := self.pending_responses.get(response.request_id)) and not future.done():
            future.set_result(response)
        elif sequence := _parse_sequence(response.request_id):
            reason = None
            if error_text := get_error_text(response):
                reason = f"the handler in the gRPC worker failed: {error_text:.2000}"
            self.unconfirmed.resolve_tell(sequence, reason)
        if self._is_dotnet:
            # A .NET worker finishes handling each frame before it reads the next one.
            self.unconfirmed.confirm_through(_parse_sequence(response.request_id))

    def send_event_once(
        self,
        event_id: str,
        agent_type: str,
        recipient_types: set[str],
        create_frame: Callable[[], pb.Message],
    ) -> FrameWrite:
        """Sends the copy of an event that is for `agent_type`, unless another copy covered it.

        The cluster stores a copy for each of `recipient_types`, but the worker fans a frame out to
        all of them itself. Returns the write of that one frame.
        """
        if not self.has_sent_event(event_id, agent_type):
            written = asyncio.get_running_loop().create_future()
            self.send_frame(create_frame(), next(self._sequences), written)
            if recipient_types == {agent_type}:
                return written
            self._sent_events[event_id] = recipient_types, written
            if len(self._sent_events) > _MAX_TRACKED_EVENTS:
                self._sent_events.popitem(last=False)
        remaining_types, written = self._sent_events[event_id]
        remaining_types.discard(agent_type)
        if not remaining_types:
            del self._sent_events[event_id]
        return asyncio.shield(written)  # One copy's cancelled turn must not cancel the others.

    def has_sent_event(self, event_id: str, agent_type: str) -> bool:
        """Returns whether another type's copy of `event_id` has already covered `agent_type`."""
        return event_id in self._sent_events and agent_type in self._sent_events[event_id][0]

    async def write_frames(self, write: Callable[[pb.Message], Awaitable[None]]) -> None:
        """Passes each frame to `write`, until the worker is disconnected and none is left."""
        frame_count = 0
        while self._unsent or not self.is_disconnected:
            if not self._unsent:
                self._writer_wakeup.clear()
                await self._writer_wakeup.wait()
                continue
            frame, size, sequence, written = self._unsent[0]
            await write(frame)
            self._unsent.popleft()
            self._unsent_bytes -= size
            if written is not None:
                self._unreported_writes.append((written, sequence))
            frame_count += 1
            if not self._unsent or frame_count % _FRAMES_PER_REPORT == 0:
                self._report_writes()

    def disconnect(self) -> None:
        """Fails the requests that await a response, and lets `write_frames` finish."""
        self.is_disconnected = True
        self._writer_wakeup.set()
        for future in self.pending_responses.values():
            if not future.done():
                reason = f"the worker {self.id!r:.255} disconnected before it responded"
                future.set_exception(OutcomeUnknown(reason))

    def close_stream(self) -> None:
        """Discards the unsent frames, and makes the unconfirmed messages dead letters."""
        while self._unsent:
            *_, written = self._unsent.popleft()
            if written is not None:
                self._unreported_writes.append((written, 0))
        self._report_writes()
        self.unconfirmed.close(
            f"the gRPC worker {self.id!r:.255} disconnected soon after it was sent this message, "
            "and may or may not have handled it"
        )

    def _report_writes(self) -> None:
        for written, sequence in self._unreported_writes:
            if not written.done():
                written.set_result(sequence)
        self._unreported_writes.clear()


def _parse_sequence(request_id: str) -> int:
    """Returns 0 if `request_id` is not one that the gateway could have assigned."""
    return int(request_id) if len(request_id) < 16 and request_id.isdecimal() else 0
