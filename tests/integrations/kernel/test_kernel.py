import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from farro.limits import MIB
from farro_kernel import kernel as kernel_module
from farro_kernel.kernel import Kernel
from farro_kernel.launcher import KernelLauncher
from farro_kernel.outputs import OutputCollector
from farro_kernel.settings import KernelSettings


@asynccontextmanager
async def start_kernel(root_directory):
    settings = KernelSettings(
        name="kernel",
        kernelspec="python3",
        time_limit=30,
        memory_limit=2048 * MIB,
        disk_limit=4 * MIB,
        process_limit=8,
        output_limit=MIB,
        image_limit=MIB,
        max_kernels=1,
        root_directory=root_directory,
        readable=(),
        environment={},
        is_sandboxed=True,
    )
    kernel = Kernel(KernelLauncher(settings))
    await kernel.start("a")
    try:
        yield kernel
    finally:
        await kernel.stop()


async def test_a_reply_that_arrives_just_before_a_request_does_not_stall_the_reader(tmp_path):
    async with start_kernel(tmp_path) as kernel:
        await asyncio.sleep(0.1)
        kernel._client.kernel_info()
        time.sleep(0.5)  # The reply arrives while the event loop is blocked.
        collector = OutputCollector(output_limit=MIB, image_limit=MIB)
        await kernel.run_block("6 * 7", collector, asyncio.get_running_loop().time() + 20)
        assert (collector.result.values, collector.result.error) == (["42"], None)


@pytest.mark.parametrize(("queue_capacity", "is_truncated"), [(10_000, False), (100, True)])
async def test_output_during_a_blocked_loop_is_complete_or_marked_truncated(
    tmp_path, monkeypatch, queue_capacity, is_truncated
):
    monkeypatch.setattr(kernel_module, "MAX_QUEUED_MESSAGES", queue_capacity)
    code = "for index in range(2500): print(index, flush=True)\nopen('finished', 'w').close()"
    async with start_kernel(tmp_path) as kernel:
        collector = OutputCollector(output_limit=MIB, image_limit=MIB)
        deadline = asyncio.get_running_loop().time() + 0.1
        block_task = asyncio.create_task(kernel.run_block(code, collector, deadline))
        await asyncio.sleep(0)
        blocking_deadline = time.monotonic() + 40
        while not any(tmp_path.glob("*/finished")) and time.monotonic() < blocking_deadline:
            time.sleep(0.05)
        time.sleep(0.5)  # The kernel sends its reply.
        await block_task
    result = collector.result
    assert (result.error, result.truncated) == (None, is_truncated)
    assert (result.output.split() == list(map(str, range(2500)))) is not is_truncated


@pytest.mark.parametrize(
    ("code", "error_type"),
    [
        ("children = [subprocess.Popen(['sleep', '30']) for _ in range(10)]", "ProcessLimit"),
        ("file = tempfile.TemporaryFile(dir='.'); file.write(b'x' * 2**23)", "DiskLimit"),
    ],
    ids=["processes", "unlinked_file"],
)
async def test_a_kernel_that_exceeds_a_limit_is_killed(tmp_path, code, error_type):
    async with start_kernel(tmp_path) as kernel:
        collector = OutputCollector(output_limit=MIB, image_limit=MIB)
        code = f"import subprocess, tempfile, time\n{code}\ntime.sleep(30)"
        await kernel.run_block(code, collector, asyncio.get_running_loop().time() + 20)
        assert (collector.result.error.type, kernel.is_alive) == (error_type, False)
