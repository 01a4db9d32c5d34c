"""The bubblewrap command that confines a kernel.

The sandbox's file system starts empty, and only programs and libraries are mounted in it. A private
directory that is inside one of those mounts is masked by an empty tmpfs.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from farro import ConfigurationError
from farro_kernel.settings import KernelSettings

WORKSPACE = "/workspace"

_ISOLATION_ARGUMENTS = (
    "--unshare-all",
    "--unshare-user",
    "--disable-userns",
    "--cap-drop",
    "ALL",
    "--die-with-parent",
    "--new-session",
    "--hostname",
    "kernel",
)
_ROOT_DIRECTORIES = ("bin", "sbin", "lib", "lib32", "lib64")
_PREFIX_ENTRIES = (*_ROOT_DIRECTORIES, "libexec", "include", "pyvenv.cfg")
# The rest of /etc has keys and passwords, which a silo that runs as root could read.
_ETC_ENTRIES = (
    "ld.so.cache",
    "alternatives",
    "localtime",
    "fonts",
    "mime.types",
    "matplotlibrc",
    "R",
)
_OPT_OUT_HINT = (
    "or pass unsafe_no_sandbox=True to add_kernel, to run code with the silo's own access"
)


class Sandbox:
    """The bubblewrap arguments that all the kernels of one type share."""

    def __init__(self, settings: KernelSettings, program: Path, resource_directory: Path) -> None:
        """Raises `ConfigurationError` unless a trial sandbox starts on this machine."""
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise ConfigurationError(
                f"{settings.name} runs code in a sandbox, and bwrap isn't on PATH; "
                f"install bubblewrap, {_OPT_OUT_HINT}"
            )
        private_directories = [Path.cwd(), Path.home(), Path(".farro"), settings.root_directory]
        private_directories = [path.resolve() for path in private_directories]
        readable_paths = [
            *_list_software_paths(program, private_directories),
            resource_directory,
            *settings.readable,
        ]
        tmpfs_size = str(settings.memory_limit // 4)
        self._leading_arguments = [bwrap, *_ISOLATION_ARGUMENTS, "--proc", "/proc", "--dev", "/dev"]
        for scratch_directory in ("/tmp", "/dev/shm"):
            self._leading_arguments += ["--size", tmpfs_size, "--tmpfs", scratch_directory]
        mount_arguments, masks = _build_mounts(readable_paths, private_directories)
        self._leading_arguments += mount_arguments
        self._trailing_arguments = [
            argument for path in (*masks, "/dev", "/") for argument in ("--remount-ro", path)
        ]
        trial = subprocess.run(
            [*self._leading_arguments, *self._trailing_arguments, "/bin/sh", "-c", ":"],
            capture_output=True,
            env={},
        )
        if trial.returncode:
            raise ConfigurationError(
                f"{settings.name} can't create a sandbox ({trial.stderr.decode().strip()}); "
                f"provide bubblewrap 0.8 or newer and user namespaces, {_OPT_OUT_HINT}"
            )

    def build_command_prefix(self, workspace: Path, socket_directory: Path) -> list[str]:
        """Returns the arguments that precede the kernel's command, with two writable mounts."""
        writable_mounts = [
            "--bind",
            str(workspace),
            WORKSPACE,
            "--bind",
            str(socket_directory),
            str(socket_directory),
        ]
        return [
            *self._leading_arguments,
            *writable_mounts,
            *self._trailing_arguments,
            "--chdir",
            WORKSPACE,
            "--",
        ]


def _list_software_paths(program: Path, private_directories: list[Path]) -> Iterator[Path]:
    yield from (Path("/", name) for name in _ROOT_DIRECTORIES)
    yield from (Path("/etc", name) for name in _ETC_ENTRIES)
    prefixes = {Path("/usr"), Path("/usr/local")}
    if program == Path(sys.executable):
        prefixes |= {Path(sys.prefix), Path(sys.base_prefix)}
    for path in _follow_symlinks(program):
        yield path
        if _is_python_prefix(path.parent.parent):
            prefixes.add(path.parent.parent)
    for prefix in prefixes:
        # A whole prefix is never mounted: after `python -m venv .`, the working directory is one.
        yield from (prefix / name for name in _PREFIX_ENTRIES)
        if prefix.resolve() not in (*private_directories, Path.home().resolve() / ".local"):
            yield prefix / "share"


def _follow_symlinks(program: Path) -> Iterator[Path]:
    yield program
    while program.is_symlink():
        target = program.parent / program.readlink()
        program = target.parent.resolve() / target.name if ".." in target.parts else target
        yield program


def _is_python_prefix(prefix: Path) -> bool:
    return any(
        any(prefix.glob(pattern)) for pattern in ("pyvenv.cfg", "conda-meta", "lib/python*/os.py")
    )


def _build_mounts(
    readable_paths: Iterable[Path], private_directories: list[Path]
) -> tuple[list[str], list[str]]:
    """Returns bubblewrap's mount arguments, and the mount points of the masks among them."""
    # The source path of each mount point, or None for a mask.
    sources: dict[Path, Path | None] = {}
    for path in filter(Path.exists, readable_paths):
        sources[path] = sources[path.resolve()] = path.resolve()
    for mount_point, source in list(sources.items()):
        for directory in private_directories:
            if (
                source
                and source in directory.parents
                and directory.exists()
                and not _is_root_symlink(mount_point)
            ):
                sources.setdefault(mount_point / directory.relative_to(source), None)
    arguments: list[str] = []
    masks: list[str] = []
    # Parents sort first, so an environment inside a masked directory is still visible.
    for mount_point, source in sorted(sources.items()):
        parent_source = next(
            (sources[parent] for parent in mount_point.parents if parent in sources), None
        )
        if source is None:
            arguments += ["--tmpfs", str(mount_point)]
            masks.append(str(mount_point))
        elif _is_root_symlink(mount_point):
            arguments += ["--symlink", str(source), str(mount_point)]
        elif parent_source is None:
            arguments += ["--ro-bind", str(source), str(mount_point)]
    return arguments, masks


def _is_root_symlink(mount_point: Path) -> bool:
    return (
        mount_point.parent == Path("/")
        and mount_point.name in _ROOT_DIRECTORIES
        and mount_point.is_symlink()
    )
