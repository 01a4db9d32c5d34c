import json

from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from farro import RawMessage
from farro_client import Client
from harness.polling import wait_until


async def test_logs_are_json_lines_and_traces_reach_a_collector(start_silo):
    spans = []

    async def collect_spans(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span.name for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    (collector := web.Application()).router.add_post("/v1/traces", collect_spans)
    async with TestServer(collector) as server:
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": str(server.make_url(""))}
        silo = await start_silo("--log-format", "json", "--traces", "--attempts", "1", env=endpoint)
        async with Client(silo.address) as client:
            await client.call("counter/a", RawMessage("Add", {"amount": 1}))
            await client.tell("probe/a", RawMessage("RequireFile", {"file": "two\nlines"}))
            await wait_until(client.dead_letters)
        await silo.stop()
    assert {"counter Add", "probe RequireFile"} <= set(spans)
    entries = [json.loads(line) for line in silo.log.splitlines()]
    assert any("LookupError: two\nlines" in entry["message"] for entry in entries)
    assert {"time", "level", "logger", "process", "message"} <= entries[0].keys()
