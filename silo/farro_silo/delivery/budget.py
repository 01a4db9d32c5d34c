"""Decides whether a type's stored messages may become turns, or have to wait in the store.

Messages can wait in the store, so they use only half of the silo's limit on turns in flight. Beyond
that, a type may still use half of its reserved share: a quarter for its inboxes, and a quarter for
its reminders. So no type's turns hold up another type's messages.
"""

from collections import Counter

from farro.ids import get_address_type
from farro.stored_message import StoredMessage
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.limits import MAX_IN_FLIGHT_BYTES, TURN_OVERHEAD_BYTES, get_reserved_bytes

_MAX_DELIVERY_BYTES = MAX_IN_FLIGHT_BYTES // 2


def estimate_turn_bytes(message: StoredMessage) -> int:
    return TURN_OVERHEAD_BYTES + message.uncompressed_size


class DeliveryBudget:
    """Compares the turns in flight, of the silo and of one type, with the limits on delivery."""

    def __init__(self, catalog: Catalog, dispatcher: Dispatcher) -> None:
        self._types = catalog.types
        self._dispatcher = dispatcher
        self._tick_bytes: Counter[str] = Counter()

    def can_read_inbox(self, agent_type: str) -> bool:
        return (
            self._dispatcher.in_flight_bytes < _MAX_DELIVERY_BYTES
            or self._get_non_tick_bytes(agent_type) < self._get_share_bytes()
        )

    def is_half_used(self, agent_type: str) -> bool:
        """Returns whether `can_read_inbox` would be False if its limits were halved."""
        return (
            self._dispatcher.in_flight_bytes >= _MAX_DELIVERY_BYTES // 2
            and self._get_non_tick_bytes(agent_type) >= self._get_share_bytes() // 2
        )

    def can_add_tick(self, agent_type: str) -> bool:
        return (
            self._dispatcher.in_flight_bytes < _MAX_DELIVERY_BYTES
            or self._tick_bytes[agent_type] < self._get_share_bytes()
        )

    def add_tick(self, tick: StoredMessage) -> None:
        self._tick_bytes[get_address_type(tick.target)] += estimate_turn_bytes(tick)

    def remove_tick(self, tick: StoredMessage) -> None:
        self._tick_bytes[get_address_type(tick.target)] -= estimate_turn_bytes(tick)

    def _get_non_tick_bytes(self, agent_type: str) -> int:
        return self._types[agent_type].in_flight_bytes - self._tick_bytes[agent_type]

    def _get_share_bytes(self) -> int:
        return get_reserved_bytes(len(self._types)) // 4
