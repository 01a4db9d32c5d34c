"""`farro chat`. No connection stays open while it waits for input, which may take days."""

import asyncio
import io
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from farro import (
    AgentError,
    FarroError,
    InputRequest,
    InvalidMessage,
    RunConflict,
    RunNotFound,
    RunStatus,
)
from farro.conversation import AnswerQuestion, Event, GetRunStatus, Question, StartRun, Status
from farro.following import follow
from farro_cli.connection import AsJson, SiloAddress, run_with_client
from farro_cli.env_file import EnvFile
from farro_cli.event_printer import EventPrinter
from farro_cli.output import format_json_line, format_local_time

if TYPE_CHECKING:
    from farro_client import Client

_FIRST_STATUS_DELAY_SECONDS = 0.5
_MAX_STATUS_INTERVAL_SECONDS = 10.0
_LATE_ANSWER_WARNING = (
    "that answer was not used: the question has timed out, or was answered or cancelled elsewhere"
)


def chat(
    conversation: Annotated[str, typer.Argument(metavar="TYPE/KEY", help="The conversation.")],
    history: Annotated[int, typer.Option(min=0, help="Past events to show first.")] = 20,
    as_json: AsJson = False,
    silo: SiloAddress = None,
    env_file: EnvFile = None,
) -> None:
    """Talk with a conversation. A line is a task, or the answer to its question."""
    session = _ChatSession(conversation, as_json)
    run_with_client(silo, env_file, partial(session.show_history, history))
    while (line := _read_line()) is not None:
        run_with_client(silo, env_file, partial(session.send_line, line))
    if session.status.failure:
        raise FarroError(f"the last run failed: {session.status.failure}")


def _read_line() -> str | None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing)
    elif isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding != "utf-8-sig":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InvalidMessage("standard input is not UTF-8 text") from None


class _ChatSession:
    """The terminal's position in one conversation, which outlasts each connection."""

    status: Status

    def __init__(self, address: str, as_json: bool) -> None:
        self._address = address
        self._printer = EventPrinter(address.partition("/")[0], as_json)
        self._last_event_number = 0
        self._closed_question_id: str | None = None
        """A question that has timed out, which `status` may still list."""
        self._announced_wake_at: float | None = None

    async def show_history(self, history: int, client: Client) -> None:
        self._last_event_number = max(
            (await client.call(self._address, GetRunStatus())).events - history, 0
        )
        await self._follow_events(client)

    async def send_line(self, line: str, client: Client) -> None:
        if (
            status := await client.call(self._address, GetRunStatus())
        ).events < self._last_event_number:
            self.status, self._last_event_number = status, 0  # the conversation was deleted
        if not line.strip():
            if self.status.failure:
                await client.call(self._address, StartRun())
        elif self.status.question and status.question != self.status.question:
            self._printer.print_warning(_LATE_ANSWER_WARNING)
        elif self.status.question:
            await self._send_answer(client, self.status.question, line)
        else:
            await client.call(self._address, StartRun(line))
        self._printer.typed_line = line if sys.stdin.isatty() else None
        await self._follow_events(client)

    async def _send_answer(self, client: Client, question: Question, line: str) -> None:
        try:
            await client.call(self._address, AnswerQuestion(line, question.id))
        except InvalidMessage as error:
            self._printer.print_warning(str(error))
        except (AgentError, RunConflict) as error:
            status = await client.call(self._address, GetRunStatus())
            if isinstance(error, AgentError) and status.question == question:
                raise
            self._closed_question_id = question.id
            self._printer.print_warning(_LATE_ANSWER_WARNING)

    async def _follow_events(self, client: Client) -> None:
        """Prints events until the conversation needs user input, and then what input it needs."""
        self.status = await client.call(self._address, GetRunStatus())
        printed_question_id = None
        async with aclosing(follow(client, self._address, self._last_event_number)) as events:
            while self._is_running() or self._last_event_number < self.status.events:
                event = await self._wait_for_event(client, events)
                self._printer.print_event(event)
                self._last_event_number = event.number or self._last_event_number
                if event.kind == "question":
                    printed_question_id = event.data
                if event.kind in ("question", "end", "failure"):
                    self.status = await client.call(self._address, GetRunStatus())
        if question := self.status.question:
            if question.id != printed_question_id:
                self._printer.print_question(question.source, question.text)
            run_status = await self._find_current_run(client)
            for request in run_status.requests if run_status else ():
                if request.id == question.id and (hint := _describe_answer(request)):
                    self._printer.print_hint(hint)
        elif self.status.failure:
            self._printer.print_hint("an empty line resumes the run")

    def _is_running(self) -> bool:
        if question := self.status.question:
            return question.id == self._closed_question_id
        return self.status.state == "running"

    async def _wait_for_event(self, client: Client, events: AsyncGenerator[Event]) -> Event:
        """A sleep has no event, so this reads the run's status while no event arrives."""
        next_event, interval = asyncio.ensure_future(anext(events)), _FIRST_STATUS_DELAY_SECONDS
        try:
            while not (await asyncio.wait([next_event], timeout=interval))[0]:
                await self._announce_sleep(client)
                interval = min(2 * interval, _MAX_STATUS_INTERVAL_SECONDS)
            return next_event.result()
        finally:
            if next_event.cancel():
                await asyncio.wait([next_event])

    async def _announce_sleep(self, client: Client) -> None:
        run_status = await self._find_current_run(client)
        if run_status is None or run_status.requests or run_status.wake_at is None:
            return
        if run_status.wake_at != self._announced_wake_at:
            self._announced_wake_at = run_status.wake_at
            hint = f"the run continues at {format_local_time(run_status.wake_at)}"
            if run_status.error:
                hint += f"; its last error was {run_status.error.to_error()}"
            self._printer.print_hint(hint)

    async def _find_current_run(self, client: Client) -> RunStatus | None:
        if self.status.runs:
            with suppress(RunNotFound):
                return await client.get_run(self.status.runs[0]).get_status()
        return None


def _describe_answer(request: InputRequest) -> str | None:
    """Returns what a valid answer is, or None if any text at any time is valid."""
    deadline = f" by {format_local_time(request.expires_at)}" if request.expires_at else ""
    if request.response_schema == {"type": "string"}:
        return f"answer{deadline}" if deadline else None
    if request.response_schema == {"type": "boolean"}:
        return f"answer yes or no{deadline}"
    if request.response_schema.get("type") == "integer":
        return f"answer with an integer{deadline}"
    return f"answer{deadline} with a value that matches {format_json_line(request.response_schema)}"
