"""Stopping a gateway."""

import asyncio
import os
import signal
import sys

import pytest

from farro_silo.testing import find_free_port
from harness.autogen_agents import SCRIPTED_A, Command, Text
from harness.polling import wait_until


async def test_stop_fails_requests_that_outlast_grace_period(start_gateway, start_worker, recorder):
    await start_worker(host := await start_gateway(), "scripted")
    call = asyncio.ensure_future(
        (await start_worker(host)).send_message(Command("wait_at_gate", "long"), SCRIPTED_A)
    )
    await wait_until(lambda: recorder.messages)
    await host.stop(0.1)
    with pytest.raises(Exception, match="the gateway stopped"):
        await call


async def test_stop_returns_once_pending_requests_complete(start_gateway, start_worker, recorder):
    await start_worker(host := await start_gateway(), "scripted")
    client = await start_worker(host)
    call = asyncio.ensure_future(client.send_message(Command("wait_at_gate", "slow"), SCRIPTED_A))
    await wait_until(lambda: recorder.messages)
    asyncio.get_running_loop().call_later(0.1, recorder.gate.set)
    async with asyncio.timeout(20):
        await host.stop(grace=600)
    assert await call == Text("slow")


async def test_gateway_command_serves_workers_until_sigterm(start_worker, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "farro_cli",
        "gateway",
        address,
        cwd=tmp_path,
        env={**os.environ, "FARRO_LISTEN": "127.0.0.1:0"},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        await process.stderr.readuntil(b"serving gRPC workers")
        runtime = await start_worker(address, "scripted")
        assert await runtime.send_message(Text("hi"), SCRIPTED_A) == Text("hi")
    finally:
        process.send_signal(signal.SIGTERM)
        _, log = await process.communicate()
    assert (process.returncode, b"Traceback" in log) == (0, False)
