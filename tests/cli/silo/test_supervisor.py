import asyncio
import os
import signal
import socket

import pytest

from farro import ConfigurationError, RawMessage
from farro_cli.silo.supervisor import create_child_flags
from farro_client import Client
from farro_silo.settings import Settings
from farro_silo.testing import find_free_port
from harness.polling import wait_until


def test_children_keep_port_zero_and_never_pass_the_last_port():
    assert create_child_flags(Settings(listen="[::1]:0"), 2) == ["--listen=[::1]:0"]
    with pytest.raises(ConfigurationError, match="too few ports"):
        create_child_flags(Settings(listen="127.0.0.1:65535"), 1)


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def find_consecutive_ports():
    while (first := find_free_port()) + 1 != find_free_port():
        pass
    return first, first + 1


async def fetch_serving_pids(client):
    calls = (client.call(f"counter/{key}", RawMessage("GetPid")) for key in range(64))
    return set(await asyncio.gather(*calls))


async def test_supervisor_replaces_a_child_and_its_death_drains_them_all(
    start_silo, work_directory, cluster_flags
):
    addresses = [f"127.0.0.1:{port}" for port in find_consecutive_ports()]
    flags = ("--processes", "2", "--name", "host", "--listen", addresses[0])
    supervisor = await start_silo(*cluster_flags, *flags, "--advertise", addresses[0])
    async with Client(addresses) as client:
        await wait_until(lambda: len(client.view.members) == 2)
        addresses_by_name = {member.name: member.address for member in client.view.members}
        assert addresses_by_name == {"host-1": addresses[0], "host-2": addresses[1]}

        async def fetch_pids_if_two_serve(excluded_pid=None):
            pids = await fetch_serving_pids(client)
            return len(pids) == 2 and excluded_pid not in pids and pids

        killed_pid = (await wait_until(fetch_pids_if_two_serve)).pop()
        os.kill(killed_pid, signal.SIGKILL)
        await wait_until(lambda: fetch_pids_if_two_serve(excluded_pid=killed_pid), timeout=60)

        reply = asyncio.create_task(
            client.call("probe/a", RawMessage("WaitForFile", {"file": "go"}))
        )
        await wait_until(lambda: "waiting" in supervisor.log)
        supervisor.send_signal(signal.SIGKILL)
        await wait_until(lambda: supervisor.log.count("draining") == 2)
        (work_directory / "go").touch()
        assert await reply == "finished"
    await wait_until(lambda: not any(map(is_listening, addresses)))


async def test_supervisor_stops_the_rest_if_one_child_cant_start(farro, cluster_flags):
    first, second = find_consecutive_ports()
    with socket.create_server(("127.0.0.1", second)):
        flags = ("--processes", "2", "--listen", f"127.0.0.1:{first}", "--log-level", "warning")
        result = await farro("silo", "shop:app", *cluster_flags, *flags)
    assert f"can't listen on 127.0.0.1:{second}" in result.error_line
    assert not is_listening(f"127.0.0.1:{first}")
