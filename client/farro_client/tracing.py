"""Finds OpenTelemetry, if the program has set it up. Otherwise tracing costs nothing."""

import sys
from collections.abc import Callable, Mapping

TraceHeaderSource = Callable[[], dict[str, str] | None]
"""Returns the current span's context as message headers, or None if there is no span."""

_MAX_TRACE_HEADER_LENGTH = 512


def select_trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the W3C trace context entries of `headers` that are ASCII and not too long."""
    return {
        name: value
        for name in ("traceparent", "tracestate")
        if 0 < len(value := headers.get(name, "")) <= _MAX_TRACE_HEADER_LENGTH and value.isascii()
    }


def find_trace_header_source() -> TraceHeaderSource | None:
    """Returns None unless the program has configured an OpenTelemetry tracer provider."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    if isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    ):
        return None
    inject = TraceContextTextMapPropagator().inject

    def get_trace_headers() -> dict[str, str] | None:
        inject(headers := dict[str, str]())
        return select_trace_headers(headers) or None

    return get_trace_headers
