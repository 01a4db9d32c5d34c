"""Terminal output. Keys, errors and data are untrusted, so their control codes are escaped."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec


def escape_text(text: str) -> str:
    """Returns `text` on one line, with each unprintable character as an escape sequence."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_lines(text: str) -> str:
    """Like `escape_text`, but keeps the newlines of `text`."""
    return "\n".join(map(escape_text, text.split("\n")))


def format_local_time(timestamp: float) -> str:
    try:
        return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")
    except ValueError, OverflowError, OSError:
        return "after the year 9999"


def format_json_line(value: object) -> str:
    """Returns `value` as one line of JSON, with non-ASCII text unescaped if that is safe."""
    data = msgspec.to_builtins(value)
    line = json.dumps(data, ensure_ascii=False)
    is_safe = line.isprintable() and sys.stdout.encoding.lower() == "utf-8"
    return line if is_safe else json.dumps(data)


def print_json(value: object) -> None:
    print(format_json_line(value), flush=True)


def print_table(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    unwrapped_heading: str | None = None,
) -> None:
    """The cells under `unwrapped_heading` stay on one line, so that they can be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == unwrapped_heading)
    for row in rows:
        table.add_row(*(Text(escape_text(str(cell))) for cell in row))
    # In a pipe a row stays on one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    console.print(Text(escape_text(title), style="bold"))
    console.print(table if table.rows else Text("  none"))
