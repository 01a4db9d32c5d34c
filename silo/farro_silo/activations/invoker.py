"""Calls a handler that is more than a plain coroutine, or that has middleware around it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Generator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from farro.app import IncomingMiddleware, Proceed
from farro.context import Context
from farro_silo.activations.activation import Activation, Turn
from farro_silo.activations.context import TurnContext
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.handler_threads import HandlerThreads
from farro_silo.activations.lifecycle_turns import DEACTIVATION_HANDLER
from farro_silo.activations.readonly_snapshots import ReadonlySnapshots, copy_agent
from farro_silo.activations.states import RELEASING, VALID
from farro_silo.activations.turn_writer import TurnWriter


class Invoker:
    """Runs middleware, and readonly, interleaved, streaming and threaded handlers."""

    def __init__(
        self, middleware: Sequence[IncomingMiddleware], writer: TurnWriter, threads: HandlerThreads
    ) -> None:
        self.middleware = middleware
        self._writer = writer
        self._threads = threads
        self._snapshots = ReadonlySnapshots()

    def invoke(self, dispatcher: Dispatcher, turn: Turn, message: Any) -> Awaitable[Any]:
        type_context, handler = turn.activation.type_context, turn.handler
        context = turn.get_context() or TurnContext(turn, dispatcher)
        proceed: Proceed = partial(self._call_handler, turn, context)
        if (
            self.middleware
            and not type_context.is_system
            and handler is not DEACTIVATION_HANDLER
            # Middleware gets a stored message that starts a run when that run executes.
            and (turn.is_call or not handler.is_control)
        ):
            for layer in reversed(self.middleware):
                proceed = partial(_call_middleware, layer, context, proceed)
        if handler.is_control:
            turn.unbind()
            _resume_if_deactivating(dispatcher, turn.activation)
            return proceed(message)
        if handler.is_readonly:
            return self._run_on_snapshot(dispatcher, turn, proceed, message)
        if turn.is_interleaved and type_context.tracks_interleaving:
            return _InterleavedHandler(turn, proceed(message))
        return proceed(message)

    def _call_handler(self, turn: Turn, context: Context, message: Any) -> Awaitable[Any]:
        handler = turn.handler
        arguments = (
            (turn.instance, message, context) if handler.takes_context else (turn.instance, message)
        )
        if handler.is_threaded:
            pool_key = (turn.activation.type_context, len(turn.call_chain))
            return self._threads.run(pool_key, partial(handler.function, *arguments))
        if handler.is_streaming:
            return self._send_chunks(turn, handler.function(*arguments))
        result: Awaitable[Any] = handler.function(*arguments)
        return result

    async def _send_chunks(self, turn: Turn, chunks: AsyncGenerator[Any]) -> None:
        async with aclosing(chunks):
            async for chunk in chunks:
                await turn.send_chunk(chunk, self._writer)

    async def _run_on_snapshot(
        self, dispatcher: Dispatcher, turn: Turn, proceed: Proceed, message: Any
    ) -> Any:
        """Runs a readonly handler on a copy of the agent that has the last committed state."""
        if not turn.is_interleaved:
            await self._writer.flush_writes(turn)
        assert turn.instance is not None
        activation, agent_copy = turn.activation, copy_agent(turn.instance)
        cache, handler_name = activation.state_cache, turn.handler.function.__qualname__
        turn.bind_snapshot(agent_copy)
        _resume_if_deactivating(dispatcher, activation)
        return await self._snapshots.run(agent_copy, cache, handler_name, partial(proceed, message))


def _resume_if_deactivating(dispatcher: Dispatcher, activation: Activation) -> None:
    """A deactivation doesn't wait for a readonly turn once that has let go of the instance."""
    if activation.lifecycle is not VALID or activation.ownership is RELEASING:
        dispatcher.resume(activation)


def _call_middleware(
    layer: IncomingMiddleware, context: Context, proceed: Proceed, message: Any
) -> Awaitable[Any]:
    return layer(message, context, proceed)


class _InterleavedHandler:
    """Awaits a reentrant turn's handler, and observes the shared state around each await."""

    def __init__(self, turn: Turn, awaitable: Awaitable[Any]) -> None:
        self._turn = turn
        self._generator = awaitable.__await__()

    def __await__(self) -> Generator[Any, Any, Any]:
        turn, generator, agent = self._turn, self._generator, self._turn.instance
        assert agent is not None
        shared_state = turn.activation.get_shared_state()
        take_snapshot = turn.activation.state_cache.take_snapshot
        resume: Any = generator.send
        value = None
        shared_state.start(turn, take_snapshot(agent), turn.handler.is_threaded)
        try:
            while True:
                try:
                    awaited = resume(value)
                except StopIteration as result:
                    return result.value
                shared_state.suspend(turn, take_snapshot(agent))
                try:
                    resume, value = generator.send, (yield awaited)
                except BaseException as error:
                    resume, value = generator.throw, error
                if turn.instance is None:
                    # The turn was abandoned, and other turns are still using its agent.
                    generator.close()
                    raise asyncio.CancelledError
                shared_state.resume(turn, take_snapshot(agent))
        finally:
            shared_state.finish(turn)
