"""The propagation of trace context, from a client or an HTTP header to each turn."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from farro import Agent, AgentError, App, handler
from farro.conversation import Started, StartRun
from harness.http_responses import fetch_json
from harness.polling import wait_until
from harness.runs import wait_for_request
from harness.support_desk import Controls, Refund, create_support_app
from harness.web_shop import Add, RunAction


@pytest.fixture
def exporter(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


@pytest.fixture
def list_span_edges(exporter):
    """A function that returns a sorted (name, parent's name) pair for each finished child span."""

    def list_span_edges():
        spans = exporter.get_finished_spans()
        names = {span.context.span_id: span.name for span in spans}
        assert len({span.context.trace_id for span in spans}) <= 1
        return sorted((span.name, names.get(span.parent.span_id)) for span in spans if span.parent)

    return list_span_edges


async def test_trace_propagates_through_calls_events_and_message_registry(
    list_span_edges, start_cluster
):
    cluster = await start_cluster(silos=2)
    with trace.get_tracer("test").start_as_current_span("client"):
        await cluster.client.call("scripted/a", RunAction("relay"))
        await cluster.client.publish("unsubscribed/a", Add(1))
    await cluster.client.subscribe("unsubscribed", "counter")
    await wait_until(lambda: len(list_span_edges()) == 4)
    assert list_span_edges() == [
        ("counter Add", "client"),
        ("counter Add", "scripted RunAction"),
        ("counter Add", "scripted RunAction"),
        ("scripted RunAction", "client"),
    ]


async def test_trace_continues_from_traceparent_header(
    list_span_edges, start_cluster, open_session
):
    session = open_session((await start_cluster()).silos[0])
    with trace.get_tracer("test").start_as_current_span("browser") as span:
        span_context = span.get_span_context()
    headers = {"traceparent": f"00-{span_context.trace_id:032x}-{span_context.span_id:016x}-01"}
    for collection in ("agents", "inboxes"):
        await session.post(f"/v1/{collection}/counter/a/Add", json={"amount": 1}, headers=headers)
    await wait_until(lambda: list_span_edges() == [("counter Add", "browser")] * 2)


class FailingConversation(Agent):
    @handler(tool=True)
    async def start_run(self, message: StartRun) -> Started:
        raise ValueError("no team")


async def test_trace_continues_through_mcp_and_runs(list_span_edges, start_cluster, open_session):
    app = App()
    app.agent("chat")(FailingConversation)
    session = open_session((await start_cluster(app)).silos[0])
    with trace.get_tracer("test").start_as_current_span("browser") as span:
        span_context = span.get_span_context()
    headers = {"traceparent": f"00-{span_context.trace_id:032x}-{span_context.span_id:016x}-01"}
    params = {"name": "chat_StartRun", "arguments": {"key": "a", "task": "hello"}}
    rpc = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    await session.post("/mcp", json=rpc, headers=headers)
    await session.post("/mcp", json={**rpc, "params": {**params, "_meta": headers}})
    await session.post("/v1/conversations/chat/a/runs", json={"task": "hello"}, headers=headers)
    assert list_span_edges() == [("chat StartRun", "browser")] * 3


async def test_span_has_operation_name_and_error_type(exporter, start_cluster):
    cluster = await start_cluster()
    await cluster.client.call("scripted/a", RunAction("none"))
    with pytest.raises(AgentError):
        await cluster.client.call("scripted/a", RunAction("raise"))
    assert [
        (span.attributes["messaging.operation.name"], span.attributes.get("error.type"))
        for span in exporter.get_finished_spans()
    ] == [("process", None), ("process", "ValueError")]


@pytest.mark.parametrize("is_http", [False, True])
async def test_run_is_child_of_its_starter_and_parent_of_its_steps(
    exporter, start_cluster, open_session, is_http
):
    cluster = await start_cluster(create_support_app(Controls(["declined"])))
    with trace.get_tracer("test").start_as_current_span("starter") as span:
        starter = span.get_span_context()
        if not is_http:
            run_id = (await cluster.client.start_run("desk/a", Refund("7", True))).id
    if is_http:
        request = open_session(cluster.silos[0]).post(
            "/v1/runs/desk/a/Refund",
            json={"order": "7", "needs_approval": True},
            headers={"traceparent": f"00-{starter.trace_id:032x}-{starter.span_id:016x}-01"},
        )
        run_id = (await fetch_json(request, 202))["id"]
    handle = cluster.client.get_run(run_id)
    await wait_for_request(handle)
    await handle.send_input(True)
    with pytest.raises(AgentError):
        await handle.get_result()
    await handle.resume()
    await handle.get_result()

    spans = [s for s in exporter.get_finished_spans() if s.context.trace_id == starter.trace_id]
    names = {span.context.span_id: span.name for span in spans}
    assert {names[span.parent.span_id] for span in spans if span.name == "desk Refund"} == {
        "starter"
    }
    # The step "model" is replayed after the resumption, which adds no span.
    assert [
        (span.name, names[span.parent.span_id], span.attributes.get("error.type"))
        for span in spans
        if span.name.startswith("step ")
    ] == [
        ("step model", "desk Refund", None),
        ("step pay", "desk Refund", "farro.errors.NonRetryableError"),
        ("step pay", "desk Refund", None),
    ]
