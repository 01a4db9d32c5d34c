"""The README's support app, instrumented so that each agent stops at one point of its run.

An agent's key is "POINT.SUFFIX". An agent that reaches its point creates the file of its key in
$CRASH_POINT_DIRECTORY. So one SIGKILL finds many agents, each at its own point. A point
"PHASE:WRITE" names one of the run's writes, and one of these phases:

- before-commit: neither the write nor a later one reaches the store;
- after-commit: the write commits, the silo never learns that, and no later one reaches the store;
- idle: the write commits as usual, after which the run has nothing to do.
"""

import asyncio
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from support import Support, app

from farro_silo.activations.step_log import StepLog, decode_row
from farro_silo.commits.group_committer import GroupCommitter
from farro_silo.commits.write import JournalEntry
from farro_silo.runs.queue import EVENT_CODEC
from farro_silo.store.runs import RunRow
from farro_silo.store.step_logs import LogRow

__all__ = ["app"]

_PHASES = ("before-commit", "after-commit", "idle")
_DIRECTORY = Path(os.environ["CRASH_POINT_DIRECTORY"])
_submit, _run_committer = GroupCommitter.submit, GroupCommitter.run
_run_step, _pop_recorded = Support.run_step, StepLog.pop_recorded
_step_counts = Counter()
_point_writes = {}
"""By agent key, the write of its point."""


def _get_key(write):
    return write.agent.address.partition("/")[2]


def _get_write_name(write):
    records = write.records or ()
    for record in records:
        if isinstance(record, LogRow) and (details := decode_row(record.body)[0].details):
            if details.kind != "step":
                return {"message": "start", "result": "end"}.get(details.kind, details.kind)
            _step_counts[_get_key(write), details.name] += 1
            return f"{details.name}-{_step_counts[_get_key(write), details.name]}"
    for record in records:
        if isinstance(record, JournalEntry):
            event = EVENT_CODEC.decode(record.body)
            return "cancel" if event.name == "cancelled" else event.kind
    if write.state is not None:
        return "checkpoint"
    is_waiting = any(isinstance(row, RunRow) and row.state == "waiting" for row in records)
    return "suspension" if is_waiting else None


def _submit_unless_stopped(self, write):
    if (key := _get_key(write)) in _point_writes and not key.startswith("idle:"):
        return
    if write.agent.address.startswith("support/") and not (_DIRECTORY / key).exists():
        phase, _, write_name = key.partition(".")[0].partition(":")
        if phase in _PHASES and write_name == _get_write_name(write):
            _point_writes[key] = write
            if phase == "before-commit":
                return (_DIRECTORY / key).touch()
    _submit(self, write)


async def _run_with_filtered_reports(self, *listeners):
    def filter_report(report):
        outcomes = []
        for write, rejection in report.outcomes:
            if _point_writes.get(key := _get_key(write)) is write:
                assert rejection is None
                (_DIRECTORY / key).touch()
                if key.startswith("after-commit:"):
                    continue
            outcomes.append((write, rejection))
        for listener in listeners:
            listener(replace(report, outcomes=outcomes))

    await _run_committer(self, filter_report)


async def _run_step_unless_paused(self, name, *args):
    """Pauses an approved run before its refund, so that a cancel arrives between the two."""
    marker = _DIRECTORY / f"{self.id.key}.paused"
    if name == "refund" and ".approved." in self.id.key and not marker.exists():
        marker.touch()
        await asyncio.Future()
    return await _run_step(self, name, *args)


async def _pop_recorded_unless_disabled(self, store, key):
    return None if ".no-replay." in self.keys.seed else await _pop_recorded(self, store, key)


GroupCommitter.submit, GroupCommitter.run = _submit_unless_stopped, _run_with_filtered_reports
Support.run_step, StepLog.pop_recorded = _run_step_unless_paused, _pop_recorded_unless_disabled
