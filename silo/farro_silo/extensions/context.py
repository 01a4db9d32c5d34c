"""A turn as an integration sees it, which is more than a handler's `Context` shows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import msgspec

from farro.agent import Agent, current_turn
from farro.ids import AgentId, TopicId
from farro.stored_message import StreamRange, UnconfirmedEntry
from farro_client.protocol.frames import Envelope, sanitize_error_text
from farro_silo.activations.activation import Activation
from farro_silo.activations.context import TurnHandle, get_turn_handle
from farro_silo.activations.nested_calls import NestedCall
from farro_silo.activations.states import REEXECUTE, VALID
from farro_silo.calls.call_turn import CallTurn
from farro_silo.delivery.delivery_turn import DeliveryTurn
from farro_silo.fence_lease import FenceLease
from farro_silo.store.unconfirmed import UnconfirmedRows


class SequencedCall(msgspec.Struct, gc=False):
    """A call with no idempotency key, which its router can retry until `expires_at`."""

    sender: str
    sequence: int
    target: str
    started_at: float
    expires_at: float


class ActivationHandle:
    """Refers to an activation after the turn that created the handle has ended."""

    __slots__ = ("_activation", "_lease")

    def __init__(self, activation: Activation, lease: FenceLease) -> None:
        self._activation = activation
        self._lease = lease

    def is_serving(self) -> bool:
        """Returns whether the agent is active on this silo, and a turn could start now."""
        activation = self._activation
        return (
            activation.agent is not None
            and activation.lifecycle is VALID
            and self._lease.is_valid()
        )


class ExtendedContext:
    """One running turn. Two contexts of the same turn are equal."""

    __slots__ = ("_handle", "_turn")

    def __init__(self, handle: TurnHandle) -> None:
        self._handle = handle
        self._turn = handle.turn

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExtendedContext) and other._turn is self._turn

    def __hash__(self) -> int:
        return id(self._turn)

    # The message.

    @property
    def agent(self) -> AgentId:
        return self._turn.activation.id

    @property
    def address(self) -> str:
        return self._turn.activation.address

    @property
    def instance(self) -> Agent[Any] | None:
        return self._turn.instance

    @property
    def message_id(self) -> str:
        return self._turn.message_id

    @property
    def sender(self) -> AgentId | None:
        return self._turn.sender

    @property
    def topic(self) -> TopicId | None:
        return self._turn.topic

    @property
    def headers(self) -> dict[str, str] | None:
        return self._turn.headers

    @property
    def is_call(self) -> bool:
        """Whether a caller waits for the reply. Otherwise the message is a stored one."""
        return self._turn.is_call

    @property
    def has_key(self) -> bool:
        """Whether the message is a call that its sender can repeat under the same `message_id`."""
        return isinstance(self._turn, CallTurn) and self._turn.idempotency_key is not None

    @property
    def may_be_duplicate(self) -> bool:
        return self._turn.may_have_run()

    def find_sequenced_call(self) -> SequencedCall | None:
        turn = self._turn
        if not isinstance(turn, CallTurn) or turn.idempotency_key is not None:
            return None
        request, activation = turn.request, turn.activation
        now = activation.type_context.get_time()
        return SequencedCall(
            turn.caller.id, request.sequence, activation.address, now, request.expires_at
        )

    # The turn's state.

    @property
    def is_ended(self) -> bool:
        return self._turn.is_ended

    @property
    def is_cancelled(self) -> bool:
        return self._turn.cancel_reason is not None

    @property
    def is_rolled_back(self) -> bool:
        """Whether the turn was cancelled in order to run again."""
        return self._turn.cancel_reason is REEXECUTE

    @property
    def store_clock(self) -> Callable[[], float]:
        """A function that returns the store's time, and that stays valid after the turn ends."""
        return self._turn.activation.type_context.get_time

    def set_cancel_callback(self, callback: Callable[[], None]) -> None:
        """Has cancellation call `callback`, and cancel the task only after a grace period."""
        self._turn.set_cancel_callback(callback)

    def get_activation_handle(self) -> ActivationHandle:
        return ActivationHandle(self._turn.activation, self._handle.operations.writer.lease)

    # Effects.

    def require_commit(self) -> None:
        """Has the turn's outcome committed, even if it changes no state."""
        self._handle.operations.nested_calls.count_effect(self._turn)

    def mark_state_modified(self) -> None:
        """Records that the state of a mirrored, reentrant agent may hold a change by this turn."""
        turn = self._turn
        if not turn.is_ended or turn.task is not None:
            turn.activation.get_shared_state().add_writer(turn)

    async def prepare_effect(self) -> None:
        """Waits until all that the turn has read is committed, so that an event may leave."""
        await self._handle.operations.nested_calls.prepare_effect(self._turn)

    async def send_call(self, call: NestedCall) -> bytes:
        """Sends a nested call for `EncodedSender.call`, which is what an integration uses."""
        return await self._handle.operations.nested_calls.call(self._turn, call)

    def create_effect_envelope(self, *content: str | bytes) -> Envelope:
        """Counts an effect, and returns an envelope whose key a re-run with `content` repeats."""
        self.require_commit()
        return self._handle.operations.nested_calls.derive_envelope(self._turn, *content)

    # Messages that are relayed to another process.

    @property
    def unconfirmed_rows(self) -> UnconfirmedRows:
        return self._handle.operations.writer.store.unconfirmed

    def keep_unconfirmed(
        self, stream_id: str, sequence: int, on_committed: Callable[[], None]
    ) -> None:
        """Has the commit that acknowledges the turn's message keep it as an unconfirmed one."""
        turn = self._turn
        assert isinstance(turn, DeliveryTurn)
        entry = UnconfirmedEntry(turn.message, stream_id, sequence, turn.batch.config.incarnation)
        turn.get_effects().unconfirmed.append(entry)
        turn.on_committed = on_committed

    def remove_unconfirmed(self, stream_range: StreamRange) -> None:
        """Deletes `stream_range`, or makes it dead letters, with the turn's next commit."""
        if stream_range.reason is not None:
            stream_range = replace(stream_range, reason=sanitize_error_text(stream_range.reason))
        self._turn.get_effects().removed_unconfirmed.append(stream_range)

    # Stored messages.

    @property
    def is_delivery_blocked(self) -> bool:
        """Whether an earlier message in the agent's inbox has been left there."""
        return isinstance(self._turn, DeliveryTurn) and self._turn.batch.is_blocked

    def nack(self) -> None:
        """Leaves the message, and those behind it, in the store."""
        assert isinstance(self._turn, DeliveryTurn)
        self._turn.nack()

    async def has_earlier_message(self, targets: Iterable[str]) -> bool:
        """Returns whether the inbox of any of `targets` begins with an older message."""
        assert isinstance(self._turn, DeliveryTurn)
        message, messages = self._turn.message, self._handle.operations.writer.store.messages
        heads = await messages.list_inbox_pages(dict.fromkeys(targets, math.inf), 1)
        return any(head.row_id < message.row_id and head.id != message.id for head in heads)


def find_context() -> ExtendedContext | None:
    """Returns the context of the running turn, or None outside any."""
    handle = current_turn.get(None)
    return ExtendedContext(handle) if isinstance(handle, TurnHandle) else None


def get_context() -> ExtendedContext:
    """Returns the context of the running turn. Raises `TurnEnded` outside any."""
    return ExtendedContext(get_turn_handle())
