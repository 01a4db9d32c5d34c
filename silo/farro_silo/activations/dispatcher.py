"""Decides when each of an agent's turns starts, and when its outcome is sent.

1. An activation runs one exclusive turn at a time. The others wait in its mailbox, in order.
2. Once the agent is active, readonly and reentrant turns run interleaved with that turn.
3. The next turn starts as soon as the previous one's write is submitted. An outcome is sent once
   its write, and every earlier write of the agent, has committed.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Protocol

from farro.errors import (
    CallCycle,
    DeadlineExceeded,
    FarroError,
    NotDelivered,
    OutcomeUnknown,
    Unavailable,
)
from farro_client.deadline_timer import DeadlineTimer
from farro_silo.activations.activation import Activation, Turn, TurnWrite
from farro_silo.activations.lifecycle_turns import DeactivationTurn
from farro_silo.activations.scheduler import Scheduler
from farro_silo.activations.states import (
    ACQUIRING,
    DEACTIVATING,
    OWNED,
    REEXECUTE,
    RELEASING,
    VALID,
)

CANCEL_GRACE_SECONDS = 5.0

log = logging.getLogger("farro.turns")

type RunTurn = Callable[[Dispatcher, Turn, asyncio.Task[None]], Awaitable[Turn | None]]


class ActivationObserver(Protocol):
    """Is told when the dispatcher has finished with an activation."""

    def on_deactivated(self, activation: Activation) -> None:
        """Is called for an activation that has no agent and no turn left."""

    def on_released(self, activation: Activation) -> None:
        """Is called for an activation that is being handed over, and has nothing left to commit."""


class Dispatcher:
    """Moves the turns of all of a silo's activations through their states.

    Args:
        run_turn: `Runner.run`, which runs a turn, reports its outcome, and returns the next one.
        submit: `GroupCommitter.submit`. The outcome returns through `CommitOutcomeHandler`.
        create_context: Creates the context of a new task.
        own_variable_count: The number of context variables that `run_turn` sets for every turn.
    """

    def __init__(
        self,
        run_turn: RunTurn,
        submit: Callable[[TurnWrite], None],
        observer: ActivationObserver,
        create_context: Callable[[], Context] = Context,
        own_variable_count: int = 1,
    ) -> None:
        self.busy_activations: set[Activation] = set()
        """The activations that have a turn or a pending write."""
        self.in_flight_bytes = 0
        """The total estimated size of the turns whose outcome has not been sent."""
        self.is_draining = False
        self.scheduler = Scheduler[Dispatcher, Turn](
            self, run_turn, create_context, own_variable_count
        )
        self._submit = submit
        self._observer = observer
        self._deadline_timer = DeadlineTimer(self._cancel_expired_turns)
        self._grace_timers: dict[Turn, asyncio.TimerHandle] = {}
        self._progress: asyncio.Event | None = None
        self._is_aborted = False

    # Starting turns.

    def enqueue(self, turn: Turn) -> None:
        activation, busy_activations = turn.activation, self.busy_activations
        self.in_flight_bytes += turn.estimated_bytes
        activation.type_context.in_flight_bytes += turn.estimated_bytes
        if turn.deadline < self._deadline_timer.next_deadline:
            self._deadline_timer.schedule(turn.deadline)
        if activation.accept(turn, activation in busy_activations):
            busy_activations.add(activation)
            self.scheduler.add(turn)
        elif activation.exclusive_turn is None:
            self.resume(activation)

    def resume(self, activation: Activation) -> None:
        """Starts whatever `activation` should do next."""
        self.busy_activations.add(activation)
        if activation.mailbox and activation.type_context.definition.has_runs:
            self._start_control_turns(activation)
        if turn := self._select_next_turn(activation):
            self.scheduler.add(turn)
        self._notify_progress()

    def on_activated(self, turn: Turn) -> None:
        """Starts the interleaved turns that were waiting for `turn` to activate their agent."""
        activation = turn.activation
        for queued in activation.list_queued_turns() if activation.lifecycle is VALID else ():
            if queued.is_interleaved:
                activation.interleave(queued)
                self.scheduler.add(queued)
        if turn.is_interleaved:
            activation.interleave(turn)
            self.resume(activation)

    def is_waiting_for(self, turn: Turn) -> bool:
        """Returns whether a drain or a handoff is waiting for `turn` to end."""
        activation = turn.activation
        is_pinned = activation.type_context.definition.pinned
        return self.is_draining or (activation.ownership is not OWNED and not is_pinned)

    def _start_control_turns(self, activation: Activation) -> None:
        for queued in (
            activation.list_queued_turns() if activation.can_start_control_turns() else ()
        ):
            if queued.handler.is_control and queued.is_interleaved:
                activation.interleave(queued)
                self.scheduler.add(queued)

    def watch_deadline(self, turn: Turn) -> None:
        self._deadline_timer.schedule(turn.deadline)

    def deactivate(self, activation: Activation) -> None:
        """Deactivates `activation` once its running turns have committed."""
        activation.request_deactivation()
        self.resume(activation)

    def _select_next_turn(self, activation: Activation) -> Turn | None:
        """Returns the activation's next exclusive turn, if one can start now."""
        if activation.exclusive_turn is not None or self._is_aborted:
            return None
        if activation.ownership is ACQUIRING and activation.mailbox:
            return None
        definition = activation.type_context.definition
        is_releasing = activation.ownership is RELEASING and not activation.mailbox
        is_pinned = definition.pinned and activation.agent is not None
        if activation.lifecycle is not VALID or (is_releasing and not is_pinned):
            if not activation.can_deactivate():
                return None
            is_active = activation.agent is not None and activation.lifecycle is not DEACTIVATING
            if is_active and definition.has_deactivate_hook:
                activation.begin_deactivation(DeactivationTurn.create(activation))
                return activation.exclusive_turn
            activation.reset()
            if is_releasing:
                self._observer.on_released(activation)
        if activation.mailbox:
            return activation.dequeue_next()
        if not activation.pending_writes and not activation.interleaved_turns:
            activation.free_empty_queues()
            self.busy_activations.discard(activation)
            if activation.agent is None:
                self._observer.on_deactivated(activation)
        return None

    # Ending turns.

    def send_reply(self, turn: Turn, reply: bytes) -> None:
        type_context, byte_count = turn.activation.type_context, turn.estimated_bytes
        self.in_flight_bytes -= byte_count
        type_context.in_flight_bytes -= byte_count
        turn.send_reply(reply)
        stats = type_context.stats
        stats.turns_until_sample = remaining_count = stats.turns_until_sample - 1
        if not remaining_count:
            stats.record_sample(turn.activation.address, turn.arrived_at)

    def complete(self, write: TurnWrite) -> None:
        """Ends a turn with its final write. The outcome is sent at once if it is empty."""
        turn = write.turn
        activation = turn.activation
        has_changes = write.result or write.state is not None or write.effects or write.records
        if has_changes or (activation.pending_writes and not turn.uses_snapshot):
            activation.add_pending_write(write)
            self._submit(write)
        elif write.error is None:
            self.send_reply(turn, write.reply)
        else:
            self._send_error(turn, write.error)

    def fail(self, turn: Turn, error: FarroError) -> None:
        """Undoes a running turn, and ends it with `error` unless that is `REEXECUTE`."""
        if self._is_aborted:
            return
        if grace_timer := self._grace_timers.pop(turn, None):
            grace_timer.cancel()
        turn.activation.undo_changes(turn)
        if error is not REEXECUTE:
            self.complete(turn.build_failure_write(error))

    def finish_turn(self, turn: Turn) -> Turn | None:
        """Removes a turn that has stopped running, and returns the turn to start next."""
        activation = turn.activation
        activation.remove_running(turn)
        if self._progress is not None:
            self._notify_progress()
        if turn.cancel_reason is REEXECUTE:
            self.requeue(turn)
        elif activation.pending_writes is not None:
            if activation.mailbox is None:
                return None  # `on_committed` decides what comes next
        elif activation.is_idle():
            self.busy_activations.discard(activation)
            return None
        return self._select_next_turn(activation)

    def on_committed(self, write: TurnWrite) -> None:
        turn, activation = write.turn, write.turn.activation
        was_last = activation.pop_pending_write()
        if write.waiter is not None:
            if not write.waiter.done():
                write.waiter.set_result(None)
        elif write.error is None:
            self.send_reply(turn, write.reply)
        else:
            self._send_error(turn, write.error)
        if self._progress is not None:
            self._notify_progress()
        if was_last and activation.exclusive_turn is None:
            if activation.is_idle():
                self.busy_activations.discard(activation)
            else:
                self.resume(activation)

    def requeue(self, turn: Turn) -> None:
        turn.activation.requeue(turn)
        self.watch_deadline(turn)
        if turn.handler.is_control:
            self._start_control_turns(turn.activation)

    def _send_error(self, turn: Turn, error: FarroError) -> None:
        self.in_flight_bytes -= turn.estimated_bytes
        turn.activation.type_context.in_flight_bytes -= turn.estimated_bytes
        turn.send_error(error)
        turn.activation.type_context.stats.record_failure(turn.activation.address, turn.arrived_at)

    # Cancelling turns.

    def cancel(self, turn: Turn, reason: FarroError) -> None:
        activation = turn.activation
        if activation.find_queued_turn(turn.get_turn_id()) is turn:
            activation.remove_queued(turn)
            if turn.is_reexecution and isinstance(reason, NotDelivered):
                reason = OutcomeUnknown(f"the turn had begun, and then {reason}")
            elif isinstance(reason, CallCycle):
                activation.type_context.extend_ordering_window(turn.deadline)
            self._send_error(turn, reason)
            self.resume(activation)
        elif turn.cancel_reason is None:
            turn.cancel(reason)
            loop = asyncio.get_running_loop()
            self._grace_timers[turn] = loop.call_later(
                CANCEL_GRACE_SECONDS, self._abandon_stuck_turn, turn
            )
        elif turn.cancel_reason is REEXECUTE:
            turn.mark_cancelled(reason)

    def redirect(self, turn: Turn, holder: str | None = None) -> None:
        """Removes a queued turn, so that it is sent to its agent's owner, or else to `holder`."""
        turn.activation.remove_queued(turn)
        self.in_flight_bytes -= turn.estimated_bytes
        turn.activation.type_context.in_flight_bytes -= turn.estimated_bytes
        turn.redirect(holder)
        self._notify_progress()

    def begin_drain(self) -> None:
        self.is_draining = True

    def abort(self) -> None:
        """Cancels every turn and sends no outcome, so that callers retry on another silo."""
        self._is_aborted = True
        self._deadline_timer.cancel()
        for grace_timer in self._grace_timers.values():
            grace_timer.cancel()
        for activation in self.busy_activations:
            for turn in activation.iterate_running_turns():
                turn.cancel(OutcomeUnknown(f"the silo of {activation.address} stopped"))
                turn.force_cancel()

    def _abandon_stuck_turn(self, turn: Turn) -> None:
        activation = turn.activation
        log.error(
            "%s of %s is still running %g s after it was cancelled; abandoning its task",
            turn.handler.function.__qualname__,
            activation.address,
            CANCEL_GRACE_SECONDS,
        )
        if turn.cancel_reason is REEXECUTE:
            turn.mark_cancelled(
                OutcomeUnknown(f"a turn of {activation.address} had to run again, and did not stop")
            )
        if turn is activation.exclusive_turn:
            activation.drop_agent()
        elif (
            activation.type_context.definition.is_mirrored
            and len(activation.interleaved_turns or ()) > 1
        ):
            activation.get_shared_state().add_writer(turn)  # its handler won't undo its changes
        assert turn.cancel_reason is not None
        turn.force_cancel()
        turn.bind(None)
        self.fail(turn, turn.cancel_reason)
        if next_turn := self.finish_turn(turn):
            self.scheduler.add(next_turn)

    def _cancel_expired_turns(self, now: float) -> float:
        """Returns the earliest deadline that has not passed."""
        next_deadline = math.inf
        for activation in list(self.busy_activations):
            for turns, error_class in (
                (activation.list_queued_turns(), Unavailable),
                (list(activation.iterate_running_turns()), DeadlineExceeded),
            ):
                for turn in turns:
                    if turn.deadline > now:
                        next_deadline = min(next_deadline, turn.deadline)
                    else:
                        self.cancel(
                            turn, error_class(f"the deadline passed at {activation.address}")
                        )
        return next_deadline

    # Waiting.

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, which is checked again whenever a turn ends or a write commits."""
        while not condition():
            self._progress = self._progress or asyncio.Event()
            await self._progress.wait()

    def _notify_progress(self) -> None:
        if self._progress is not None:
            self._progress.set()
            self._progress = None
