"""Runs a peer module's `serve` in a process of its own.

A socket pair joins the two processes. The server sends a byte when it is ready and stops when
the other end closes, so it does not outlive a driver that is killed.
"""

import asyncio
import importlib
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import uvloop

START_TIMEOUT = 60
STOP_TIMEOUT = 20


@asynccontextmanager
async def run_server_process(
    module: str, directory: Path, serve_function: str = "serve"
) -> AsyncIterator[str]:
    """Start `module`'s server and yield its `host:port` once it is ready."""
    address = _find_free_address()
    driver_socket, server_socket = socket.socketpair()
    driver_socket.setblocking(False)
    with server_socket:
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            __name__,
            module,
            serve_function,
            address,
            directory.resolve(),
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=server_socket.fileno(),
            stdout=sys.__stderr__,  # The driver's stdout is for its results.
        )
    try:
        async with asyncio.timeout(START_TIMEOUT):
            if not await asyncio.get_running_loop().sock_recv(driver_socket, 1):
                raise RuntimeError(f"the server of {module} exited before it was ready")
        yield address
    finally:
        driver_socket.close()
        try:
            await asyncio.wait_for(process.wait(), STOP_TIMEOUT)
        except TimeoutError:
            process.kill()
            await process.wait()


def _find_free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


async def _run_server(module: str, serve_function: str, address: str, directory: str) -> None:
    with socket.socket(fileno=sys.stdin.fileno()) as driver_socket:
        driver_socket.setblocking(False)
        serve = getattr(importlib.import_module(module), serve_function)
        async with serve(address, Path(directory)):
            driver_socket.send(b"\x01")
            await asyncio.get_running_loop().sock_recv(driver_socket, 1)


if __name__ == "__main__":
    uvloop.run(_run_server(*sys.argv[1:]))
