"""Adds a turn's tells, events and reminders to its effects, so that they commit with it."""

from collections.abc import Callable

from farro.agent_type import create_no_handler_error
from farro.codec import compress
from farro.codec.codec import COMPRESSED_PREFIX
from farro.codec.compression import get_decompressed_size
from farro.effects import Effects
from farro.ids import get_address_type
from farro.limits import MAX_VALUE_BYTES
from farro.stored_message import StoredMessage
from farro_client.protocol.idempotency import fingerprint_body, hash_idempotency_key
from farro_client.request_sender import get_enqueue_kind
from farro_silo.activations.activation import Turn
from farro_silo.activations.step_attempt import find_current_step
from farro_silo.store.registry_cache import RegistryCache


class Outbox:
    """Creates the stored messages that turns send."""

    def __init__(self, registry: RegistryCache, create_message_id: Callable[[], str]) -> None:
        self._registry = registry
        self._create_message_id = create_message_id

    async def enqueue(
        self,
        turn: Turn,
        address: str,
        is_event: bool,
        name: str,
        body: bytes,
        idempotency_key: str | None,
        sender: str | None,
        headers: dict[str, str] | None,
    ) -> None:
        """Raises `NoHandler` for a tell that the target's registered type can't handle."""
        registry = self._registry
        record = registry.types.get(agent_type := get_address_type(address))
        if not is_event and not (record and record.has_handler(name)):
            await registry.refresh()
            if not registry.may_handle(agent_type, name):
                raise create_no_handler_error(registry.types[agent_type], name)
        stored_body = compress(body)
        message = StoredMessage(
            self._create_message_id(),
            address,
            name,
            stored_body,
            sender,
            size=len(stored_body),
            headers=headers,
            compression_savings=_get_compression_savings(stored_body),
        )
        if is_event:
            message.target, message.topic = "", address
        if idempotency_key is not None:
            kind = get_enqueue_kind(is_event)
            message.idempotency_key = hash_idempotency_key(kind, address, name, idempotency_key)
            message.fingerprint = fingerprint_body(name, body)
        if turn.call_tracker and (step := find_current_step(turn)) and not step.is_ended:
            turn.check_may_write()
            effects = step.effects = step.effects or Effects()
        else:
            effects = turn.get_effects()
        effects.reserve_row(message.size)
        effects.outbox.append(message)

    def set_reminder(
        self,
        turn: Turn,
        name: str,
        message_name: str,
        body: bytes,
        delay: float,
        period: float | None,
    ) -> None:
        address, stored_body, effects = turn.activation.address, compress(body), turn.get_effects()
        effects.reserve_row(len(stored_body))
        due_at = turn.activation.type_context.get_time() + delay
        effects.reminders[name] = StoredMessage(
            id=self._create_message_id(),
            target=address,
            name=message_name,
            body=stored_body,
            sender=address,
            sent_at=due_at,
            size=len(stored_body),
            compression_savings=_get_compression_savings(stored_body),
            reminder=name,
            period=period,
            due_at=due_at,
        )


def _get_compression_savings(stored_body: bytes) -> int:
    if not stored_body.startswith(COMPRESSED_PREFIX):
        return 0
    # A client may have compressed the body, and declared any size.
    return max(min(get_decompressed_size(stored_body), MAX_VALUE_BYTES) - len(stored_body), 0)
