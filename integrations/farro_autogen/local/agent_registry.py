"""The agent types that one runtime has registered, and their instances in this process.

The error messages are those of AutoGen's runtime, because programs may match them.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autogen_core import (
    EVENT_LOGGER_NAME,
    ROOT_LOGGER_NAME,
    Agent,
    AgentId,
    AgentInstantiationContext,
    AgentRuntime,
    AgentType,
    BaseAgent,
    ClosureAgent,
)
from autogen_core.logging import AgentConstructionExceptionEvent

log = logging.getLogger(ROOT_LOGGER_NAME)
event_log = logging.getLogger(EVENT_LOGGER_NAME)

# The `save_state` and `load_state` methods of these classes do nothing.
_STATELESS_BASES = (Agent, BaseAgent, ClosureAgent)


@dataclass(frozen=True)
class Registration:
    """The class and the factory of a registered agent type."""

    cls: type | None
    factory: Callable[[], Any] | None
    """None for a type whose instances were registered individually."""

    @cached_property
    def is_team_private(self) -> bool:
        """Whether the type is internal to an AgentChat team.

        Such agents hold references to live objects, so they cannot leave their process.
        """
        return any(
            base.__module__.startswith("autogen_agentchat.teams.")
            and base.__name__ in ("BaseGroupChatManager", "ChatAgentContainer")
            for base in (self.cls or object).__mro__
        )


def is_durable_class(cls: type | None) -> bool:
    """Returns whether `cls` overrides both `save_state` and `load_state`."""
    return all(
        getattr(cls, name, None) not in (None, *(getattr(base, name) for base in _STATELESS_BASES))
        for name in ("save_state", "load_state")
    )


class AgentRegistry:
    """Holds the registrations of one runtime, and creates its agents on demand."""

    def __init__(self, runtime: AgentRuntime) -> None:
        self.types: dict[str, Registration] = {}
        self.instances: dict[AgentId, Agent] = {}
        self._runtime = runtime
        self._pending_creations: dict[AgentId, asyncio.Event] = {}

    def register_type(self, type_name: str, registration: Registration) -> None:
        if type_name in self.types:
            raise ValueError(f"Agent with type {AgentType(type_name)} already exists.")
        self.types[type_name] = registration

    async def register_instance(self, agent: Agent, agent_id: AgentId) -> None:
        if agent_id in self.instances:
            raise ValueError(f"Agent with id {agent_id} already exists.")
        registration = self.types.get(agent_id.type, Registration(type(agent), None))
        if registration.factory is not None:
            raise ValueError(
                "Agent factories and agent instances cannot be registered to the same type."
            )
        if registration.cls is not type(agent):
            raise ValueError("Agent instances must be the same object type.")
        await agent.bind_id_and_runtime(id=agent_id, runtime=self._runtime)
        self.types[agent_id.type], self.instances[agent_id] = registration, agent

    async def get_or_create(self, agent_id: AgentId) -> Agent:
        """Returns the instance of `agent_id`. Concurrent callers share one call of the factory."""
        while (creation_ended := self._pending_creations.get(agent_id)) is not None:
            await creation_ended.wait()
        if (agent := self.instances.get(agent_id)) is not None:
            return agent
        if agent_id.type not in self.types:
            raise LookupError(f"Agent with name {agent_id.type} not found.")
        creation_ended = self._pending_creations[agent_id] = asyncio.Event()
        try:
            agent = self.instances[agent_id] = await self._create_instance(agent_id)
        except Exception as error:
            event_log.info(AgentConstructionExceptionEvent(agent_id=agent_id, exception=error))
            log.exception("Error constructing agent %s", agent_id)
            raise
        finally:
            del self._pending_creations[agent_id]
            creation_ended.set()
        return agent

    async def discard_instance(self, agent_id: AgentId) -> None:
        """Removes and closes the instance of `agent_id`, if a factory can create it again."""
        if self.types[agent_id.type].factory and (agent := self.instances.pop(agent_id, None)):
            await agent.close()

    async def _create_instance(self, agent_id: AgentId) -> Agent:
        registration = self.types[agent_id.type]
        if registration.factory is None:
            raise RuntimeError(
                f"Agent factory was invoked for an agent instance that was not registered: this "
                f"process has instances of {agent_id.type}, and none with the key {agent_id.key!r}."
            )
        with AgentInstantiationContext.populate_context((self._runtime, agent_id)):
            result = registration.factory()
            agent: Agent = await result if inspect.isawaitable(result) else result
        if registration.cls is not None and not issubclass(type(agent), registration.cls):
            raise ValueError(
                "Factory registered using the wrong type: "
                f"expected {registration.cls.__name__}, got {type(agent).__name__}"
            )
        return agent
