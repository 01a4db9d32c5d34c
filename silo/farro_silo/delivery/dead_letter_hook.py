"""Calls `on_dead_letter`, in the turn of a reminder that is stored with the dead letter."""

from typing import Any

from farro.agent import Agent
from farro.codec import PLAIN_CODEC
from farro.errors import AgentError, FarroError, InvalidMessage
from farro.handlers import Handler
from farro.messages import Encoded, RawMessage
from farro.stored_message import StoredMessage
from farro_client.protocol.frames import ErrorInfo
from farro_silo.activations.context import get_turn_handle

DEAD_LETTER_MESSAGE = "$dead_letter"


def create_hook_tick(
    message: StoredMessage, error: FarroError, tick_id: str, now: float
) -> StoredMessage:
    """The tick has the body of `message`, so the rest is in its headers."""
    info = ErrorInfo.from_error(error)
    headers = {
        **(message.headers or {}),
        "message": message.name,
        "error_type": info.type or info.kind,
        "error_text": info.text,
        "traceback": info.traceback,
    }
    return StoredMessage(
        tick_id,
        message.target,
        DEAD_LETTER_MESSAGE,
        message.body,
        message.target,
        sent_at=now,
        size=message.size,
        reminder=f"{DEAD_LETTER_MESSAGE} {tick_id}",
        due_at=now,
        headers=headers,
    )


async def on_dead_letter(agent: Agent[Any], tick: Encoded) -> None:
    """Passes a `RawMessage` if the message has no handler, or doesn't match its class."""
    turn = get_turn_handle().turn
    if turn.sender != turn.activation.id or (headers := turn.headers) is None:
        raise InvalidMessage(f"only the silo can send {DEAD_LETTER_MESSAGE}")
    name = headers["message"]
    handler = turn.activation.type_context.definition.handlers.get(name)
    try:
        message = handler and handler.decode_message(name, tick.body, False)
    except InvalidMessage:
        message = None
    if message is None:
        message = RawMessage(name, PLAIN_CODEC.decode(tick.body))
    error = AgentError(headers["error_type"], headers["error_text"], headers["traceback"])
    await agent.on_dead_letter(message, error)


DEAD_LETTER_HANDLER = Handler(on_dead_letter, Encoded, PLAIN_CODEC, PLAIN_CODEC, is_catch_all=True)
