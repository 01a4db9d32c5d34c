"""Starts kernel processes from a kernelspec."""

import asyncio
import os
import shutil
import sys
from pathlib import Path
from string import Template

from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

from farro import ConfigurationError
from farro_kernel.process import KernelProcess
from farro_kernel.quota import DiskQuota
from farro_kernel.sandbox import WORKSPACE, Sandbox
from farro_kernel.settings import KernelSettings

# As in Jupyter, these names in a kernelspec mean the running interpreter.
_CURRENT_PYTHON_NAMES = ("python", "python3", f"python3.{sys.version_info.minor}")


class KernelLauncher:
    """Starts the processes of one kernel type, with their limits and their sandbox.

    The constructor blocks, and raises `ConfigurationError` if this machine can't run the kernels.
    """

    def __init__(self, settings: KernelSettings) -> None:
        self.settings = settings
        spec_manager = KernelSpecManager()
        try:
            self.spec = spec_manager.get_kernel_spec(settings.kernelspec)
        except NoSuchKernel:
            raise ConfigurationError(
                f"{settings.name} needs the kernelspec {settings.kernelspec!r}; "
                f"this machine has: {', '.join(sorted(spec_manager.find_kernel_specs())) or 'none'}"
            ) from None
        program_name = self._expand_placeholders(self.spec.argv[0])
        program = (
            sys.executable if program_name in _CURRENT_PYTHON_NAMES else shutil.which(program_name)
        )
        if program is None:
            raise ConfigurationError(
                f"{settings.name} uses the kernelspec {settings.kernelspec!r}, "
                f"whose program {program_name} was not found"
            )
        if missing_paths := [str(path) for path in settings.readable if not path.exists()]:
            raise ConfigurationError(
                f"readable= of {settings.name} has paths that don't exist: "
                f"{', '.join(missing_paths)}"
            )
        self._program = Path(program).absolute()
        # The sandbox can mask only a directory that exists.
        settings.root_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        resource_directory = Path(self.spec.resource_dir).absolute()
        self._sandbox = (
            Sandbox(settings, self._program, resource_directory) if settings.is_sandboxed else None
        )

    async def launch_process(self, key: str, connection_file: Path) -> KernelProcess:
        workspace = self.settings.get_workspace_directory(key)
        workspace.mkdir(parents=True, exist_ok=True)
        memory_limit = self.settings.memory_limit
        command = []
        if self._sandbox:
            command += self._sandbox.build_command_prefix(workspace, connection_file.parent)
        set_limits_and_exec = f'ulimit -c 0; ulimit -d {memory_limit // 1024}; exec "$@"'
        command += ["/bin/sh", "-c", set_limits_and_exec, "kernel", str(self._program)]
        for argument in self.spec.argv[1:]:
            command.append(self._expand_placeholders(argument, str(connection_file)))
        quota = await asyncio.to_thread(DiskQuota, workspace, self.settings.disk_limit)
        process = KernelProcess(
            memory_limit,
            self.settings.process_limit,
            quota,
            wrapper_depth=2 if self._sandbox else 0,
        )
        await process.start(command, workspace, self._build_environment(workspace))
        return process

    def _expand_placeholders(self, argument: str, connection_file: str = "") -> str:
        argument = argument.replace("{connection_file}", connection_file).replace(
            "{prefix}", sys.prefix
        )
        return argument.replace("{resource_dir}", self.spec.resource_dir)

    def _build_environment(self, workspace: Path) -> dict[str, str]:
        base_variables = {
            "PATH": f"{self._program.parent}:/usr/local/bin:/usr/bin:/bin",
            "HOME": WORKSPACE if self._sandbox else str(workspace),
            "LANG": "C.UTF-8",
        }
        if self._sandbox is None:
            # Without bubblewrap's --die-with-parent, the kernel must detect the silo's exit itself.
            base_variables["JPY_PARENT_PID"] = str(os.getpid())
        # A kernelspec's ${NAME} is not expanded from the silo's environment, which has secrets.
        spec_variables = {
            name: Template(text).safe_substitute(base_variables)
            for name, text in self.spec.env.items()
        }
        return {**base_variables, **spec_variables, **self.settings.environment}
