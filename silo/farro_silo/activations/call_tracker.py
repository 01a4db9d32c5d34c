"""A turn's steps and nested calls, across its checkpoints."""

import asyncio
from collections.abc import Callable

from farro_client.routing.pending_calls import PendingCall
from farro_silo.activations.step_log import StepLog
from farro_silo.activations.suspension import Suspender
from farro_silo.commits.write import Write


class CallTracker:
    """Tracks a turn's steps and nested calls. Only a turn that has one has a tracker."""

    __slots__ = (
        "_cancel_call",
        "active_steps",
        "effect_count",
        "has_used_step_log",
        "pending_calls",
        "preparing_call_count",
        "step_log",
        "suspender",
    )

    def __init__(self, cancel_call: Callable[[PendingCall], None]) -> None:
        self._cancel_call = cancel_call
        self.pending_calls: set[PendingCall] = set()
        self.preparing_call_count = 0
        """The number of calls and steps that are waiting for the store before they can start."""
        self.active_steps: dict[str, asyncio.Task[object] | None] = {}
        """The task of each step that has started and not finished, by its key."""
        self.suspender: Suspender | None = None
        self.step_log: StepLog | None = None
        """The log since the last checkpoint; None until a call needs it."""
        self.has_used_step_log = False
        self.effect_count = 0
        """The number of effects that may have been committed elsewhere."""

    def close_step_log(self) -> None:
        self.step_log = None

    def record_effects(self, write: Write) -> None:
        """Adds the successful effects to the write of a failure, after which the turn may rerun."""
        if self.step_log is not None and (row := self.step_log.take_effect_entries()):
            write.add_record(row)

    def record_all_results(self, write: Write) -> None:
        """Adds every buffered result to the write of a suspension, so that a replay has them."""
        if self.step_log is not None and (row := self.step_log.take_all_entries()):
            write.add_record(row)

    def record_history(self, write: Write) -> None:
        """Adds the buffered results to a run's history, without making them part of a replay."""
        if self.step_log is not None and (row := self.step_log.take_history_entries()):
            write.add_record(row)

    def cancel_pending_work(self, own_task: asyncio.Task[None] | None) -> None:
        """Cancels the nested calls, and each task but `own_task` that is in a step or a wait."""
        for call in list(self.pending_calls):
            self._cancel_call(call)
        waiting_tasks = self.suspender.list_waiting_tasks() if self.suspender else ()
        for task in {*self.active_steps.values(), *waiting_tasks} - {own_task}:
            if task is not None:
                task.cancel()
