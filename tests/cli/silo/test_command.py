import asyncio
import signal
from contextlib import suppress

import pytest

from farro import RawMessage
from farro_client import Client
from harness.polling import wait_until


async def test_flag_overrides_variable_which_overrides_env_file(start_silo, work_directory):
    lines = ["FARRO_NAME=file", "FARRO_STORE=sqlite:///file.db", "FARRO_IDLE=soon", ""]
    (work_directory / "env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    variables = {"FARRO_STORE": "sqlite:///variable.db", "FARRO_IDLE": "later"}
    silo = await start_silo("--env-file", "env", "--idle", "5", env=variables)
    async with Client(silo.address) as client:
        assert [member.name for member in client.view.members] == ["file"]
    assert [path.name for path in work_directory.glob("*.db")] == ["variable.db"]


async def test_silo_from_a_file_runs_in_a_tuned_process(start_silo, work_directory):
    (work_directory / "my apps").mkdir()
    (work_directory / "shop.py").rename(work_directory / "my apps" / "shop.py")
    low_file_limit_prefix = ("sh", "-c", 'ulimit -Sn 200; exec "$@"', "sh")
    silo = await start_silo(
        "--log-level", "warning", app="my apps/shop.py:app", prefix=low_file_limit_prefix
    )
    async with Client(silo.address) as client:
        tuning = await client.call("probe/a", RawMessage("GetTuning"))
    assert tuning["loop"] == "uvloop"
    assert tuning["threshold"] > 2000 and tuning["frozen"] > 10_000 and tuning["files"] > 200
    assert (await silo.stop(), silo.log) == (0, "")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
async def test_signal_lets_a_running_turn_finish(start_silo, work_directory, signal_number):
    silo = await start_silo()
    async with Client(silo.address) as client:
        reply = asyncio.create_task(
            client.call("probe/a", RawMessage("WaitForFile", {"file": "go"}))
        )
        await wait_until(lambda: "waiting" in silo.log)
        silo.send_signal(signal_number)
        await wait_until(lambda: "draining" in silo.log)
        (work_directory / "go").touch()
        assert await reply == "finished"
    assert await silo.wait() == 0
    assert "Traceback" not in silo.log


@pytest.mark.parametrize("processes", ["1", "2"])
async def test_second_signal_stops_the_silo_despite_a_hung_thread(
    start_silo, cluster_flags, processes
):
    silo = await start_silo(*cluster_flags, "--processes", processes)
    async with Client(silo.address) as client:
        await client.tell("probe/a", RawMessage("Hang"))
    await wait_until(lambda: "hanging" in silo.log)
    silo.send_signal(signal.SIGINT)
    await wait_until(lambda: "draining" in silo.log)
    assert await silo.stop() == 0


async def test_signal_ends_a_start_that_hangs(work_directory):
    (work_directory / "slow.py").write_text(
        "import asyncio\nfrom shop import app\n@app.resource\nasync def model():\n"
        "    print('opening', flush=True)\n    await asyncio.Event().wait()\n"
    )
    command = ("farro", "silo", "slow:app", "--listen", "127.0.0.1:0")
    silo = await asyncio.create_subprocess_exec(*command, cwd=work_directory, stdout=-1, stderr=-1)
    try:
        assert await silo.stdout.readline() == b"opening\n"
        silo.terminate()
        assert (await silo.communicate(), silo.returncode) == ((b"", b""), 0)
    finally:
        with suppress(ProcessLookupError):
            silo.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["shp:app"], "no module 'shp'"),
        (["shop:ap"], "no attribute 'ap'; try shop:app"),
        (["shop:app", "--processes", "2"], "--processes needs --etcd"),
        (["shop:app", "--secret", "x"], "No such option: --secret"),
        (["shop:app", "--store", "postgresql://me:hunter2@127.0.0.1:1/db"], "PGPASSWORD"),
    ],
)
async def test_invalid_silo_command_prints_one_error_line(farro, arguments, cause):
    error_line = (await farro("silo", *arguments)).error_line
    assert cause in error_line and "hunter2" not in error_line


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import json\njson.loads('{')", "user_app.py:2: JSONDecodeError"),
        ("from shop import app\n@app.resource\ndef model(): {}['key']", "user_app.py:3: KeyError"),
    ],
)
async def test_error_in_user_code_is_reported_with_its_file_and_line(
    farro, work_directory, source, cause
):
    (work_directory / "user_app.py").write_text(source)
    assert cause in (await farro("silo", "user_app:app")).error_line
