"""The grain that stores a client's tells and events, as an agent's own turn would."""

from collections.abc import Mapping

from farro.agent import Agent
from farro.errors import InvalidMessage
from farro.handlers import handler
from farro.ids import (
    check_message_name,
    format_agent_address,
    format_topic_address,
    get_address_type,
)
from farro.messages import RawMessage
from farro.sender import EncodingMode
from farro_client.protocol.frames import ENCODING_MODE_MASK
from farro_silo.activations.context import get_turn_handle
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.calls.call_turn import CallTurn


class ProducerGrain(Agent[None]):
    """Each router has its own, and calls it with the real destination in the envelope."""

    def __init__(self, hosted_types: Mapping[str, AgentTypeContext]) -> None:
        self._hosted_types = hosted_types

    @handler
    async def enqueue(self, message: RawMessage) -> None:
        handle = get_turn_handle()
        turn = handle.turn
        envelope = turn.request.envelope if isinstance(turn, CallTurn) else None
        if not isinstance(turn, CallTurn) or envelope is None or envelope.destination is None:
            raise InvalidMessage(f"{self.id.type} takes only a client's tells and events")
        request, is_event = turn.request, envelope.is_event
        address = (format_topic_address if is_event else format_agent_address)(envelope.destination)
        check_message_name(request.name)
        if request.flags & ENCODING_MODE_MASK == EncodingMode.RAW and not is_event:
            # If this silo has the message's class, an invalid body need not become a dead letter.
            type_context = self._hosted_types.get(get_address_type(address))
            if type_context and (target_handler := type_context.handlers.get(request.name)):
                target_handler.decode_message(request.name, request.body, True)
        await handle.operations.outbox.enqueue(
            turn,
            address,
            is_event,
            request.name,
            request.body,
            None,
            envelope.sender,
            envelope.headers,
        )
