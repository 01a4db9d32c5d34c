import asyncio
import base64

import pytest
import pytest_asyncio

from farro import AgentError, App
from farro.limits import MIB
from farro_kernel import Block, Image, RunBlocks, RunCode, RunMessage, add_kernel
from farro_silo.testing import LocalCluster
from harness.polling import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(root_directory, kernelspecs):
    app = App()
    add_kernel(app, folder=root_directory, image_limit=1000, memory_limit=400 * MIB)
    add_kernel(app, "small_disk", folder=root_directory, disk_limit=8 * MIB)
    for name in ("bash", "by_message", "broken"):
        add_kernel(app, name, kernelspec=name, folder=root_directory, output_limit=1000)
    async with LocalCluster(app, silos=1) as cluster:
        yield cluster.client


@pytest.fixture
def run_code(client):
    def run_code(code, time_limit=None, address="kernel/a", **options):
        return client.call(address, RunCode(code, time_limit), **options)

    return run_code


async def test_variables_persist_and_output_is_separate_from_values(run_code):
    await run_code("import sys; x = 6")
    result = await run_code(
        "print('é', flush=True); print('b', file=sys.stderr); display('c'); x * 7"
    )
    assert (result.output, result.values, result.error) == ("é\nb\n", ["'c'", "42"], None)
    assert not result.variables_lost


async def test_an_error_is_returned_as_data_without_ansi_escapes(run_code):
    result = await run_code("print('before'); 1 / 0")
    assert (result.output, result.error.type) == ("before\n", "ZeroDivisionError")
    assert "1 / 0" in result.text and "\x1b" not in result.text


async def test_reading_stdin_fails_immediately(run_code):
    assert (await run_code("input()")).error.type == "StdinNotImplementedError"


async def test_images_are_returned_as_bytes_up_to_image_limit(run_code):
    png = b"\x89PNG" + bytes(600)
    display_code = f"display({{'image/png': {base64.b64encode(png).decode()!r}}}, raw=True)\n"
    result = await run_code(display_code * 2)
    assert (result.images, result.truncated) == ([Image("image/png", png)], True)


@pytest.mark.parametrize("size", [5000, 17 * MIB])
async def test_output_beyond_the_limit_is_dropped_and_the_code_continues(run_code, size):
    address = "by_message/a"
    result = await run_code(
        f"print('a', flush=True); print('b' * {size}); done = {size}", address=address
    )
    assert result.truncated and result.output.startswith("a\n") and len(result.output) <= 1000
    assert (await run_code("done", address=address)).values == [str(size)]


async def test_a_message_runs_its_blocks_in_order_until_one_fails(client):
    text = (
        "<plan>\n```py\nprint(1)\n```\n```json\n{}\n```\n```\nquoted\n```\n"
        "1. Then:\n   ```sh\n   echo 2\n   ```\n"
        "````Python\nraise KeyError('```')\n````\n```python\nprint(3)\n```"
    )
    result = await client.call("kernel/a", RunMessage(text))
    assert (result.output, result.blocks, result.error.type) == ("1\n2\n", 3, "KeyError")


async def test_no_kernel_starts_if_no_block_can_run(client, root_directory):
    workspaces_before = set(root_directory.iterdir())
    assert (await client.call("kernel/lazy", RunMessage("Just words."))).blocks == 0
    result = await client.call("kernel/lazy", RunBlocks([Block("1"), Block("1", "cobol")]))
    assert (
        result.error.type == "UnknownLanguage"
        and set(root_directory.iterdir()) == workspaces_before
    )


async def test_an_idempotency_key_runs_code_once(run_code):
    await run_code("n = 0")
    results = [await run_code("n += 1; n", idempotency_key="once") for _ in range(2)]
    assert [result.values for result in results] == [["1"], ["1"]]


@pytest.mark.parametrize("address", ["kernel/a", "by_message/a"])
async def test_the_time_limit_interrupts_and_keeps_the_variables(run_code, address):
    await run_code("import time; kept = 1", address=address)
    result = await run_code("time.sleep(100)", 0.5, address=address)
    assert (result.error.type, result.variables_lost) == ("TimeLimit", False)
    assert (await run_code("kept", address=address)).values == ["1"]


async def test_cancelling_a_call_interrupts_its_code(run_code, root_directory):
    call = asyncio.create_task(run_code("kept = 2; open('started', 'w').close()\nwhile True: pass"))
    await wait_until(lambda: any(root_directory.glob("*/started")))
    call.cancel()
    assert (await run_code("kept")).values == ["2"]


async def test_one_large_allocation_fails_and_the_kernel_keeps_running(run_code):
    result = await run_code("bytearray(500 * 2**20)")
    assert (result.error.type, result.variables_lost) == ("MemoryError", False)


ALLOCATE_MEMORY = "import time; b = b'x' * 220 * 2**20; time.sleep(100)"
ALLOCATE_IN_TWO_PROCESSES = f"""import subprocess, sys
command = [sys.executable, '-c', {ALLOCATE_MEMORY!r}]
[child.wait() for child in [subprocess.Popen(command) for _ in range(2)]]"""
IGNORE_INTERRUPTS = (
    "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(100)"
)


@pytest.mark.parametrize(
    ("code", "time_limit", "expected_error_type"),
    [
        (ALLOCATE_IN_TWO_PROCESSES, 60, "MemoryLimit"),
        (IGNORE_INTERRUPTS, 0.5, "TimeLimit"),
        ("import os; os._exit(3)", 60, "KernelDied"),
    ],
    ids=["memory", "time", "exit"],
)
async def test_a_kernel_exit_is_reported_once(run_code, code, time_limit, expected_error_type):
    await run_code("gone = 1")
    result = await run_code(code, time_limit)
    assert (result.error.type, result.variables_lost) == (expected_error_type, True)
    result = await run_code("gone")
    assert (result.error.type, result.variables_lost) == ("NameError", False)


FILL_WORKSPACE = """import pathlib, time
for number in range(600):
    pathlib.Path(f"{number}.part").write_bytes(bytes(2**20))
    time.sleep(0.02)"""


async def test_a_kernel_that_exceeds_disk_limit_is_killed_and_the_next_can_delete_files(run_code):
    result = await run_code(FILL_WORKSPACE, address="small_disk/a")
    assert (result.error.type, result.variables_lost) == ("DiskLimit", True)
    cleanup_code = (
        "import os, glob, time; time.sleep(1); len([*map(os.remove, glob.glob('*.part'))])"
    )
    result = await run_code(cleanup_code, address="small_disk/a")
    assert result.error is None
    assert 8 <= int(result.values[0]) < 600


async def test_exit_ends_the_kernel_within_its_own_call(run_code):
    result = await run_code("exit()")
    assert (result.error, result.variables_lost) == (None, True)


async def test_bash_keeps_variables_and_reports_failures(client, run_code):
    await run_code("name=farro", address="bash/a")
    text = "```python\n1\n```\n```sh\necho $name; false\n```"
    result = await client.call("bash/a", RunMessage(text))
    assert (result.output.strip(), result.error.text, result.blocks) == ("farro", "1", 1)
    assert (await run_code("sleep 100", 0.5, address="bash/a")).error.type == "TimeLimit"
    assert (await run_code("echo $name", address="bash/a")).output.strip() == "farro"


async def test_a_start_failure_includes_the_kernels_stderr(run_code):
    with pytest.raises(AgentError, match="No module named no_such_kernel"):
        await run_code("1", address="broken/a")


async def test_a_negative_time_limit_is_rejected(run_code):
    with pytest.raises(AgentError, match="above 0"):
        await run_code("1", -1)
