"""The two views of a turn that agent code gets: its `Context`, and what `self` acts through."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from farro.agent import get_running_turn
from farro.context import Context
from farro.effects import Effects
from farro.errors import DefinitionError
from farro.ids import AgentId, TopicId
from farro.sender import OutgoingMiddleware
from farro.steps import Step
from farro_client.protocol.frames import STREAM
from farro_silo.activations.activation import Turn
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.handler_threads import await_for_thread
from farro_silo.activations.journal_reader import JournalReader
from farro_silo.activations.nested_calls import NestedCall, NestedCallSender
from farro_silo.activations.outbox import Outbox
from farro_silo.activations.step_runner import StepRunner
from farro_silo.activations.turn_writer import TurnWriter


class TurnContext(msgspec.Struct, frozen=True, eq=False):
    """Implements `farro.Context`, and has no other public member."""

    _turn: Turn
    _dispatcher: Dispatcher

    def __repr__(self) -> str:
        return f"<Context of {self.message_id} at {self.agent}>"

    @property
    def agent(self) -> AgentId:
        return self._turn.activation.id

    @property
    def message_id(self) -> str:
        return self._turn.message_id

    @property
    def sender(self) -> AgentId | None:
        return self._turn.sender

    @property
    def topic(self) -> TopicId | None:
        return self._turn.topic

    @property
    def reminder(self) -> str | None:
        return self._turn.reminder

    @property
    def deadline(self) -> float:
        return self._turn.deadline

    @property
    def attempt(self) -> int:
        return self._turn.attempt

    @property
    def resumed(self) -> bool:
        return self._turn.initial_checkpoint_count > 0

    @property
    def draining(self) -> bool:
        return self._dispatcher.is_waiting_for(self._turn)

    def wait[R](self, work: Awaitable[R]) -> R:
        task = self._turn.task
        if not self._turn.handler.is_threaded or task is None:
            raise DefinitionError("ctx.wait is for plain `def` handlers; here, use `await`")
        return asyncio.run_coroutine_threadsafe(await_for_thread(work), task.get_loop()).result()


@dataclass(frozen=True, slots=True)
class TurnOperations:
    """The components that carry out a handler's requests."""

    writer: TurnWriter
    nested_calls: NestedCallSender
    steps: StepRunner
    outbox: Outbox
    journals: JournalReader
    load_runs: Callable[[Turn], Awaitable[object]]

    async def prepare_deletion(self, turn: Turn) -> None:
        """Loads the agent's runs, so that the write of its deletion cancels them."""
        if turn.activation.type_context.definition.has_runs:
            await self.load_runs(turn)


class TurnHandle(msgspec.Struct, eq=False):
    """Implements `RunningTurn`, by passing each of an agent's requests on with its turn."""

    turn: Turn
    dispatcher: Dispatcher
    operations: TurnOperations

    @property
    def outgoing_middleware(self) -> Sequence[OutgoingMiddleware]:
        return (
            ()
            if self.turn.activation.type_context.is_system
            else self.operations.nested_calls.middleware
        )

    def call(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> Awaitable[bytes]:
        return self.operations.nested_calls.call(
            self.turn, NestedCall(target, name, body, flags, timeout, key)
        )

    def stream(
        self,
        target: str,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> AsyncGenerator[bytes]:
        call = NestedCall(target, name, body, flags | STREAM, timeout, key)
        return self.operations.nested_calls.stream(self.turn, call)

    def enqueue(
        self,
        address: str,
        is_event: bool,
        name: str,
        body: bytes,
        flags: int,
        timeout: float | None,
        key: str | None,
    ) -> Awaitable[None]:
        get_trace_headers, sender = (
            self.operations.nested_calls.get_trace_headers,
            self.turn.activation.address,
        )
        headers = get_trace_headers() if get_trace_headers else None
        return self.operations.outbox.enqueue(
            self.turn, address, is_event, name, body, key, sender, headers
        )

    def set_reminder(
        self, name: str, message_name: str, body: bytes, after: float, every: float | None
    ) -> None:
        self.operations.outbox.set_reminder(self.turn, name, message_name, body, after, every)

    def get_effects(self) -> Effects:
        return self.turn.get_effects()

    async def checkpoint(self) -> None:
        await self.operations.writer.commit(self.turn.build_checkpoint())

    async def flush_writes(self) -> None:
        await self.operations.writer.flush_writes(self.turn)

    def get_journal_length(self, name: str) -> Awaitable[int]:
        return self.operations.journals.get_length(self.turn, name)

    def read_journal(self, name: str, after: int, limit: int | None) -> Awaitable[list[bytes]]:
        return self.operations.journals.read(self.turn, name, after, limit)

    def deactivate(self) -> None:
        self.turn.request_deactivation()

    async def delete(self) -> None:
        await self.operations.prepare_deletion(self.turn)
        self.turn.request_deletion()

    def get_context(self) -> Context:
        return self.turn.get_context() or TurnContext(self.turn, self.dispatcher)

    def run_step(self, step: Step) -> Awaitable[Any]:
        return self.operations.steps.run(self.dispatcher, self.turn, step)

    @property
    def is_run(self) -> bool:
        return self.turn.handler.is_run

    async def wait_for_signal(self, name: str) -> None:
        await self.turn.wait_for_signal(name)


def get_turn_handle() -> TurnHandle:
    """Returns the handle of the running turn. Raises `TurnEnded` outside any."""
    handle = get_running_turn()
    assert isinstance(handle, TurnHandle)
    return handle
