"""The in-process runtime of one hosted team."""

from collections.abc import Callable

from farro_autogen.runtime import FarroRuntime


class TeamRuntime(FarroRuntime):
    """A `FarroRuntime` that reports errors at once, can abort, and supports a barrier."""

    def __init__(self) -> None:
        super().__init__(ignore_unhandled_exceptions=False)
        self._on_run_error: Callable[[BaseException], None] | None = None

    def start_run(self, on_error: Callable[[BaseException], None]) -> None:
        """Starts the runtime. `on_error` receives the first error that an event handler raises."""
        self._on_run_error = on_error
        self.start()

    async def abort_run(self) -> None:
        """Stops the runtime, and cancels the handlers that are running."""
        await self._dispatcher.abort()

    async def wait_for_other_handlers(self) -> None:
        """Returns when the calling handler is the only work in flight, or a handler has failed."""
        # The calling handler is excluded from the in-flight count while it waits.
        self._in_flight.end_operation()
        try:
            await self._in_flight.wait_until_idle()
        finally:
            self._in_flight.count += 1

    def _on_unhandled_exception(self, error: BaseException) -> None:
        if self._on_run_error is not None:
            self._on_run_error(error)
