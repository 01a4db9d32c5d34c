"""Saves and loads termination conditions, for which AgentChat has no `save_state`."""

import time
from collections.abc import Sequence
from typing import Any

from autogen_agentchat.base import (
    AndTerminationCondition,
    OrTerminationCondition,
    TerminationCondition,
)
from autogen_agentchat.conditions import (
    ExternalTermination,
    FunctionalTermination,
    TimeoutTermination,
)
from autogen_agentchat.messages import MessageFactory, StopMessage

from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_silo.extensions import get_context

# The only attributes that change in AgentChat's built-in conditions.
_MUTABLE_ATTRIBUTES = (
    "_terminated",
    "_setted",
    "_message_count",
    "_total_token_count",
    "_prompt_token_count",
    "_completion_token_count",
)
_COMPOSITE_TYPES = (AndTerminationCondition, OrTerminationCondition)

# These keys are stored in snapshots, so their values must not change.
_STARTED_AT_KEY = "began"
_INPUTS_KEY = "fed"
_STOP_MESSAGES_KEY = "met"


class _RecordingCondition(TerminationCondition):
    """Wraps a user-defined condition and records its inputs. Replaying them restores its state."""

    def __init__(self, inner: TerminationCondition) -> None:
        self.inner = inner
        self.inputs: list[Any] = []

    @property
    def terminated(self) -> bool:
        return self.inner.terminated

    async def __call__(self, messages: Sequence[ChatItem]) -> StopMessage | None:
        self.inputs.append([message.dump() for message in messages])
        return await self.inner(messages)

    async def reset(self) -> None:
        self.inputs = []
        await self.inner.reset()


class TerminationAdapter:
    """Makes a team's termination condition, and every condition nested in it, serializable."""

    def __init__(
        self, condition: TerminationCondition | None, message_factory: MessageFactory
    ) -> None:
        self._message_factory = message_factory
        self._conditions: list[Any] = []
        """Every condition of the tree, in post-order. Each is saved under its index here."""
        self.condition = None if condition is None else self._instrument_condition(condition)
        """The replacement for the team's condition."""
        self.runs_user_code = any(
            isinstance(nested, _RecordingCondition | FunctionalTermination)
            for nested in self._conditions
        )
        """If True, evaluating the condition can be slow, or fail."""
        self._get_store_time = get_context().store_clock
        self._started_at = self._get_store_time()

    def begin_run(self) -> None:
        """Restarts the timeouts, which count from a run's start, not from the team's creation."""
        self._started_at = self._get_store_time()
        self._update_timeouts()

    def save_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {_STARTED_AT_KEY: self._started_at}
        for index, condition in enumerate(self._conditions):
            if isinstance(condition, _RecordingCondition):
                state[str(index)] = {_INPUTS_KEY: list(condition.inputs)}
            elif isinstance(condition, AndTerminationCondition):
                stop_messages = [message.dump() for message in condition._stop_messages]
                state[str(index)] = {_STOP_MESSAGES_KEY: stop_messages}
            else:
                state[str(index)] = _select_mutable_attributes(vars(condition))
        return state

    async def load_state(self, state: dict[str, Any]) -> None:
        self._started_at = state[_STARTED_AT_KEY]
        self._update_timeouts()
        for index, condition in enumerate(self._conditions):
            condition_state = state.get(str(index), {})
            if isinstance(condition, _RecordingCondition):
                for messages in condition_state.get(_INPUTS_KEY, ()):
                    await condition([self._message_factory.create(data) for data in messages])
            elif isinstance(condition, AndTerminationCondition):
                condition._stop_messages = [
                    StopMessage.load(data) for data in condition_state.get(_STOP_MESSAGES_KEY, ())
                ]
            else:
                vars(condition).update(_select_mutable_attributes(condition_state))

    def list_set_conditions(self) -> list[int]:
        """Returns the index of each `ExternalTermination` that has been set."""
        return [
            index
            for index, condition in enumerate(self._conditions)
            if isinstance(condition, ExternalTermination) and condition._setted
        ]

    def set_conditions(self, indexes: Sequence[int]) -> None:
        for index, condition in enumerate(self._conditions):
            if index in indexes and isinstance(condition, ExternalTermination):
                condition.set()

    def _update_timeouts(self) -> None:
        """Sets the start of each `TimeoutTermination` to `_started_at`, on the monotonic clock."""
        elapsed_seconds = self._get_store_time() - self._started_at
        for condition in self._conditions:
            if isinstance(unwrapped := getattr(condition, "inner", condition), TimeoutTermination):
                unwrapped._start_time = time.monotonic() - elapsed_seconds

    def _instrument_condition(self, condition: Any) -> Any:
        if type(condition) in _COMPOSITE_TYPES:
            condition._conditions = tuple(map(self._instrument_condition, condition._conditions))
        elif not type(condition).__module__.startswith("autogen_agentchat."):
            condition = _RecordingCondition(condition)
        self._conditions.append(condition)
        return condition


def _select_mutable_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in _MUTABLE_ATTRIBUTES if name in attributes}
