"""Runs one turn: prepares it, activates its agent, calls the handler, and reports the outcome."""

import asyncio
import logging
from typing import Any

from farro.agent import Agent, current_turn
from farro.errors import AgentError, FarroError
from farro_client.routing.cluster_clock import read_clock
from farro_silo.activations.activation import Turn, TurnWrite
from farro_silo.activations.context import TurnContext, TurnHandle, TurnOperations
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.failure_log import FailureLog
from farro_silo.activations.invoker import Invoker
from farro_silo.activations.lifecycle_turns import DELETE_HANDLER, delete_stored_agent
from farro_silo.activations.quarantine import Quarantine
from farro_silo.activations.states import REEXECUTE
from farro_silo.commits.group_committer import GroupCommitter

log = logging.getLogger("farro.turns")


class Runner:
    """Runs the turns that the dispatcher has started."""

    def __init__(
        self,
        invoker: Invoker,
        committer: GroupCommitter[TurnWrite],
        operations: TurnOperations,
        quarantine: Quarantine,
    ) -> None:
        self._invoker = invoker
        self._committer = committer
        self._operations = operations
        self._writer = operations.writer
        self._lease = operations.writer.lease
        self._quarantine = quarantine
        self._failure_log = FailureLog()

    async def run(
        self, dispatcher: Dispatcher, turn: Turn, task: asyncio.Task[None]
    ) -> Turn | None:
        """Returns the agent's next turn, if that can start now."""
        activation, has_agent_code_started = turn.activation, False
        type_context = activation.type_context
        turn.start(task)
        try:
            reply = None
            if (
                turn.needs_prepare
                or self._committer.is_backpressured
                or read_clock() >= self._lease.expires_at
            ):
                reply = await self._prepare(dispatcher, turn)
            if reply is None:
                message = turn.decode_message()
                has_agent_code_started = True
                current_turn.set(TurnHandle(turn, dispatcher, self._operations))
                agent, handler = activation.agent, turn.handler
                if agent is None or (turn.is_interleaved and turn is activation.exclusive_turn):
                    agent = await self._activate(dispatcher, turn)
                else:
                    turn.bind(agent)
                if (
                    not handler.is_plain_coroutine
                    or self._invoker.middleware
                    or (turn.is_interleaved and type_context.tracks_interleaving)
                ):
                    result = await self._invoker.invoke(dispatcher, turn, message)
                    reply = b"null" if handler.is_streaming else turn.encode_reply(result)
                elif handler.takes_context:
                    context = TurnContext(turn, dispatcher)
                    reply = turn.encode_reply(await handler.function(agent, message, context))
                else:
                    reply = turn.encode_reply(await handler.function(agent, message))
            if turn.cancel_reason is not None:
                raise asyncio.CancelledError
            # A write is built only if there may be something to commit.
            if turn.has_requests or turn.needs_prepare:
                dispatcher.complete(turn.build_final_write(reply))
            elif turn.uses_snapshot:
                dispatcher.send_reply(turn, reply)
            elif type_context.is_stateless and not activation.pending_writes:
                if turn.deadline > type_context.ordering_window_end:
                    type_context.extend_ordering_window(turn.deadline)
                dispatcher.send_reply(turn, reply)
            else:
                dispatcher.complete(turn.build_final_write(reply))
        except KeyboardInterrupt, GeneratorExit:
            raise
        except BaseException as error:
            if turn.task is not task:
                return None  # the dispatcher has abandoned the turn
            dispatcher.fail(
                turn,
                turn.cancel_reason
                or _convert_error(error, turn, has_agent_code_started, self._failure_log),
            )
        return dispatcher.finish_turn(turn)

    async def _prepare(self, dispatcher: Dispatcher, turn: Turn) -> bytes | None:
        """Waits until the turn may run. Returns its reply if its handler need not run."""
        if turn.cancel_reason is not None:
            raise asyncio.CancelledError
        if self._committer.is_backpressured:
            await self._committer.wait_for_capacity()
        crash_error, last_crash_at = None, self._quarantine.last_crash_at
        if last_crash_at and turn.may_have_crashed(last_crash_at):
            crash_error = await self._quarantine.admit(turn)
        reply = await turn.prepare(self._writer)
        if reply is None and crash_error is not None:
            raise crash_error
        if reply is None and turn.handler is DELETE_HANDLER and turn.is_call:
            # A reentrant turn that is still running would store the state again.
            await dispatcher.wait_until(lambda: not turn.activation.has_interleaved_writers())
            await self._operations.prepare_deletion(turn)
            reply = await delete_stored_agent(turn, self._writer)
        if read_clock() >= self._lease.expires_at:
            await self._lease.wait_until_valid()
        dispatcher.watch_deadline(turn)
        return reply

    async def _activate(self, dispatcher: Dispatcher, turn: Turn) -> Agent[Any] | None:
        activation = turn.activation
        if turn.handler.is_control:
            if turn.is_interleaved and turn is activation.exclusive_turn:
                activation.interleave(turn)
                dispatcher.resume(activation)
            return None
        type_context, agent, cache = (
            activation.type_context,
            activation.agent,
            activation.state_cache,
        )
        if agent is not None:
            turn.bind(agent)
        elif turn is not activation.exclusive_turn:
            turn.mark_cancelled(REEXECUTE)  # the instance was dropped before this turn could use it
            raise asyncio.CancelledError
        else:
            agent_class = type_context.definition.cls
            agent = agent_class.__new__(agent_class)
            agent.id = activation.id
            if agent_class.__init__ is not object.__init__:
                agent_class.__init__(agent, **type_context.arguments)
            if cache.submitted is not None:
                cache.restore(agent, cache.submitted)
            elif cache.has_state:
                cache.load(agent, await self._writer.store.load_state(activation.address))
            turn.bind(agent)
            if type_context.definition.has_activate_hook:
                await self._run_activation_hook(turn, agent)
            activation.activate(agent)
        if turn.is_interleaved or activation.mailbox:
            dispatcher.on_activated(turn)
        return agent

    async def _run_activation_hook(self, turn: Turn, agent: Agent[Any]) -> None:
        turn.begin_activation_hook()
        await agent.on_activate()
        turn.end_activation_hook()
        write = turn.build_write()
        if write.state is not None or write.effects is not None:
            turn.record_activation(write)
            await self._writer.commit(write)


def _convert_error(
    error: BaseException, turn: Turn, has_agent_code_started: bool, failure_log: FailureLog
) -> FarroError:
    """Returns the error for the caller.

    Once the agent's own code has begun, that is an `AgentError`, as a `NotDelivered` from one of
    its nested calls would falsely claim that this call had no effect.
    """
    activation = turn.activation
    has_no_effect = not has_agent_code_started or (
        turn.handler.is_control and not (turn.checkpoint_count or turn.call_tracker)
    )
    if isinstance(error, FarroError) and (has_no_effect or activation.type_context.is_system):
        return error
    if turn.is_call:
        failure_log.record_failure(activation.address, turn.handler.function.__qualname__, error)
    else:
        log.debug("a turn of %s failed", activation.address, exc_info=error)
    return AgentError.from_exception(error)
