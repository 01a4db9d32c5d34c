"""Tracing between a client and a silo."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness.autogen_agents import NEWS_TOPIC, SCRIPTED_A, Text


async def test_process_spans_link_to_create_spans_across_runtimes(
    start_silo_runtime, start_client_runtime
):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    client = start_client_runtime(
        await start_silo_runtime(tracer_provider=provider), tracer_provider=provider
    )
    await client.send_message(Text(""), SCRIPTED_A)
    await client.publish_message(Text(""), NEWS_TOPIC)
    await client.stop_when_idle()
    finished = spans.get_finished_spans()
    created = {span.context.span_id for span in finished if " create " in span.name}
    linked = {span.links[0].context.span_id for span in finished if " process " in span.name}
    assert linked == created and len(created) == 2
