"""Sends a turn's calls and streams through its step log, which implements the replay rule."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from time import monotonic

import msgspec

from farro.errors import CallCycle, FarroError, OutcomeUnknown, Unavailable
from farro.limits import MAX_CALL_DEPTH, MAX_TIMEOUT
from farro.sender import NO_REPLAY, OutgoingMiddleware
from farro_client.protocol.frames import Envelope, decode_error, encode_error
from farro_client.protocol.idempotency import hash_idempotency_key
from farro_client.routing.pending_calls import HandlerNotReadonly, PendingCall
from farro_client.routing.router import Router
from farro_client.tracing import TraceHeaderSource
from farro_silo.activations.activation import Turn
from farro_silo.activations.call_tracker import CallTracker
from farro_silo.activations.states import ACTIVATING, RUNNING
from farro_silo.activations.step_attempt import find_current_step, qualify_key
from farro_silo.activations.step_log import (
    CHUNKS,
    ERROR,
    REPLY,
    Entry,
    EntryBuffer,
    EntryDetails,
    KeySequence,
    StepLog,
    read_entries,
)
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.store.registry_cache import RegistryCache

READONLY_PREFIX = "~"
"""Starts a readonly turn's entry in a call chain: a call back to its agent need not wait for it."""


class NestedCall(msgspec.Struct, gc=False):
    """A call that a turn makes."""

    target: str
    name: str
    body: bytes
    flags: int
    timeout: float | None
    idempotency_key: str | None
    headers: dict[str, str] | None = None
    is_readonly: bool | None = None
    """Whether the target's handler is readonly; None while this silo doesn't know its type."""


_EFFECT = NestedCall("", "", b"", 0, None, None, is_readonly=False)


class NestedCallSender:
    """Replays a nested call from its turn's step log, or else sends it and logs its result."""

    def __init__(
        self,
        router: Router,
        writer: TurnWriter,
        hosted_types: Mapping[str, AgentTypeContext],
        registry: RegistryCache,
        middleware: Sequence[OutgoingMiddleware],
        get_trace_headers: TraceHeaderSource | None,
    ) -> None:
        self.middleware = middleware
        self.get_trace_headers = get_trace_headers
        self._router = router
        self._cancel_call = router.cancel_call
        self._writer = writer
        self._hosted_types = hosted_types
        self._registry = registry

    async def call(self, turn: Turn, call: NestedCall) -> bytes:
        tracker, log = self.open_step_log(turn)
        envelope, entry_key = self._create_envelope(turn, log, call)
        started_at = turn.activation.type_context.get_time() if turn.handler.is_run else None
        while True:
            if not self._can_send_now(turn, log, call, entry_key) and (
                entry := await self._replay_or_flush(turn, log, call, entry_key)
            ):
                tracker.effect_count += not call.is_readonly
                return _get_reply(entry)
            pending = self._start_call(turn, tracker, call, envelope)
            try:
                reply = await self._router.wait_for_reply(pending)
                break
            except HandlerNotReadonly:
                call.is_readonly = False
            except FarroError as error:
                details = _describe_call(turn, call, started_at)
                if entry_key and (
                    buffer := log.append(
                        Entry(entry_key, ERROR, encode_error(error), details), False
                    )
                ):
                    await self._writer.store_overflow(turn, buffer, log.scope)
                raise
            finally:
                tracker.pending_calls.discard(pending)
        is_effect = not call.is_readonly
        tracker.effect_count -= is_effect and not pending.is_committed
        details = None if started_at is None else _describe_call(turn, call, started_at)
        if entry_key and (buffer := log.append(Entry(entry_key, REPLY, reply, details), is_effect)):
            await self._writer.store_overflow(turn, buffer, log.scope)
        return reply

    async def stream(self, turn: Turn, call: NestedCall) -> AsyncGenerator[bytes]:
        tracker, log = self.open_step_log(turn)
        envelope, entry_key = self._create_envelope(turn, log, call)
        if recorded := await self._replay_or_flush(turn, log, call, entry_key):
            tracker.effect_count += not call.is_readonly
            async for entry in read_entries(self._writer.store.step_logs, recorded.body):
                yield _get_reply(entry)
            return
        chunk_buffer, failure = EntryBuffer(), None
        started_at = turn.activation.type_context.get_time() if turn.handler.is_run else None
        while True:
            pending = self._start_call(turn, tracker, call, envelope)
            try:
                async with aclosing(self._router.receive_chunks(pending)) as chunks:
                    async for chunk in chunks:
                        if entry_key and chunk_buffer.append(Entry("", REPLY, chunk)):
                            await self._writer.store_overflow(turn, chunk_buffer, log.scope)
                        yield chunk
            except HandlerNotReadonly:
                call.is_readonly = False
                await self._replay_or_flush(turn, log, call, None)
                continue
            except FarroError as error:
                failure = error
                chunk_buffer.append(Entry("", ERROR, encode_error(error)))
            except GeneratorExit:
                if entry_key:
                    closed = OutcomeUnknown(
                        f"an earlier attempt closed the stream from {call.target}"
                    )
                    packed = chunk_buffer.pack(Entry("", ERROR, encode_error(closed)))
                    log.append(Entry(entry_key, CHUNKS, packed), False)
                raise
            finally:
                tracker.pending_calls.discard(pending)
            break
        is_successful_effect = not call.is_readonly and failure is None
        tracker.effect_count -= is_successful_effect and not pending.is_committed
        if entry_key and (
            buffer := log.append(
                Entry(
                    entry_key, CHUNKS, chunk_buffer.pack(), _describe_call(turn, call, started_at)
                ),
                is_successful_effect,
            )
        ):
            await self._writer.store_overflow(turn, buffer, log.scope)
        if failure is not None:
            raise failure

    async def prepare_effect(self, turn: Turn) -> None:
        """Waits until an effect that is not a nested call, such as an event, may leave."""
        await self.replay_or_begin_effect(turn, self.open_step_log(turn)[1], None)

    async def replay_or_begin_effect(
        self, turn: Turn, log: StepLog, entry_key: str | None
    ) -> Entry | None:
        """Returns the recorded result of `entry_key`, or else waits until an effect may begin."""
        if not self._can_send_now(turn, log, _EFFECT, entry_key) and (
            entry := await self._replay_or_flush(turn, log, _EFFECT, entry_key)
        ):
            return entry
        turn.check_order()
        return None

    def count_effect(self, turn: Turn) -> None:
        """Counts an effect that is not a nested call, so that the turn's outcome is committed."""
        turn.check_order()
        (turn.call_tracker or turn.track_calls(CallTracker(self._cancel_call))).effect_count += 1

    def derive_envelope(self, turn: Turn, *content: str | bytes) -> Envelope:
        """Returns an envelope whose key is the same when a re-run sends the same `content`."""
        return _derive_envelope(turn, self.open_step_log(turn)[1], *content)

    def open_step_log(self, turn: Turn) -> tuple[CallTracker, StepLog]:
        tracker = turn.call_tracker or turn.track_calls(CallTracker(self._cancel_call))
        if tracker.step_log is None:
            key_seed = f"{turn.get_replay_id()} {turn.checkpoint_count} {turn.activation.address}"
            if turn.state is ACTIVATING:
                key_seed += " on_activate"  # only some attempts at a message run the hook
            has_checkpointed = turn.checkpoint_count > turn.initial_checkpoint_count
            is_new = has_checkpointed or not turn.may_have_run()
            tracker.has_used_step_log = True
            tracker.step_log = StepLog(key_seed, turn.get_scope(), is_new)
        return tracker, tracker.step_log

    def _create_envelope(
        self, turn: Turn, log: StepLog, call: NestedCall
    ) -> tuple[Envelope, str | None]:
        """Returns the call's envelope, and the key of its log entry unless it is never replayed."""
        call.is_readonly, entry_key = self._is_readonly(call), None
        if call.idempotency_key is not None:
            key = hash_idempotency_key("call", call.target, call.name, call.idempotency_key)
            envelope = Envelope(turn.activation.address, key=key)
            envelope.scope, envelope.expires_at = log.scope
            if not call.flags & NO_REPLAY:
                entry_key = _get_keys(turn, log).derive_key(key)
        elif call.flags & NO_REPLAY:
            envelope = Envelope(turn.activation.address)
        else:
            envelope = _derive_envelope(turn, log, call.target, call.name, call.body)
            entry_key = envelope.key
        # What on_activate reads outlasts this message, so it is never a replayed result.
        if entry_key is None or turn.state is ACTIVATING:
            return envelope, None
        # A step's next attempt calls again. The target deduplicates an effect by `envelope.key`.
        if step := find_current_step(turn):
            entry_key = qualify_key(entry_key, step, turn.get_attempt_id())
        return envelope, entry_key

    def _is_readonly(self, call: NestedCall) -> bool | None:
        agent_type = call.target.partition("/")[0]
        if type_context := self._hosted_types.get(agent_type):
            handler = type_context.handlers.get(call.name) or type_context.handlers.get(None)
            return handler is not None and handler.is_readonly
        names = self._registry.readonly_messages.get(agent_type)
        return None if names is None else call.name in names

    def _can_send_now(
        self, turn: Turn, log: StepLog, call: NestedCall, entry_key: str | None
    ) -> bool:
        """Returns whether `_replay_or_flush` would have nothing to do."""
        return (
            turn.state is RUNNING
            and not turn.activation.pending_writes
            and call.is_readonly is not None
            and log.is_ready(not call.is_readonly, entry_key)
            and (call.is_readonly or not turn.must_record_order())
            and self._writer.lease.is_valid()
        )

    async def _replay_or_flush(
        self, turn: Turn, log: StepLog, call: NestedCall, entry_key: str | None
    ) -> Entry | None:
        """Returns the call's recorded result, or else waits until the call may leave."""
        tracker = turn.call_tracker
        assert tracker is not None
        tracker.preparing_call_count += 1
        try:
            return await self._prepare_call(turn, log, call, entry_key)
        finally:
            tracker.preparing_call_count -= 1
            if tracker.suspender is not None:
                tracker.suspender.schedule_check()

    async def _prepare_call(
        self, turn: Turn, log: StepLog, call: NestedCall, entry_key: str | None
    ) -> Entry | None:
        turn.check_running()
        finished_count = log.entry_count
        async with log.acquire_send_lock():
            if call.is_readonly is None:
                await self._registry.refresh()
                call.is_readonly = bool(self._is_readonly(call))
            entry = entry_key and await log.pop_recorded(self._writer.store.step_logs, entry_key)
            if entry and not (entry.kind == ERROR and turn.retries_error(entry)):
                return entry
            if not call.is_readonly:
                turn.check_running()
                if turn.must_record_order():
                    write = turn.build_empty_write()
                    turn.record_order(write)
                    self._writer.submit(write)  # the output gate waits for it
                await log.flush(finished_count, partial(self._writer.commit_log_row, turn))
            await self._writer.wait_for_output_gate(turn)
            return None

    def _start_call(
        self, turn: Turn, tracker: CallTracker, call: NestedCall, envelope: Envelope
    ) -> PendingCall:
        address = turn.activation.address
        is_concurrent_read = turn.uses_snapshot and turn.is_interleaved
        chain = (*turn.call_chain, READONLY_PREFIX + address if is_concurrent_read else address)
        if len(chain) > MAX_CALL_DEPTH:
            raise CallCycle(
                f"calls are nested over {MAX_CALL_DEPTH} deep, from {chain[0]} to {address}"
            )
        remaining_seconds = min(turn.deadline - monotonic(), MAX_TIMEOUT)
        if remaining_seconds <= 0:
            raise Unavailable(
                f"{call.name} was not sent to {call.target}: the deadline of {address} has passed"
            )
        if not call.is_readonly:
            turn.check_order()
            tracker.effect_count += 1
        envelope.call_chain, envelope.expects_readonly = chain, bool(call.is_readonly)
        envelope.headers = call.headers or (
            self.get_trace_headers() if self.get_trace_headers else None
        )
        timeout = (
            remaining_seconds if call.timeout is None else min(call.timeout, remaining_seconds)
        )
        pending = self._router.start_call(
            call.target, call.name, call.body, call.flags, timeout, envelope
        )
        tracker.pending_calls.add(pending)
        return pending


def _get_keys(turn: Turn, log: StepLog) -> KeySequence:
    step = find_current_step(turn)
    return log.keys if step is None else step.keys


def _derive_envelope(turn: Turn, log: StepLog, *content: str | bytes) -> Envelope:
    scope, expires_at = log.scope
    keys = _get_keys(turn, log)
    key = keys.derive_key(*content)
    if scope is None:
        key = f"{expires_at:x}{key}"  # the store inserts keys much faster in ascending order
    # Inside a step, an earlier attempt at that step may have made the call.
    may_be_duplicate = not log.is_new or keys is not log.keys
    return Envelope(
        turn.activation.address,
        (),
        key,
        True,
        scope,
        expires_at,
        may_be_duplicate,
        turn.follows_retry(),
    )


def _describe_call(turn: Turn, call: NestedCall, started_at: float | None) -> EntryDetails | None:
    """`started_at` is None unless the turn keeps a history."""
    if started_at is None:
        return None
    ended_at = turn.activation.type_context.get_time()
    return EntryDetails("call", f"{call.name} to {call.target}", turn.attempt, started_at, ended_at)


def _get_reply(entry: Entry) -> bytes:
    if entry.kind == ERROR:
        raise decode_error(entry.body)
    return entry.body
