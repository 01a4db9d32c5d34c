import sqlite3
from contextlib import closing

from farro_cli.bench.workloads import WORKLOADS

SHORT_BENCH_ARGUMENTS = ("bench", "--json", "--seconds", "0.01")


def assert_report_is_complete(report):
    assert report["silos"] == 1
    assert list(report["results"]) == [workload.name for workload in WORKLOADS]
    for measurement in report["results"].values():
        assert measurement["count"] > 0
        assert (measurement["p50_us"] or measurement["per_second"]) > 0


async def test_bench_measures_a_temporary_cluster_and_removes_it(farro, work_directory):
    (temp_directory := work_directory / "scratch").mkdir()
    assert_report_is_complete(
        (await farro(*SHORT_BENCH_ARGUMENTS, TMPDIR=str(temp_directory))).json
    )
    assert list(temp_directory.iterdir()) == []
    assert not (work_directory / ".farro").exists()


async def test_bench_leaves_no_state_in_a_live_cluster(farro, start_silo, work_directory):
    silo = await start_silo()
    assert_report_is_complete((await farro(*SHORT_BENCH_ARGUMENTS, "--silo", silo.address)).json)
    with closing(sqlite3.connect(work_directory / ".farro/state.db")) as store:
        for table in ("states", "messages", "dead_letters"):
            assert store.execute(f"SELECT count(*) FROM {table}").fetchall() == [(0,)]
