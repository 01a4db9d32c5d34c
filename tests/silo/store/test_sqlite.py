import asyncio
import gc
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from farro.errors import ConfigurationError
from farro_silo import Silo
from farro_silo.store import Conflict, open_store
from farro_silo.store.sqlite_write_lock import WriteLock
from farro_silo.store.statements import CREATE_STATES
from farro_silo.testing import LocalCluster
from harness.ledgers import Append, Read, create_ledger_app
from harness.polling import wait_until


async def test_relative_path_still_opens_after_working_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Silo(create_ledger_app(), listen="127.0.0.1:0", store="sqlite:///state.db") as silo:
        (other_directory := tmp_path / "other").mkdir()
        monkeypatch.chdir(other_directory)
        incarnation = silo._incarnation
        await silo._get_services().store.database.execute("UPDATE fences SET fenced = 1")
        await wait_until(incarnation.terminated.done)
        assert await silo.client.call("ledger/a", Append(0), timeout=8) == 1
        assert not list(other_directory.iterdir())


async def test_commit_waits_for_write_lock_without_blocking_event_loop(tmp_path):
    async with LocalCluster(
        create_ledger_app(), 1, store=f"sqlite:///{tmp_path}/state.db"
    ) as cluster:
        call = cluster.client.call
        await call("ledger/a", Append(1))
        with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            blocked_call = asyncio.create_task(call("ledger/a", Append(2)))
            for _ in range(20):
                assert await call("ledger/a", Read()) == [1]
            assert not blocked_call.done()
        assert await blocked_call == 2


async def test_directory_and_files_are_accessible_only_to_their_owner(tmp_path):
    directory, umask = tmp_path / "data", os.umask(0)
    try:
        async with LocalCluster(create_ledger_app(), 1, store=f"sqlite:///{directory}/state.db"):
            modes = {path.name: path.stat().st_mode for path in (directory, *directory.rglob("*"))}
    finally:
        os.umask(umask)
    assert {"state.db", "state.db-wal", "state.db.locks"} < modes.keys()
    assert [name for name, mode in modes.items() if mode & 0o077] == []


async def read_ledger(path):
    async with LocalCluster(create_ledger_app(), 1, store=f"sqlite:///{path}") as cluster:
        return await cluster.client.call("ledger/a", Read())


async def test_copy_of_a_file_in_use_has_the_data_or_is_refused(tmp_path):
    source = tmp_path / "state.db"

    def copy_file(suffix, target_name):
        # In this process, closing the file would drop SQLite's locks on it.
        subprocess.run(["cp", f"{source}{suffix}", tmp_path / target_name], check=True)

    async with LocalCluster(create_ledger_app(), 2, store=f"sqlite:///{source}") as cluster:
        await cluster.stop_silo(cluster.silos[0])
        await cluster.client.call("ledger/a", Append(1))
        copy_file("", "partial.db")
        copy_file("", "whole.db")
        copy_file("-wal", "whole.db-wal")
        with closing(sqlite3.connect(source)) as connection:
            connection.execute("VACUUM INTO ?", [str(tmp_path / "vacuumed.db")])
            with closing(sqlite3.connect(tmp_path / "backup.db")) as target:
                connection.backup(target)
    copy_file("", "stopped.db")
    for _ in range(2):
        with pytest.raises(ConfigurationError, match=r"without partial\.db-wal"):
            await read_ledger(tmp_path / "partial.db")
    for name in ("whole", "vacuumed", "backup", "stopped"):
        assert await read_ledger(tmp_path / f"{name}.db") == [1]


async def test_file_opens_after_a_crash_and_a_checkpoint_by_another_program(tmp_path):
    path = tmp_path / "state.db"
    script = """if True:
        import asyncio, os, sys
        from farro_silo.store import open_store
        async def crash():
            store = await open_store(sys.argv[1])
            await store.fence.acquire_liveness_lock("crashed")
            os._exit(0)
        asyncio.run(crash())"""
    subprocess.run([sys.executable, "-c", script, f"sqlite:///{path}"], check=True)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() != (0,)
    assert not (tmp_path / "state.db-wal").exists()
    assert await read_ledger(path) == []


@pytest.mark.parametrize("method", ["execute", "transact"])
async def test_write_lock_is_held_until_commit_returns(tmp_path, method):
    """COMMIT runs SQLite's checkpoint, which must not overlap another process's write."""
    store = await open_store(f"sqlite:///{tmp_path}/state.db")
    other_lock, acquired_during_commit = WriteLock(tmp_path / "state.db.locks"), []

    def trace_statement(sql):
        if sql == "COMMIT":
            acquired_during_commit.append(other_lock.try_acquire())

    store.database._writer.set_trace_callback(trace_statement)
    if method == "execute":
        await store.increment_epoch()
    else:
        await store.database.transact([(CREATE_STATES, [(b"count/a", b"1", None)])])
    assert acquired_during_commit == [False]
    assert other_lock.try_acquire()
    other_lock.close()
    await store.close()


async def test_job_that_fails_after_its_caller_is_cancelled_logs_nothing(tmp_path, caplog):
    store = await open_store(f"sqlite:///{tmp_path}/state.db")
    is_cancelled = threading.Event()

    def fail_after_cancellation(connection):
        is_cancelled.wait(20)
        raise Conflict

    store.database._submit_write(fail_after_cancellation).cancel()
    is_cancelled.set()
    await store.close()
    gc.collect()
    assert not caplog.records
