"""Runs each workload on each system that supports it.

The times that pytest-benchmark reports are per operation: the median latency, or the inverse of
the rate.
"""

from dataclasses import asdict

import pytest

from farro_cli.bench.workloads import WORKLOADS
from systems import SYSTEMS

CASES = [
    pytest.param(system, workload, id=f"{system.name}-{workload.name}")
    for group in dict.fromkeys(system.group for system in SYSTEMS)
    for workload in WORKLOADS
    for system in SYSTEMS
    if system.group == group and workload.required_method in system.operations
]

_elapsed_seconds = 0.0


def read_simulated_clock():
    """A timer for pytest-benchmark that advances by the times that were already measured."""
    return _elapsed_seconds


@pytest.mark.benchmark(timer=read_simulated_clock)
@pytest.mark.parametrize(("system", "workload"), CASES)
def test_workload(benchmark, workload_runner, system, workload):
    measurements = workload_runner.get_measurements(system, workload)
    assert all(measurement.count for measurement in measurements)
    seconds_per_operation = (
        measurement.p50_us / 1e6 if measurement.p50_us else 1 / measurement.per_second
        for measurement in measurements
    )

    def advance_clock():
        global _elapsed_seconds
        _elapsed_seconds += next(seconds_per_operation)

    benchmark.group = workload.name
    benchmark.pedantic(advance_clock, rounds=len(measurements))
    benchmark.extra_info["rounds"] = [asdict(measurement) for measurement in measurements]
