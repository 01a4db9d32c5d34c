"""Runs the fenced blocks in an agent's incoming message before its handler sees it."""

import copy
import hashlib
from contextvars import ContextVar
from typing import Any

import msgspec

from farro import AgentId, App, Context, Proceed, this_agent
from farro_kernel.messages import Execution, RunMessage

_current_execution: ContextVar[Execution | None] = ContextVar("farro.execution", default=None)


def incoming_execution() -> Execution | None:
    """Returns the result of the blocks in the current handler's message, or None if none ran."""
    return _current_execution.get()


def run_incoming_blocks(
    app: App, agent_type: str, message_class: type, *, field: str = "text", kernel: str = "kernel"
) -> None:
    """Adds a middleware that runs the fenced blocks in each `message_class` for `agent_type`.

    The blocks in the attribute `field` run on the agent of the type `kernel` that has the
    receiver's key. The handler gets the message with their output appended to `field`.
    """

    @app.incoming
    async def run_blocks(message: Any, ctx: Context, proceed: Proceed) -> Any:
        if ctx.agent.type != agent_type or not isinstance(message, message_class):
            return await proceed(message)
        text, execution = getattr(message, field) or "", None
        if "```" in text or "~~~" in text:
            # Without this key, a turn that resumes from a checkpoint would run the blocks again.
            key = hashlib.sha256(f"{agent_type} {field} {ctx.message_id}".encode()).hexdigest()
            target = AgentId(kernel, ctx.agent.key)
            result = await this_agent.call(target, RunMessage(text), idempotency_key=key)
            if result.blocks:
                execution = result
                output = result.text or "[none]"
                message = _replace_field(message, field, f"{text}\n\nOutput of the code:\n{output}")
        token = _current_execution.set(execution)
        try:
            return await proceed(message)
        finally:
            _current_execution.reset(token)


def _replace_field(message: Any, field: str, text: str) -> Any:
    if isinstance(message, msgspec.Struct):
        return msgspec.structs.replace(message, **{field: text})
    # This works for both dataclasses and pydantic models, even frozen ones.
    message = copy.copy(message)
    object.__setattr__(message, field, text)
    return message
