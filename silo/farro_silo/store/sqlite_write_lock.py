"""A lock that keeps a write and a checkpoint of one SQLite file from running concurrently.

SQLite runs a checkpoint inside COMMIT, after it has released its own write lock. Before 3.51.3, a
concurrent write can then corrupt the file (the WAL-reset bug). This lock is held until COMMIT
returns. Every version takes it, because the processes that share a file may have different ones.
"""

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class WriteLock:
    """An exclusive lock on a directory. It excludes other instances in this process too.

    The descriptor stays open, because `filelock` would open and close a file for each commit.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._descriptor: int | None = None
        self._is_held = False

    def try_acquire(self) -> bool:
        if self._descriptor is None:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            if sys.platform == "win32":
                self._descriptor = os.open(f"{self._directory}.write", os.O_RDWR | os.O_CREAT)
            else:
                self._descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            if sys.platform == "win32":
                msvcrt.locking(self._descriptor, msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            return False
        self._is_held = True
        return True

    def release(self) -> None:
        """Does nothing if the lock is not held."""
        if self._is_held and self._descriptor is not None:
            self._is_held = False
            if sys.platform == "win32":
                msvcrt.locking(self._descriptor, msvcrt.LK_UNLCK, 1)
            else:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
