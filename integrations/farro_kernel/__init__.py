"""A grain that runs the code that agents write, in one sandboxed Jupyter kernel per key."""

from typing import TYPE_CHECKING

from farro_kernel.messages import (
    Block,
    CodeError,
    DeleteKernel,
    Execution,
    Image,
    RestartKernel,
    RunBlocks,
    RunCode,
    RunMessage,
)
from farro_kernel.middleware import incoming_execution, run_incoming_blocks

if TYPE_CHECKING:
    from farro_kernel.grain import add_kernel
else:

    def __getattr__(name: str) -> object:
        # Only a silo that hosts kernels needs Jupyter, so callers must not import it.
        if name != "add_kernel":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from farro_kernel.grain import add_kernel

        return add_kernel


__all__ = [
    "Block",
    "CodeError",
    "DeleteKernel",
    "Execution",
    "Image",
    "RestartKernel",
    "RunBlocks",
    "RunCode",
    "RunMessage",
    "add_kernel",
    "incoming_execution",
    "run_incoming_blocks",
]
