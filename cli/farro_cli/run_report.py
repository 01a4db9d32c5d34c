"""Prints the statuses and histories of runs for a person."""

from collections.abc import Iterable
from textwrap import indent

from farro.runs import ErrorDetails, HistoryEntry, InputRequest, RunStatus
from farro_cli.output import (
    escape_lines,
    escape_text,
    format_json_line,
    format_local_time,
    print_table,
)

_MAX_CELL_LENGTH = 200


def print_runs(statuses: Iterable[RunStatus]) -> None:
    print_table(
        "Runs",
        ("id", "agent", "message", "state", "created"),
        (
            (run.id, run.agent, run.message, run.state, format_local_time(run.created_at))
            for run in statuses
        ),
        unwrapped_heading="id",
    )


def print_run(status: RunStatus, history: list[HistoryEntry]) -> None:
    _print_fields(
        {
            "run": status.id,
            "agent": status.agent,
            "message": status.message,
            "state": status.state,
            "created": format_local_time(status.created_at),
            "updated": format_local_time(status.updated_at),
            "wakes": status.wake_at and format_local_time(status.wake_at),
            "attempt": status.attempt,
            "last event": status.last_event,
            "error": status.error and status.error.to_error(),
        }
    )
    for request in status.requests:
        print()
        _print_request(request)
    print()
    print_table(
        "History",
        ("started", "seconds", "kind", "name", "attempt", "outcome"),
        (
            (
                format_local_time(entry.started_at),
                f"{entry.ended_at - entry.started_at:.3f}",
                entry.kind,
                entry.name,
                entry.attempt,
                _summarize_outcome(entry),
            )
            for entry in history
        ),
    )
    for entry in history:
        if entry.error is not None:
            _print_traceback(entry, entry.error)


def _print_request(request: InputRequest) -> None:
    _print_fields(
        {
            "question": request.id,
            "prompt": f"{request.name} {format_json_line(request.prompt)}",
            "schema": format_json_line(request.response_schema),
            "asked": format_local_time(request.asked_at),
            "expires": request.expires_at and format_local_time(request.expires_at),
        }
    )


def _print_fields(fields: dict[str, object]) -> None:
    for name, value in fields.items():
        if value is not None:
            print(f"{name:12}{escape_text(str(value))}")


def _summarize_outcome(entry: HistoryEntry) -> str:
    if entry.error is not None:
        text = str(entry.error.to_error())
    elif entry.is_truncated:
        text = "(too large to show)"
    elif entry.kind == "sleep":
        text = f"until {format_local_time(entry.value)}"
    else:
        text = format_json_line(entry.value)
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 3]}..."


def _print_traceback(entry: HistoryEntry, error: ErrorDetails) -> None:
    subject = "the run" if entry.kind == "attempt" else f"the {entry.kind} {entry.name}"
    print(f"\nAttempt {entry.attempt} of {escape_text(subject)} failed:")
    print(indent(escape_lines(error.traceback.strip() or str(error.to_error())), "  "))
