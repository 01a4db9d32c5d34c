"""What the model calls and tool calls inside a speaker's turn need in order to become steps."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from autogen_agentchat.messages import MessageFactory

from farro_autogen.teams.agentchat_compat.tool_effects import ToolEffects
from farro_autogen.teams.step_scope import StepScope


@dataclass(frozen=True)
class CallContext:
    """The innermost speaker's turn or tool call that the running code is part of."""

    steps: StepScope
    message_factory: MessageFactory
    tool_effects: ToolEffects
    fail_run: Callable[[BaseException], None]
    request_input: Callable[[StepScope, str, str], Awaitable[str]]
    """Takes `steps`, a user proxy's name and the prompt, and returns the user's answer."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)


current_call_context: ContextVar[CallContext] = ContextVar("farro.call_context")


def find_call_context() -> CallContext | None:
    """Returns None outside a hosted team, and in an event loop that a tool runs on a thread."""
    context = current_call_context.get(None)
    return context if context and context.loop is asyncio._get_running_loop() else None
