import asyncio
import signal
import subprocess
import sys
from dataclasses import replace

from farro import RawMessage
from farro.system_messages import Backlog
from farro_cli import status
from farro_client.cluster_status import fetch_cluster_status
from harness.polling import wait_until


async def test_status_shows_a_type_with_no_host_until_it_is_forgotten(command, silo, client):
    await client.subscribe("audit.", "auditor", prefix=True)
    await client.tell("auditor/a", RawMessage("Check"))
    as_json, as_text = await asyncio.gather(command("status", "--json"), command("status"))
    [silo_status] = as_json.json["silos"]
    assert silo_status.pop("figures")["types"].keys() == {"counter", "probe"}
    assert [silo_status] == [
        {
            "name": silo.address,
            "address": silo.address,
            "state": "serving",
            "share": 1.0,
            "types": {"counter": 1.0, "probe": 1.0},
        }
    ]
    assert as_json.json["backlog"]["waiting"]["auditor"] == 1
    rows = [" ".join(line.split()) for line in as_text.text.splitlines()]
    assert f"{silo.address} {silo.address} serving 100.0% 0 counter, probe" in rows
    assert {"auditor 0 1 (not declared)", "audit.* auditor", "sales counter"} <= set(rows)

    assert (await command("forget", "auditor")).text == "forgot auditor\n"
    assert [record.target for record in await wait_until(client.dead_letters)] == ["auditor/a"]


async def test_status_shows_the_counts_of_dropped_events_and_dead_letters(client, capsys):
    cluster = await fetch_cluster_status(client)
    status._print_status(replace(cluster, backlog=Backlog({"counter": 1}, 2, 3, 4000, 5)))
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[-2:] == [
        "waiting held events dead letters dropped events dropped dead letters",
        "1 2 3 4,000 5",
    ]


async def test_status_watch_shows_turn_rates_and_exits_silently_on_sigint(silo, client):
    command = (sys.executable, "-m", "farro_cli", "status", "--watch", "--silo", silo.address)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    watch = await asyncio.create_subprocess_exec(*command, **pipes)

    async def read_activations_and_rate():
        while silo.address not in (row := (await watch.stdout.readline()).decode()):
            assert row
        return row.split()[4:6]

    try:
        assert await read_activations_and_rate() == ["0", "-"]
        await asyncio.gather(
            *(client.call(f"counter/{key}", RawMessage("GetTotal")) for key in range(50))
        )
        while (cells := await read_activations_and_rate())[1] == "0":
            pass
        assert int(cells[0]) > 0 and int(cells[1]) > 0
    finally:
        watch.send_signal(signal.SIGINT)
    assert ((await watch.communicate())[1], watch.returncode) == (b"", 130)
