"""The thread on which a blocking client runs its event loop."""

import asyncio
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress

from farro.errors import Unavailable

if sys.platform == "win32":
    _create_event_loop = asyncio.new_event_loop
else:
    from uvloop import new_event_loop as _create_event_loop


class _End:
    """Marks the end of a generator, whose items may be None."""


_END = _End()


class LoopThread:
    """An event loop on a daemon thread, to which other threads submit coroutines."""

    def __init__(self) -> None:
        self._loop = _create_event_loop()
        self._is_stopping = False
        # Reentrant, because the garbage collector can close a stream, which calls `submit`, in a
        # thread that already holds the lock.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._run_loop, name="farro", daemon=True)
        self._thread.start()

    def submit[R](self, create_awaitable: Callable[[], Awaitable[R]]) -> Future[R]:
        async def run_awaitable() -> R:
            return await create_awaitable()

        with self._lock:
            if self._is_stopping:
                raise Unavailable("the client is closed")
            return asyncio.run_coroutine_threadsafe(run_awaitable(), self._loop)

    def run[R](self, create_awaitable: Callable[[], Awaitable[R]]) -> R:
        future = self.submit(create_awaitable)
        try:
            return future.result()
        except BaseException:
            future.cancel()  # so that Ctrl-C also cancels the handler
            raise

    def iterate[R](self, items: AsyncGenerator[R]) -> Generator[R]:
        """Yields each of `items`. Closing the generator closes `items`."""
        try:
            while not isinstance(item := self.run(lambda: anext(items, _END)), _End):
                yield item
        except GeneratorExit:
            # Don't wait: this can run on the loop's thread, or at exit after that thread has ended.
            with suppress(Unavailable):
                self.submit(items.aclose)
            raise

    def stop(self, shut_down: Callable[[], Awaitable[None]]) -> None:
        """Runs `shut_down`, which must make all other tasks end, and waits for the thread."""

        async def stop_loop() -> None:
            try:
                await shut_down()
            finally:
                if other_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                    await asyncio.wait(other_tasks)
                self._loop.stop()

        with self._lock, suppress(Unavailable):
            self.submit(stop_loop)
            self._is_stopping = True
        self._thread.join()

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()
