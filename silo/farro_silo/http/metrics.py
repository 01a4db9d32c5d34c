"""One silo's metrics, in Prometheus's text format. No label contains an agent's key."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from farro.management import LATENCY_BOUNDS
from farro.system_messages import Backlog
from farro_silo.runtime import SiloRuntime

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TYPE_LABELS = ("agent_type",)
_BUCKET_BOUNDS = (*map(str, LATENCY_BOUNDS), "+Inf")


def render_metrics(runtime: SiloRuntime | None, backlog: Backlog | None) -> bytes:
    """Render the metrics of the process and, if they are not None, of `runtime` and `backlog`."""
    registry = CollectorRegistry(auto_describe=False)
    ProcessCollector(registry=registry)
    if runtime is not None:
        registry.register(_SiloCollector(runtime, backlog))
    return generate_latest(registry)


class _SiloCollector(Collector):
    """The Prometheus collector of every ``farro_*`` metric."""

    def __init__(self, runtime: SiloRuntime, backlog: Backlog | None) -> None:
        self._runtime = runtime
        self._backlog = backlog

    def collect(self) -> Iterator[Metric]:
        yield from _collect_type_metrics(self._runtime)
        yield from _collect_silo_metrics(self._runtime)
        if self._backlog is not None:
            yield from _collect_backlog_metrics(self._backlog)


def _collect_type_metrics(runtime: SiloRuntime) -> Iterator[Metric]:
    turns = CounterMetricFamily("farro_turns", "Turns that have ended.", labels=_TYPE_LABELS)
    failures = CounterMetricFamily(
        "farro_turn_failures", "Turns that have failed.", labels=_TYPE_LABELS
    )
    activations = GaugeMetricFamily(
        "farro_activations", "Agents that are activated on this silo.", labels=_TYPE_LABELS
    )
    latency = HistogramMetricFamily(
        "farro_turn_seconds",
        "Latency from a message's arrival to its reply; sampled under load.",
        labels=_TYPE_LABELS,
    )
    for name, type_context in runtime.catalog.types.items():
        stats = type_context.stats
        if stats.turn_count or not type_context.is_system:
            turns.add_metric([name], stats.turn_count)
            failures.add_metric([name], stats.failure_count)
            activations.add_metric([name], len(type_context.activations))
            buckets = list(zip(_BUCKET_BOUNDS, accumulate(stats.latencies), strict=True))
            latency.add_metric([name], buckets, stats.total_seconds)
    yield from (turns, failures, activations, latency)


def _collect_silo_metrics(runtime: SiloRuntime) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "farro_busy_agents",
        "Agents that have turns in flight.",
        len(runtime.dispatcher.busy_activations),
    )
    yield GaugeMetricFamily(
        "farro_load_bytes",
        "Estimated size of the turns in flight, in bytes.",
        runtime.dispatcher.in_flight_bytes,
    )
    yield GaugeMetricFamily(
        "farro_silos", "Silos in this silo's membership view.", len(runtime.ownership.view.members)
    )


def _collect_backlog_metrics(backlog: Backlog) -> Iterator[Metric]:
    waiting_messages = GaugeMetricFamily(
        "farro_waiting_messages",
        "Stored messages that await delivery, in the whole cluster.",
        labels=_TYPE_LABELS,
    )
    for agent_type, message_count in backlog.waiting.items():
        waiting_messages.add_metric([agent_type], message_count)
    yield waiting_messages
    yield GaugeMetricFamily(
        "farro_held_events",
        "Events that are retained because they have no subscriber, in the whole cluster.",
        backlog.held_events,
    )
    yield GaugeMetricFamily(
        "farro_dead_letters",
        "Messages in the dead-letter queue, in the whole cluster.",
        backlog.dead_letters,
    )
    yield CounterMetricFamily(
        "farro_dropped_events",
        "Held events that exceeded their limits, in the whole cluster.",
        backlog.dropped_events,
    )
    yield CounterMetricFamily(
        "farro_dropped_dead_letters",
        "Dead letters that exceeded their limits, in the whole cluster.",
        backlog.dropped_dead_letters,
    )
