import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field

import pytest

from farro import AgentError, App, ConversationAgent, InvalidMessage, NonRetryableError
from farro.conversation import (
    AnswerQuestion,
    CancelRun,
    GetRunStatus,
    GetTranscript,
    ResetConversation,
    StartRun,
)
from farro.following import follow
from farro_silo.testing import LocalCluster
from harness.polling import wait_until

ADDRESS = "chat/a"


@dataclass
class Memory:
    texts: list[str] = field(default_factory=list)


@pytest.fixture
def failures():
    return []


@pytest.fixture
async def cluster(failures):
    app = App()

    @app.agent("chat")
    class Chat(ConversationAgent[Memory]):
        async def respond(self, messages, run):
            async def stream_reply(text):
                run.emit_token(text[:1])
                run.emit_token(text[1:])
                return text

            self.state.texts += [message.text for message in messages]
            if failures:
                raise failures.pop()
            if messages[-1].text == "refund":
                return f"approved: {await run.wait_for_input('Sure?', response_type=bool)}"
            return await self.run_step("model", stream_reply, "+".join(self.state.texts))

    async with LocalCluster(app, 1) as cluster:
        yield cluster


async def wait_for_status(client, state):
    async def find_status():
        status = await client.call(ADDRESS, GetRunStatus())
        return status if status.state == state else None

    return await wait_until(find_status)


async def get_transcript(client):
    return [(event.source, event.text) for event in await client.call(ADDRESS, GetTranscript())]


async def test_events_are_numbered_across_runs_and_streamed_reply_is_stored_once(client):
    runs = [await client.call(ADDRESS, StartRun(text)) for text in ("a", "b")]
    status = await wait_for_status(client, "idle")
    assert await get_transcript(client) == [
        ("user", "a"),
        ("chat", "a"),
        ("user", "b"),
        ("chat", "a+b"),
    ]
    async with aclosing(follow(client, ADDRESS)) as events:
        numbers = [(await anext(events)).number for _ in range(status.events)]
    assert numbers == list(range(1, 9))
    handle = client.get_run(runs[1].run)
    assert (await handle.get_result())["text"] == "a+b"
    kinds = [event.kind async for event in handle.stream_events()]
    assert kinds == ["queued", "message", "message", "end"]


async def test_streamed_reply_is_stored_once_if_another_run_is_queued_after_it():
    app = App()

    @app.agent("chat")
    class Chat(ConversationAgent):
        async def respond(self, messages, run):
            if messages[0].text == "a":
                await self.run_step("model", run.emit_token, "reply")
                has_streamed.set()
                await may_return.wait()
                return "reply"

    has_streamed, may_return = asyncio.Event(), asyncio.Event()
    async with LocalCluster(app, 1) as cluster:
        await cluster.client.call(ADDRESS, StartRun("a"))
        await has_streamed.wait()
        await cluster.client.call(ADDRESS, StartRun("b"))
        may_return.set()
        await wait_for_status(cluster.client, "idle")
        assert [text for _, text in await get_transcript(cluster.client)] == ["a", "reply", "b"]


async def test_text_answers_typed_question(client):
    await client.call(ADDRESS, StartRun("refund"))
    question = (await wait_for_status(client, "waiting")).question
    assert (question.source, question.text) == ("chat", "Sure?")
    with pytest.raises(InvalidMessage, match="must be yes or no"):
        await client.call(ADDRESS, AnswerQuestion("perhaps"))
    with pytest.raises(AgentError, match="can't be reset"):
        await client.call(ADDRESS, ResetConversation())
    await client.call(ADDRESS, AnswerQuestion(" Yes", question.id))
    await wait_for_status(client, "idle")
    assert await get_transcript(client) == [("user", "refund"), ("chat", "approved: True")]


async def test_run_with_no_task_resumes_failed_run(client, failures):
    failures.append(NonRetryableError("model is down"))
    started = await client.call(ADDRESS, StartRun("a"))
    assert (await wait_for_status(client, "failed")).failure == "NonRetryableError: model is down"
    assert (await client.call(ADDRESS, StartRun())).run == started.run
    await wait_for_status(client, "idle")
    assert await get_transcript(client) == [("user", "a"), ("chat", "a")]


@pytest.mark.parametrize("operation", ["reset", "delete"])
async def test_reset_or_deletion_clears_state_and_transcript(client, operation):
    for text in ("a", "refund"):
        await client.call(ADDRESS, StartRun(text))
    await wait_for_status(client, "waiting")
    if operation == "reset":
        assert await client.call(ADDRESS, CancelRun())
        await client.call(ADDRESS, ResetConversation())
    else:
        await client.delete(ADDRESS)
    assert (await client.call(ADDRESS, GetRunStatus())).state == "idle"
    await client.call(ADDRESS, StartRun("b"))
    await wait_for_status(client, "idle")
    assert await get_transcript(client) == [("user", "b"), ("chat", "b")]
