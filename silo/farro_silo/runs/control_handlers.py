"""Builds the handlers that the silo adds to an agent type, for its runs."""

from dataclasses import replace
from functools import wraps
from typing import Any

from farro.agent_type import AgentType
from farro.handlers import Handler, find_handlers
from farro_silo.runs.control import RunControl
from farro_silo.runs.conversation_control import ConversationControl


class ControlHandlers:
    """The control handlers of one silo."""

    def __init__(self, runs: RunControl, conversations: ConversationControl) -> None:
        self._run_handlers = _bind_handlers(runs)
        self._start_handler = self._run_handlers.pop(None)
        self._conversation_handlers = _bind_handlers(conversations)

    def select_handlers(self, agent_type: AgentType) -> dict[str | None, Handler]:
        """Returns handlers by message name. They replace those of the type's `Run` messages."""
        handlers = dict(self._run_handlers)
        for name, handler in agent_type.handlers.items():
            if handler.is_run:
                handlers[name] = self._start_handler
        if agent_type.is_conversation:
            handlers |= self._conversation_handlers
        return handlers


def _bind_handlers(control: object) -> dict[str | None, Handler]:
    def bind_handler(handler: Handler) -> Handler:
        @wraps(handler.function)
        def call_method(agent: None, message: object) -> Any:
            return handler.function(control, message)

        return replace(handler, function=call_method, is_control=True, is_plain_coroutine=False)

    return {name: bind_handler(handler) for name, handler in find_handlers(type(control)).items()}
