"""Short runs of the checker. They spend most of their time waiting, so they run concurrently."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from checker import invariants, run_invariants
from checker.history import Attempt
from checker.run_invariants import RunObservation, StepStart, StoredEvent
from harness import network

pytestmark = pytest.mark.timeout(300)

ARGUMENTS_BY_RUN = {
    "sqlite": "--store sqlite --faults 4 --rate 60 "
    "--only kill pause join_during_handoff fill_disk partition_from_peers",
    "postgres": "--store postgres --faults 4 --rate 60 "
    "--only kill_all restart_store rebuild_etcd disconnect_host",
    "fence": "--store sqlite --faults 8 --slow 0.03 --without fence "
    "--only partition_from_etcd_and_peers",
    "results": "--store sqlite --faults 20 --without results --only kill",
    "step-log": "--store sqlite --faults 20 --without step-log --only kill",
}


def run_checker(arguments):
    process = subprocess.run(
        [sys.executable, "-m", "checker", *arguments.split()],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
        timeout=280,
    )
    return process.returncode, process.stdout, process.stderr


@pytest.fixture(scope="module")
def get_report(etcd_program, postgres_program):
    with ThreadPoolExecutor(2) as pool:
        runs = {
            name: pool.submit(run_checker, arguments)
            for name, arguments in ARGUMENTS_BY_RUN.items()
        }

        def get_report(name):
            exit_code, stdout, stderr = runs[name].result()
            assert stdout, stderr
            report = json.loads(stdout)
            assert exit_code == bool(report["violations"])
            return report

        yield get_report


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_no_guarantee_is_violated_under_faults(get_report, store):
    report = get_report(store)
    assert report["first violations"] == []
    assert report["values"]["acknowledged"] > 100
    assert report["no-op calls"] > 0
    assert report["dead letters replayed"] > 0
    assert report["runs"]["completed"] > 0
    assert report["runs"]["cancelled"] > 0
    assert report["runs"]["rejected answers"] > 0


def test_rebuilding_etcd_restarts_no_turn(get_report):
    report = get_report("postgres")
    assert report["turns observed for restarts"] > 0
    assert report["needless restarts"] == 0


def test_checker_finds_violations_without_the_fence(get_report):
    if not network.can_isolate():
        pytest.skip("partitioning a silo requires network namespaces")
    assert get_report("fence")["invariant violations"] > 0


@pytest.mark.parametrize("safeguard", ["results", "step-log"])
def test_checker_finds_duplicate_values_without_a_safeguard(get_report, safeguard):
    assert any(" 2 times" in violation for violation in get_report(safeguard)["first violations"])


@pytest.mark.parametrize(
    ("outcomes", "ledger", "expected_text"),
    [
        (["acknowledged", "acknowledged"], ["0"], "lost"),
        (["acknowledged", "acknowledged"], ["1", "0"], "out of order"),
        (["acknowledged", "unknown"], ["0", "1", "1"], "2 times"),
        (["acknowledged", "rejected"], ["0", "1"], "rejected"),
    ],
)
def test_invariants_describe_each_kind_of_violation(outcomes, ledger, expected_text):
    attempts = [
        Attempt(str(index), 0, "k", "tell", outcome) for index, outcome in enumerate(outcomes)
    ]
    ledgers = {
        (ledger_type, "k"): ledger if ledger_type == "ledger" else []
        for ledger_type in invariants.LEDGER_TYPES
    }
    [violation] = invariants.find_violations(attempts, ledgers)
    assert expected_text in violation


RUN_EVENTS = [
    StoredEvent(number, *fields)
    for number, fields in enumerate(
        [
            ("event", "started"),
            ("first", "a"),
            ("question", "a"),
            ("answer", "yes"),
            ("event", "got yes"),
            ("right", "c"),
            ("left", "b"),
            ("end", "completed"),
        ],
        1,
    )
]
STEP_STARTS = [StepStart(name, f"{name} key", 1.0) for name in ("first", "first", "left", "right")]
COMPLETED_RUN = RunObservation(
    "k",
    id="run",
    state="completed",
    result="a yes b c",
    followed_events=RUN_EVENTS,
    stored_events=RUN_EVENTS,
    event_times={"first": 2.0},
    accepted_answers=["yes"],
    step_starts=STEP_STARTS,
    values={"run_ledger": ["a"], "workflow": ["a yes b c"], "run_mirror": ["a yes b c"]},
)
CANCELLED_EVENTS = [*RUN_EVENTS[:4], StoredEvent(5, "end", "cancelled")]
CANCELLED_RUN = replace(
    COMPLETED_RUN,
    state="cancelled",
    result=None,
    followed_events=CANCELLED_EVENTS,
    stored_events=CANCELLED_EVENTS,
    cancelled_at=3.0,
    values={"run_ledger": ["a"]},
)


@pytest.mark.parametrize(
    ("run", "changes", "expected_text"),
    [
        (COMPLETED_RUN, {"error": "TimeoutError()"}, "did not finish"),
        (COMPLETED_RUN, {"followed_events": RUN_EVENTS[1:]}, "its reader got"),
        (COMPLETED_RUN, {"accepted_answers": ["yes", "no"]}, "accepted answers"),
        (COMPLETED_RUN, {"result": "a no b c"}, "its result is"),
        (COMPLETED_RUN, {"cancelled_at": 3.0}, "expected cancelled"),
        (COMPLETED_RUN, {"values": {"run_ledger": ["a", "a"]}}, "run_ledger has"),
        (COMPLETED_RUN, {"step_starts": [StepStart("first", "", 2.5)]}, "after its result"),
        (COMPLETED_RUN, {"step_starts": [*STEP_STARTS, StepStart("left", "", 1)]}, "keys"),
        (COMPLETED_RUN, {"stored_events": [*RUN_EVENTS[:2], *RUN_EVENTS[1:]]}, "wrong events"),
        (CANCELLED_RUN, {"step_starts": [StepStart("left", "", 3.5)]}, "after cancel() returned"),
        (CANCELLED_RUN, {"values": COMPLETED_RUN.values}, "workflow has"),
    ],
)
def test_run_invariants_describe_each_kind_of_violation(run, changes, expected_text):
    assert list(run_invariants.find_violations(run)) == []
    assert expected_text in " ".join(run_invariants.find_violations(replace(run, **changes)))
