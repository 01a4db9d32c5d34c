"""One execution of a run in this process, starting from the latest snapshot.

The whole team is saved with a checkpoint at each barrier (see `team_adapter`), which starts a new
step log. Between two barriers, each model call, tool call and selector function is a step, and so
is the turn of a speaker that is nested or runs concurrently with others. The next attempt starts
from the last barrier, and replays the steps that have finished.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from autogen_agentchat.base import Response
from autogen_agentchat.messages import (
    BaseChatMessage,
    ModelClientStreamingChunkEvent,
    SelectorEvent,
    UserInputRequestedEvent,
)
from autogen_core import CancellationToken

from farro.agent import get_running_turn
from farro_autogen.teams.agentchat_compat.agent_state import save_agent_state
from farro_autogen.teams.agentchat_compat.call_context import CallContext, current_call_context
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.agentchat_compat.team_adapter import ResponseStream, Speaker, TeamAdapter
from farro_autogen.teams.answer_tracker import AnswerTracker
from farro_autogen.teams.change_signal import ChangeSignal
from farro_autogen.teams.event_conversion import create_item_event
from farro_autogen.teams.item_relay import EmitItem, relay_items
from farro_autogen.teams.snapshots import Snapshot, SnapshotJournal
from farro_autogen.teams.speaker_context import SpeakerContext, current_speaker_context
from farro_autogen.teams.step_scope import StepScope
from farro_autogen.teams.transcript_buffer import TranscriptBuffer
from farro_autogen.teams.turn_results import build_turn_result, replay_turn
from farro_autogen.teams.value_escaping import replace_surrogates
from farro_silo.extensions import HostedRun

# Speakers that were selected together start at slightly different times. A speaker that fails or
# asks a question waits for this many seconds before it checks which others are active.
_SPEAKER_START_DELAY = 0.005
# `Context.draining` has no change notification, so a waiting speaker checks it at this interval.
_DRAIN_CHECK_INTERVAL = 0.25


@dataclass(eq=False)
class _SpeakerTurn:
    """A speaker's turn that has started and has not completed."""

    name: str
    speaker: Speaker
    steps: StepScope
    items: list[ChatItem | Response] = field(default_factory=list)
    """Its output so far, without tokens."""
    question_count: int = 0
    open_question_count: int = 0
    has_failed: bool = False

    def list_messages(self) -> list[ChatItem]:
        return list(map(_unwrap_response, self.items))


class RunAttempt:
    """Runs a team, and implements its `TeamHooks`.

    Args:
        team: A team into which the latest of `snapshots` has been loaded.
        conversation_id: See `SpeakerContext.conversation_id`.
    """

    def __init__(
        self, run: HostedRun, team: TeamAdapter, snapshots: SnapshotJournal, conversation_id: str
    ) -> None:
        self.run_id = run.context.message_id
        self._run = run
        self._team = team
        self._snapshots = snapshots
        self._conversation_id = conversation_id
        snapshot = snapshots.latest_snapshot
        if snapshot.run_id != self.run_id:
            snapshot = Snapshot(snapshot.team_state, snapshot.termination_state, self.run_id)
        self._snapshot = snapshot
        self._answers = AnswerTracker(run, snapshot.barrier_id)
        self._steps = StepScope(run, Counter(snapshot.rejection_counts))
        self._skips_next_barrier = snapshot.barrier_id is not None
        """A resumed team first reaches the barrier at which it was saved."""
        self._may_be_retry = snapshot.barrier_id is not None
        """Whether an earlier attempt may have started the steps before the next barrier."""
        self._transcript = TranscriptBuffer(snapshot.committed_counts)
        self._active_turns: set[_SpeakerTurn] = set()
        self._active_turns_changed = ChangeSignal()
        self._sole_turn: _SpeakerTurn | None = None
        """The turn that only the next barrier saves. Until then, the team may reject its output."""
        self._completion_lock = asyncio.Lock()
        """Makes concurrent turns end in the order of their steps, which a replay repeats."""
        self._outcome: asyncio.Future[str | BaseException] = asyncio.Future()

    async def execute(self, task: list[BaseChatMessage] | None) -> str:
        """Returns the stop reason. The run's completion commits the team's last snapshot."""
        team_task = asyncio.create_task(self._run_team(task))
        try:
            outcome = await self._outcome
        finally:
            team_task.cancel()
            await asyncio.wait([team_task])
        if isinstance(outcome, BaseException):
            self._steps.reject_unconfirmed_steps()
            if self._sole_turn is not None:
                self._sole_turn.steps.reject_unconfirmed_steps()
            await self._commit_progress()
            raise outcome
        self._stage_team_state(await self._team.save_state())
        return outcome

    # The methods of `TeamHooks`.

    def on_output(self, item: ChatItem) -> None:
        if isinstance(item, ModelClientStreamingChunkEvent):
            if not self._transcript.is_replaying(item.source):
                self._run.stream_event(create_item_event(item, self.run_id))
            return
        if not isinstance(item, SelectorEvent):
            self._steps.confirm_steps()
        if self._transcript.record_emission(item):
            event = create_item_event(item, self.run_id)
            # Watchers see a request for input as a `question` event. The request itself enters the
            # transcript with its answer.
            self._run.stream_event(event, is_hidden=isinstance(item, UserInputRequestedEvent))
            self._transcript.add_event(item.id, event)

    def on_error(self, error: BaseException) -> None:
        self._set_outcome(error)

    async def on_barrier(self) -> None:
        if self._skips_next_barrier:
            self._skips_next_barrier = False
            return
        self._answers.check_delivery()
        self._run.bind_turn()
        team_state = await self._team.save_state()
        if self._outcome.done():
            raise asyncio.CancelledError
        self._stage_team_state(team_state)
        await get_running_turn().checkpoint()
        await self._run.hand_off_if_draining()

    def get_step_scope(self) -> StepScope:
        return self._steps

    async def run_speaker_turn(
        self, speaker: Speaker, messages: Sequence[BaseChatMessage], token: CancellationToken
    ) -> ResponseStream:
        turn = self._begin_turn(speaker)
        stream = self._stream_turn(turn, messages, token)
        if self._team.needs_step_result(speaker):
            stream = relay_items(partial(self._run_turn_step, turn, stream))
        else:
            self._sole_turn = turn
        try:
            async with aclosing(stream):
                async for item in stream:
                    yield item
        except Exception:
            turn.has_failed = True
            turn.steps.reject_unconfirmed_steps()
            await self._wait_for_concurrent_turns(turn)
            raise
        self._active_turns.remove(turn)
        self._active_turns_changed.notify_all()

    # Speakers' turns.

    def _begin_turn(self, speaker: Speaker) -> _SpeakerTurn:
        """Registers the turn as active, and sets the context variables that its code reads."""
        self._steps.confirm_steps()
        name = self._steps.allocate_name(speaker.path)
        turn = _SpeakerTurn(name, speaker, self._steps.create_nested_scope(name))
        self._active_turns.add(turn)
        step_id = f"{self._snapshot.barrier_id} {name}"
        current_speaker_context.set(
            SpeakerContext(
                self._conversation_id, step_id, self._may_be_retry, self._run.retract_tokens
            )
        )
        request_input, effects = partial(self._request_input, turn), self._team.tool_effects
        current_call_context.set(
            CallContext(turn.steps, speaker.message_factory, effects, self.on_error, request_input)
        )
        self._run.bind_turn()
        return turn

    async def _stream_turn(
        self, turn: _SpeakerTurn, messages: Sequence[BaseChatMessage], token: CancellationToken
    ) -> ResponseStream:
        if self._team.has_changed:
            await self._answers.admit_turn(turn.name)
        async with aclosing(turn.speaker.stream_response(messages, token)) as stream:
            async for item in stream:
                if isinstance(item, Response):
                    self._answers.check_delivery(turn.name)
                if not isinstance(item, ModelClientStreamingChunkEvent):
                    turn.items.append(item)
                    self._transcript.withhold_message(_unwrap_response(item))
                yield item

    async def _run_turn_step(
        self, turn: _SpeakerTurn, stream: ResponseStream, emit_item: EmitItem[ChatItem | Response]
    ) -> None:
        async def execute_turn() -> dict[str, Any]:
            state_before = await save_agent_state(turn.speaker.agent)
            async with aclosing(stream):
                async for item in stream:
                    await emit_item(item)
            await self._wait_for_output(turn)
            return await build_turn_result(turn.speaker, state_before, turn.items)

        result, is_replayed = await self._steps.run_step(turn.name, execute_turn)
        async with self._completion_lock:
            if is_replayed:
                for item in await replay_turn(turn.speaker, result):
                    await emit_item(item)
            else:
                self._transcript.release_messages(turn.list_messages())
                await self._commit_progress()

    async def _request_input(
        self, turn: _SpeakerTurn, steps: StepScope, source: str, prompt: str
    ) -> str:
        """Stores the turn's messages so far, and then asks, which may suspend the run."""
        steps.confirm_steps()
        index, answers = turn.question_count, self._answers
        turn.question_count += steps is turn.steps

        def create_question_id(step_key: str) -> str:
            if steps is turn.steps:
                return answers.format_question_id(turn.name, index)
            return answers.assign_tool_question_id(turn.name, step_key)

        turn.open_question_count += 1
        try:
            if steps is not turn.steps:
                await self._transcript.wait_for_input_request(source)
            await self._wait_for_concurrent_turns(turn)
            await self._wait_for_output(turn)
            self._transcript.release_messages_before_question(turn.list_messages())
            await self._commit_progress()
            answer: str = await self._run.ask(
                replace_surrogates(prompt), source=source, create_request_id=create_question_id
            )
            return answer
        finally:
            turn.open_question_count -= 1

    async def _wait_for_output(self, turn: _SpeakerTurn) -> None:
        if turn.items:
            await self._transcript.wait_for_emission(_unwrap_response(turn.items[-1]))

    async def _wait_for_concurrent_turns(self, turn: _SpeakerTurn) -> None:
        """Delays a failure or a question, either of which retracts the other turns' output."""

        def is_blocked(other: _SpeakerTurn) -> bool:
            return turn.has_failed if other.has_failed else other.open_question_count > 0

        self._active_turns_changed.notify_all()
        await asyncio.sleep(_SPEAKER_START_DELAY)
        while not await self._active_turns_changed.wait_until(
            lambda: all(map(is_blocked, self._active_turns)), _DRAIN_CHECK_INTERVAL
        ):
            await self._run.hand_off_if_draining()

    # The team's task, and commits.

    async def _run_team(self, task: list[BaseChatMessage] | None) -> None:
        team = self._team
        try:
            if self._snapshot.barrier_id is not None:
                await team.termination.load_state(self._snapshot.termination_state)
                task = None
            else:
                team.reset_run_limits()
            stop_reason = await team.run_team(task, self)
            self._answers.check_delivery()
            self._set_outcome(replace_surrogates(stop_reason or ""))
        except asyncio.CancelledError, KeyboardInterrupt:
            self._set_outcome(RuntimeError(f"code in the team cancelled the run {self.run_id}"))
            raise
        except BaseException as error:
            self._set_outcome(error)

    def _set_outcome(self, outcome: str | BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def _stage_team_state(self, team_state: dict[str, Any]) -> None:
        """Adds a snapshot of the whole team, and all its messages, to the turn's next write."""
        termination_state = self._team.termination.save_state()
        snapshot = Snapshot(team_state, termination_state, self.run_id, secrets.token_hex(8))
        self._snapshots.append_snapshot(snapshot)
        for event in self._transcript.take_all_events():
            self._run.stage_event(event)
        self._snapshot, self._may_be_retry, self._sole_turn = snapshot, False, None
        self._steps = StepScope(self._run, Counter())
        self._answers = AnswerTracker(self._run, snapshot.barrier_id)

    async def _commit_progress(self) -> None:
        """Commits the released messages and the rejections, between two barriers."""
        events = self._transcript.take_released_events()
        rejection_counts = dict(self._steps.rejection_counts)
        if not events and rejection_counts == self._snapshot.rejection_counts:
            return
        self._snapshot = replace(
            self._snapshot,
            committed_counts=dict(self._transcript.committed_counts),
            rejection_counts=rejection_counts,
        )
        self._run.call_outside_steps(self._snapshots.append_snapshot, self._snapshot)
        for event in events:
            self._run.stage_event(event)
        await self._run.commit()


def _unwrap_response(item: ChatItem | Response) -> ChatItem:
    return item.chat_message if isinstance(item, Response) else item
