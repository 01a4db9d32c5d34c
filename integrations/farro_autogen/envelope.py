"""The record of a message that is in flight."""

import asyncio
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec
from autogen_core import AgentId, CancellationToken, MessageContext, TopicId

from farro_silo.extensions import ExtendedContext

MESSAGE_ID_HEADER = "message_id"
"""The header that carries a message id chosen by the sender to another process."""


class MessageEnvelope(msgspec.Struct, eq=False):
    """The message of one `send_message` or `publish_message` call, with its routing data."""

    message: Any
    sender: AgentId | None
    target: AgentId | TopicId
    cancellation_token: CancellationToken | None
    message_id: str | None
    """Generated on first use. If it is None in another process, Farro's own id replaces it."""
    trace_headers: Mapping[str, str] | None = None
    sender_context: ExtendedContext | None = None
    """The turn that sent the message, if the sender is an agent that the cluster hosts."""
    future: asyncio.Future[Any] | None = None
    """Receives the reply of a call. For an event, it resolves once the event is stored."""

    def create_message_context(self) -> MessageContext:
        token = self.cancellation_token = self.cancellation_token or CancellationToken()
        self.message_id = self.message_id or str(uuid.uuid4())
        topic = self.target if isinstance(self.target, TopicId) else None
        return MessageContext(self.sender, topic, topic is None, token, self.message_id)

    def set_result(self, reply: Any) -> None:
        """Resolves `future` with `reply`, unless no sender is waiting for it."""
        if self.future is not None and not self.future.done():
            self.future.set_result(reply)

    def set_exception(self, error: BaseException) -> None:
        """Fails `future` with `error`, unless no sender is waiting for it."""
        if self.future is not None and not self.future.done():
            self.future.set_exception(error)
