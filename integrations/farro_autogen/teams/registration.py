"""Registers an AgentChat team, or a single AgentChat agent, as a Farro agent type."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from farro import App, DefinitionError
from farro.agent_type import AgentType
from farro.handlers import get_signature
from farro.limits import MAX_TIMEOUT
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.conversation import Conversation


def host(
    app: App,
    name: str,
    factory: Callable[..., Any],
    *,
    custom_message_types: Sequence[type[ChatItem]] = (),
    idle: float | None = None,
    group: str | None = None,
) -> None:
    """Adds the agent type `name` to `app`, with one conversation for each key.

    Args:
        factory: A function, which may be async, that returns or yields a new team or agent. Its
            first parameter is the conversation's key, and the others name resources of `app`.
        custom_message_types: The message classes that a single agent defines. A team takes its
            message classes in its own constructor.
        idle: The same as for `App.agent`.
        group: The same as for `App.agent`.
    """
    if not callable(factory):
        raise DefinitionError(
            f"the factory of {name} must be a function that builds the team or agent, "
            f"not an instance of {type(factory).__name__}"
        )
    parameters = list(get_signature(factory).parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise DefinitionError(f"the factory of {name} must take the conversation's key first")
    class_attributes = {
        "__doc__": inspect.getdoc(factory) if inspect.isfunction(factory) else None,
        # The silo injects resources by the parameter names in the class's signature.
        "__signature__": inspect.Signature(parameters[1:]),
        "factory": staticmethod(factory),
        "custom_message_types": custom_message_types,
    }
    # The class's name appears in errors about missing resources.
    agent_class = type(f"the factory of {name}", (Conversation,), class_attributes)
    app.add(
        AgentType(
            name,
            agent_class,
            idle=idle,
            group=group,
            turn_limit=MAX_TIMEOUT,
            attempts=1,
        )
    )
