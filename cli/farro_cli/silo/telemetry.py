"""Configures the logging and the trace export of a silo's process."""

import enum
import json
import logging
import os
from datetime import UTC, datetime
from typing import Annotated

import typer

from farro.errors import ConfigurationError
from farro_cli.output import escape_lines


class LogLevel(enum.StrEnum):
    """The values of ``--log-level``."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(enum.StrEnum):
    """The values of ``--log-format``."""

    TEXT = "text"
    JSON = "json"


LogLevelOption = Annotated[LogLevel, typer.Option(case_sensitive=False)]
LogFormatOption = Annotated[LogFormat, typer.Option(case_sensitive=False)]
TracesOption = Annotated[
    bool, typer.Option("--traces", help="Export traces by OTLP, as the OTEL_* variables say.")
]

_STANDARD_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _TextFormatter(logging.Formatter):
    """Formats a record as text, with its control characters escaped."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return escape_lines(super().format(record))


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, including its `extra` attributes."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        extra = {
            name: value
            for name, value in vars(record).items()
            if name not in _STANDARD_RECORD_ATTRIBUTES
        }
        return json.dumps(extra | entry, default=str, skipkeys=True)


def configure_logging(level: LogLevel, log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format is LogFormat.JSON else _TextFormatter())
    logging.basicConfig(level=level.name, handlers=[handler])
    if level is LogLevel.INFO:
        # At that level AutoGen logs every message, with its users' text.
        for name in ("autogen_core", "autogen_agentchat"):
            logging.getLogger(name).setLevel(logging.WARNING)
    logging.captureWarnings(log_format is LogFormat.JSON)


def configure_tracing() -> None:
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigurationError("--traces needs Farro's `otel` extra; install that") from None
    if "service.name=" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "farro")
    try:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise ConfigurationError(f"an OTEL_* variable is invalid: {error}") from None
    trace.set_tracer_provider(provider)
