import asyncio
import sys
from contextlib import suppress

import psutil

from farro import App
from farro_kernel import DeleteKernel, RestartKernel, RunCode, add_kernel
from farro_silo.testing import LocalCluster
from harness.polling import wait_until

SILO_PROGRAM = """
import asyncio
from farro import App
from farro_kernel import RunCode, add_kernel
from farro_silo import Silo

async def main():
    add_kernel(app := App())
    async with Silo(app, listen="127.0.0.1:0") as silo:
        await silo.client.call("kernel/a", RunCode(
            "import subprocess; subprocess.Popen(['sleep', '100'], start_new_session=True)"
        ))
        print("ready", flush=True)
        await asyncio.Future()

asyncio.run(main())
"""


async def test_a_failover_loses_the_variables_and_reports_it_once(tmp_path, list_active_workspaces):
    add_kernel(app := App(), folder=tmp_path)
    async with LocalCluster(app, silos=2) as cluster:
        call = cluster.client.call
        first_result = await call("kernel/a", RunCode("x = 1; open('file', 'w').write('kept')"))
        assert not first_result.variables_lost and list_active_workspaces(tmp_path)
        await cluster.crash_silo(cluster.silo_of("kernel/a"))
        await wait_until(lambda: not list_active_workspaces(tmp_path))
        failover_result = await call("kernel/a", RunCode("'x' in dir(), open('file').read()"))
        assert (
            failover_result.values == ["(False, 'kept')"]
            and "variables of earlier code" in failover_result.text
        )
        assert not (await call("kernel/a", RunCode("1"))).variables_lost
        await call("kernel/a", RestartKernel())
        await wait_until(lambda: not list_active_workspaces(tmp_path))
        await call("kernel/a", DeleteKernel())
        assert not any(tmp_path.iterdir())


async def test_at_max_kernels_a_call_waits_and_then_evicts_an_idle_kernel(
    tmp_path, list_active_workspaces
):
    add_kernel(app := App(), folder=tmp_path, max_kernels=1)
    async with LocalCluster(app, silos=1) as cluster:
        call = cluster.client.call
        results = await asyncio.gather(*(call(f"kernel/{key}", RunCode("1")) for key in "aA"))
        assert [result.values for result in results] == [["1"], ["1"]]
        assert len(list_active_workspaces(tmp_path)) == 1 and len(list(tmp_path.iterdir())) == 2
    await wait_until(lambda: not list_active_workspaces(tmp_path))


async def test_a_kernel_and_its_children_exit_when_the_silo_is_killed(tmp_path):
    silo = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SILO_PROGRAM, cwd=tmp_path, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await silo.stdout.readline() == b"ready\n"
        descendants = psutil.Process(silo.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in descendants]
    finally:
        silo.kill()
        await silo.wait()
    await wait_until(lambda: not any(map(is_running, descendants)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
