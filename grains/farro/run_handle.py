"""Starts runs, and controls them from any process."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from operator import attrgetter
from typing import Any, overload

from farro.codec import PLAIN_CODEC, Codec, get_codec
from farro.codec.generics import UNDECLARED
from farro.errors import InvalidMessage, InvalidValue, RunCancelled
from farro.events import Event
from farro.following import RECONNECT_DELAY_SECONDS, follow_stream
from farro.ids import AgentId, check_key, format_agent_address
from farro.messages import RawMessage, Run, encode_message
from farro.run_messages import (
    EnqueueRun,
    GetRun,
    GetRunHistory,
    ListRuns,
    ResumeRun,
    RunOutcome,
    SendInput,
    StopRun,
    WaitForRun,
    WatchRun,
    get_reader_address,
)
from farro.runs import BusyPolicy, HistoryEntry, RunState, RunStatus
from farro.sender import Sender


class RunHandle[R]:
    """Refers to one run, whose result is an `R`. The run continues without its handles."""

    def __init__(
        self, sender: RunSender, run_id: str, result_codec: Codec, agent: str | None = None
    ) -> None:
        check_key(run_id, "a run's id")
        self.id = run_id
        self._sender = sender
        self._result_codec = result_codec
        self._agent = agent

    def __repr__(self) -> str:
        return f"<RunHandle {self.id}>"

    async def get_status(self) -> RunStatus:
        """Raises `RunNotFound` if there is no such run, or if its history has expired."""
        return await self._sender.call(get_reader_address(self.id), GetRun(self.id))

    async def get_result(self) -> R:
        """Waits for the run to finish. Raises `AgentError` if it failed, or `RunCancelled`."""
        outcome = await self._sender._wait_for_run(await self._find_agent(), self.id)
        if outcome.state == "cancelled":
            raise RunCancelled(f"the run {self.id} was cancelled")
        if outcome.error is not None:
            raise outcome.error.to_error()
        result: R = self._result_codec.decode(outcome.result_json.encode())
        return result

    async def stream_events(self, after: int = 0) -> AsyncGenerator[Event]:
        """Yields each event after the number `after`, once and in order, until the run finishes."""
        agent = await self._find_agent()
        events = follow_stream(self._sender, agent, lambda last: WatchRun(self.id, last), after)
        async with aclosing(events):
            async for event in events:
                yield event

    async def send_input(
        self, value: object, *, request_id: str | None = None, response_type: Any = UNDECLARED
    ) -> None:
        """Answers the question `request_id`, by default the run's only one.

        Raises `RunConflict` unless that question is pending, and `InvalidMessage` if `value` isn't
        of the type that it asks for. Pass `response_type` if that is a union or a list of classes.
        """
        try:
            body = get_codec(type(value) if response_type is UNDECLARED else response_type).encode(
                value
            )
        except InvalidValue as error:
            raise InvalidMessage.from_invalid_value(error) from None
        message = SendInput(self.id, body.decode(), request_id)
        await self._sender.call(await self._find_agent(), message)

    async def cancel(self) -> bool:
        """Returns whether the run was unfinished. Once this has returned, no step starts."""
        return await self._sender.call(await self._find_agent(), StopRun(self.id))

    async def resume(self) -> None:
        """Queues a failed run again, with its finished steps. Any other raises `RunConflict`."""
        await self._sender.call(await self._find_agent(), ResumeRun(self.id))

    async def get_history(self) -> list[HistoryEntry]:
        """Returns what the run has done so far, in the order in which each part ended."""
        entries: list[HistoryEntry] = []
        cursor: int | None = 0
        while cursor is not None:
            request = GetRunHistory(self.id, cursor)
            page = await self._sender.call(get_reader_address(self.id), request, replay=False)
            entries += page.entries
            cursor = page.cursor
        return sorted(entries, key=attrgetter("ended_at"))

    async def _find_agent(self) -> str:
        if self._agent is None:
            request = GetRun(self.id)
            status = await self._sender.call(get_reader_address(self.id), request, replay=False)
            self._agent = status.agent
        return self._agent


class RunSender(Sender):
    """A sender that also starts and finds runs. Agents and clients are both."""

    __slots__ = ()

    @overload
    async def start_run[R](
        self,
        target: AgentId | str,
        message: Run[R],
        *,
        if_busy: BusyPolicy = "enqueue",
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> RunHandle[R]: ...
    @overload
    async def start_run(
        self,
        target: AgentId | str,
        message: RawMessage,
        *,
        if_busy: BusyPolicy = "enqueue",
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> RunHandle[Any]: ...
    async def start_run(
        self,
        target: AgentId | str,
        message: object,
        *,
        if_busy: BusyPolicy = "enqueue",
        timeout: float | None = None,
        idempotency_key: str | None = None,
    ) -> RunHandle[Any]:
        """Returns once the run is stored. `timeout` limits only the wait for that.

        If `target` has unfinished runs, `if_busy` has this run wait for them ("enqueue"), raise
        `RunConflict` ("reject"), or cancel them ("interrupt").
        """
        address, (message_type, body) = format_agent_address(target), encode_message(message)
        request = EnqueueRun(message_type.name, body.decode(), type(message) is RawMessage, if_busy)
        run_id = await self.call(address, request, timeout=timeout, idempotency_key=idempotency_key)
        return RunHandle(self, run_id, message_type.reply_codec or PLAIN_CODEC, address)

    @overload
    def get_run[R](self, run_id: str, *, result_type: type[R]) -> RunHandle[R]: ...
    @overload
    def get_run(self, run_id: str, *, result_type: Any = ...) -> RunHandle[Any]: ...
    def get_run(self, run_id: str, *, result_type: Any = Any) -> RunHandle[Any]:
        """Returns a handle, and sends nothing. Without `result_type`, the result is plain JSON."""
        return RunHandle(self, run_id, get_codec(result_type))

    async def list_runs(
        self,
        *,
        agent_type: str | None = None,
        key_prefix: str = "",
        state: RunState | None = None,
        since: float | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> list[RunStatus]:
        """Returns up to `limit` runs, newest first. `key_prefix` needs `agent_type`.

        `since` is the earliest creation time. For the next page, pass the last id as `before`.
        """
        request = ListRuns(agent_type, key_prefix, state, since, before, limit)
        return await self.call(get_reader_address(""), request)

    async def _wait_for_run(self, agent: str, run_id: str) -> RunOutcome:
        return await poll_for_outcome(self, agent, run_id)


async def poll_for_outcome(sender: Sender, agent: str, run_id: str) -> RunOutcome:
    """Waits until the run `run_id` has finished, across handoffs and crashes."""
    while True:
        if outcome := await sender.call(agent, WaitForRun(run_id), replay=False):
            return outcome
        await asyncio.sleep(RECONNECT_DELAY_SECONDS)
