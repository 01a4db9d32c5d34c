"""Decides what becomes of a request: it gets a turn, is rejected, or is redirected."""

from collections.abc import Hashable

from farro.agent_type import create_no_handler_error
from farro.codec.codec import COMPRESSED_PREFIX
from farro.codec.compression import get_decompressed_size
from farro.errors import (
    FarroError,
    InvalidMessage,
    OutcomeUnknown,
    Overloaded,
    TooLarge,
    Unavailable,
)
from farro.handlers import Handler
from farro.ids import check_message_name
from farro.limits import MAX_TIMEOUT, MAX_VALUE_BYTES
from farro.management import DELETE_MESSAGE
from farro_client.protocol.frames import DIRECT, ENCODING_MODE_MASK, RETRY, NotReadonly, Request
from farro_silo.activations.activation import Activation
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.lifecycle_turns import DELETE_HANDLER
from farro_silo.activations.states import ACQUIRING, OWNED
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.calls.call_turn import CallTurn
from farro_silo.calls.caller import Caller
from farro_silo.calls.deduplication import may_be_duplicate
from farro_silo.calls.drain import Drain
from farro_silo.calls.validation import (
    DECLARE_MESSAGE,
    check_not_cyclic,
    check_request,
)
from farro_silo.cluster.ownership import OwnershipTracker, can_run_at_holder
from farro_silo.limits import MAX_IN_FLIGHT_BYTES, TURN_OVERHEAD_BYTES, get_reserved_bytes

MAX_MAILBOX_LENGTH = 10_000

_BUILTIN_MESSAGES = frozenset({DECLARE_MESSAGE, DELETE_MESSAGE})


class Admission:
    """Turns requests into `CallTurn`s on the activations that should run them."""

    def __init__(
        self, catalog: Catalog, dispatcher: Dispatcher, ownership: OwnershipTracker, drain: Drain
    ) -> None:
        self._catalog = catalog
        self._types = catalog.types
        self._dispatcher = dispatcher
        self._ownership = ownership
        self._drain = drain

    def admit(self, request: Request, caller: Caller, now: float) -> None:
        address, body, timeout = request.target, request.body, request.timeout
        dispatcher = self._dispatcher
        type_context = self._types.get(address.partition("/")[0])
        if type_context is None:
            caller.send_redirect(request.sequence)
            return
        try:
            handler = type_context.handlers.get(request.name) or _get_catch_all(
                type_context, request
            )
            if not 0.0 < timeout <= MAX_TIMEOUT:
                timeout = _clamp_timeout(request)
            activation = type_context.activations.get(address)
            is_interleaved, needs_prepare = (
                handler.is_interleaved or type_context.is_reentrant,
                False,
            )
            if (
                request.envelope is not None
                or request.flags > ENCODING_MODE_MASK  # it has RETRY, STREAM or DIRECT
                or handler.is_streaming
                or request.name in _BUILTIN_MESSAGES
            ):
                is_interleaved &= handler is not DELETE_HANDLER
                check_request(request, handler, caller.is_silo)
                if _try_handle_without_turn(request, caller, handler, activation):
                    return
                if not is_interleaved:
                    check_not_cyclic(request)
                needs_prepare = _needs_prepare(request, handler, type_context)
            is_compressed = body.startswith(COMPRESSED_PREFIX)
            body_bytes = get_decompressed_size(body) if is_compressed else len(body)
            estimated_bytes = TURN_OVERHEAD_BYTES + body_bytes
            if (
                dispatcher.in_flight_bytes + estimated_bytes > MAX_IN_FLIGHT_BYTES
                and type_context.in_flight_bytes >= get_reserved_bytes(len(self._types))
            ) or body_bytes > MAX_VALUE_BYTES:
                raise _create_size_error(request, body_bytes, type_context)
            if activation is None or activation.ownership is not OWNED or dispatcher.is_draining:
                activation = self._resolve_activation(
                    request, caller, handler, type_context, is_interleaved
                )
                if activation is None:
                    return
            if activation.exclusive_turn or activation.mailbox or activation.interleaved_turns:
                _check_can_queue(request, caller, handler, activation)
        except FarroError as error:
            caller.send_error(request.sequence, error)
            type_context.extend_ordering_window(now + min(timeout, MAX_TIMEOUT))
            return
        activation.mark_used(now)
        dispatcher.enqueue(
            CallTurn(
                activation,
                handler,
                now + timeout,
                now,
                estimated_bytes,
                is_interleaved,
                needs_prepare,
                request=request,
                caller=caller,
            )
        )

    def find_turn(self, address: str, key: Hashable) -> CallTurn | None:
        activation = self._catalog.find(address)
        turn = activation.find_turn(key) if activation else None
        return turn if isinstance(turn, CallTurn) else None

    def cancel_call(self, address: str, key: Hashable) -> None:
        if turn := self.find_turn(address, key):
            self._dispatcher.cancel(turn, OutcomeUnknown("the caller cancelled the call"))

    def _resolve_activation(
        self,
        request: Request,
        caller: Caller,
        handler: Handler,
        type_context: AgentTypeContext[Activation],
        is_interleaved: bool,
    ) -> Activation | None:
        """Creates a request's activation, or finds it during a handoff or a drain.

        Returns None if the request has been redirected or deferred.
        """
        address, ownership = request.target, self._ownership
        activation = type_context.activations.get(address)
        is_draining = self._dispatcher.is_draining
        if activation is None and not is_draining and ownership.owns_without_handoff(address):
            return ownership.create_activation(type_context, address, OWNED)
        call_chain = request.envelope.call_chain if request.envelope else ()
        prefers_holder = can_run_at_holder(address, handler, call_chain)
        # The deadlock detector sends an interleaved nested call here if a moving turn awaits it.
        can_run_on_holder = prefers_holder or (is_interleaved and bool(call_chain))
        if (
            activation
            and request.flags & DIRECT
            and ownership.is_still_serving(activation, can_run_on_holder)
        ):
            return activation
        if not ownership.owns(type_context, address):
            caller.send_redirect(request.sequence)
            return None
        if is_draining and self._drain.try_defer(request, caller):
            return None
        if activation is not None and activation.ownership is OWNED:
            return activation
        if holder := ownership.find_serving_holder(address, prefers_holder):
            caller.send_redirect(request.sequence, holder)
            return None
        if activation is not None and activation.ownership is ACQUIRING:
            return activation
        return ownership.claim(type_context, address)


def _get_catch_all(type_context: AgentTypeContext, request: Request) -> Handler:
    if (handler := type_context.handlers.get(None)) is None:
        raise create_no_handler_error(type_context.definition.record, request.name)
    check_message_name(request.name)
    return handler


def _clamp_timeout(request: Request) -> float:
    if request.timeout > 0:
        return MAX_TIMEOUT
    raise Unavailable(f"the timeout of {request.name} to {request.target} expired before admission")


def _try_handle_without_turn(
    request: Request, caller: Caller, handler: Handler, activation: Activation | None
) -> bool:
    """Corrects a sender that expected a readonly handler, or joins a retry to its first attempt."""
    if request.envelope and request.envelope.expects_readonly and not handler.is_readonly:
        caller.connection.send(NotReadonly(request.sequence))
        return True
    turn_id = (caller.id, request.sequence)
    if (
        request.flags & RETRY
        and activation
        and (first_attempt := _find_unanswered(activation, turn_id))
    ):
        first_attempt.rebind_caller(caller)
        return True
    return False


def _find_unanswered(activation: Activation, key: Hashable) -> CallTurn | None:
    committing = (write.turn for write in activation.pending_writes or ())
    turn = activation.find_turn(key) or next(
        (turn for turn in committing if turn.get_turn_id() == key), None
    )
    return turn if isinstance(turn, CallTurn) else None


def _needs_prepare(request: Request, handler: Handler, type_context: AgentTypeContext) -> bool:
    if request.envelope is not None and request.envelope.follows_retry:
        return True
    has_key = request.envelope is not None and request.envelope.key is not None
    return (
        may_be_duplicate(request)
        or handler is DELETE_HANDLER
        or (has_key and (type_context.is_reentrant or handler.is_control))
    )


def _create_size_error(
    request: Request, body_bytes: int, type_context: AgentTypeContext
) -> FarroError:
    if body_bytes > MAX_VALUE_BYTES:
        return TooLarge(f"the message takes {body_bytes:,} bytes; the limit is {MAX_VALUE_BYTES:,}")
    return Overloaded(
        f"the silo of {request.target} has too many calls in flight: the limit is "
        f"{MAX_IN_FLIGHT_BYTES:,} bytes, each counted as its message plus {TURN_OVERHEAD_BYTES:,}, "
        f"and the type {type_context.definition.name} has {type_context.in_flight_bytes:,}"
    )


def _check_can_queue(
    request: Request, caller: Caller, handler: Handler, activation: Activation
) -> None:
    if activation.find_turn((caller.id, request.sequence)) is not None:
        raise InvalidMessage(f"duplicate sequence number {request.sequence} for {request.target}")
    if len(activation.mailbox or ()) >= MAX_MAILBOX_LENGTH and not handler.is_interleaved:
        raise Overloaded(f"{request.target} has {MAX_MAILBOX_LENGTH:,} calls waiting")
