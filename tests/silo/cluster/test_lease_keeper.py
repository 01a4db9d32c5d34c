import asyncio
import secrets
import shutil
import signal
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_placement.etcd import Etcd, EtcdConfig
from harness.deployment import TESTS_DIRECTORY
from harness.polling import wait_until
from harness.stalling_app import Stall

PID_NAMESPACE_COMMAND = ("unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child")


@pytest.fixture
def cluster_name():
    return secrets.token_hex(4)


@pytest.fixture
async def start_silo(etcd, cluster_name, tmp_path):
    flags = ("--etcd", etcd, "--cluster", cluster_name, "--store", f"sqlite:///{tmp_path}/state.db")
    async with AsyncExitStack() as stack:

        async def start_silo(prefix=(), **env):
            env["PYTHONPATH"] = str(TESTS_DIRECTORY)
            silo = await SiloProcess.start(
                "harness.stalling_app:app", *flags, env=env, prefix=prefix
            )
            stack.push_async_callback(silo.kill)
            return silo

        yield start_silo


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def find_child_pid(parent_pid):
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(path.read_text().rpartition(")")[2].split()[1]) == parent_pid:
                return int(path.parent.name)
        except OSError:
            continue
    return None


async def test_silo_keeps_its_agents_while_gil_is_held_for_longer_than_its_lease(start_silo):
    silos = [await start_silo(), await start_silo()]
    async with Client([silo.address for silo in silos]) as client:
        await wait_until(lambda: sum("staller" in item.types for item in client.view.members) == 2)
        incarnations = set(client.view.by_incarnation)
        owner_pid = await client.call("staller/a", Stall(0))
        assert await client.call("staller/a", Stall(5), timeout=20) == owner_pid
        assert await client.call("staller/a", Stall(0)) == owner_pid
        assert set(client.view.by_incarnation) == incarnations
    for silo in silos:
        assert "the store is" not in silo.log and "lease was lost" not in silo.log


@pytest.mark.parametrize("holds_gil", [True, False])
async def test_stall_past_the_limit_kills_the_process(start_silo, holds_gil):
    silo = await start_silo(STALL_LIMIT="2")
    async with Client(silo.address) as client:
        call = asyncio.create_task(client.call("staller/a", Stall(600, holds_gil)))
        async with asyncio.timeout(20):
            assert await silo.wait() == -signal.SIGKILL
        call.cancel()
    assert "limit" in silo.log


@pytest.mark.parametrize("holds_gil", [True, False])
async def test_stall_past_the_limit_ends_a_containers_first_process(start_silo, holds_gil):
    if not shutil.which("unshare") or subprocess.call([*PID_NAMESPACE_COMMAND, "true"]):
        pytest.skip("needs PID namespaces")
    silo = await start_silo(PID_NAMESPACE_COMMAND, STALL_LIMIT="2")
    async with Client(silo.address) as client:
        assert await client.call("staller/a", Stall(0)) == 1
        call = asyncio.create_task(client.call("staller/a", Stall(600, holds_gil)))
        async with asyncio.timeout(20):
            assert await silo.wait() != 0
        call.cancel()
    assert "limit" in silo.log


@pytest.mark.skipif(not Path("/proc").exists(), reason="finds processes in /proc")
async def test_lease_of_stopped_silo_expires_and_keeper_exits_with_the_silo(
    start_silo, etcd, cluster_name
):
    silo = await start_silo()
    keeper_pid = await wait_until(lambda: find_child_pid(silo.pid))
    async with Etcd(EtcdConfig((etcd,))) as client:

        async def has_expired():
            return not (await client.get_snapshot(f"/farro/{cluster_name}/silos/")).values

        assert not await has_expired()
        silo.send_signal(signal.SIGSTOP)
        await wait_until(has_expired)
    assert is_running(keeper_pid)
    await silo.kill()
    await wait_until(lambda: not is_running(keeper_pid))
