"""Derives the default memory limit of activations from that of the process's control group."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from farro.limits import MIB

MAX_DEFAULT_ACTIVATION_BYTES = 1024 * MIB
# The rest is for the interpreter, for requests and commits, and for the error of the estimate.
_CONTAINER_LIMIT_DIVISOR = 3


def compute_default_activation_bytes(process_count: int = 1, root: Path = Path("/")) -> int:
    """Returns the default `max_activation_bytes` of each of a container's `process_count` silos."""
    limit = MAX_DEFAULT_ACTIVATION_BYTES
    for path in _iterate_limit_files(root):
        with suppress(OSError, ValueError):  # a group with no limit has no file, or has "max"
            limit = min(limit, int(path.read_text()) // _CONTAINER_LIMIT_DIVISOR // process_count)
    return limit


def _iterate_limit_files(root: Path) -> Iterator[Path]:
    """Yields the limit file of the process's cgroup (version 1 or 2), and of each ancestor."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group_name = line.split(":", 2)
        if not controllers:
            mount, file_name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(group_name.lstrip("/"))
        for directory in (group, *group.parents):
            yield mount / directory / file_name
