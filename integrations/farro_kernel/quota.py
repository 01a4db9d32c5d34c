"""Prevents a kernel from filling the disk, which the silo's store may share."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from farro.limits import MIB

_CLEANUP_MARGIN_BYTES = MIB
_MAX_EXCESS_BYTES = 4096 * MIB
"""Bounds repeated overruns: each new kernel can write to a full directory until its first check."""


def measure_unlinked_files(process_ids: Iterable[int]) -> int:
    """Returns the total size of the files that the processes hold open and that have no name."""
    sizes_by_file_id = {}
    for process_id in process_ids:
        with suppress(OSError):  # The process has just exited.
            for descriptor in Path(f"/proc/{process_id}/fd").iterdir():
                with suppress(OSError):  # The file has just been closed.
                    status = descriptor.stat()
                    if status.st_nlink == 0:
                        sizes_by_file_id[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return sum(sizes_by_file_id.values())


class DiskQuota:
    """Detects that `directory` has grown beyond `limit` bytes.

    The constructor scans the whole directory, and `is_exceeded` can, so run both on a thread.
    """

    def __init__(self, directory: Path, limit: int) -> None:
        self.limit = limit
        self._directory = directory
        self._free_bytes = self._used_bytes = 0
        # A directory that is already over the limit needs a running kernel to delete its files, so
        # it is allowed its current size, plus a margin.
        self._allowed_bytes = hard_limit = limit + _MAX_EXCESS_BYTES
        self._measure_usage()
        if self._used_bytes > hard_limit:
            raise RuntimeError(
                f"the kernel's directory has {self._used_bytes} bytes, which exceeds its "
                f"disk_limit of {limit} by more than {_MAX_EXCESS_BYTES}; send DeleteKernel"
            )

    def is_exceeded(self, unlinked_bytes: int = 0) -> bool:
        """`unlinked_bytes` is the size of the kernel's open files that are in no directory."""
        # A scan is slow, so it runs only if free space has fallen by enough to exceed the limit.
        free_bytes = self._get_free_bytes()
        self._free_bytes = max(self._free_bytes, free_bytes)
        if self._used_bytes + unlinked_bytes + self._free_bytes - free_bytes > self.limit:
            self._measure_usage()
        return self._used_bytes + unlinked_bytes > self._allowed_bytes

    def _get_free_bytes(self) -> int:
        with suppress(OSError):  # The directory has been deleted.
            return shutil.disk_usage(self._directory).free
        return 0

    def _measure_usage(self) -> None:
        self._free_bytes, sizes_by_inode = self._get_free_bytes(), {}
        for path in self._directory.rglob("*"):
            with suppress(OSError):  # The file has just been deleted.
                file_status = path.lstat()
                sizes_by_inode[file_status.st_ino] = 512 * file_status.st_blocks
        self._used_bytes = sum(sizes_by_inode.values())
        self._allowed_bytes = max(
            self.limit, min(self._allowed_bytes, self._used_bytes + _CLEANUP_MARGIN_BYTES)
        )
