"""The kernel agent, and the function that adds its type to an app."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from farro import Agent, App, DefinitionError, handler
from farro.limits import MIB
from farro_kernel.code_blocks import get_kernel_source, parse_fenced_blocks
from farro_kernel.launcher import KernelLauncher
from farro_kernel.messages import (
    UNKNOWN_LANGUAGE,
    CodeError,
    DeleteKernel,
    Execution,
    RestartKernel,
    RunBlocks,
    RunCode,
    RunMessage,
)
from farro_kernel.outputs import OutputCollector
from farro_kernel.pool import KernelPool
from farro_kernel.settings import KernelSettings


@dataclass
class KernelState:
    """The stored state of a kernel agent, by which it detects that variables were lost."""

    kernel: str = ""
    """The id of the kernel that ran the last call, or empty if that kernel ended in the call."""


class KernelAgent(Agent[KernelState]):
    """Runs code in a Jupyter kernel that keeps its variables between calls."""

    def __init__(self, farro_kernel_pools: dict[str, KernelPool]) -> None:
        self._pools = farro_kernel_pools

    @property
    def _pool(self) -> KernelPool:
        return self._pools[self.id.type]

    async def on_activate(self) -> None:
        # A fenced silo skips on_deactivate, and the agent may since have run on another silo.
        await self._pool.stop_kernel(self.id.key, keep_kernel_id=self.state.kernel)

    async def on_deactivate(self) -> None:
        await self._pool.stop_kernel(self.id.key)

    @handler
    async def run_code(self, message: RunCode) -> Execution:
        return await self._run_sources([message.code], message.time_limit)

    @handler
    async def run_message(self, message: RunMessage) -> Execution:
        blocks = await asyncio.to_thread(parse_fenced_blocks, message.text)
        sources = [get_kernel_source(block, self._pool.launcher.spec) for block in blocks]
        return await self._run_sources([source for source in sources if source], message.time_limit)

    @handler
    async def run_blocks(self, message: RunBlocks) -> Execution:
        spec, sources = self._pool.launcher.spec, []
        for block in message.blocks:
            if (source := get_kernel_source(block, spec)) is None:
                text = f"this kernel runs {spec.language}, not {block.language:.100}"
                return Execution(error=CodeError(UNKNOWN_LANGUAGE, text))
            sources.append(source)
        return await self._run_sources(sources, message.time_limit)

    @handler
    async def restart_kernel(self, message: RestartKernel) -> None:
        await self._pool.stop_kernel(self.id.key)

    @handler
    async def delete_kernel(self, message: DeleteKernel) -> None:
        await self._pool.stop_kernel(self.id.key)
        with suppress(FileNotFoundError):
            directory = self._pool.launcher.settings.get_workspace_directory(self.id.key)
            await asyncio.to_thread(shutil.rmtree, directory)
        await self.delete()

    async def _run_sources(self, sources: list[str], time_limit: float | None) -> Execution:
        """Runs `sources` in order, until one fails or `time_limit` seconds have passed."""
        if time_limit is not None and not time_limit > 0:
            raise ValueError(f"time_limit must be above 0 seconds, not {time_limit}")
        if not sources:
            return Execution()
        settings = self._pool.launcher.settings
        timeout = min(time_limit or settings.time_limit, settings.time_limit)
        collector = OutputCollector(settings.output_limit, settings.image_limit)
        result = collector.result
        async with self._pool.lease_kernel(self.id.key) as kernel:
            deadline = asyncio.get_running_loop().time() + timeout
            for source in sources:
                result.blocks += 1
                await kernel.run_block(source, collector, deadline)
                if result.error or not kernel.is_alive:
                    break
            result.variables_lost = self.state.kernel not in ("", kernel.id) or not kernel.is_alive
            self.state = KernelState(kernel.id if kernel.is_alive else "")
        return result


def farro_kernel_pools() -> dict[str, KernelPool]:
    """Creates the resource that maps each kernel type's name to its pool on this silo."""
    return {}


def add_kernel(
    app: App,
    name: str = "kernel",
    *,
    kernelspec: str = "python3",
    time_limit: float = 60.0,
    memory_limit: int = 1024 * MIB,
    disk_limit: int = 4096 * MIB,
    process_limit: int = 128,
    output_limit: int = 64 * 1024,
    image_limit: int = 4 * MIB,
    max_kernels: int = 16,
    folder: str | Path = ".farro/kernels",
    readable: Sequence[str | Path] = (),
    environment: Mapping[str, str] | None = None,
    idle: float | None = None,
    group: str | None = None,
    unsafe_no_sandbox: bool = False,
) -> None:
    """Adds an agent type that runs code, in one sandboxed Jupyter kernel per key.

    Args:
        time_limit: The maximum duration of one call's code, in seconds.
        memory_limit: The maximum memory of a kernel and its child processes, in bytes.
        disk_limit: The maximum size of one key's workspace directory, in bytes.
        process_limit: The maximum number of a kernel's processes, including its own.
        output_limit: The maximum size of the text in one result, in bytes.
        image_limit: The maximum size of the images in one result, in bytes.
        max_kernels: The maximum number of running kernels of this type on one silo.
        folder: The directory that contains each key's workspace directory.
        readable: Additional paths that the code may read.
        environment: Environment variables for the code, which inherits none from the silo.
        unsafe_no_sandbox: Runs the code with the silo's own access to files and the network.
    """
    if isinstance(readable, str | Path):
        raise DefinitionError(f"readable= takes a list: write readable=[{str(readable)!r}]")
    # The text "false" from an environment variable must not turn the sandbox off.
    if not isinstance(unsafe_no_sandbox, bool):
        raise DefinitionError(
            f"unsafe_no_sandbox= must be True or False, not {unsafe_no_sandbox!r}"
        )
    settings = KernelSettings(
        name=name,
        kernelspec=kernelspec,
        time_limit=time_limit,
        memory_limit=memory_limit,
        disk_limit=disk_limit,
        process_limit=process_limit,
        output_limit=output_limit,
        image_limit=image_limit,
        max_kernels=max_kernels,
        root_directory=Path(folder).resolve(),
        readable=[Path(path).absolute() for path in readable],
        environment=dict(environment or {}),
        is_sandboxed=not unsafe_no_sandbox,
    )

    async def open_pool(farro_kernel_pools: dict[str, KernelPool]) -> AsyncIterator[None]:
        pool = farro_kernel_pools[name] = KernelPool(
            await asyncio.to_thread(KernelLauncher, settings)
        )
        yield
        await pool.close()

    open_pool.__name__ = f"farro_kernel:{name}"
    app.agent(name, idle=idle, group=group)(KernelAgent)
    app.resource(farro_kernel_pools)
    app.resource(open_pool)
