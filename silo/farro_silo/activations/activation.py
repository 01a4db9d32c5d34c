"""The two state machines of a silo, `Activation` and `Turn`, with all of their transitions.

No other module assigns their fields. Nothing here does I/O: the dispatcher and the runner decide
when each transition happens. docs/architecture.md has the diagrams.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar, Final, Protocol

import msgspec

from farro.agent import Agent
from farro.context import Context
from farro.effects import Effects
from farro.errors import DefinitionError, FarroError, InvalidValue, TurnEnded
from farro.handlers import Handler
from farro.ids import AgentId, TopicId
from farro_silo.activations.call_tracker import CallTracker
from farro_silo.activations.shared_state import SharedState
from farro_silo.activations.state_cache import StateCache
from farro_silo.activations.states import (
    ACQUIRING,
    ACTIVATING,
    CANCELLED,
    COMPLETED,
    DEACTIVATING,
    DEACTIVATION_REQUESTED,
    DELETED,
    OWNED,
    QUEUED,
    RELEASED,
    RELEASING,
    RUNNING,
    VALID,
    Lifecycle,
    Ownership,
    TurnState,
)
from farro_silo.activations.step_attempt import StepAttempt, find_current_step
from farro_silo.activations.step_log import Entry, EntryBuffer, Scope
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.commits.write import Record, Write
from farro_silo.store import Store
from farro_silo.store.crashes import MarkerDeletion


@dataclass(slots=True, eq=False, repr=False)
class Activation:
    """One agent in this silo's memory, with the turns that it has accepted.

    At most one turn is *exclusive*, and the others wait in the mailbox. Readonly and reentrant
    turns are *interleaved*: they run concurrently with it.
    """

    address: str
    id: AgentId
    type_context: AgentTypeContext[Activation]
    state_cache: StateCache
    ownership: Ownership = OWNED
    lifecycle: Lifecycle = VALID
    last_used_at: float = 0.0
    agent: Agent[Any] | None = None
    """None until a turn has activated the agent."""
    exclusive_turn: Turn | None = None
    mailbox: OrderedDict[Hashable, Turn] | None = None
    interleaved_turns: dict[Hashable, Turn] | None = None
    pending_writes: list[TurnWrite] | None = None
    """The writes that the committer has not yet reported, in order."""
    shared_state: SharedState[Turn] | None = None
    runs: ActivationRuns | None = None
    """None until a turn has needed the agent's unfinished runs."""
    runs_generation: int = 0
    """Rises whenever `runs` is attached."""

    # Queries.

    def iterate_running_turns(self) -> Iterator[Turn]:
        if self.exclusive_turn is not None:
            yield self.exclusive_turn
        if self.interleaved_turns:
            yield from self.interleaved_turns.values()

    def list_queued_turns(self) -> list[Turn]:
        return list(self.mailbox.values()) if self.mailbox else []

    def find_turn(self, key: Hashable) -> Turn | None:
        """Returns the queued or running turn that has `key`."""
        if self.exclusive_turn is not None and self.exclusive_turn.get_turn_id() == key:
            return self.exclusive_turn
        return self.find_queued_turn(key) or (self.interleaved_turns or {}).get(key)

    def find_queued_turn(self, key: Hashable) -> Turn | None:
        return self.mailbox.get(key) if self.mailbox else None

    def has_interleaved_writers(self, excluded: Turn | None = None) -> bool:
        turns = (turn for turn in (self.interleaved_turns or {}).values() if turn is not excluded)
        return any(not (turn.handler.is_readonly or turn.handler.is_control) for turn in turns)

    def can_deactivate(self) -> bool:
        """Returns whether no turn can still commit, or has yet to take its snapshot."""
        turns = (self.interleaved_turns or {}).values()
        is_busy = self.exclusive_turn or self.pending_writes
        return not is_busy and all(turn.uses_snapshot for turn in turns)

    def can_start_control_turns(self) -> bool:
        """They wait only for a handoff, and for a deactivation that no turn holds up."""
        if self.ownership is ACQUIRING:
            return False
        is_held_up = self.exclusive_turn is not None and self.lifecycle is not DEACTIVATING
        return self.lifecycle is VALID or is_held_up or self.has_interleaved_writers()

    def is_idle(self) -> bool:
        """Returns whether the agent is active, and has no work but its pending writes."""
        if self.interleaved_turns or self.exclusive_turn is not None or self.mailbox is not None:
            return False
        return self.lifecycle is VALID and self.ownership is OWNED and self.agent is not None

    # Transitions of ownership.

    def begin_acquiring(self) -> None:
        self.ownership = ACQUIRING

    def acquire(self) -> None:
        self.ownership = OWNED

    def begin_releasing(self) -> None:
        self.ownership = RELEASING

    def release(self) -> None:
        self.ownership = RELEASED

    # Transitions of the life cycle.

    def activate(self, agent: Agent[Any]) -> None:
        self.agent = agent

    def mark_used(self, now: float) -> None:
        self.last_used_at = now
        self.type_context.activations.move_to_end(self.address)

    def request_deactivation(self, lifecycle: Lifecycle = DEACTIVATION_REQUESTED) -> None:
        self.lifecycle = max(self.lifecycle, lifecycle)

    def begin_deactivation(self, deactivation_turn: Turn) -> None:
        self.lifecycle, self.exclusive_turn = DEACTIVATING, deactivation_turn

    def reset(self) -> None:
        """Drops the agent and its state, so that the next turn activates it from the store."""
        self.agent = self.shared_state = None
        self.lifecycle = VALID
        self.state_cache.invalidate()
        self._close_runs()

    def attach_runs(self, runs: ActivationRuns) -> None:
        self.runs = runs
        self.runs_generation += 1

    def _close_runs(self) -> None:
        runs, self.runs = self.runs, None
        if runs is not None:
            runs.close()

    def drop_agent(self) -> None:
        """Makes the next turn create a new instance, with the state that was last submitted."""
        self.agent = None

    # Transitions of the turn queues.

    def accept(self, turn: Turn, is_busy: bool) -> bool:
        """Returns True if `turn` can start now. Otherwise it has been added to the mailbox."""
        if turn.is_interleaved and self._can_interleave(turn):
            self.interleave(turn)
            return True
        if not is_busy and self.ownership is OWNED:
            self.exclusive_turn = turn
            return True
        if self.mailbox is None:
            self.mailbox = OrderedDict()
        self.mailbox[turn.get_turn_id()] = turn
        if self.ownership is ACQUIRING:
            _restore_sender_order(self.mailbox)
        return False

    def interleave(self, turn: Turn) -> None:
        """Adds `turn`, which may be the exclusive one or a queued one, to the interleaved turns."""
        key = turn.get_turn_id()
        if self.exclusive_turn is turn:
            self.exclusive_turn = None
        elif self.mailbox:
            self.mailbox.pop(key, None)
        if self.interleaved_turns is None:
            self.interleaved_turns = {}
        self.interleaved_turns[key] = turn

    def dequeue_next(self) -> Turn | None:
        """Makes the first turn in the mailbox the exclusive one, and returns it."""
        if self.mailbox:
            self.exclusive_turn = self.mailbox.popitem(last=False)[1]
        return self.exclusive_turn

    def remove_queued(self, turn: Turn) -> None:
        assert self.mailbox is not None
        del self.mailbox[turn.get_turn_id()]

    def requeue(self, turn: Turn) -> None:
        """Puts `turn` back in the mailbox to run again, ahead of all that arrived after it."""
        turn.reset_for_reexecution()
        if self.shared_state is not None:
            self.shared_state.remove_writer(turn)
        mailbox = self.mailbox = self.mailbox or OrderedDict()
        earlier = [
            *takewhile(lambda queued: queued.requeue_order < turn.requeue_order, mailbox.values())
        ]
        mailbox[turn.get_turn_id()] = turn
        for queued in reversed([*earlier, turn]):
            mailbox.move_to_end(queued.get_turn_id(), last=False)

    def remove_running(self, turn: Turn) -> None:
        turn.task = None
        turn.state = COMPLETED
        if self.exclusive_turn is turn:
            self.exclusive_turn = None
        elif self.interleaved_turns:
            del self.interleaved_turns[turn.get_turn_id()]

    def free_empty_queues(self) -> None:
        self.mailbox = self.pending_writes = self.interleaved_turns = None

    # Transitions of the pending writes, and of the state.

    def add_pending_write(self, write: TurnWrite) -> None:
        if self.pending_writes is None:
            self.pending_writes = [write]
        else:
            self.pending_writes.append(write)

    def pop_pending_write(self) -> bool:
        """Removes the oldest pending write, and returns whether it was the only one."""
        assert self.pending_writes is not None
        del self.pending_writes[0]
        self.pending_writes = self.pending_writes or None
        return self.pending_writes is None

    def roll_back(self, has_stale_state: bool) -> list[TurnWrite]:
        """Returns to the committed state, and returns the pending writes, which must be aborted."""
        writes, self.pending_writes, cache = self.pending_writes or [], None, self.state_cache
        self._close_runs()
        if has_stale_state or self.type_context.definition.is_mirrored:
            self.reset()
        elif cache.submitted is not None:
            cache.discard_submitted()
            if self.shared_state is not None:
                self.shared_state.reset(cache.committed)
            try:
                if self.agent is not None:
                    cache.restore(self.agent, cache.committed)
            except InvalidValue:
                self.agent = None  # the next turn reports the error
        if self.lifecycle is DELETED:
            self.lifecycle = DEACTIVATION_REQUESTED
        return writes

    def undo_changes(self, turn: Turn) -> None:
        """Undoes a failed turn's changes to the state, as far as they are its own."""
        agent, cache, shared = self.agent, self.state_cache, self.shared_state
        is_mirrored = self.type_context.definition.is_mirrored
        if agent is None or agent is not turn.instance or cache.submitted is None or is_mirrored:
            return
        body = cache.submitted if shared is None else shared.undo(turn, cache.submitted)
        try:
            if shared is None or cache.take_snapshot(agent) != body:
                cache.restore(agent, body)
        except InvalidValue:
            # The next turn reports the error. Turns that share the instance have to keep it.
            running_turns = self.iterate_running_turns()
            if all(other is turn or other.handler.is_readonly for other in running_turns):
                self.agent = None

    def get_shared_state(self) -> SharedState[Turn]:
        self.shared_state = self.shared_state or SharedState(self.state_cache.submitted)
        return self.shared_state

    def _can_interleave(self, turn: Turn) -> bool:
        if turn.handler.is_control:
            return self.can_start_control_turns()
        if self.agent is None or self.ownership is ACQUIRING:
            return False
        if turn.handler.is_readonly or self.address in turn.call_chain:
            return True
        return self.lifecycle is VALID and not (self.mailbox or self.exclusive_turn)


SKIP_HANDLER: Final = b""
"""The result of `Turn.prepare` for a turn that has nothing to do, and no caller."""


class Turn(msgspec.Struct, eq=False):
    """The handling of one message by one activation, from its acceptance to its outcome.

    A subclass supplies the message, records progress in each write, and delivers the outcome.
    """

    activation: Activation
    handler: Handler
    deadline: float = math.inf
    arrived_at: float = 0.0
    estimated_bytes: int = 0
    is_interleaved: bool = False
    """Whether it may run concurrently with other turns."""
    needs_prepare: bool = False
    discards_state: bool = False
    """Whether its agent was deleted, so that its changes to the state and journals are dropped."""

    state: TurnState = QUEUED
    task: asyncio.Task[None] | None = None
    instance: Agent[Any] | None = None
    uses_snapshot: bool = False
    """Whether `instance` is a readonly copy of the agent."""
    cancel_reason: FarroError | None = None
    cancel_callback: Callable[[], None] | None = None
    """If set, cancellation calls this, and cancels the task only after the grace period."""
    requeue_order: int = 0
    """Negative once it is to run again, so that it goes ahead of turns that have not run."""

    has_requests: bool = False
    """Whether its handler has sent, checkpointed, or asked for any change other than to state."""
    pending_effects: Effects | None = None
    requested_lifecycle: Lifecycle = VALID
    call_tracker: CallTracker | None = None
    initial_checkpoint_count: int = 0
    """The number of checkpoints that earlier attempts made."""
    checkpoint_count: int = 0
    suspicion: Suspicion | None = None
    """Is set while the quarantine has the turn as a suspect."""
    is_partial: bool = False
    """Whether part of its changes has been committed by a write that is not its checkpoint."""

    # The methods that a subclass overrides.

    is_call: ClassVar[bool] = False
    can_suspend: ClassVar[bool] = False
    """Whether `record_failure` takes `Suspended` as its error."""

    @property
    def attempt(self) -> int:
        return 1

    def get_attempt_id(self) -> str:
        """Returns a value that changes when the turn has failed, and not when it is interrupted."""
        return str(self.attempt)

    def get_context(self) -> Context | None:
        """Returns the context for its handler, if that has more members than a `Context`."""
        return None

    def retries_error(self, entry: Entry) -> bool:
        """Returns whether the step or the call that recorded the error `entry` runs again."""
        return False

    async def wait_for_signal(self, signal_id: str) -> None:
        raise NotImplementedError

    def on_step_succeeded(self, step: StepAttempt, write: TurnWrite) -> None:
        """Adds any records of its own to the write of a step's result."""

    def on_step_failed(self, step: StepAttempt) -> None:
        pass

    @property
    def message_id(self) -> str:
        raise NotImplementedError

    @property
    def sender(self) -> AgentId | None:
        return None

    @property
    def topic(self) -> TopicId | None:
        return None

    @property
    def reminder(self) -> str | None:
        return None

    @property
    def headers(self) -> dict[str, str] | None:
        return None

    @property
    def call_chain(self) -> tuple[str, ...]:
        """The agents whose turns are waiting for this one, outermost first."""
        return ()

    def get_turn_id(self) -> Hashable:
        """Returns an id that is unique among the turns of this turn's activation."""
        return id(self)

    def get_scope(self) -> Scope:
        """Returns the lifetime of its step log and of its nested calls' results."""
        raise NotImplementedError

    def get_replay_id(self) -> str:
        """Returns the seed of the derived keys of this turn's nested calls."""
        return self.message_id

    def may_have_run(self) -> bool:
        return True

    def may_have_crashed(self, last_crash_at: float) -> bool:
        """Returns whether an earlier attempt may have been running when a silo crashed."""
        return False

    def follows_retry(self) -> bool:
        """Returns whether a router or a crash has made this turn, or one in its chain, repeat."""
        return self.suspicion is not None

    def check_order(self) -> None:
        """Raises if an effect of this turn would be out of its sender's order."""

    def must_record_order(self) -> bool:
        """Returns whether `record_order` has to commit before an effect of this turn leaves."""
        return False

    def record_order(self, write: TurnWrite) -> None:
        """Adds the record that keeps its sender's earlier calls from taking effect after it."""

    async def prepare(self, io: TurnIO) -> bytes | None:
        """Loads earlier attempts' progress. Returns a reply if the handler need not run."""
        return None

    def decode_message(self) -> Any:
        raise NotImplementedError

    def encode_reply(self, reply: Any) -> bytes:
        return b""

    async def send_chunk(self, chunk: Any, io: TurnIO) -> None:
        pass

    def record_progress(self, write: TurnWrite, is_final: bool) -> None:
        """Adds the record of a checkpoint, or with `is_final` of its success, to `write`."""

    def record_activation(self, write: TurnWrite) -> None:
        """Adds any record of its own to the write of an `on_activate` that ran in this turn."""

    def record_failure(self, write: TurnWrite, error: FarroError) -> None:
        pass

    def record_partial_commit(self) -> Record:
        """Returns the record that marks this turn as partial, to add to another turn's write."""
        raise NotImplementedError

    def send_reply(self, reply: bytes) -> None:
        pass

    def send_error(self, error: FarroError) -> None:
        pass

    def redirect(self, holder: str | None = None) -> None:
        """Reports that the turn will not run on this silo."""

    # Queries.

    @property
    def is_ended(self) -> bool:
        """Whether its handler may no longer send or change anything."""
        return self.state is CANCELLED or self.state is COMPLETED

    @property
    def is_reexecution(self) -> bool:
        return self.requeue_order < 0

    def may_have_scope_rows(self) -> bool:
        """Returns whether its step log or its nested calls' results may be in the store."""
        return self.checkpoint_count > 0 or (
            self.call_tracker is not None and self.call_tracker.has_used_step_log
        )

    def check_running(self) -> None:
        if self.state is CANCELLED or self.state is COMPLETED:
            raise TurnEnded(
                f"this turn of {self.activation.address} has ended, so it can't send or write"
            )

    # Transitions.

    def start(self, task: asyncio.Task[None]) -> None:
        self.task = task
        if self.state is QUEUED:
            self.state = RUNNING

    def resume_from(self, checkpoint_count: int, is_partial: bool = False) -> None:
        """Takes over the progress that earlier attempts have stored."""
        self.checkpoint_count = self.initial_checkpoint_count = checkpoint_count
        self.is_partial = is_partial
        self.has_requests |= checkpoint_count > 0

    def set_deadline(self, deadline: float) -> None:
        self.deadline = deadline

    def begin_suspicion(self, suspicion: Suspicion) -> None:
        self.suspicion = suspicion

    def end_suspicion(self, write: TurnWrite | None) -> None:
        """Leaves the quarantine, and has `write` delete the turn's marker."""
        if self.suspicion is not None:
            deletion, self.suspicion = self.suspicion.end(), None
            if write is not None:
                write.add_record(deletion)

    def bind(self, agent: Agent[Any] | None) -> None:
        self.instance = agent

    def bind_snapshot(self, agent_copy: Agent[Any]) -> None:
        self.instance, self.uses_snapshot = agent_copy, True

    def unbind(self) -> None:
        """Leaves a control turn with no instance, so that its writes have no other turn's state."""
        self.instance, self.uses_snapshot = None, self.handler.is_readonly

    def begin_activation_hook(self) -> None:
        self.check_running()
        self.state = ACTIVATING

    def end_activation_hook(self) -> None:
        self.check_running()
        self.state = RUNNING
        if self.call_tracker is not None:
            self.call_tracker.close_step_log()

    def track_calls(self, tracker: CallTracker) -> CallTracker:
        self.call_tracker, self.has_requests = tracker, True
        return tracker

    def set_cancel_callback(self, callback: Callable[[], None]) -> None:
        self.cancel_callback = callback

    def cancel(self, reason: FarroError) -> None:
        """Cancels a turn that has left the mailbox, and the nested calls that it is waiting for."""
        self.mark_cancelled(reason)
        if self.call_tracker is not None:
            self.call_tracker.cancel_pending_work(self.task)
        if self.cancel_callback is not None:
            self.cancel_callback()
        elif self.task is not None:
            self.task.cancel()

    def mark_cancelled(self, reason: FarroError) -> None:
        """Sets the turn's outcome to `reason`, whatever its handler then does."""
        self.state, self.cancel_reason, self.needs_prepare = CANCELLED, reason, True

    def force_cancel(self) -> None:
        """Cancels the task of a turn whose cancel callback did not end it."""
        if self.cancel_callback is not None and self.task is not None:
            self.task.cancel()

    def set_requeue_order(self, requeue_order: int) -> None:
        self.requeue_order = requeue_order

    def reset_for_reexecution(self) -> None:
        self.state, self.needs_prepare, self.uses_snapshot = QUEUED, True, False
        self.requeue_order = min(self.requeue_order, -1)
        self.task = self.instance = self.cancel_reason = self.cancel_callback = None
        self.pending_effects, self.requested_lifecycle = None, VALID
        self.resume_from(self.checkpoint_count)
        self.end_suspicion(None)
        if self.call_tracker is not None:
            self.call_tracker.close_step_log()

    # Requests from the handler.

    def get_effects(self) -> Effects:
        self.check_may_write()
        if self.call_tracker and (step := find_current_step(self)) and not step.is_ended:
            raise DefinitionError(
                f"a step of {self.activation.address} can't change reminders or journals, or "
                "delete its agent, as a replay doesn't call it; do that after run_step returns"
            )
        if self.pending_effects is None:
            self.pending_effects, self.has_requests = Effects(), True
        return self.pending_effects

    def request_deactivation(self) -> None:
        self.check_running()
        self.requested_lifecycle = max(self.requested_lifecycle, DEACTIVATION_REQUESTED)
        self.has_requests = True

    def request_deletion(self) -> None:
        effects = self.get_effects()
        effects.deletes_agent = True
        effects.reminders.clear()
        effects.journals.clear()
        self.requested_lifecycle = DELETED

    def check_may_write(self) -> None:
        self.check_running()
        self.check_order()
        if self.uses_snapshot:
            raise DefinitionError(
                f"{self.handler.function.__qualname__} is readonly, so it can only read and call; "
                "drop readonly=True"
            )

    # Building writes. The caller must submit each one before it yields to the event loop.

    def build_empty_write(self) -> TurnWrite:
        return TurnWrite(
            self.activation.state_cache, turn=self, checkpoint_count=self.checkpoint_count
        )

    def build_write(self, reply: bytes = b"") -> TurnWrite:
        """Moves the turn's changes so far into a write."""
        activation, effects, state, shared = self.activation, self.pending_effects, None, None
        cache = activation.state_cache
        if cache.has_state and self.instance is not None and not self.uses_snapshot:
            shared = activation.shared_state
            if effects is not None and effects.deletes_agent:
                cache.submit_deletion(self.instance)
            elif not self.discards_state:
                state = cache.submit_changes(self.instance)
        if effects is not None:
            self.pending_effects = None
            if self.discards_state:
                effects.journals.clear()
        write = TurnWrite(
            cache,
            state,
            effects,
            None,
            None,
            reply,
            turn=self,
            checkpoint_count=self.checkpoint_count,
        )
        if effects is not None and effects.deletes_agent and activation.runs is not None:
            activation.runs.on_agent_deleted(write, self.message_id)
        if shared is not None:
            for writer in shared.pop_other_writers(self, cache.submitted):
                if not writer.is_partial:
                    writer.is_partial = True
                    write.add_record(writer.record_partial_commit())
        return write

    def build_checkpoint(self) -> TurnWrite:
        self.check_may_write()
        write = self.build_write()
        write.was_partial, self.is_partial = self.is_partial, False
        self.checkpoint_count, self.has_requests = self.checkpoint_count + 1, True
        self.record_progress(write, False)
        if self.call_tracker is not None:
            self.call_tracker.close_step_log()
        return write

    def build_final_write(self, reply: bytes) -> TurnWrite:
        write = self.build_write(reply)
        self.record_progress(write, True)
        if self.suspicion is not None:
            self.end_suspicion(write)
        if self.requested_lifecycle is not VALID:
            self.activation.request_deactivation(self.requested_lifecycle)
        return write

    def build_failure_write(self, error: FarroError) -> TurnWrite:
        """Returns the write of a failed turn. It has the changes that could not be undone."""
        activation, write = self.activation, self.build_empty_write()
        self.pending_effects = None
        if activation.shared_state is not None and activation.shared_state.remove_writer(self):
            self.instance, self.is_partial = activation.agent, True
            with suppress(FarroError):  # the next turn's write reports an invalid state
                write = self.build_write()
        write.error = error
        self.record_failure(write, error)
        self.end_suspicion(write)
        return write


class TurnWrite(Write, kw_only=True):
    """A write, with what its turn does once the committer has reported it."""

    turn: Turn
    checkpoint_count: int
    """The turn's count before this write."""
    was_partial: bool = False
    """For a checkpoint, whether the turn was partly committed before it."""
    error: FarroError | None = None
    waiter: asyncio.Future[None] | None = None
    """Set if the turn continues afterwards. Otherwise `reply` or `error` is sent."""

    def abort(self) -> None:
        """Keeps the write from committing, and takes back the progress that it recorded."""
        self.is_aborted = True
        self.turn.checkpoint_count = self.checkpoint_count
        self.turn.is_partial |= self.was_partial
        if self.waiter is not None:
            self.waiter.cancel()


class ActivationRuns(Protocol):
    """An activation's copy of its agent's unfinished runs."""

    def on_agent_deleted(self, write: Write, deleting_message_id: str) -> None:
        """Cancels the runs in `write`, except one that is deleting the agent itself."""

    def close(self) -> None:
        """Is called once the copy may differ from the store."""


class Suspicion(Protocol):
    """A turn's entry in the quarantine."""

    def end(self) -> MarkerDeletion: ...


class TurnIO(Protocol):
    """What a turn's own methods need of the store and the committer."""

    store: Store

    async def flush_writes(self, turn: Turn) -> None: ...

    async def wait_for_output_gate(self, turn: Turn) -> None: ...

    async def store_overflow(self, turn: Turn, buffer: EntryBuffer, scope: Scope) -> None: ...


def _restore_sender_order(mailbox: OrderedDict[Hashable, Turn]) -> None:
    """Moves the last call ahead of its sender's later calls, which passed it during a handoff."""
    call_keys = (key for key in reversed(mailbox) if isinstance(key, tuple))
    sender, sequence = next(call_keys, (None, 0))
    sender_keys = (key for key in call_keys if key[0] == sender)
    for key in reversed([*takewhile(lambda key: key[1] > sequence, sender_keys)]):
        mailbox.move_to_end(key)
