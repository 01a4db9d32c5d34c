"""Detects a database file that was copied without its write-ahead log while a silo was using it.

While any silo runs, ``PRAGMA user_version`` holds a marker: some bits of the file's inode number,
and of ``PRAGMA schema_version``. A file copy has another inode and the same schema version.
SQLite's own backups, which are complete, get another schema version.
"""

import sqlite3
from pathlib import Path

from farro.errors import ConfigurationError

_SCHEMA_VERSION_MODULUS = 2**10
_INODE_MODULUS = 2**21 - 1


def compute_marker(connection: sqlite3.Connection, path: Path) -> int:
    """Returns the nonzero `user_version` that marks the file at `path` as in use."""
    schema_version: int = connection.execute("PRAGMA schema_version").fetchone()[0]
    inode_bits = path.stat().st_ino % _INODE_MODULUS + 1
    return inode_bits * _SCHEMA_VERSION_MODULUS + schema_version % _SCHEMA_VERSION_MODULUS


def check_not_partial_copy(connection: sqlite3.Connection, path: Path) -> None:
    """Raises `ConfigurationError` if `path` has another file's marker, and no write-ahead log."""
    marker = connection.execute("PRAGMA user_version").fetchone()[0]
    difference = marker - compute_marker(connection, path)
    is_copy = marker >= _SCHEMA_VERSION_MODULUS and difference % _SCHEMA_VERSION_MODULUS == 0
    log_path = path.with_name(f"{path.name}-wal")
    if is_copy and difference and not (log_path.exists() and log_path.stat().st_size):
        raise ConfigurationError(
            f"the store {path} was copied from a running or crashed silo without {log_path.name}, "
            "which holds the latest commits; copy it with `sqlite3 SOURCE '.backup TARGET'`, or "
            f"accept the loss with `sqlite3 {path} 'PRAGMA user_version=0'`"
        )
