"""Starts, monitors, interrupts and kills a kernel's process and its descendants."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import psutil  # type: ignore[import-untyped]

from farro_kernel.messages import DISK_LIMIT, KERNEL_DIED, MEMORY_LIMIT, PROCESS_LIMIT, CodeError
from farro_kernel.quota import DiskQuota, measure_unlinked_files

MONITOR_INTERVAL = 0.5
MAX_STDERR_TAIL_BYTES = 2000


class KernelProcess:
    """A kernel's process tree, which is killed if it exceeds a limit or its disk quota."""

    exit_task: asyncio.Task[CodeError]
    """Completes when the process has exited, with the cause as its result."""

    def __init__(
        self, memory_limit: int, process_limit: int, quota: DiskQuota, wrapper_depth: int
    ) -> None:
        """`wrapper_depth` is the number of bubblewrap processes that are the kernel's ancestors."""
        self._memory_limit = memory_limit
        self._process_limit = process_limit
        self._quota = quota
        self._wrapper_depth = wrapper_depth
        self.stderr_tail = b""

    async def start(
        self, command: list[str], working_directory: Path, environment: dict[str, str]
    ) -> None:
        # With an asyncio pipe, `wait` would also wait for every orphan that has inherited the pipe.
        stderr_fd, stderr_write_fd = os.pipe()
        try:
            self._child = await asyncio.create_subprocess_exec(
                *command,
                cwd=working_directory,
                env=environment,
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=stderr_write_fd,
                start_new_session=True,
            )
        except BaseException:
            os.close(stderr_fd)
            raise
        finally:
            os.close(stderr_write_fd)
        asyncio.get_running_loop().add_reader(stderr_fd, self._read_stderr, stderr_fd)
        self.exit_task = asyncio.create_task(self._monitor_process(stderr_fd))

    def interrupt(self) -> None:
        # Bubblewrap would exit on SIGINT and not forward it, so signal the kernel's own group.
        with suppress(psutil.Error, ValueError, ProcessLookupError):
            kernel = psutil.Process(self._child.pid)
            for _ in range(self._wrapper_depth):
                kernel = min(kernel.children(), key=lambda child: (child.create_time(), child.pid))
            os.killpg(os.getpgid(kernel.pid), signal.SIGINT)

    def kill(self) -> None:
        if self._child.returncode is None:
            for process in self._list_process_tree():
                with suppress(psutil.Error):
                    process.kill()

    def _read_stderr(self, stderr_fd: int) -> None:
        if data := os.read(stderr_fd, 65536):
            self.stderr_tail = (self.stderr_tail + data)[-MAX_STDERR_TAIL_BYTES:]
        else:
            asyncio.get_running_loop().remove_reader(stderr_fd)

    async def _monitor_process(self, stderr_fd: int) -> CodeError:
        wait_task = asyncio.create_task(self._child.wait())
        cause: CodeError | None = None
        try:
            while not (await asyncio.wait([wait_task], timeout=MONITOR_INTERVAL))[0]:
                if cause := cause or await asyncio.to_thread(self._find_exceeded_limit):
                    self.kill()
        finally:
            self.kill()
            asyncio.get_running_loop().remove_reader(stderr_fd)
            os.close(stderr_fd)
        return cause or CodeError(
            KERNEL_DIED, f"the kernel exited with status {wait_task.result()}"
        )

    def _list_process_tree(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self._child.pid)
            return [root, *root.children(recursive=True)]
        except psutil.Error:
            return []

    def _find_exceeded_limit(self) -> CodeError | None:
        processes = self._list_process_tree()
        if (process_count := len(processes) - self._wrapper_depth) > self._process_limit:
            text = f"the kernel had {process_count} processes, and its process_limit is"
            return CodeError(PROCESS_LIMIT, f"{text} {self._process_limit}, so it was killed")
        if self._exceeds_memory_limit(processes):
            text = f"the kernel exceeded its memory_limit of {self._memory_limit} bytes"
            return CodeError(MEMORY_LIMIT, f"{text}, so it was killed")
        if self._quota.is_exceeded(measure_unlinked_files(process.pid for process in processes)):
            text = f"the kernel's files exceeded its disk_limit of {self._quota.limit} bytes"
            return CodeError(DISK_LIMIT, f"{text}, so it was killed; delete some files")
        return None

    def _exceeds_memory_limit(self, processes: list[psutil.Process]) -> bool:
        # PSS counts pages that forked processes share only once, but it is slow to read. So it is
        # read only if the sum of RSS exceeds the limit.
        return all(
            sum(_measure_memory(process, use_pss) for process in processes) > self._memory_limit
            for use_pss in (False, True)
        )


def _measure_memory(process: psutil.Process, use_pss: bool) -> int:
    with suppress(psutil.Error, AttributeError):
        if use_pss:
            return int(process.memory_full_info().pss)
    with suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0
