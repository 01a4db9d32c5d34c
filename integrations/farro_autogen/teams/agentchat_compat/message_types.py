"""The types of AgentChat's messages, and their registration in a `MessageFactory`."""

from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage, MessageFactory

from farro_autogen.teams.agentchat_compat import message_dump  # noqa: F401  # It patches `dump`.

ChatItem = BaseAgentEvent | BaseChatMessage
"""A chat message, or an agent event such as a tool call or a token."""


def is_type_name_registered(message_factory: MessageFactory, type_name: str) -> bool:
    """`MessageFactory.is_registered` takes a class, but a serialized message has only a name."""
    return type_name in message_factory._message_types
