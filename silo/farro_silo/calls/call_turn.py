"""The turn of a call, whose caller waits for the reply at the other end of a connection."""

import asyncio
from collections.abc import Hashable
from time import monotonic
from typing import Any

from farro.codec import PLAIN_CODEC, compression
from farro.errors import FarroError, OutcomeUnknown, Overloaded
from farro.handlers import Handler
from farro.ids import AgentId
from farro.limits import IDEMPOTENCY_SECONDS
from farro.messages import Encoded, is_message_class
from farro.sender import EncodingMode
from farro_client.protocol.frames import (
    ENCODING_MODE_MASK,
    RETRY,
    Chunk,
    CommittedReply,
    Reply,
    Request,
    decode_error,
    encode_error,
)
from farro_client.transport.connection import COMPRESSION_THRESHOLD_BYTES
from farro_silo.activations.activation import Turn, TurnIO, TurnWrite
from farro_silo.activations.shared_state import PARTIAL_COMMIT
from farro_silo.activations.step_log import REPLY, Entry, EntryBuffer, Scope, read_entries
from farro_silo.calls import deduplication
from farro_silo.calls.caller import Caller
from farro_silo.calls.flow_control import FlowControlWindow
from farro_silo.commits.write import SenderSequence, SequencedResult
from farro_silo.limits import MAX_UNREAD_BYTES
from farro_silo.store.call_results import (
    CHECKPOINTED,
    FAILED,
    PARTIAL,
    SUCCEEDED,
    CallResult,
    KeyedResult,
)

_NO_CHUNKS = b"null"
"""The stored reply of a stream whose chunks were not kept."""

_RAW, _NO_REPLY_TYPE = int(EncodingMode.RAW), int(EncodingMode.NO_REPLY_TYPE)
_NAMED_REPLY = int(EncodingMode.NAMED_REPLY)


class CallTurn(Turn, kw_only=True):
    """Runs one request, or replays its stored result. Its result commits with its changes."""

    request: Request
    caller: Caller
    window: FlowControlWindow | None = None
    """Is set once a stream's first chunk has been sent."""
    chunks: EntryBuffer | None = None
    """A stream's chunks, which are stored as its result."""
    fingerprint: bytes | None = None
    is_replayed: bool = False
    """Whether its outcome comes from a stored result."""
    is_committed: bool = False
    """For a request with an envelope, whether its outcome is stored."""
    is_out_of_order: bool = False
    """Whether a later call from its sender to its agent has committed."""
    has_recorded_order: bool = False
    holds_key: bool = False
    """Whether its key is in its type's `running_keys`."""

    is_call = True

    # The request.

    @property
    def idempotency_key(self) -> str | None:
        """The key, given or derived, under which its sender can repeat it as the same call."""
        return self.request.envelope.key if self.request.envelope else None

    @property
    def message_id(self) -> str:
        return self.idempotency_key or f"{self.caller.id}-{self.request.sequence}"

    @property
    def sender(self) -> AgentId | None:
        envelope = self.request.envelope
        return AgentId.parse(envelope.sender) if envelope and envelope.sender else None

    @property
    def headers(self) -> dict[str, str] | None:
        return self.request.envelope.headers if self.request.envelope else None

    @property
    def call_chain(self) -> tuple[str, ...]:
        return self.request.envelope.call_chain if self.request.envelope else ()

    def get_turn_id(self) -> Hashable:
        return self.caller.id, self.request.sequence

    def get_attempt_id(self) -> str:
        return f"{self.caller.id}-{self.request.sequence}"

    def get_scope(self) -> Scope:
        envelope = self.request.envelope
        if envelope is None or envelope.key is None:
            return Scope(None, self.request.expires_at)
        if envelope.is_key_derived:
            return Scope(envelope.scope, envelope.expires_at)
        return Scope(
            envelope.key, int(self.activation.type_context.get_time() + IDEMPOTENCY_SECONDS)
        )

    def follows_retry(self) -> bool:
        envelope = self.request.envelope
        return bool(self.request.flags & RETRY or (envelope and envelope.follows_retry))

    def may_have_crashed(self, last_crash_at: float) -> bool:
        return self.follows_retry()

    def may_have_run(self) -> bool:
        return self.is_reexecution or deduplication.may_be_duplicate(self.request)

    def decode_message(self) -> Any:
        request = self.request
        if self.caller.connection.unsent_bytes > MAX_UNREAD_BYTES:
            raise Overloaded(
                f"{request.name} to {request.target} was not run, as the caller has left over "
                f"{MAX_UNREAD_BYTES:,} bytes of its replies unread"
            )
        return self.handler.decode_message(
            request.name, request.body, request.flags & ENCODING_MODE_MASK == _RAW
        )

    # Earlier attempts.

    async def prepare(self, io: TurnIO) -> bytes | None:
        request, type_context = self.request, self.activation.type_context
        if self.window is not None:
            raise OutcomeUnknown(f"the stream from {request.target} was rolled back after a chunk")
        if self.handler.is_readonly:
            return None
        self.fingerprint = deduplication.fingerprint_request(request)
        if self.is_interleaved and (key := self.idempotency_key):
            await deduplication.acquire_key(type_context.running_keys, key)
            self.holds_key = True
        if not self.may_have_run():
            return None
        if self.is_reexecution or any(
            map(self._may_conflict_with, self.activation.pending_writes or ())
        ):
            await io.flush_writes(self)
        stored = await deduplication.find_result(
            io.store, request, self.caller.id, self.fingerprint
        )
        if stored is not None and stored.status != CHECKPOINTED:
            return await self._replay_result(stored, io)
        self.resume_from(stored.checkpoint_count if stored else 0)
        if request.flags & RETRY and not self.is_interleaved:
            last_sequence = await io.store.results.get_last_sequence(self.caller.id, request.target)
            self.is_out_of_order = last_sequence > request.sequence
            if not type_context.is_stateless:
                self.check_order()
        return None

    def check_order(self) -> None:
        if self.is_out_of_order:
            error = OutcomeUnknown(
                f"the reply from {self.activation.address} was lost, and a later call from the "
                "same sender has committed, so this call would take effect out of order"
            )
            self.mark_cancelled(error)
            raise error

    def rebind_caller(self, caller: Caller) -> None:
        """Sends the outcome to `caller`, the new connection on which a retry has arrived."""
        if self.window is not None:
            raise OutcomeUnknown(f"the stream from {self.activation.address} was interrupted")
        self.caller = caller

    def reset_for_reexecution(self) -> None:
        super().reset_for_reexecution()
        self.is_replayed = self.is_committed = self.has_recorded_order = False
        self.chunks = None
        if self.holds_key:
            self._release_key()

    async def _replay_result(self, stored: CallResult, io: TurnIO) -> bytes:
        self.is_replayed = self.is_committed = True
        description = f"{self.request.name} to {self.request.target}"
        if stored.body is None:
            raise OutcomeUnknown(
                f"an earlier attempt at {description} did not finish; {PARTIAL_COMMIT}"
            )
        if stored.status == FAILED:
            raise decode_error(stored.body)
        if not self.handler.is_streaming:
            return stored.body
        if stored.body == _NO_CHUNKS:
            raise OutcomeUnknown(
                f"the stream of {description} has ended, and its chunks were not kept"
            )
        async for entry in read_entries(io.store.step_logs, stored.body):
            await self._send_encoded_chunk(entry.body, io)
        return b"null"

    def _may_conflict_with(self, write: TurnWrite) -> bool:
        """Returns whether a pending write may hold this call's result, or a later call's."""
        other = write.turn
        if other.message_id == self.message_id or (write.records and self.is_interleaved):
            return True
        if not isinstance(other, CallTurn) or other.caller.id != self.caller.id:
            return False
        return other.request.sequence >= self.request.sequence

    def _release_key(self) -> None:
        self.holds_key = False
        self.activation.type_context.running_keys.pop(self.message_id).set()

    # Its stored result.

    def record_progress(self, write: TurnWrite, is_final: bool) -> None:
        if is_final and self.holds_key:
            self._release_key()
        if self.is_replayed or self.handler.is_readonly:
            return
        type_context = self.activation.type_context
        if not type_context.definition.is_persistent and not (
            self.checkpoint_count or self._has_given_key() or self._has_effects(write)
        ):
            type_context.extend_ordering_window(self.deadline)
            return
        if type_context.ordering_window_end > self.arrived_at and self._has_effects(write):
            self.record_order(write)
        if not is_final:
            write.result = self._create_result(CHECKPOINTED, None)
            return
        body = write.reply
        if self.handler.is_streaming:
            body = self._pack_chunks()
        elif len(body) > compression.COMPRESSION_THRESHOLD_BYTES:
            body = compression.compress(body)
        write.result = self._create_result(SUCCEEDED, body)
        if self.request.envelope is not None:
            self.is_committed = True
            if self._has_given_key() and self.may_have_scope_rows():
                write.get_effects().closed_scopes.append(self.message_id)

    def _has_effects(self, write: TurnWrite) -> bool:
        has_nested_effects = self.call_tracker is not None and self.call_tracker.effect_count > 0
        return write.state is not None or write.effects is not None or has_nested_effects

    def _has_given_key(self) -> bool:
        envelope = self.request.envelope
        return envelope is not None and envelope.key is not None and not envelope.is_key_derived

    def must_record_order(self) -> bool:
        type_context = self.activation.type_context
        is_window_open = type_context.ordering_window_end > self.arrived_at
        is_unordered = self.is_interleaved or self.request.is_only_call
        return is_window_open and not (is_unordered or self.has_recorded_order)

    def record_order(self, write: TurnWrite) -> None:
        if self.must_record_order():
            type_context, self.has_recorded_order = self.activation.type_context, True
            expires_at = type_context.get_time() + type_context.ordering_window_end - monotonic()
            write.add_record(SenderSequence(self.caller.id, self.request.sequence, int(expires_at)))

    def record_failure(self, write: TurnWrite, error: FarroError) -> None:
        if self.holds_key:
            self._release_key()
        if self.is_replayed:
            return
        request = self.request
        if (envelope := request.envelope) and envelope.key:
            if self.call_tracker is not None:
                self.call_tracker.record_effects(write)
            if envelope.scope and not envelope.is_key_derived:
                # This row keeps the scope `envelope.key` open until `envelope.scope` closes.
                write.add_record(
                    Scope(envelope.scope, envelope.expires_at).make_row(envelope.key, b"")
                )
            if self.is_partial:
                write.add_record(self.record_partial_commit())
        if not self.handler.is_readonly:
            failure = CallResult(
                request.sequence, self.checkpoint_count, FAILED, encode_error(error)
            )
            write.result = SequencedResult(self.caller.id, request.expires_at, failure)

    def record_partial_commit(self) -> SequencedResult | KeyedResult:
        return self._create_result(PARTIAL, None)

    def _create_result(self, status: int, body: bytes | None) -> SequencedResult | KeyedResult:
        request = self.request
        result = CallResult(request.sequence, self.checkpoint_count, status, body)
        if request.envelope is None or request.envelope.key is None:
            return SequencedResult(self.caller.id, request.expires_at, result)
        scope = self._get_result_scope() if status == SUCCEEDED else self.get_scope()
        return KeyedResult(request.envelope.key, result, self.fingerprint, *scope)

    def _get_result_scope(self) -> Scope:
        """An idempotency key's result outlives the scope that the key opens."""
        scope = self.get_scope()
        return Scope(None, scope.expires_at) if scope.name == self.message_id else scope

    def _pack_chunks(self) -> bytes:
        if self.chunks is None and self.window is not None:
            return _NO_CHUNKS
        return (self.chunks or EntryBuffer()).pack()

    # The frames for its caller.

    def encode_reply(self, reply: Any) -> bytes:
        if self.request.flags or type(reply) is Encoded:
            body = _encode_for_mode(reply, self.handler, self.request.flags & ENCODING_MODE_MASK)
        else:
            body = self.handler.reply_codec.encode(reply)
        if len(body) <= COMPRESSION_THRESHOLD_BYTES:
            return body
        return self.caller.connection.compress_body(body)

    async def send_chunk(self, chunk: Any, io: TurnIO) -> None:
        body = self.encode_reply(chunk)
        # A router doesn't retry a stream once it has a chunk, so then only a key can repeat it.
        is_repeatable = self.idempotency_key or not (
            self.window and self.window.has_received_credit
        )
        if self.handler.is_readonly or not is_repeatable:
            self.chunks = None
        else:
            self.chunks = self.chunks or EntryBuffer()
            if self.chunks.append(Entry("", REPLY, body)):
                await io.store_overflow(self, self.chunks, self._get_result_scope())
        await self._send_encoded_chunk(body, io)

    async def _send_encoded_chunk(self, body: bytes, io: TurnIO) -> None:
        if self.window is not None:
            await self.window.wait_for_capacity(self.caller.disconnected)
        await self.caller.connection.drain()  # a caller may give credit and still not read
        await io.wait_for_output_gate(self)
        self.window = self.window or FlowControlWindow()
        self.window.record_chunk(len(body))
        self.caller.connection.send(Chunk(self.request.sequence, body), len(body))
        if self.caller.disconnected.done():
            await asyncio.sleep(0)  # so that an endless stream still meets its deadline

    def send_reply(self, reply: bytes) -> None:
        request = self.request
        if request.envelope is not None and self.is_committed and request.envelope.call_chain:
            self.caller.connection.send(CommittedReply(request.sequence, reply), len(reply))
        else:
            self.caller.connection.send(Reply(request.sequence, reply), len(reply))

    def send_error(self, error: FarroError) -> None:
        self.caller.send_error(self.request.sequence, error)

    def redirect(self, holder: str | None = None) -> None:
        self.caller.send_redirect(self.request.sequence, holder)


def _encode_for_mode(reply: object, handler: Handler, encoding_mode: int) -> bytes:
    if type(reply) is Encoded:
        compression.check_size(len(body := reply.body), "the reply")
    elif encoding_mode == _NO_REPLY_TYPE:
        body = PLAIN_CODEC.encode(reply)
    else:
        body = handler.reply_codec.encode(reply)
    if encoding_mode == _NAMED_REPLY:
        body = b"[%b,%b]" % (PLAIN_CODEC.encode(_get_message_name(reply)), body)
        compression.check_size(len(body), "the reply")
    return body


def _get_message_name(reply: object) -> str:
    """Returns "" for a reply that is not a message."""
    if type(reply) is Encoded:
        return reply.name
    return type(reply).__name__ if is_message_class(type(reply)) else ""
