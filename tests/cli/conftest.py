import asyncio
import json
import os
import shutil
import subprocess
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from farro_cli.processes import SiloProcess
from farro_client import Client
from farro_silo.testing import find_free_port


@dataclass
class CommandResult:
    """The exit code and output of one `farro` command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def text(self):
        assert (self.exit_code, self.stderr) == (0, "")
        return self.stdout

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error_line(self):
        assert self.exit_code != 0
        [line] = self.stderr.splitlines()
        assert line.startswith("farro: ")
        return line


@pytest.fixture
def work_directory(tmp_path):
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path)
    return tmp_path


@pytest.fixture
def farro(work_directory):
    """Runs the installed command in `work_directory`, on ports other than the default."""
    program = shutil.which("farro")

    async def run_command(*arguments, stdin=b"", **variables):
        isolated_addresses = {
            "FARRO_LISTEN": "127.0.0.1:0",
            "FARRO_SILO": f"127.0.0.1:{find_free_port()}",
        }
        environment = {**os.environ, **isolated_addresses, **variables}
        process = await asyncio.to_thread(
            subprocess.run,
            [program, *arguments],
            cwd=work_directory,
            env={name: value for name, value in environment.items() if value is not None},
            input=stdin,
            capture_output=True,
            timeout=100,
        )
        return CommandResult(process.returncode, process.stdout.decode(), process.stderr.decode())

    return run_command


@pytest.fixture
async def start_silo(work_directory):
    async with AsyncExitStack() as stack:

        async def start(*flags, app="shop:app", **options):
            silo = await SiloProcess.start(app, *flags, cwd=work_directory, **options)
            return await stack.enter_async_context(silo)

        yield start


@pytest.fixture
def cluster_flags(etcd):
    """The flags that make a silo join this test's own cluster."""
    return "--etcd", etcd, "--cluster", uuid.uuid4().hex


@pytest.fixture
async def silo(start_silo):
    return await start_silo("--attempts", "1")


@pytest.fixture
async def client(silo):
    async with Client(silo.address) as client:
        yield client


@pytest.fixture
def command(farro, silo):
    """Like `farro`, but connects to `silo`."""
    return partial(farro, FARRO_SILO=silo.address)
