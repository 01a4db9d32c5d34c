"""Decides which of a runtime's agent types the cluster hosts."""

from farro_autogen.local.agent_registry import AgentRegistry


class TypeScopes:
    """Classifies the agent types that a runtime has registered.

    A *shared* type is hosted by the runtime's silo, so the whole cluster can reach it. Every other
    registered type is *local*: its agents run in this process, outside the cluster. All types of
    a client are local, and so are the *team-private* types that AgentChat registers for a team.
    """

    def __init__(self, agents: AgentRegistry) -> None:
        self.shared_types: set[str] = set()
        self._agents = agents

    def is_local_type(self, agent_type: str) -> bool:
        return agent_type in self._agents.types and agent_type not in self.shared_types

    def is_team_private(self, agent_type: str) -> bool:
        registration = self._agents.types.get(agent_type)
        return registration is not None and registration.is_team_private
