import pytest

from farro.limits import MIB
from farro_kernel import quota
from farro_kernel.quota import DiskQuota


def write_file(path, mebibytes):
    path.write_bytes(b"x" * mebibytes * MIB)
    return path


def test_a_directory_over_its_limit_may_shrink_but_not_grow_again(tmp_path):
    first, _ = write_file(tmp_path / "first", 4), write_file(tmp_path / "second", 4)
    disk_quota = DiskQuota(tmp_path, MIB)
    assert not disk_quota.is_exceeded()
    first.unlink()
    assert not disk_quota.is_exceeded()
    write_file(first, 2)
    assert disk_quota.is_exceeded()


def test_symlinks_and_hard_links_add_no_usage(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "_MAX_EXCESS_BYTES", 0)
    (directory := tmp_path / "workspace").mkdir()
    write_file(tmp_path / "outside", 4)
    (directory / "soft").symlink_to(tmp_path)
    (directory / "hard").hardlink_to(write_file(directory / "file", 2))
    assert not DiskQuota(directory, 3 * MIB).is_exceeded()


def test_a_directory_over_the_hard_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "_MAX_EXCESS_BYTES", MIB)
    write_file(tmp_path / "file", 3)
    with pytest.raises(RuntimeError, match="DeleteKernel"):
        DiskQuota(tmp_path, MIB)
