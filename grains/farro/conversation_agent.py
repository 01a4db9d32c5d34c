"""The base class of agents that are conversations."""

import inspect
from dataclasses import dataclass
from typing import ClassVar

from farro.agent import Agent
from farro.context import RunContext
from farro.conversation import (
    AnswerQuestion,
    CancelRun,
    GetRunStatus,
    GetTranscript,
    ResetConversation,
    StartRun,
    WatchEvents,
)
from farro.events import Event, Message
from farro.handlers import handler
from farro.journal import Journal
from farro.messages import Run
from farro.run_messages import set_wire_name

EVENT_JOURNAL = "events"
RESET_JOURNAL = "$resets"
"""Holds the number of the last `reset` event, after which the transcript begins."""


@dataclass
class Response:
    """The result of a conversation's run."""

    text: str = ""
    stop_reason: str = ""
    """The text of the run's `end` event."""


@set_wire_name("respond")
@dataclass
class Respond(Run[Response]):
    """The run that a `StartRun` queues."""

    task: list[Message] | None = None


@set_wire_name("reset")
@dataclass
class Reset(Run[None]):
    """The run that a `ResetConversation` queues. It has no events."""


class ConversationAgent[S](Agent[S]):
    """An agent that answers the messages of `farro.conversation`. Each task is one run.

    A subclass implements `respond`. The silo implements the messages in `protocol`.
    """

    protocol: ClassVar[dict[type, bool]] = {
        StartRun: False,
        AnswerQuestion: False,
        CancelRun: False,
        ResetConversation: False,
        GetRunStatus: True,
        GetTranscript: True,
        WatchEvents: True,
    }
    """Each message class, with whether it is readonly."""

    _events = Journal(Event, EVENT_JOURNAL)

    async def respond(self, messages: list[Message], run: RunContext) -> str | None:
        """Handles the new `messages`. The text that it returns is added to the transcript."""
        raise NotImplementedError(f"{type(self).__name__} must define respond(messages, run)")

    async def on_reset(self) -> None:
        """Runs when the conversation is reset. By default it clears the state and the journals."""
        if hasattr(self, "state"):
            self.state = type(self.state)()
        for _, journal in inspect.getmembers_static(type(self), Journal.__instancecheck__):
            if journal is not ConversationAgent._events:
                journal.clear()

    @handler
    async def execute_run(self, message: Respond, run: RunContext) -> Response:
        """A framework's host overrides this, to emit its own events."""
        for task_message in message.task or ():
            run.emit_event(task_message)
        text = await self.respond(list(message.task or ()), run)
        if not isinstance(text, str | None):
            raise TypeError(f"respond must return a str or None, not {type(text).__name__}")
        if text:
            await self._emit_reply(text, run)
        return Response(text or "")

    @handler
    async def execute_reset(self, message: Reset) -> None:
        await self.on_reset()

    async def _emit_reply(self, text: str, run: RunContext) -> None:
        """Adds `text` to the transcript, unless a step has just streamed it."""
        last = await self._find_last_event(run.message_id)
        if last is None or (last.kind, last.source, last.text) != ("message", self.id.type, text):
            run.emit_event(Message(self.id.type, text))

    async def _find_last_event(self, run_id: str) -> Event | None:
        """Skips the events of runs that have been queued or cancelled since."""
        for after in reversed(range(await self._events.length())):
            for event in await self._events.read(after, 1):
                if event.run == run_id:
                    return event
        return None
