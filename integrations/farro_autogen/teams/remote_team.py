"""The client of a hosted conversation."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Literal

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import BaseAgentEvent, UserInputRequestedEvent
from autogen_core import CancellationToken

from farro import AgentError, AgentId, InvalidMessage
from farro.conversation import (
    AnswerQuestion,
    CancelRun,
    Event,
    GetRunStatus,
    GetTranscript,
    ResetConversation,
    Started,
    StartRun,
    Status,
)
from farro.following import follow
from farro.ids import format_agent_address
from farro.sender import Sender
from farro_autogen.teams.agentchat_compat.message_types import ChatItem
from farro_autogen.teams.event_conversion import MessageDecoder, Task, convert_task


class RunFailed(AgentError, RuntimeError):
    """A run raised an error. Its progress is stored, and a run with no task resumes it."""


class RetractionEvent(BaseAgentEvent):
    """Invalidates the items that the stream has yielded from an unfinished speaker turn."""

    source: str = "farro"
    type: Literal["RetractionEvent"] = "RetractionEvent"

    def to_text(self) -> str:
        return "(That turn was interrupted.)"


class RemoteTeam:
    """A proxy for a hosted conversation, with the methods of an AgentChat team.

    Args:
        client: A `Client`, or the agent that makes the calls.
        conversation: The conversation's address, as ``type/key``.
        custom_message_types: The conversation's message classes that AutoGen doesn't define.
    """

    def __init__(
        self,
        client: Sender,
        conversation: AgentId | str,
        *,
        custom_message_types: Sequence[type[ChatItem]] | None = None,
    ) -> None:
        self._client = client
        self._address = format_agent_address(conversation)
        self._decoder = MessageDecoder(custom_message_types)

    async def run(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        stream = self.run_stream(
            task=task,
            cancellation_token=cancellation_token,
            output_task_messages=output_task_messages,
        )
        async with aclosing(stream):
            async for item in stream:
                if isinstance(item, TaskResult):
                    return item
        raise AssertionError("run_stream ended without a TaskResult")

    async def run_stream(
        self,
        *,
        task: Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[ChatItem | TaskResult]:
        """Queues a run of `task`, and yields its messages and then its result.

        Only `cancellation_token` cancels the run, which continues if the caller disconnects.
        """
        messages = convert_task(task)
        started = await self._client.call(self._address, StartRun(messages))
        hidden_ids = {
            message.data["id"]
            for message in messages or ()
            if message.data and not output_task_messages
        }
        cancel_task = asyncio.create_task(self._cancel_when_requested(cancellation_token, started))
        try:
            async with aclosing(self.stream_run(started)) as stream:
                async for item in stream:
                    if isinstance(item, TaskResult):
                        if cancellation_token and cancellation_token.is_cancelled():
                            raise asyncio.CancelledError
                        item.messages = [
                            message for message in item.messages if message.id not in hidden_ids
                        ]
                    elif item.id in hidden_ids:
                        continue
                    yield item
        finally:
            if cancellation_token and cancellation_token.is_cancelled():
                await asyncio.shield(cancel_task)
            cancel_task.cancel()

    async def start(self, task: Task = None, *, idempotency_key: str | None = None) -> Started:
        """Queues a run of `task`, and returns when the queue entry is committed."""
        request = StartRun(convert_task(task, omit_generated_fields=idempotency_key is not None))
        return await self._client.call(self._address, request, idempotency_key=idempotency_key)

    async def join(self, started: Started) -> AsyncGenerator[ChatItem | TaskResult]:
        """Yields the stream of the run `started.run`, from the event after `started.after`.

        Any number of callers can join the same run.
        """
        status = await self.status()
        last_event_number = None if started.run in status.runs else status.events
        async with aclosing(self.stream_run(started, last_event_number)) as stream:
            async for item in stream:
                yield item

    async def stream_run(
        self, started: Started, last_event_number: int | None = None
    ) -> AsyncGenerator[ChatItem | TaskResult]:
        """Does what `join` does, without a call to check that the run exists.

        If `last_event_number` is set and the run has not ended by that event, the run is unknown,
        and `InvalidMessage` is raised.
        """
        messages: list[ChatItem] = []
        unknown_run_error = InvalidMessage(
            f"{self._address} has no run {started.run!r} that ends after event {started.after}"
        )
        if last_event_number is not None and last_event_number <= started.after:
            raise unknown_run_error
        async with aclosing(self.events(started.after)) as events:
            async for event in events:
                if event.run != started.run:
                    if last_event_number is not None and event.number >= last_event_number:
                        raise unknown_run_error
                    continue
                match event.kind:
                    case "message" if event.number:
                        message = self._decoder.decode_event(event)
                        messages.append(message)
                        # A message with a position was already yielded as a provisional event,
                        # and a request for input as a question.
                        if not (event.position or isinstance(message, UserInputRequestedEvent)):
                            yield message
                    case "message" | "token":
                        yield self._decoder.decode_event(event)
                    case "retraction":
                        yield RetractionEvent()
                    case "question":
                        yield UserInputRequestedEvent(source=event.source, request_id=event.data)
                    case "failure":
                        raise RunFailed(
                            event.data, event.text.removeprefix(event.data).removeprefix(": ")
                        )
                    case "end":
                        yield TaskResult(messages=messages, stop_reason=event.text or None)
                        return

    def events(self, after: int = 0) -> AsyncGenerator[Event]:
        """Yields every run's stored events whose numbers are above `after`, and then live ones."""
        return follow(self._client, self._address, after)

    async def status(self) -> Status:
        return await self._client.call(self._address, GetRunStatus(), replay=False)

    async def transcript(self) -> list[ChatItem]:
        events: list[Event] = []
        while page := await self._client.call(
            self._address, GetTranscript(events[-1].number if events else 0)
        ):
            events += page
        return list(map(self._decoder.decode_event, events))

    async def answer(self, text: str, *, request_id: str | None = None) -> None:
        await self._client.call(self._address, AnswerQuestion(text, request_id))

    async def cancel(self, started: Started | None = None) -> bool:
        """Cancels the run `started`, or else the current run. Returns whether there was one."""
        return await self._client.call(self._address, CancelRun(started.run if started else None))

    async def reset(self) -> None:
        await self._client.call(self._address, ResetConversation())

    async def _cancel_when_requested(
        self, token: CancellationToken | None, started: Started
    ) -> None:
        if token is not None:
            loop, cancelled = asyncio.get_running_loop(), asyncio.Event()

            def signal_cancellation() -> None:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(cancelled.set)

            token.add_callback(signal_cancellation)
            await cancelled.wait()
            await self.cancel(started)
