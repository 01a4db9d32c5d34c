"""The handle of a run, for the synchronous client."""

from collections.abc import Generator
from typing import Any

from farro.codec.generics import UNDECLARED
from farro.events import Event
from farro.run_handle import RunHandle
from farro.runs import HistoryEntry, RunStatus
from farro_client.loop_thread import LoopThread


class BlockingRunHandle[R]:
    """`RunHandle` without ``await``. Ctrl-C interrupts a method, and the run continues."""

    def __init__(self, thread: LoopThread, handle: RunHandle[R]) -> None:
        self.id = handle.id
        self._thread = thread
        self._handle = handle

    def __repr__(self) -> str:
        return f"<BlockingRunHandle {self.id}>"

    def get_status(self) -> RunStatus:
        """Raises `RunNotFound` if there is no such run, or if its history has expired."""
        return self._thread.run(self._handle.get_status)

    def get_result(self) -> R:
        """Waits for the run to finish. Raises `AgentError` if it failed, or `RunCancelled`."""
        return self._thread.run(self._handle.get_result)

    def stream_events(self, after: int = 0) -> Generator[Event]:
        """Yields each event after the number `after`, once and in order, until the run finishes."""
        return self._thread.iterate(self._handle.stream_events(after))

    def send_input(
        self, value: object, *, request_id: str | None = None, response_type: Any = UNDECLARED
    ) -> None:
        """Answers the question `request_id`, by default the run's only one."""
        self._thread.run(
            lambda: self._handle.send_input(
                value, request_id=request_id, response_type=response_type
            )
        )

    def cancel(self) -> bool:
        """Returns whether the run was unfinished. Once this has returned, no step starts."""
        return self._thread.run(self._handle.cancel)

    def resume(self) -> None:
        """Queues a failed run again, with its finished steps. Any other raises `RunConflict`."""
        self._thread.run(self._handle.resume)

    def get_history(self) -> list[HistoryEntry]:
        """Returns what the run has done so far, in the order in which each part ended."""
        return self._thread.run(self._handle.get_history)
