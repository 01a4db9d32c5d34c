"""Runs each workload on each system, and prints Farro's results relative to its baselines."""

import asyncio
import os
import statistics
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import uvloop

import chart
from peers.driver_process import ROUND_COUNT, open_driver, open_driver_process
from systems import SYSTEMS

# The measurement of each round, by workload name and then by system name.
_results = defaultdict(dict)


def get_skip_reason(system):
    if system.name == "Ray" and not os.environ.get("BENCH_ISOLATED"):
        return "Ray runs only in a network namespace; use scripts/bench"
    if system.package and not find_spec(system.package):
        return f"{system.package} isn't installed"
    return None


class WorkloadRunner:
    """Measures workloads on systems, and records the measurements in `_results`.

    The systems of one group are up at the same time and their rounds are interleaved, because a
    machine's speed drifts.
    """

    def __init__(self, systems_by_workload):
        self._systems_by_workload = systems_by_workload
        self._current_group = None
        self._drivers = {}
        self._stack = AsyncExitStack()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    def get_measurements(self, system, workload):
        """Return one measurement per round, first running the system's group if it has not run."""
        if reason := get_skip_reason(system):
            pytest.skip(reason)
        if system.name not in _results[workload.name]:
            self._runner.run(self._measure_group(system.group, workload))
        return _results[workload.name][system.name]

    def close(self):
        self._runner.run(self._stack.aclose())
        self._runner.close()

    async def _measure_group(self, group, workload):
        if group != self._current_group:
            await self._stack.aclose()
            self._current_group, self._drivers = group, {}
        systems = [
            system
            for system in self._systems_by_workload[workload]
            if system.group == group and not get_skip_reason(system)
        ]
        measurements = {system.name: [] for system in systems}
        for _ in range(ROUND_COUNT):
            for system in systems:
                run_round = self._drivers.get(system) or await self._start_driver(system)
                measurements[system.name].append(await run_round(workload))
        _results[workload.name].update(measurements)

    async def _start_driver(self, system):
        directory = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="fb"))
        arguments = (system.module, system.connect_function, directory)
        driver = (
            open_driver_process(system.python, *arguments)
            if system.python
            else open_driver(*arguments)
        )
        self._drivers[system] = await self._stack.enter_async_context(driver)
        return self._drivers[system]


@pytest.fixture(scope="module")
def workload_runner(request):
    systems_by_workload = defaultdict(list)
    for item in request.session.items:
        if "workload_runner" in item.fixturenames:
            parameters = item.callspec.params
            systems_by_workload[parameters["workload"]].append(parameters["system"])
    runner = WorkloadRunner(systems_by_workload)
    yield runner
    runner.close()


def pytest_addoption(parser):
    parser.addoption(
        "--chart", metavar="FILE", help="Write an SVG chart of Farro and its best baselines."
    )


def pytest_terminal_summary(terminalreporter):
    if not _results:
        return
    medians = {
        workload_name: {name: _compute_medians(rounds) for name, rounds in row.items()}
        for workload_name, row in _results.items()
    }
    systems = [system for system in SYSTEMS if any(system.name in row for row in medians.values())]
    write_line = terminalreporter.write_line
    terminalreporter.section("medians of the rounds; latency is p50 (p99) in µs")
    write_line(f"| workload | {' | '.join(system.name for system in systems)} |")
    write_line("|---" * (len(systems) + 1) + "|")
    for workload_name, row in medians.items():
        cells = (_format_cell(row.get(system.name, ())) for system in systems)
        write_line(f"| {workload_name} | {' | '.join(cells)} |")
    for system in systems:
        if system.baselines:
            terminalreporter.section(f"{system.name} to the best of {', '.join(system.baselines)}")
            for workload_name, row in medians.items():
                if ratios := _format_ratios(row, system):
                    write_line(f"{workload_name}: {ratios}")
    if path := terminalreporter.config.getoption("--chart"):
        Path(path).write_text(chart.render_chart(list(_generate_comparisons(medians))))


def _compute_medians(measurements):
    """Return the median over the rounds of [rate], or of [p50, p99] for a latency workload."""
    fields = ["per_second"] if measurements[0].p50_us is None else ["p50_us", "p99_us"]
    return [
        statistics.median(getattr(measurement, field) for measurement in measurements)
        for field in fields
    ]


def _generate_comparisons(medians):
    for system in SYSTEMS:
        if system.module != "farro_targets":
            continue
        for workload_name, row in medians.items():
            baseline_values = {name: row[name][0] for name in system.baselines if name in row}
            if system.name in row and baseline_values:
                is_latency = len(row[system.name]) == 2
                best_name = (min if is_latency else max)(baseline_values, key=baseline_values.get)
                unit = ", µs" if is_latency else ""
                yield chart.Comparison(
                    title=workload_name + system.name.removeprefix("Farro") + unit,
                    farro_value=row[system.name][0],
                    baseline_name=best_name.split(" on ")[0],
                    baseline_value=baseline_values[best_name],
                )


def _format_ratios(row, system):
    """Format the ratio of each of the medians of `system` to the best among its baselines."""
    baseline_medians = [row[name] for name in system.baselines if name in row]
    if system.name not in row or not baseline_medians:
        return ""
    select_best = max if len(row[system.name]) == 1 else min
    columns = zip(row[system.name], *baseline_medians, strict=True)
    ratios = [value / select_best(baseline_values) for value, *baseline_values in columns]
    return _format_cell(ratios, "{:.2f}×")


def _format_cell(values, template="{:,.0f}"):
    texts = [template.format(value) for value in values]
    return f"{texts[0]} ({texts[1]})" if len(texts) == 2 else "".join(texts)
