"""The running kernels of one type on one silo."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from farro_kernel.kernel import Kernel
from farro_kernel.launcher import KernelLauncher


class KernelPool:
    """Keeps at most `max_kernels` kernels, and evicts the least recently used idle one.

    A key's agent runs one turn at a time, so a key never has two leases.
    """

    def __init__(self, launcher: KernelLauncher) -> None:
        self.launcher = launcher
        self._max_kernels = launcher.settings.max_kernels
        self._leases = asyncio.Semaphore(self._max_kernels)
        self._idle_kernels: dict[str, Kernel] = {}  # The least recently used is first.
        self._busy_kernels: set[Kernel] = set()

    @asynccontextmanager
    async def lease_kernel(self, key: str) -> AsyncIterator[Kernel]:
        """Yields the kernel of `key`, which is started if it is not running."""
        async with self._leases:
            previous = self._idle_kernels.pop(key, None)
            kernel = previous if previous and previous.is_alive else Kernel(self.launcher)
            self._busy_kernels.add(kernel)
            try:
                if kernel is not previous:
                    await (previous.stop() if previous else self._evict_idle_kernel())
                    await kernel.start(key)
                yield kernel
            finally:
                self._busy_kernels.discard(kernel)
                if kernel.is_alive:
                    self._idle_kernels[key] = kernel
                else:
                    await kernel.stop()

    async def stop_kernel(self, key: str, *, keep_kernel_id: str = "") -> None:
        """Stops the idle kernel of `key`, unless its id is `keep_kernel_id`."""
        if key in self._idle_kernels and self._idle_kernels[key].id != keep_kernel_id:
            await self._idle_kernels.pop(key).stop()

    async def close(self) -> None:
        kernels, self._idle_kernels = [*self._idle_kernels.values(), *self._busy_kernels], {}
        await asyncio.gather(*(kernel.stop() for kernel in kernels))

    async def _evict_idle_kernel(self) -> None:
        """Stops one idle kernel if the pool is over its limit, preferring one that has exited."""
        if len(self._idle_kernels) + len(self._busy_kernels) > self._max_kernels:
            exited_keys = (key for key, kernel in self._idle_kernels.items() if not kernel.is_alive)
            await self.stop_kernel(next(exited_keys, next(iter(self._idle_kernels))))
