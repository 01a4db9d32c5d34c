"""Runs plain `def` handlers on threads.

Each agent type has its own limits at each depth of the call chain, so a handler never competes for
a thread with its callers or with another type. All counters are changed only on the event loop.
"""

import asyncio
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

MAX_RUNNING_THREADS = 256
"""The limit on a pool's threads that are neither in `ctx.wait` nor in a cancelled turn."""
MAX_TOTAL_THREADS = 4096
"""The limit on all of a pool's threads, which keeps one type from exhausting the process's."""
_MAX_IDLE_THREADS = 256

type _JobQueue = SimpleQueue[tuple[Context, _Job] | None]


class _Pool:
    """Admits handlers in order, within `MAX_RUNNING_THREADS` and `MAX_TOTAL_THREADS`."""

    def __init__(self) -> None:
        self._running_count = 0
        self._total_count = 0
        self._waiters: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    async def acquire(self) -> None:
        """Waits until one more running thread is within both limits, and counts it."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        self.adjust_counts(0, 0)
        try:
            await waiter
        except asyncio.CancelledError:
            self._waiters.pop(waiter, None)
            if not waiter.cancelled():
                self.adjust_counts(-1, -1)
            raise

    def adjust_counts(self, running_delta: int, total_delta: int) -> None:
        self._running_count += running_delta
        self._total_count += total_delta
        while (
            self._waiters
            and self._running_count < MAX_RUNNING_THREADS
            and self._total_count < MAX_TOTAL_THREADS
        ):
            waiter, _ = self._waiters.popitem(last=False)
            if not waiter.cancelled():
                self._running_count += 1
                self._total_count += 1
                waiter.set_result(None)


@dataclass(eq=False, slots=True)
class _Job:
    """One call of a handler on a thread."""

    pool: _Pool
    function: Callable[[], Any]
    finished: asyncio.Future[None]
    result: Any = None
    error: BaseException | None = None
    suspension_count: int = 0
    """The job counts as running while this is 0."""

    def suspend(self) -> None:
        self.suspension_count += 1
        if self.suspension_count == 1:
            self.pool.adjust_counts(-1, 0)

    def resume(self) -> None:
        # This may exceed the limit. Waiting could deadlock, as the handler may hold a lock.
        self.suspension_count -= 1
        if self.suspension_count == 0:
            self.pool.adjust_counts(1, 0)

    def run(self) -> None:
        _current_job.set(self)
        try:
            self.result = self.function()
        except BaseException as error:
            self.error = error


_current_job: ContextVar[_Job] = ContextVar("farro.thread_job")


async def await_for_thread[R](work: Awaitable[R]) -> R:
    """Awaits `work` for a blocked handler, whose thread meanwhile doesn't count as running."""
    job = _current_job.get(None)
    if job is None:
        return await work
    job.suspend()
    try:
        return await work
    finally:
        job.resume()


class HandlerThreads:
    """Starts and reuses the threads of all pools."""

    def __init__(self) -> None:
        self._pools: defaultdict[Hashable, _Pool] = defaultdict(_Pool)
        self._idle_queues: list[_JobQueue] = []
        self._is_closed = False

    async def run(self, pool_key: Hashable, function: Callable[[], Any]) -> Any:
        """Calls `function` on a thread. If cancelled, it raises once `function` has returned."""
        pool = self._pools[pool_key]
        await pool.acquire()
        try:
            queue = self._idle_queues.pop() if self._idle_queues else self._start_thread()
        except RuntimeError:
            pool.adjust_counts(-1, -1)
            raise
        job = _Job(pool, function, asyncio.get_running_loop().create_future())
        queue.put((copy_context(), job))
        try:
            await asyncio.wait([job.finished])
        except asyncio.CancelledError:
            # A thread can't be interrupted, and it may use the state until it returns.
            job.suspend()
            while not job.finished.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([job.finished])
            raise
        if job.error is not None:
            raise job.error
        return job.result

    def close(self) -> None:
        """Ends each thread as soon as it is idle."""
        self._is_closed = True
        while self._idle_queues:
            self._idle_queues.pop().put(None)

    def _start_thread(self) -> _JobQueue:
        queue: _JobQueue = SimpleQueue()
        threading.Thread(
            target=self._run_jobs, args=(queue,), name="farro-handler", daemon=True
        ).start()
        return queue

    def _run_jobs(self, queue: _JobQueue) -> None:
        while (item := queue.get()) is not None:
            context, job = item
            context.run(job.run)
            try:
                job.finished.get_loop().call_soon_threadsafe(self._finish_job, job, queue)
            except RuntimeError:
                return  # the event loop has closed
            del item, context, job  # an idle thread must not keep an agent in memory

    def _finish_job(self, job: _Job, queue: _JobQueue) -> None:
        if self._is_closed or len(self._idle_queues) >= _MAX_IDLE_THREADS:
            queue.put(None)
        else:
            self._idle_queues.append(queue)
        job.suspend()
        job.pool.adjust_counts(0, -1)
        job.finished.set_result(None)
