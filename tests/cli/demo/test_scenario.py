import re

import pytest


@pytest.mark.parametrize("with_etcd", [False, True])
async def test_demo_counts_down_and_survives_a_restart(
    farro, work_directory, etcd_program, with_etcd
):
    (temp_directory := work_directory / "scratch").mkdir()
    path = {} if with_etcd else {"PATH": str(temp_directory)}
    user_variables = {"FARRO_STORE": "sqlite:///real.db", "FARRO_TLS_CA": "real.pem"}
    output = (await farro("demo", TMPDIR=str(temp_directory), **path, **user_variables)).text

    assert re.findall(r"makes it (\d+)", output) == list("987654321")
    assert "remembers 10 9 8 7 6 5 4 3 2 1" in output
    assert 'received "sent before the restart"' in output
    owner_names = set(re.findall(r"/demo on (silo-\d)", output))
    assert len(owner_names) > 1 if with_etcd else not owner_names
    assert {path.name for path in work_directory.rglob("*")} == {"shop.py", "scratch"}
