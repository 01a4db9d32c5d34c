"""Instruments one conversation's team, so that it can be saved and resumed.

The *checkpoint barrier* is the point just before the outermost team selects its next speakers.
Nothing else is running in the team then, so its whole state can be saved. Between two barriers,
each speaker's turn and each call by a manager goes through `TeamHooks`.

A *path* identifies a participant among nested teams: `editor` is in the outermost team, and
`desk/editor` is in its participant `desk`. A team's path is the prefix of its participants' paths.
"""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

from autogen_agentchat.agents import SocietyOfMindAgent
from autogen_agentchat.base import ChatAgent, Response, TaskResult
from autogen_agentchat.messages import BaseChatMessage, MessageFactory, StructuredMessage
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat, RoundRobinGroupChat
from autogen_agentchat.teams._group_chat._events import GroupChatStart
from autogen_core import AgentId, CancellationToken, MessageContext

from farro import DefinitionError
from farro_autogen.teams.agentchat_compat import tool_calls, user_input  # noqa: F401  # Patches.
from farro_autogen.teams.agentchat_compat.agent_state import load_extra_state, save_extra_state
from farro_autogen.teams.agentchat_compat.incremental_state import save_state
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.agentchat_compat.model_calls import (
    instrument_manager,
    instrument_model_clients,
)
from farro_autogen.teams.agentchat_compat.team_changes import (
    MemberMatcher,
    adapt_graph,
    get_graph_edges,
    infer_saved_edges,
)
from farro_autogen.teams.agentchat_compat.team_runtime import TeamRuntime
from farro_autogen.teams.agentchat_compat.termination import TerminationAdapter
from farro_autogen.teams.agentchat_compat.tool_effects import ToolEffects, find_runners
from farro_autogen.teams.factory_scope import FactoryScope, close_safely
from farro_autogen.teams.step_scope import StepScope

ResponseStream = AsyncGenerator[ChatItem | Response]

_OUTERMOST_TEAM_PATH = ""

# The deliveries that are in flight at a barrier do no I/O, so only a deadlock takes this long.
_BARRIER_TIMEOUT = 30.0


class Speaker:
    """A participant that is an agent, and whose turns go through `TeamHooks.run_speaker_turn`."""

    def __init__(self, path: str, agent: ChatAgent, message_factory: MessageFactory) -> None:
        self.path = path
        self.agent = agent
        self.message_factory = message_factory
        self.stream_response = agent.on_messages_stream
        """The agent's original `on_messages_stream`, which bypasses the hooks."""


class TeamHooks(Protocol):
    """The callbacks through which a running team reports its output and its steps."""

    def on_output(self, item: ChatItem) -> None:
        """Receives each item that the outermost team emits."""

    def on_error(self, error: BaseException) -> None:
        """Receives an error from a handler in the team, which the team itself might suppress."""

    async def on_barrier(self) -> None:
        """Runs at each checkpoint barrier. The team is paused until this returns."""

    def run_speaker_turn(
        self, speaker: Speaker, messages: Sequence[BaseChatMessage], token: CancellationToken
    ) -> ResponseStream:
        """Runs instead of the `on_messages_stream` of `speaker.agent`."""

    def get_step_scope(self) -> StepScope:
        """Returns the scope of the managers' model calls and selector functions."""


class _InterceptingQueue(asyncio.Queue[Any]):
    """A team's output queue that passes each chat item to `on_output` instead of queueing it.

    The team's `run_stream` would deliver the items too late: it starts to read the queue only
    after the first barrier.
    """

    def __init__(self, on_output: Callable[[ChatItem], None]) -> None:
        super().__init__()
        self._on_output = on_output

    def put_nowait(self, item: Any) -> None:
        if isinstance(item, ChatItem):
            self._on_output(item)
        else:
            super().put_nowait(item)


class TeamAdapter:
    """An AgentChat team, or a single agent, that can be run with hooks, saved and loaded.

    Call `instrument_team` once, before any other method. One adapter can serve successive runs.
    """

    def __init__(
        self,
        team_or_agent: Any,
        custom_message_types: Sequence[type[ChatItem]],
        scope: FactoryScope,
    ) -> None:
        self._scope = scope
        self.has_changed = False
        """Whether the members or a graph differ from those of the state that was loaded."""
        self._is_single_agent = isinstance(team_or_agent, ChatAgent)
        team = team_or_agent
        if self._is_single_agent:
            team = RoundRobinGroupChat([team_or_agent], max_turns=1)
        if not isinstance(team, BaseGroupChat):
            raise DefinitionError(
                f"the factory must return an AgentChat team or agent, not {type(team).__name__}"
            )
        self._team = team
        self.message_factory = team._message_factory
        for message_type in custom_message_types:
            if not self.message_factory.is_registered(message_type):
                self.message_factory.register(message_type)
        self.termination = TerminationAdapter(team._termination_condition, self.message_factory)
        team._termination_condition = self.termination.condition
        team._output_message_queue = _InterceptingQueue(lambda item: self._hooks.on_output(item))
        self._runtime = TeamRuntime()
        self._managers: dict[str, Any] = {}
        """The group chat manager of each team, by the team's path."""
        self._society_agents: dict[str, ChatAgent] = {}
        self._speakers: list[Speaker] = []
        self._latest_run_hooks: TeamHooks | None = None
        self._has_concurrent_speakers = False
        """Whether the outermost team's last selection has several speakers."""
        self._runners = dict(find_runners(team, "", set()))
        self.tool_effects = ToolEffects(self._runners, self.termination)

    @property
    def _hooks(self) -> TeamHooks:
        assert self._latest_run_hooks is not None, "the team was used before TeamAdapter.run_team"
        return self._latest_run_hooks

    async def instrument_team(self) -> None:
        """Registers the team and its nested teams with the runtime, and installs the hooks."""
        await self._instrument_group_chat(self._team, _OUTERMOST_TEAM_PATH)
        for runner in self._runners.values():
            instrument_model_clients(runner)
        manager = self._managers[_OUTERMOST_TEAM_PATH]
        manager.select_speaker = partial(self._count_selected_speakers, manager.select_speaker)
        if isinstance(self._team, MagenticOneGroupChat):
            manager._orchestrate_step = partial(self._run_barrier, manager._orchestrate_step)
            manager.on_message_impl = partial(
                _handle_magentic_one_message, manager, manager.on_message_impl
            )
        else:
            manager._transition_to_next_speakers = partial(
                self._run_barrier, manager._transition_to_next_speakers
            )

    async def run_team(self, task: list[BaseChatMessage] | None, hooks: TeamHooks) -> str | None:
        """Runs the team until it stops, and returns the stop reason; None for a single agent."""
        self._latest_run_hooks = hooks
        token = CancellationToken()
        self._runtime.start_run(hooks.on_error)
        try:
            result: TaskResult = await self._team.run(task=task, cancellation_token=token)
            await self._runtime.stop_when_idle()
        except BaseException:
            token.cancel()
            await self._runtime.abort_run()
            raise
        return None if self._is_single_agent else result.stop_reason

    async def save_state(self) -> dict[str, Any]:
        """Returns the team's state, without `termination`'s. The keys are stored in snapshots.

        Successive results share their serialized messages, which must not be mutated.
        """
        extra_states = {
            path: await save_extra_state(agent) for path, agent in self._get_agents().items()
        }
        graph_managers = self._get_graph_managers()
        graph_states = {
            path: {
                node: sorted(groups)
                for node, groups in manager._triggered_activation_groups.items()
            }
            for path, manager in graph_managers.items()
        }
        edges = {path: get_graph_edges(manager) for path, manager in graph_managers.items()}
        team_state = await save_state(self._team)
        return {"team": team_state, "extras": extra_states, "graphs": graph_states, "edges": edges}

    async def load_state(self, state: dict[str, Any], is_resuming: bool) -> None:
        """Loads `state`, which a team with other members may have saved.

        Raises `TeamChanged` if a run `is_resuming` from `state`, and its graph can't continue.
        """
        # This is a deep copy, because agents keep references into the state that they load.
        state = deepcopy(state)
        matcher = MemberMatcher(self._is_chat_message)
        initial_state = await self._team.save_state()
        await self._team.load_state(matcher.adapt_state(state["team"], initial_state))
        for path, agent in self._get_agents().items():
            await load_extra_state(agent, state["extras"].get(path, {}), matcher)
        self.has_changed = matcher.has_changes
        for path, manager in self._get_graph_managers().items():
            if path not in state["graphs"]:
                continue
            manager._triggered_activation_groups = {
                node: set(groups) for node, groups in state["graphs"][path].items()
            }
            saved_edges = state.get("edges", {}).get(path) or infer_saved_edges(manager)
            if matcher.has_changes or saved_edges != get_graph_edges(manager):
                self.has_changed = True
                adapt_graph(manager, saved_edges, is_resuming and path == _OUTERMOST_TEAM_PATH)

    def reset_run_limits(self) -> None:
        """Resets the turn count and the timeouts, so that an abandoned run doesn't use them up."""
        self._managers[_OUTERMOST_TEAM_PATH]._current_turn = 0
        self.termination.begin_run()

    def needs_step_result(self, speaker: Speaker) -> bool:
        """Returns whether the result of the current turn of `speaker` must be recorded.

        If the speaker is the only active one in the outermost team, a barrier follows its turn at
        once and saves the result, unless a user's termination condition has to run in between.
        """
        is_sole_speaker = "/" not in speaker.path and not self._has_concurrent_speakers
        return not is_sole_speaker or self.termination.runs_user_code

    async def close(self) -> None:
        """Closes the agents, and then what their factory opened."""
        try:
            for path, agent in self._get_agents().items():
                await close_safely(agent.close, f"the agent {path}")
        finally:
            await self._scope.close()

    def _is_chat_message(self, data: Any) -> bool:
        """Only the team that emitted a custom message is sure to have registered its type."""
        message_type = self.message_factory._message_types.get(data.get("type"))
        return message_type is not None and issubclass(message_type, BaseChatMessage)

    def _get_graph_managers(self) -> dict[str, Any]:
        return {
            path: manager
            for path, manager in self._managers.items()
            if hasattr(manager, "_triggered_activation_groups")
        }

    async def _instrument_group_chat(self, team: BaseGroupChat, team_path: str) -> None:
        if team._initialized:
            raise DefinitionError(
                f"the team {team.name} has already been used; "
                "the factory must build a new team each time that it is called"
            )
        team._runtime, team._embedded_runtime = self._runtime, False
        await team._init(self._runtime)
        manager_id = AgentId(team._group_chat_manager_topic_type, team._team_id)
        manager: Any = await self._runtime.try_get_underlying_agent_instance(manager_id)
        self._managers[team_path] = manager
        instrument_manager(manager, team_path, self._get_step_scope)
        for participant in team._participants:
            path = team_path + participant.name
            if isinstance(participant, BaseGroupChat):
                await self._instrument_group_chat(participant, f"{path}/")
            elif isinstance(participant, SocietyOfMindAgent) and isinstance(
                participant._team, BaseGroupChat
            ):
                # The agent's model call is recorded like a manager's, and each turn in its inner
                # team is a separate step.
                self._society_agents[path] = participant
                instrument_manager(participant, path, self._get_step_scope)
                await self._instrument_group_chat(participant._team, f"{path}/")
            elif isinstance(participant, ChatAgent):
                self._wrap_participant(Speaker(path, participant, team._message_factory))

    def _get_step_scope(self) -> StepScope:
        return self._hooks.get_step_scope()

    async def _count_selected_speakers(
        self, select_speaker: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any
    ) -> Any:
        names = await select_speaker(*args, **kwargs)
        self._has_concurrent_speakers = not isinstance(names, str) and len(names) > 1
        return names

    def _get_agents(self) -> dict[str, ChatAgent]:
        """Returns every participant that is not a team, by its path."""
        return self._society_agents | {speaker.path: speaker.agent for speaker in self._speakers}

    def _wrap_participant(self, speaker: Speaker) -> None:
        if any(wrapped.agent is speaker.agent for wrapped in self._speakers):
            return
        if "on_messages_stream" in vars(speaker.agent):
            raise DefinitionError(
                f"the agent {speaker.agent.name} already belongs to another conversation; "
                "the factory must build new agents each time that it is called"
            )
        self._speakers.append(speaker)
        # A team rejects a structured message whose type isn't registered. For a single agent, the
        # user builds no team in which to register it.
        if content_type := getattr(speaker.agent, "_output_content_type", None):
            message_type: Any = StructuredMessage.__class_getitem__(content_type)
            if not speaker.message_factory.is_registered(message_type):
                speaker.message_factory.register(message_type)
        vars(speaker.agent)["on_messages_stream"] = lambda messages, cancellation_token: (
            self._hooks.run_speaker_turn(speaker, messages, cancellation_token)
        )

    async def _run_barrier(
        self, select_speakers: Callable[..., Awaitable[None]], *args: Any, **kwargs: Any
    ) -> None:
        """Runs in the outermost manager's handler, as a wrapper of `select_speakers`."""
        try:
            async with asyncio.timeout(None) as timeout:
                # The loop keeps a cancelled timer's context until the timer is due. The handler's
                # context would keep the whole team in memory, so the timer gets an empty one.
                deadline = asyncio.get_running_loop().time() + _BARRIER_TIMEOUT
                contextvars.Context().run(timeout.reschedule, deadline)
                await self._runtime.wait_for_other_handlers()
        except TimeoutError:
            raise RuntimeError(
                f"the team {self._team.name} can't be saved: it still has messages in flight "
                f"{_BARRIER_TIMEOUT:g} s after it was ready to select a speaker"
            ) from None
        await self._hooks.on_barrier()
        await select_speakers(*args, **kwargs)


async def _handle_magentic_one_message(
    manager: Any, handle_message: Callable[..., Awaitable[Any]], message: Any, ctx: MessageContext
) -> Any:
    """Resumes the saved task on a start message with no task, which MagenticOne would reject."""
    if not (isinstance(message, GroupChatStart) and message.messages is None):
        return await handle_message(message, ctx)
    if not manager._task:
        raise ValueError("a MagenticOne team needs a task: task is None, and none is saved")
    await manager._orchestrate_step(ctx.cancellation_token)
