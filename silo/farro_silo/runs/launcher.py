"""Starts a turn for each run that is due on this silo."""

import asyncio
from contextvars import Context
from time import monotonic

from farro.errors import FarroError
from farro.ids import get_address_type
from farro.stored_message import StoredMessage
from farro_silo.activations.activation import TurnWrite
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.step_runner import StepRunner
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.commits.write import CommitReport
from farro_silo.delivery.budget import DeliveryBudget
from farro_silo.delivery.delivery_turn import MISSING_HANDLER, DeliveryConfig
from farro_silo.delivery.inbox_reader import InboxReader
from farro_silo.limits import TURN_OVERHEAD_BYTES
from farro_silo.runs.queue import RunQueue
from farro_silo.runs.queue_loader import QueueLoader
from farro_silo.runs.run_turn import RunTurn, RunTurnConfig

_REJECTED_WRITE_DELAY_SECONDS = 0.5


class RunLauncher:
    """Keeps at most one `RunTurn` for each agent."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        writer: TurnWriter,
        steps: StepRunner,
        queues: QueueLoader,
        delivery: DeliveryConfig,
        inbox_reader: InboxReader,
        budget: DeliveryBudget,
    ) -> None:
        self._config = RunTurnConfig(dispatcher, writer, steps, queues, delivery, self._on_finished)
        self._inbox_reader = inbox_reader
        self._budget = budget
        self._turns: dict[str, RunTurn] = {}
        self._next_ticks: dict[str, StoredMessage] = {}
        """The ticks that arrived while their agents had a turn for another tick."""

    def on_commit(self, report: CommitReport[TurnWrite]) -> None:
        """Starts runs at once. The poller finds those that have to wait for capacity."""
        for tick in report.due_run_ticks:
            self.try_deliver_tick(tick)

    def try_deliver_tick(self, tick: StoredMessage) -> bool:
        """Returns False if this silo should run `tick`, but its type has no capacity for it."""
        if turn := self._turns.get(tick.target):
            if (tick.id, tick.due_at) != (turn.tick.id, turn.tick.due_at):
                self._next_ticks[tick.target] = tick
            return True
        if not self._inbox_reader.is_local(tick.target):
            return True
        if not self._budget.can_add_tick(get_address_type(tick.target)):
            return False
        self._start_turn(tick, None)
        return True

    def on_drain(self) -> None:
        for activation in self._config.dispatcher.busy_activations:
            if isinstance(activation.runs, RunQueue):
                activation.runs.feed.wake_watchers()

    def _start_turn(self, tick: StoredMessage, unrecorded_error: FarroError | None) -> None:
        if tick.target in self._turns or not self._inbox_reader.is_local(tick.target):
            return
        activation = self._inbox_reader.get_activation(tick.target, now := monotonic())
        type_context = activation.type_context
        handler = type_context.definition.handlers.get(tick.name)
        turn = self._turns[tick.target] = RunTurn(
            activation,
            handler if handler and handler.is_run else MISSING_HANDLER,
            arrived_at=now,
            estimated_bytes=TURN_OVERHEAD_BYTES + tick.size,
            is_interleaved=type_context.is_reentrant,
            needs_prepare=True,
            tick=tick,
            config=self._config,
            unrecorded_error=unrecorded_error,
        )
        self._budget.add_tick(tick)
        self._config.dispatcher.enqueue(turn)

    def _on_finished(self, turn: RunTurn) -> None:
        address, queue = turn.tick.target, turn.activation.runs
        del self._turns[address]
        self._budget.remove_tick(turn.tick)
        tick, loop = self._next_ticks.pop(address, None), asyncio.get_running_loop()
        if isinstance(queue, RunQueue):
            queue.feed.wake_watchers()
            tick = queue.create_tick()  # a tick that was read from the store may be outdated
        if error := turn.unrecorded_error:
            delay = _REJECTED_WRITE_DELAY_SECONDS
            loop.call_later(delay, self._start_turn, turn.tick, error, context=Context())
        elif tick and tick.sent_at <= self._config.delivery.get_time():
            # The dispatcher may still be in the middle of ending `turn`.
            loop.call_soon(self._start_turn, tick, None, context=Context())
