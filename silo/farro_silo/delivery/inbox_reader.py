"""Reads the inboxes of the agents that this silo runs, a page at a time, and enqueues turns.

Rows commit out of order, so every read checks its inbox from the start.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import batched, islice
from time import monotonic

from farro.ids import get_address_type
from farro.limits import MIB
from farro.stored_message import StoredMessage
from farro_client.protocol.frames import InboxNotification
from farro_client.routing.router import Router
from farro_silo.activations.activation import Activation, TurnWrite
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.states import OWNED, RELEASING
from farro_silo.cluster.ownership import OwnershipTracker
from farro_silo.commits.write import CommitReport
from farro_silo.delivery.budget import DeliveryBudget, estimate_turn_bytes
from farro_silo.delivery.delivery_turn import (
    MISSING_HANDLER,
    DeliveryBatch,
    DeliveryConfig,
    DeliveryTurn,
)
from farro_silo.store.messages import Messages

# One read enqueues at most this many turns, which bounds the delay for other agents' calls.
_MESSAGES_PER_READ = 1024
_TARGETS_PER_READ = 256
_PAGE_SIZE = 256
_PAGE_BYTES = 2 * MIB
_MAX_INTERLEAVED_MESSAGES = 1000
_MAX_NOTIFICATION_HOPS = 3
_TARGETS_PER_FRAME = 1000


class InboxReader:
    """Keeps one batch of messages in flight for each agent that has any.

    Each type has its own queue of inboxes to read, and every read serves each type that has
    capacity.
    """

    def __init__(
        self,
        messages: Messages,
        catalog: Catalog,
        dispatcher: Dispatcher,
        ownership: OwnershipTracker,
        router: Router,
        config: DeliveryConfig,
        budget: DeliveryBudget,
    ) -> None:
        self._messages = messages
        self._types = catalog.types
        self._dispatcher = dispatcher
        self._ownership = ownership
        self._router = router
        self._config = config
        self._budget = budget
        self._read_queues: dict[str, dict[str, None]] = {}
        """By type, the agents whose inboxes have to be read. No queue is empty."""
        self._read_requested = asyncio.Event()
        self._read_finished = asyncio.Event()
        self._batches: dict[str, DeliveryBatch] = {}
        self._deferred_reads: set[str] = set()
        """The agents whose inboxes are read again once their batches have room."""
        self._running_ticks: dict[int, StoredMessage] = {}
        self._finished_during_read: set[int] = set()
        """The row ids that the read in progress may return, though their turns have committed."""
        self._blocked_during_read: set[str] = set()
        """The agents that left messages in the store during the read, and are read again."""

    def on_commit(self, report: CommitReport[TurnWrite]) -> None:
        if report.message_targets:
            self.notify(report.message_targets)

    def notify(self, targets: Iterable[str], hop_count: int = 0) -> None:
        """Schedules a read of each of the inboxes of `targets`, on the silo that runs its agent."""
        remote_targets: defaultdict[str | None, list[str]] = defaultdict(list)
        for target in targets:
            if self.is_local(target):
                self._request_read(target)
            elif (owner := self._ownership.view.get_owner(target)) != self._ownership.incarnation:
                remote_targets[owner].append(target)
            else:
                remote_targets[self._ownership.find_holder(target)].append(target)
        for silo, silo_targets in (
            remote_targets.items() if hop_count < _MAX_NOTIFICATION_HOPS else ()
        ):
            for part in batched(silo_targets, _TARGETS_PER_FRAME, strict=False):
                self._router.send_frame(silo, InboxNotification(list(part), hop_count + 1))

    def is_local(self, target: str) -> bool:
        """Returns whether this silo may deliver the messages of `target` now."""
        type_context = self._types.get(target.partition("/")[0])
        # System grains get messages during a drain, as a publish may wait for the message registry.
        if type_context is None or (self._dispatcher.is_draining and not type_context.is_system):
            return False
        activation = type_context.activations.get(target)
        if activation is not None and activation.ownership in (OWNED, RELEASING):
            return activation.ownership is OWNED or type_context.definition.pinned
        return self._ownership.owns(type_context, target) and self._ownership.can_activate(
            type_context, target
        )

    def try_deliver_tick(self, tick: StoredMessage) -> bool:
        """Returns False if this silo should run `tick`, but its type has no capacity for it."""
        if tick.row_id in self._running_ticks or not self.is_local(tick.target):
            return True
        if not self._budget.can_add_tick(get_address_type(tick.target)):
            return False
        self._running_ticks[tick.row_id] = tick
        self._budget.add_tick(tick)
        self._enqueue_turns(
            [tick], DeliveryBatch(tick.target, self._config, self._on_tick_finished)
        )
        return True

    def get_activation(self, target: str, now: float) -> Activation:
        """Returns the activation for a turn of `target`, for which `is_local` must be True."""
        type_context = self._types[get_address_type(target)]
        activation = type_context.activations.get(target)
        if activation is None or activation.ownership not in (OWNED, RELEASING):
            activation = self._ownership.claim(type_context, target)
        activation.mark_used(now)
        return activation

    async def wait_for_tick_capacity(self, agent_type: str) -> None:
        await self._dispatcher.wait_until(lambda: self._budget.can_add_tick(agent_type))

    async def wait_for_queue_capacity(self, agent_type: str) -> None:
        """Waits until a scan of the store may notify another page of agents of `agent_type`."""
        await asyncio.sleep(0)
        while len(self._read_queues.get(agent_type, ())) > _MESSAGES_PER_READ:
            self._read_finished.clear()
            await self._read_finished.wait()

    def on_drain(self) -> None:
        """Leaves the messages whose turns have not begun in the store."""
        for batch in self._batches.values():
            batch.is_blocked |= not self.is_local(batch.target)

    async def run(self) -> None:
        while True:
            while not (agent_types := self._list_readable_types()):
                await self._wait_for_request_or_capacity()
            # Under load each agent gets one message, so that slow ones don't use up the capacity.
            loaded_targets: list[str] = []
            other_targets: list[str] = []
            for agent_type in agent_types:
                targets = loaded_targets if self._budget.is_half_used(agent_type) else other_targets
                targets += self._dequeue_targets(agent_type, _TARGETS_PER_READ // len(agent_types))
            if other_targets:
                page_size = min(_PAGE_SIZE, _MESSAGES_PER_READ // len(other_targets))
                await self._read_inboxes(other_targets, page_size)
            if loaded_targets:
                await self._read_inboxes(loaded_targets, 1)
            self._read_finished.set()
            await asyncio.sleep(0)

    def _list_readable_types(self) -> list[str]:
        readable_types = filter(self._budget.can_read_inbox, self._read_queues)
        return list(islice(readable_types, _TARGETS_PER_READ))

    async def _wait_for_request_or_capacity(self) -> None:
        self._read_requested.clear()
        if not self._read_queues:
            await self._read_requested.wait()
            return
        capacity_task = asyncio.create_task(self._request_read_on_capacity())
        try:
            await self._read_requested.wait()
        finally:
            capacity_task.cancel()

    async def _request_read_on_capacity(self) -> None:
        await self._dispatcher.wait_until(lambda: bool(self._list_readable_types()))
        self._read_requested.set()

    def _dequeue_targets(self, agent_type: str, max_count: int) -> list[str]:
        """Also moves `agent_type` behind the other types."""
        queue = self._read_queues.pop(agent_type)
        targets = list(islice(queue, max_count))
        for target in targets:
            del queue[target]
        if queue:
            self._read_queues[agent_type] = queue
        return targets

    async def _read_inboxes(self, targets: list[str], page_size: int) -> None:
        idle_targets = []
        for target in filter(self.is_local, targets):
            if (batch := self._batches.get(target)) is None:
                idle_targets.append(target)
            elif self._has_capacity(batch):
                await self._extend_batch(batch, page_size)
            else:
                self._deferred_reads.add(target)
        await self._read_pages(idle_targets, page_size)

    def _request_read(self, target: str) -> None:
        batch = self._batches.get(target)
        if batch is None or self._has_capacity(batch):
            agent_type = get_address_type(target)
            if (queue := self._read_queues.get(agent_type)) is None:
                queue = self._read_queues[agent_type] = {}
                self._read_requested.set()
            queue[target] = None
        else:
            self._deferred_reads.add(target)

    def _has_capacity(self, batch: DeliveryBatch) -> bool:
        """Only a reentrant agent takes more messages before it has finished its batch."""
        if batch.is_blocked:
            return False  # it would skip them, and read them again, and so never finish
        return self._is_reentrant(batch.target) and len(batch.row_ids) < _MAX_INTERLEAVED_MESSAGES

    def _is_reentrant(self, target: str) -> bool:
        return self._types[get_address_type(target)].is_reentrant

    async def _extend_batch(self, batch: DeliveryBatch, page_size: int) -> None:
        """Reads only the rows after those of `batch`, unless an earlier row is missing from it."""
        self._begin_read()
        target, last_id, now = batch.target, max(batch.row_ids), self._config.get_time()
        limit = len(batch.row_ids) + 1
        page = await self._messages.list_inbox(target, last_id, page_size)
        earlier_ids = await self._messages.list_due_row_ids(target, last_id, now, limit)
        if set(earlier_ids) - batch.row_ids - self._finished_during_read or any(
            message.due_at for message in page
        ):
            await self._read_pages([target], len(batch.row_ids) + page_size)
        else:
            self._deliver_page(target, page, len(page) == page_size, now)

    def _begin_read(self) -> None:
        self._finished_during_read.clear()
        self._blocked_during_read.clear()

    async def _read_pages(self, targets: list[str], page_size: int) -> None:
        self._begin_read()
        pages: defaultdict[str, list[StoredMessage]] = defaultdict(list)
        now = self._config.get_time()
        # A reentrant agent keeps no order, so its messages that wait for a retry are skipped.
        due_before = {target: now if self._is_reentrant(target) else math.inf for target in targets}
        for message in await self._messages.list_inbox_pages(due_before, page_size):
            pages[message.target].append(message)
        for target, page in pages.items():
            self._deliver_page(target, page, len(page) == page_size, now)

    def _deliver_page(
        self, target: str, page: list[StoredMessage], has_more: bool, now: float
    ) -> None:
        if target in self._blocked_during_read or not self.is_local(target):
            return
        batch = self._batches.get(target) or DeliveryBatch(
            target, self._config, self._on_message_finished
        )
        remaining_bytes = (
            _PAGE_BYTES if self._budget.can_read_inbox(get_address_type(target)) else 0
        )
        accepted = []
        for message in page:
            if message.due_at and message.due_at > now:
                has_more = False
                break
            if message.row_id in batch.row_ids or message.row_id in self._finished_during_read:
                continue
            if remaining_bytes <= 0:
                has_more = True
                break
            accepted.append(message)
            remaining_bytes -= message.uncompressed_size
        if accepted:
            self._batches[target] = batch
            self._enqueue_turns(accepted, batch)
        if has_more:
            self._request_read(target)

    def _enqueue_turns(self, messages: list[StoredMessage], batch: DeliveryBatch) -> None:
        activation = self.get_activation(batch.target, now := monotonic())
        type_context = activation.type_context
        handlers = type_context.handlers
        for message in messages:
            batch.row_ids.add(message.row_id)
            handler = handlers.get(message.name) or handlers.get(None) or MISSING_HANDLER
            turn = DeliveryTurn(
                activation,
                handler,
                message=message,
                batch=batch,
                arrived_at=now,
                estimated_bytes=estimate_turn_bytes(message),
                is_interleaved=type_context.is_reentrant and not handler.is_readonly,
                needs_prepare=True,
            )
            self._dispatcher.enqueue(turn)

    def _on_message_finished(self, batch: DeliveryBatch, row_id: int) -> None:
        batch.row_ids.discard(row_id)
        self._finished_during_read.add(row_id)
        target = batch.target
        if batch.is_blocked:
            self._blocked_during_read.add(target)
        if not batch.row_ids:
            del self._batches[target]
            should_read = target in self._deferred_reads or batch.is_blocked
        else:
            # Each read returns the batch's own messages too, so it waits for room for many more.
            has_capacity = len(batch.row_ids) < _MAX_INTERLEAVED_MESSAGES - _PAGE_SIZE // 4
            should_read = (
                has_capacity and target in self._deferred_reads and self._is_reentrant(target)
            )
        if should_read:
            self._deferred_reads.discard(target)
            self.notify([target])

    def _on_tick_finished(self, batch: DeliveryBatch, row_id: int) -> None:
        self._budget.remove_tick(self._running_ticks.pop(row_id))
