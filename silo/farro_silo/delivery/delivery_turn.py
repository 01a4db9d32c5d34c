"""The turn of a stored message. Its commit deletes the message; its failure schedules a retry."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, ClassVar

import msgspec

from farro.agent import Agent
from farro.agent_type import AgentType, create_no_handler_error
from farro.codec import PLAIN_CODEC
from farro.effects import Effects
from farro.errors import AgentError, FarroError, OutcomeUnknown
from farro.handlers import Handler
from farro.ids import AgentId, TopicId
from farro.stored_message import DeadLetterEntry, StoredMessage
from farro.system_messages import RESERVED_PREFIX
from farro_client.protocol.frames import sanitize_error_text
from farro_silo.activations.activation import SKIP_HANDLER, Turn, TurnIO, TurnWrite
from farro_silo.activations.quarantine import SILO_CRASHED
from farro_silo.activations.shared_state import PARTIAL_COMMIT
from farro_silo.activations.step_log import Scope
from farro_silo.activations.suspension import Suspended
from farro_silo.commits.write import PartialMessage
from farro_silo.delivery.dead_letter_hook import DEAD_LETTER_MESSAGE, create_hook_tick
from farro_silo.store.registry_cache import RegistryCache

_SCOPE_SECONDS = 3600
"""After this long, a sweep checks whether a nested call's result still has its message."""
_MAX_BACKOFF_SECONDS = 300.0
_MAX_REASON_LENGTH = 2000

log = logging.getLogger("farro.delivery")


async def raise_missing_handler(agent: Agent[Any], message: None) -> None:
    raise AssertionError("DeliveryTurn.prepare ends a turn that has no handler")


MISSING_HANDLER = Handler(raise_missing_handler, type(None), PLAIN_CODEC, PLAIN_CODEC)
"""The handler of a message that its target's type doesn't handle."""


@dataclass(frozen=True)
class DeliveryConfig:
    """What all of a silo's delivery turns share."""

    max_attempts: int
    initial_backoff_seconds: float
    registry: RegistryCache
    create_message_id: Callable[[], str]
    get_time: Callable[[], float]
    incarnation: str

    def compute_retry_delay(
        self,
        definition: AgentType,
        attempt_count: int,
        error: FarroError,
        is_unlimited: bool = False,
    ) -> float | None:
        """Returns the delay after `attempt_count` failed attempts, or None if none is left."""
        if isinstance(error, AgentError) and (error.type == SILO_CRASHED or not error.is_retryable):
            return None  # after a crash, each attempt would crash five more silos
        if attempt_count >= (definition.attempts or self.max_attempts) and not is_unlimited:
            return None
        if isinstance(error, AgentError) and error.retry_after is not None:
            return error.retry_after
        backoff = self.initial_backoff_seconds * 2.0 ** min(attempt_count - 1, 30)
        return min(backoff, _MAX_BACKOFF_SECONDS)


class DeliveryBatch(msgspec.Struct, eq=False):
    """The messages of one agent that have been read, and whose turns have not finished."""

    target: str
    config: DeliveryConfig
    on_finished: Callable[[DeliveryBatch, int], None]
    """Is called with each message's row id, once its turn's outcome has committed."""
    row_ids: set[int] = set()
    is_blocked: bool = False
    """Whether one of the messages stays in the store, so that those behind it have to wait."""


class DeliveryTurn(Turn, kw_only=True):
    """Runs one tell, event or reminder tick."""

    message: StoredMessage
    batch: DeliveryBatch
    is_skipped: bool = False
    """Whether the turn leaves the message as it is in the store, if it is still there."""
    detaching_write: TurnWrite | None = None
    """The checkpoint by which a tick's turn cancelled or replaced its own reminder."""
    deleting_write: TurnWrite | None = None
    """The checkpoint by which a tick's turn deleted its agent, and with it the tick."""
    on_committed: Callable[[], None] | None = None
    """Is called once the turn has succeeded, and its write has committed."""

    can_suspend: ClassVar[bool] = True

    # The message.

    @property
    def attempt(self) -> int:
        return self.message.attempt_count + 1

    def get_attempt_id(self) -> str:
        return f"{self.attempt} {self.message.sent_at}"  # a dead letter's replay resets both

    @property
    def message_id(self) -> str:
        return self.message.id

    @property
    def sender(self) -> AgentId | None:
        return AgentId.parse(self.message.sender) if self.message.sender else None

    @property
    def topic(self) -> TopicId | None:
        return TopicId.parse(self.message.topic) if self.message.topic else None

    @property
    def reminder(self) -> str | None:
        name = self.message.reminder
        return name and name.removesuffix(f" {self.message.id}")

    @property
    def headers(self) -> dict[str, str] | None:
        return self.message.headers

    def get_scope(self) -> Scope:
        return Scope(self.message.scope, int(self.batch.config.get_time() + _SCOPE_SECONDS))

    def get_replay_id(self) -> str:
        message = self.message
        return f"{message.id}+{message.generation}" if message.generation else message.id

    def may_have_crashed(self, last_crash_at: float) -> bool:
        return self.message.sent_at <= last_crash_at

    def decode_message(self) -> Any:
        return self.handler.decode_message(self.message.name, self.message.body, False)

    def nack(self) -> None:
        """Leaves the message, and those behind it, for the silo that runs the agent next."""
        self.is_skipped = self.batch.is_blocked = True

    async def prepare(self, io: TurnIO) -> bytes | None:
        definition, message = self.activation.type_context.definition, self.message
        self.is_skipped = self.batch.is_blocked
        # An earlier turn may have cancelled a reminder since its tick was read.
        may_be_stale = self.is_reexecution or message.reminder is not None
        # An inbox page omits the bodies that are over MAX_INLINE_BODY_BYTES.
        if not self.is_skipped and (may_be_stale or not message.body):
            if may_be_stale:
                await io.flush_writes(self)
            stored = await io.store.messages.get_message(message.row_id)
            self.is_skipped = stored is None or (stored.due_at or 0) > self.batch.config.get_time()
            self.message = message = stored or message
        if self.is_skipped:
            return SKIP_HANDLER
        self.resume_from(message.checkpoint_count, message.is_partial)
        if message.is_partial:
            raise OutcomeUnknown(f"an earlier attempt did not finish; {PARTIAL_COMMIT}")
        self.set_deadline(monotonic() + definition.turn_limit)
        if self.handler is not MISSING_HANDLER:
            return None
        registry = self.batch.config.registry
        await registry.refresh()
        if message.topic and not registry.may_handle(definition.name, message.name):
            return SKIP_HANDLER  # a subscriber ignores the events that it has no handler for
        raise create_no_handler_error(definition.record, message.name)

    # The records that its writes store.

    def record_progress(self, write: TurnWrite, is_final: bool) -> None:
        if self.is_skipped or _is_unaborted(self.deleting_write):
            return
        effects = write.get_effects()
        if is_final:
            self._acknowledge(effects)
            if self.message.attempt_count or self.may_have_scope_rows():
                effects.closed_scopes.append(self.message.scope)
        elif effects.deletes_agent and self.message.reminder is not None:
            effects.acknowledged.append(self.message)
            self.deleting_write = write
        else:
            if self._ends_own_reminder(effects) and not _is_unaborted(self.detaching_write):
                self.detaching_write = write
            effects.updated.append(self._build_updated_message())

    def record_activation(self, write: TurnWrite) -> None:
        if write.effects is not None and self._ends_own_reminder(write.effects):
            self.record_progress(write, False)

    def record_failure(self, write: TurnWrite, error: FarroError) -> None:
        if self.is_skipped or _is_unaborted(self.deleting_write):
            return
        config, type_context = self.batch.config, self.activation.type_context
        effects = write.effects = Effects()
        message = self._build_updated_message()
        if isinstance(error, Suspended) and self.call_tracker and not self.is_partial:
            self.call_tracker.record_all_results(write)
            write.error = None
            return self._postpone(effects, message, error.wake_at)
        if self.call_tracker is not None:
            self.call_tracker.record_effects(write)
        message.attempt_count = attempt_count = message.attempt_count + 1
        description = f"{message.name} to {message.target}"
        # Other messages wait for those of the system grains, so these are retried without limit.
        is_from_system = (message.sender or "").startswith(RESERVED_PREFIX)
        delay = config.compute_retry_delay(
            type_context.definition, attempt_count, error, is_from_system
        )
        if (
            isinstance(error, AgentError)
            and error.type == SILO_CRASHED
            and message.reminder
            and message.period
        ):
            effects.reminders[message.reminder] = None  # each tick would crash five more silos
            error = AgentError(
                error.type, f"{error.text}; the reminder {self.reminder!r} is cancelled"
            )
        has_attempts_left = delay is not None
        if delay is not None and not self.is_partial:
            self._postpone(effects, message, config.get_time() + delay)
            log.warning("%s failed, and will be tried again in %g s: %s", description, delay, error)
        else:
            self._acknowledge(effects)
            # PostgreSQL's text type rejects NUL, and dead letters are listed by the page.
            reason = sanitize_error_text(str(error)[:_MAX_REASON_LENGTH])
            if has_attempts_left and not message.is_partial:
                reason += f"; {PARTIAL_COMMIT}"
            effects.dead_lettered.append(DeadLetterEntry(message, reason))
            if type_context.definition.has_dead_letter_hook and message.name != DEAD_LETTER_MESSAGE:
                tick = create_hook_tick(
                    message, error, config.create_message_id(), config.get_time()
                )
                effects.reminders[f"{DEAD_LETTER_MESSAGE} {tick.id}"] = tick
            trace = error.traceback if isinstance(error, AgentError) else ""
            log.error(
                "%s is a dead letter after %d attempts: %s\n%s",
                description,
                attempt_count,
                error,
                trace,
            )

    def record_partial_commit(self) -> PartialMessage:
        return PartialMessage(self.message.row_id)

    def _postpone(self, effects: Effects, message: StoredMessage, due_at: float) -> None:
        message.due_at = due_at
        effects.updated.append(message)
        self.batch.is_blocked |= not self.activation.type_context.is_reentrant

    def _build_updated_message(self) -> StoredMessage:
        message = msgspec.structs.replace(self.message, checkpoint_count=self.checkpoint_count)
        if _is_unaborted(self.detaching_write):
            # Under a name of its own, the tick can still be finished after a crash.
            message.reminder, message.period = f"{self.reminder} {message.id}", None
        return message

    def _acknowledge(self, effects: Effects) -> None:
        """Deletes the message, and schedules the next tick of a periodic reminder."""
        message = self.message if self.detaching_write is None else self._build_updated_message()
        effects.acknowledged.append(message)
        if message.reminder is not None and message.period and not self._ends_own_reminder(effects):
            # The ticks that were missed are coalesced into this one.
            period_count = (
                max(
                    math.floor((self.batch.config.get_time() - message.sent_at) / message.period), 0
                )
                + 1
            )
            due_at = message.sent_at + period_count * message.period
            effects.reminders[message.reminder] = msgspec.structs.replace(
                message,
                id=self.batch.config.create_message_id(),
                sent_at=due_at,
                due_at=due_at,
                attempt_count=0,
                checkpoint_count=0,
            )

    def _ends_own_reminder(self, effects: Effects) -> bool:
        name = self.message.reminder
        return name is not None and (effects.deletes_agent or name in effects.reminders)

    # Its outcome, which has no caller to go to.

    def send_reply(self, reply: bytes) -> None:
        if self.on_committed is not None:
            self.on_committed()
        self.batch.on_finished(self.batch, self.message.row_id)

    def send_error(self, error: FarroError) -> None:
        self.batch.on_finished(self.batch, self.message.row_id)

    def redirect(self, holder: str | None = None) -> None:
        self.batch.on_finished(self.batch, self.message.row_id)


def _is_unaborted(write: TurnWrite | None) -> bool:
    return write is not None and not write.is_aborted
