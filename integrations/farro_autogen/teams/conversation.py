"""The grain of one conversation. The silo queues its runs, and stores and streams their events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from farro import RunContext, handler
from farro.conversation_agent import ConversationAgent, Respond, Response
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.agentchat_compat.team_adapter import TeamAdapter
from farro_autogen.teams.event_conversion import serialize_message
from farro_autogen.teams.factory_scope import FactoryScope
from farro_autogen.teams.run_attempt import RunAttempt
from farro_autogen.teams.snapshots import SnapshotJournal
from farro_autogen.teams.value_escaping import unescape_value
from farro_silo.extensions import HostedRun


@dataclass
class ConversationState:
    """The stored state of a conversation. Its team is in the snapshot journal."""

    generation: str = ""
    """The id of the first run since the last reset, which makes idempotency keys unique."""
    last_completed_run: str = ""


@dataclass
class _CachedTeam:
    """The team of a run that has ended, which the next run can use without loading a snapshot."""

    run_id: str
    team: TeamAdapter
    snapshots: SnapshotJournal


class Conversation(ConversationAgent[ConversationState]):
    """Executes each run with a team. `host` creates the subclasses."""

    factory: ClassVar[Callable[..., Any]]
    custom_message_types: ClassVar[Sequence[type[ChatItem]]]

    def __init__(self, **resources: Any) -> None:
        self._resources = resources
        self._cached_team: _CachedTeam | None = None

    async def on_deactivate(self) -> None:
        await self._close_cached_team()

    async def on_reset(self) -> None:
        await super().on_reset()
        SnapshotJournal.clear()
        await self._close_cached_team()

    @handler
    async def execute_run(self, message: Respond, run: RunContext) -> Response:
        run_id = run.message_id
        self.state.generation = self.state.generation or run_id
        team, snapshots = await self._acquire_team(run_id)
        try:
            task_data = [unescape_value(serialize_message(item)) for item in message.task or ()]
            task: Any = list(map(team.message_factory.create, task_data)) or None
            attempt = RunAttempt(HostedRun(), team, snapshots, f"{self.id} {self.state.generation}")
            stop_reason = await attempt.execute(task)
        except BaseException:
            await team.close()
            raise
        self.state.last_completed_run = run_id
        self._cached_team = _CachedTeam(run_id, team, snapshots)
        return Response(stop_reason=stop_reason)

    async def _acquire_team(self, run_id: str) -> tuple[TeamAdapter, SnapshotJournal]:
        """Takes the cached team if its run has committed, or builds one from the last snapshot."""
        if (cached := self._cached_team) and cached.run_id == self.state.last_completed_run:
            self._cached_team = None
            return cached.team, cached.snapshots
        await self._close_cached_team()
        snapshots = await SnapshotJournal.load()
        snapshot, scope = snapshots.latest_snapshot, FactoryScope()
        close = scope.close
        try:
            result = await scope.call_factory(type(self).factory, self.id.key, self._resources)
            team = TeamAdapter(result, self.custom_message_types, scope)
            close = team.close
            await team.instrument_team()
            if snapshot.team_state:
                is_resuming = snapshot.run_id == run_id and snapshot.barrier_id is not None
                await team.load_state(snapshot.team_state, is_resuming)
        except BaseException:
            await close()
            raise
        return team, snapshots

    async def _close_cached_team(self) -> None:
        cached, self._cached_team = self._cached_team, None
        if cached:
            await cached.team.close()
