import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def bubblewrap(pytestconfig):
    subprocess.run([pytestconfig.rootpath / "scripts" / "get-server", "bubblewrap"], check=True)


@pytest.fixture(scope="module", autouse=True)
def kernelspecs(tmp_path_factory):
    """Installs additional kernelspecs in a temporary JUPYTER_PATH."""
    from bash_kernel.install import kernel_json

    python_argv = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    specs = {
        "bash": {name: kernel_json[name] for name in ("argv", "language", "env")},
        "by_message": {"argv": python_argv, "language": "python", "interrupt_mode": "message"},
        "broken": {"argv": [sys.executable, "-m", "no_such_kernel"], "language": "python"},
    }
    root = tmp_path_factory.mktemp("jupyter")
    for name, spec in specs.items():
        (root / "kernels" / name).mkdir(parents=True)
        (root / "kernels" / name / "kernel.json").write_text(json.dumps(spec))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("JUPYTER_PATH", str(root))
        yield


@pytest.fixture
def list_active_workspaces():
    """Returns a function that lists the workspaces that are a child process's working directory."""

    def get_file_id(path: Path):
        file_status = path.stat()
        return file_status.st_dev, file_status.st_ino

    def list_active_workspaces(root_directory: Path):
        working_directory_ids = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                working_directory_ids.add(get_file_id(Path(f"/proc/{process.pid}/cwd")))
        return [
            path for path in root_directory.iterdir() if get_file_id(path) in working_directory_ids
        ]

    return list_active_workspaces


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")
