import socket
import subprocess
import sys
from pathlib import Path

import pytest

from farro import AgentId, App, ConfigurationError, DefinitionError
from farro_kernel import RunCode, add_kernel
from farro_silo.testing import LocalCluster

PRELUDE = """
import os, socket
def is_permitted(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
"""


async def test_code_can_access_only_its_workspace_and_the_readable_paths(tmp_path, monkeypatch):
    # The hardest layout: every private directory is inside a readable one, and vice versa.
    working_directory, home = tmp_path / "work", tmp_path / "home"
    private_files = [
        working_directory / ".env",
        working_directory / ".farro" / "state.db",
        home / ".netrc",
    ]
    readable_files = [tmp_path / "public.csv", working_directory / "data" / "sales.csv"]
    for path in private_files + readable_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MODEL_KEY", "made-up-secret")
    app = App()
    add_kernel(app, readable=[tmp_path, "data"], environment={"CONFIGURED": "yes"})
    async with LocalCluster(app, silos=1) as cluster:

        async def evaluate_code(code, key="../é\n" + "k" * 1018):
            result = await cluster.client.call(AgentId("kernel", key), RunCode(PRELUDE + code))
            assert result.error is None
            return result.values[0]

        assert await evaluate_code("is_permitted(open, 'other_key_file', 'w')", key="..") == "True"
        [other_key_file] = working_directory.glob(".farro/kernels/*/other_key_file")
        # This file is in the checkout, which also holds the kernel's virtual environment.
        for path in [*private_files, other_key_file, "other_key_file", __file__]:
            assert await evaluate_code(f"is_permitted(open, {str(path)!r})") == "False", path
        for path in readable_files:
            assert await evaluate_code(f"is_permitted(open, {str(path)!r})") == "True", path
        for directory in ["/", "/dev", f"{sys.prefix}/lib", tmp_path, working_directory, home]:
            assert await evaluate_code(f"os.access({str(directory)!r}, os.W_OK)") == "False", (
                directory
            )
        # Under /tmp, this is a mount point in the kernel's own scratch space.
        await evaluate_code(f"is_permitted(open, '{sys.prefix}/planted', 'w')")
        assert not Path(sys.prefix, "planted").exists()
        environment = await evaluate_code("str(dict(os.environ))")
        assert "made-up-secret" not in environment and "CONFIGURED" in environment
        with socket.create_server(("127.0.0.1", 0)) as server:
            assert (
                await evaluate_code(
                    f"is_permitted(socket.create_connection, {server.getsockname()})"
                )
                == "False"
            )


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho no namespaces >&2; exit 1"])
async def test_with_no_working_sandbox_the_silo_refuses_to_start(tmp_path, monkeypatch, bwrap):
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    add_kernel(app := App(), folder=tmp_path)
    with pytest.raises(ConfigurationError, match="unsafe_no_sandbox=True"):
        async with LocalCluster(app, silos=1):
            pass


async def test_an_app_can_opt_out_of_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    add_kernel(app := App(), folder=tmp_path, unsafe_no_sandbox=True)
    async with LocalCluster(app, silos=1) as cluster:
        result = await cluster.client.call("kernel/a", RunCode("import os; print(os.getcwd())"))
    assert Path(result.output.strip()).parent == tmp_path


async def test_the_error_for_a_missing_kernelspec_lists_the_installed_ones(tmp_path):
    add_kernel(app := App(), kernelspec="cobol", folder=tmp_path)
    with pytest.raises(ConfigurationError, match=r"'cobol'.*bash.*python3"):
        async with LocalCluster(app, silos=1):
            pass


@pytest.mark.parametrize(
    "option",
    [{"time_limit": 0}, {"output_limit": 2**30}, {"readable": "/"}, {"unsafe_no_sandbox": "false"}],
)
def test_an_invalid_option_is_rejected(option):
    with pytest.raises(DefinitionError, match=next(iter(option))):
        add_kernel(App(), **option)


def test_importing_the_package_does_not_import_jupyter():
    code = "import sys, farro_kernel; assert 'jupyter_client' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
