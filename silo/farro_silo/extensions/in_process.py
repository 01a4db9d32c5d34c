"""Runs stateless grains inside one process, with no store, no ring and no encoding.

Their turns go through the same dispatcher and scheduler as a silo's. They can't send or commit.
"""

import asyncio
import logging
import math
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

from farro.agent import Agent, current_turn
from farro.agent_type import AgentType
from farro.ids import AgentId
from farro_silo.activations.activation import Activation, Turn, TurnWrite
from farro_silo.activations.dispatcher import CANCEL_GRACE_SECONDS, Dispatcher
from farro_silo.activations.state_cache import StateCache
from farro_silo.activations.type_context import AgentTypeContext

log = logging.getLogger("farro.turns")

type InProcessAgent = Activation


class _InProcessTurn(Turn, kw_only=True):
    """A turn whose message is passed by reference."""

    message: Any

    def decode_message(self) -> Any:
        return self.message


class InProcessHost:
    """Runs each agent's turns in order, or concurrently if its type is reentrant."""

    def __init__(self) -> None:
        self._context = Context()
        self._dispatcher = Dispatcher(
            _run_turn, _reject_write, self, lambda: self._context.copy(), 0
        )

    def inherit_context(self) -> None:
        """Gives later turns the caller's context variables, but not the turn that it is part of."""
        self._context = Context()
        for variable, value in copy_context().items():
            if variable is not current_turn:
                self._context.run(variable.set, value)

    async def cancel_turns(self) -> None:
        """Cancels the running turns, and each queued one as soon as it has a task."""
        busy_activations = self._dispatcher.busy_activations
        with suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_GRACE_SECONDS):
                while busy_activations:
                    turns = [
                        turn
                        for activation in busy_activations
                        for turn in activation.iterate_running_turns()
                    ]
                    tasks = [turn.task for turn in turns if turn.task and turn.task.cancel()]
                    await (asyncio.wait(tasks) if tasks else asyncio.sleep(0))

    def activate(self, agent_type: AgentType, agent: Agent[Any]) -> InProcessAgent:
        """The agent stays active for as long as the caller keeps the result."""
        agent.id = AgentId(agent_type.name, "default")
        address, type_context = (
            str(agent.id),
            AgentTypeContext[Activation](agent_type, {}, math.inf),
        )
        return Activation(address, agent.id, type_context, StateCache(address), agent=agent)

    def enqueue(self, activation: InProcessAgent, message: object) -> None:
        type_context = activation.type_context
        handler = type_context.handlers[type(message).__name__]
        self._dispatcher.enqueue(
            _InProcessTurn(
                message=message,
                activation=activation,
                handler=handler,
                is_interleaved=type_context.is_reentrant,
            )
        )

    # As the dispatcher's observer it has nothing to do, since no catalog holds these agents.

    def on_deactivated(self, activation: Activation) -> None:
        pass

    def on_released(self, activation: Activation) -> None:
        pass


async def _run_turn(dispatcher: Dispatcher, turn: Turn, task: asyncio.Task[None]) -> Turn | None:
    activation = turn.activation
    turn.start(task)
    if turn.is_interleaved and turn is activation.exclusive_turn:
        dispatcher.on_activated(turn)
    try:
        await turn.handler.function(activation.agent, turn.decode_message())
    except KeyboardInterrupt, GeneratorExit:
        raise
    except BaseException as error:
        log.error("a turn of %s failed: %r", activation.address, error)
    return dispatcher.finish_turn(turn)


def _reject_write(write: TurnWrite) -> None:
    raise AssertionError(f"{write.agent.address} runs in process, so it has no store")
