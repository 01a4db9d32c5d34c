"""Farro: virtual actors for AI agents. This package is what an agent's author imports."""

from farro.agent import Agent, this_agent
from farro.app import App, Proceed
from farro.codec import migration, register_converter
from farro.context import Context, RunContext
from farro.conversation_agent import ConversationAgent
from farro.errors import (
    AgentError,
    CallCycle,
    ConfigurationError,
    DeadlineExceeded,
    DefinitionError,
    FarroError,
    IdempotencyKeyReused,
    InvalidMessage,
    InvalidValue,
    NoHandler,
    NonRetryableError,
    NotDelivered,
    OutcomeUnknown,
    Overloaded,
    RetryAfter,
    RunCancelled,
    RunConflict,
    RunNotFound,
    StepError,
    TooLarge,
    TurnEnded,
    Unauthorized,
    Unavailable,
    UnknownAgentType,
)
from farro.handlers import handler
from farro.ids import AgentId, TopicId
from farro.journal import Journal
from farro.messages import Ask, RawMessage, Run, Stream
from farro.retry import RetryPolicy
from farro.run_handle import RunHandle
from farro.runs import HistoryEntry, InputRequest, RunStatus
from farro.sender import Outgoing, Send
from farro.steps import get_idempotency_key
from farro.subscriptions import Subscription

__all__ = [
    "Agent",
    "AgentError",
    "AgentId",
    "App",
    "Ask",
    "CallCycle",
    "ConfigurationError",
    "Context",
    "ConversationAgent",
    "DeadlineExceeded",
    "DefinitionError",
    "FarroError",
    "HistoryEntry",
    "IdempotencyKeyReused",
    "InputRequest",
    "InvalidMessage",
    "InvalidValue",
    "Journal",
    "NoHandler",
    "NonRetryableError",
    "NotDelivered",
    "OutcomeUnknown",
    "Outgoing",
    "Overloaded",
    "Proceed",
    "RawMessage",
    "RetryAfter",
    "RetryPolicy",
    "Run",
    "RunCancelled",
    "RunConflict",
    "RunContext",
    "RunHandle",
    "RunNotFound",
    "RunStatus",
    "Send",
    "StepError",
    "Stream",
    "Subscription",
    "TooLarge",
    "TopicId",
    "TurnEnded",
    "Unauthorized",
    "Unavailable",
    "UnknownAgentType",
    "get_idempotency_key",
    "handler",
    "migration",
    "register_converter",
    "this_agent",
]
