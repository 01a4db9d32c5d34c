"""Runs each scenario on AutoGen's runtime and on Farro's, and compares what it returns."""

import asyncio
import contextvars
import logging

import pytest
from autogen_core import (
    EVENT_LOGGER_NAME,
    AgentId,
    CancellationToken,
    ClosureAgent,
    ClosureContext,
    DefaultInterventionHandler,
    DropMessage,
    MessageContext,
    SingleThreadedAgentRuntime,
    TopicId,
    TypePrefixSubscription,
    TypeSubscription,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness.autogen_agents import (
    NEWS_TOPIC,
    SCRIPTED_A,
    Add,
    Command,
    Countdown,
    DurableCounter,
    Item,
    Order,
    OutOfStock,
    Recorder,
    ScriptedAgent,
    Text,
)
from harness.polling import wait_until

SCRIPTED_B = AgentId("scripted", "b")

SCENARIOS = []


def scenario(*modes):
    """Registers a scenario for `modes`, or for every mode if none is given."""

    def register_scenario(run_scenario):
        SCENARIOS.extend((run_scenario, mode) for mode in modes or ("memory", "silo", "client"))

    return register_scenario


async def start_scripted_runtime(create_runtime, *types, **options):
    runtime, recorder = await create_runtime(**options), Recorder()
    for name in types or ("scripted",):
        await ScriptedAgent.register(runtime, name, lambda: ScriptedAgent(recorder))
        await runtime.add_subscription(TypeSubscription("news", name))
    runtime.start()
    return runtime, recorder


async def capture_outcome(awaitable):
    try:
        return await awaitable
    except BaseException as error:
        return type(error).__name__, str(error)


@scenario()
async def calls_return_replies_and_fill_contexts(create_runtime):
    runtime, recorder = await start_scripted_runtime(create_runtime)
    replies = [
        await runtime.send_message(Text("hi"), SCRIPTED_A, message_id="first"),
        await runtime.send_message(
            Order(items=[Item(name="tea")]), SCRIPTED_A, sender=SCRIPTED_B, message_id="2"
        ),
        await runtime.send_message(Command("return_none"), SCRIPTED_A),
        await runtime.send_message(Command("relay_text", "scripted/b"), SCRIPTED_A),
        await runtime.send_message(Command("relay_text", "scripted/a"), SCRIPTED_A),
        await runtime.send_message(Add(1), SCRIPTED_A),
    ]
    await runtime.publish_message(Text("event"), NEWS_TOPIC, sender=SCRIPTED_B, message_id="third")
    await runtime.stop_when_idle()
    ids = [recorder.contexts[index].message_id for index in (0, 1, -1)]
    return replies, ids, [(ctx.sender, ctx.topic_id, ctx.is_rpc) for ctx in recorder.contexts]


@scenario()
async def handler_and_factory_errors_reach_caller(create_runtime):
    runtime, _ = await start_scripted_runtime(create_runtime)
    await DurableCounter.register(runtime, "broken", lambda: 1 / 0)
    await DurableCounter.register(runtime, "wrong_class", lambda: ScriptedAgent(Recorder()))
    results = [
        await capture_outcome(runtime.send_message(Command("raise_error", kind), SCRIPTED_A))
        for kind in ("value", "empty")
    ]
    for name in ("broken", "wrong_class"):
        results.append(await capture_outcome(runtime.send_message(Add(1), AgentId(name, "a"))))
    with pytest.raises(OutOfStock) as error_info:
        await runtime.send_message(Command("raise_error", "custom"), SCRIPTED_A)
    await runtime.stop()
    return results, error_info.value.item


@scenario()
async def handlers_interleave_and_start_in_order(create_runtime):
    runtime, recorder = await start_scripted_runtime(create_runtime)
    calls = asyncio.gather(
        *(
            runtime.send_message(Command("wait_at_gate", str(index)), SCRIPTED_A)
            for index in range(20)
        )
    )
    await wait_until(lambda: len(recorder.messages) == 20)
    recorder.gate.set()
    replies = await calls
    await runtime.stop()
    return replies, recorder.get_texts("scripted/a")[:20]


@scenario()
async def cancellation_token_reaches_nested_handler(create_runtime):
    runtime, recorder = await start_scripted_runtime(create_runtime)
    token = CancellationToken()
    call = runtime.send_message(
        Command("relay_wait", "scripted/b"), SCRIPTED_A, cancellation_token=token
    )
    task = asyncio.ensure_future(capture_outcome(call))
    await wait_until(lambda: recorder.messages)
    token.cancel()
    await wait_until(lambda: len(recorder.messages) == 2)
    await runtime.stop_when_idle()
    return await task, recorder.get_texts("scripted/b")


@scenario()
async def events_skip_sender_and_continue_until_idle(create_runtime):
    runtime, recorder = await create_runtime(), Recorder()
    for name in ("first", "second"):
        await Countdown.register(runtime, name, lambda: Countdown(recorder))
    runtime.start()
    await runtime.publish_message(Add(9), TopicId("countdown", "x"), sender=AgentId("first", "x"))
    await runtime.stop_when_idle()
    return recorder.messages


@scenario()
async def task_can_publish_after_its_handler_ends(create_runtime):
    runtime, recorder = await start_scripted_runtime(create_runtime, "scripted", "other")
    await runtime.send_message(Command("publish_text_later", "news"), SCRIPTED_A)
    recorder.gate.set()
    await wait_until(lambda: recorder.messages)
    await runtime.stop_when_idle()
    return recorder.messages, recorder.contexts[0].sender


@scenario()
async def messages_sent_while_stopped_wait_for_start(create_runtime):
    runtime, recorder = await start_scripted_runtime(create_runtime)
    await runtime.stop()
    await runtime.publish_message(Text("early"), NEWS_TOPIC)
    call = asyncio.ensure_future(runtime.send_message(Text("early too"), SCRIPTED_B))
    await wait_until(lambda: runtime.unprocessed_messages_count == 2)
    messages_before_start = list(recorder.messages)
    runtime.start()
    await call
    await runtime.stop_when_idle()
    return messages_before_start, sorted(recorder.messages)


@scenario()
async def interventions_rewrite_drop_and_reject_messages(create_runtime):
    class RewritingHandler(DefaultInterventionHandler):
        async def on_send(self, message, *, message_context, recipient):
            if message == Text("rejected"):
                raise KeyError("rejected")
            return DropMessage if message == Text("dropped") else Text(f"{message.text}, sent")

        async def on_publish(self, message, *, message_context):
            return DropMessage if message == Text("dropped") else Text("published")

        async def on_response(self, message, *, sender, recipient):
            return DropMessage if "lost" in message.text else Text(f"{message.text}, answered")

    runtime, recorder = await start_scripted_runtime(
        create_runtime, intervention_handlers=[RewritingHandler()]
    )
    texts = ("kept", "dropped", "rejected", "lost")
    replies = [
        await capture_outcome(runtime.send_message(Text(text), SCRIPTED_A)) for text in texts
    ]
    for text in ("dropped", "kept"):
        await runtime.publish_message(Text(text), NEWS_TOPIC)
    await wait_until(lambda: len(recorder.messages) == 3)
    await runtime.stop()
    return replies, recorder.messages


@scenario()
async def closures_and_instances_register_without_duplicates(create_runtime):
    runtime, recorder, received = await create_runtime(), Recorder(), []

    async def collect_message(agent: ClosureContext, message: Text, ctx: MessageContext) -> None:
        received.append((agent.id, message))

    subscriptions = [TypeSubscription("news", "collector")]
    await ClosureAgent.register_closure(
        runtime, "collector", collect_message, subscriptions=lambda: subscriptions
    )
    await (instance := ScriptedAgent(recorder)).register_instance(runtime, SCRIPTED_A)
    errors = [
        await capture_outcome(ScriptedAgent(recorder).register_instance(runtime, SCRIPTED_A)),
        await capture_outcome(DurableCounter().register_instance(runtime, SCRIPTED_B)),
        await capture_outcome(
            ScriptedAgent.register(runtime, "scripted", lambda: ScriptedAgent(recorder))
        ),
        await capture_outcome(
            ScriptedAgent(recorder).register_instance(runtime, AgentId("collector", "a"))
        ),
    ]
    runtime.start()
    await runtime.send_message(Command("publish_text", "news"), SCRIPTED_A)
    await runtime.stop_when_idle()
    is_same_instance = (
        await runtime.try_get_underlying_agent_instance(SCRIPTED_A, ScriptedAgent) is instance
    )
    await runtime.close()
    return received, errors, is_same_instance, recorder.closed_agents


@scenario()
async def state_is_saved_and_loaded_across_restarts(create_runtime):
    runtime, counter = await create_runtime(), AgentId("counter", "a")
    await DurableCounter.register(runtime, "counter", DurableCounter)
    await runtime.load_state({"counter/a": {"total": 40}, "unregistered/a": {}})
    runtime.start()
    results = [(await runtime.send_message(Add(2), counter)).value]
    results.append(await capture_outcome(runtime.send_message(Add(-1), counter)))
    results += [await runtime.agent_save_state(counter), await runtime.agent_metadata(counter)]
    await runtime.agent_load_state(await runtime.get("counter", "b", lazy=False), {"total": 7})
    await runtime.stop()
    results.append(await runtime.save_state())
    results.append(
        await capture_outcome(runtime.try_get_underlying_agent_instance(counter, ScriptedAgent))
    )
    results.append(await capture_outcome(runtime.try_get_underlying_agent_instance(SCRIPTED_A)))
    runtime.start()
    results.append((await runtime.send_message(Add(1), counter)).value)
    await runtime.stop()
    return results


@scenario()
async def event_failure_is_ignored_by_default(create_runtime):
    runtime, _ = await start_scripted_runtime(create_runtime)
    await runtime.publish_message(Command("raise_error", "value"), NEWS_TOPIC)
    return [await capture_outcome(runtime.stop_when_idle())]


@scenario()
async def event_failure_is_raised_if_not_ignored(create_runtime):
    runtime, _ = await start_scripted_runtime(create_runtime, ignore_unhandled_exceptions=False)
    await runtime.publish_message(Command("raise_error", "value"), NEWS_TOPIC)
    return [await capture_outcome(runtime.stop_when_idle())]


@scenario()
async def subscriptions_are_added_and_removed(create_runtime):
    runtime, recorder = await start_scripted_runtime(create_runtime)
    await runtime.add_subscription(subscription := TypeSubscription("sport", "scripted"))
    results = [
        await capture_outcome(runtime.add_subscription(TypeSubscription("sport", "scripted")))
    ]
    await runtime.publish_message(Text("subscribed"), TopicId("sport", "a"))
    await wait_until(lambda: recorder.messages)
    await runtime.remove_subscription(subscription.id)
    results.append(await capture_outcome(runtime.remove_subscription(subscription.id)))
    await runtime.publish_message(Text("unsubscribed"), TopicId("sport", "a"))
    await runtime.stop_when_idle()
    return results, recorder.messages, await capture_outcome(runtime.stop())


@scenario("memory")
async def in_process_messages_keep_order_and_identity(create_runtime):
    class RenamingSubscription(TypeSubscription):
        def map_to_agent(self, topic_id):
            return AgentId(self.agent_type, "renamed")

    runtime, recorder = await start_scripted_runtime(create_runtime, "scripted", "other")
    await runtime.add_subscription(TypePrefixSubscription("ne", "other"))
    await runtime.add_subscription(RenamingSubscription("sport", "scripted"))
    await runtime.publish_message(message := Text("first"), NEWS_TOPIC)
    await runtime.publish_message(Text("second"), TopicId("sport", "a"))
    await runtime.publish_message(Text("unmatched"), TopicId("weather", "a"))
    await runtime.send_message(Command("publish_text", "news"), SCRIPTED_B)
    order = [name for name, _ in recorder.messages]
    unknown = await capture_outcome(runtime.send_message(message, AgentId("unknown", "a")))
    await runtime.stop_when_idle()
    return order, recorder.messages[0][1] is message, unknown


@scenario("memory")
async def process_next_stop_and_context_variables_match(create_runtime):
    runtime, recorder, variable = (
        await create_runtime(),
        Recorder(),
        contextvars.ContextVar("variable"),
    )
    await ScriptedAgent.register(
        runtime, "scripted", lambda: ScriptedAgent(recorder, variable.get("unset"))
    )
    await runtime.add_subscription(TypeSubscription("news", "scripted"))
    for text in ("stepped", "discarded"):
        await runtime.publish_message(Text(text), NEWS_TOPIC)
    await runtime.process_next()
    await wait_until(lambda: recorder.messages)
    runtime.start()
    await runtime.stop()
    variable.set("set")
    runtime.start()
    with pytest.raises(RuntimeError, match="already started"):
        runtime.start()
    host_name = await runtime.send_message(Command("get_host_name"), SCRIPTED_B)
    await runtime.stop()
    return recorder.messages, host_name


@scenario("memory")
async def spans_and_event_logs_match(create_runtime):
    provider, spans, events = TracerProvider(), InMemorySpanExporter(), []
    provider.add_span_processor(SimpleSpanProcessor(spans))
    handler, logger = logging.Handler(), logging.getLogger(EVENT_LOGGER_NAME)
    handler.emit = lambda record: events.append({**record.msg.kwargs, "payload": None})
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        runtime, _ = await start_scripted_runtime(create_runtime, tracer_provider=provider)
        await runtime.send_message(Text("call"), SCRIPTED_A)
        await capture_outcome(runtime.send_message(Command("raise_error", "value"), SCRIPTED_A))
        await runtime.publish_message(Text("event"), NEWS_TOPIC)
        await runtime.stop_when_idle()
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    finished = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in finished}
    span_graph = [
        (
            span.name,
            span.parent and names[span.parent.span_id],
            [names[link.context.span_id] for link in span.links if link.context.is_valid],
        )
        for span in finished
        if " ack" not in span.name
    ]
    return span_graph, sorted(names.values()), events


@pytest.mark.parametrize(
    ("run_scenario", "mode"), SCENARIOS, ids=lambda value: getattr(value, "__name__", value)
)
async def test_farro_runtime_matches_autogen_runtime(create_runtime_in_mode, run_scenario, mode):
    async def create_autogen_runtime(**options):
        return SingleThreadedAgentRuntime(**options)

    expected = await run_scenario(create_autogen_runtime)
    assert expected
    assert await run_scenario(lambda **options: create_runtime_in_mode(mode, **options)) == expected
