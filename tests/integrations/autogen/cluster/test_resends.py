"""A durable agent's history contains each question once, despite failures and resends."""

import asyncio
from dataclasses import dataclass

import pytest
from autogen_core import MessageContext, RoutedAgent, message_handler

from farro import AgentError, DeadlineExceeded, OutcomeUnknown
from farro_client import Client
from harness.ledgers import Gate, create_inline_message, create_ledger_app
from harness.polling import wait_until

CHAT_ADDRESS = "chat/a"


@dataclass
class Question:
    text: str


class Chat(RoutedAgent):
    def __init__(self, model):
        super().__init__("Answers questions")
        self.model, self.history = model, []

    @message_handler
    async def answer_question(self, message: Question, ctx: MessageContext) -> list:
        if message.text:
            self.history.append(f"Q:{message.text}")
            await ctx.cancellation_token.link_future(
                asyncio.ensure_future(self.model.generate_answer(message.text))
            )
            self.history.append(f"A:{message.text}")
        return list(self.history)

    async def save_state(self):
        return {"history": self.history}

    async def load_state(self, state):
        self.history = state["history"]


class FakeModel:
    """Waits at its gate for the question "slow", and fails the first time for "limited"."""

    def __init__(self):
        self.gate, self.questions = Gate(), []

    async def generate_answer(self, question):
        self.questions.append(question)
        if question == "slow":
            await self.gate.wait()
        if question == "limited" and self.questions.count(question) == 1:
            raise ConnectionError("429")


@pytest.fixture
def model():
    return FakeModel()


@pytest.fixture
def start_runtime(create_runtime, cluster_settings, model):
    async def start_runtime(**options):
        runtime = create_runtime(
            **cluster_settings | options, app=create_ledger_app(), backoff=0.02
        )
        await Chat.register(runtime, "chat", lambda: Chat(model))
        await runtime.start()
        return runtime

    return start_runtime


@pytest.fixture
async def runtime(start_runtime):
    return await start_runtime()


@pytest.fixture
async def client(runtime):
    async with Client(runtime.address) as client:
        yield client


def ask_question(sender, text, **options):
    return sender.call(CHAT_ADDRESS, Question(text), reply=list[str], **options)


async def test_resend_after_a_failure_runs_on_the_earlier_state(client):
    await ask_question(client, "first")
    with pytest.raises(AgentError, match="429"):
        await ask_question(client, "limited", idempotency_key="k")
    expected = ["Q:first", "A:first", "Q:limited", "A:limited"]
    assert [await ask_question(client, "limited", idempotency_key="k") for _ in range(2)] == [
        expected
    ] * 2


async def test_retry_of_a_stored_message_reaches_the_handler_again(client, model):
    await client.tell(
        "ledger/a", create_inline_message(lambda agent, ctx: ask_question(agent, "limited"))
    )
    await wait_until(lambda: len(model.questions) == 2)
    get_history = create_inline_message(lambda agent, ctx: ask_question(agent, ""))
    assert await client.call("ledger/a", get_history) == ["Q:limited", "A:limited"]


async def test_failed_call_with_no_key_keeps_its_changes_as_in_autogen(client):
    with pytest.raises(AgentError, match="429"):
        await ask_question(client, "limited")
    assert await ask_question(client, "") == ["Q:limited"]


async def test_resend_joins_the_running_call(client, model):
    calls = asyncio.gather(*(ask_question(client, "slow", idempotency_key="k") for _ in range(2)))
    await model.gate.reached.wait()
    assert await ask_question(client, "") == ["Q:slow"]
    model.gate.open()
    assert await calls == [["Q:slow", "A:slow"]] * 2


async def test_resend_after_a_deadline_runs_on_the_earlier_state(client, model):
    await ask_question(client, "")
    with pytest.raises(DeadlineExceeded):
        await ask_question(client, "slow", idempotency_key="k", timeout=0.5)
    await model.gate.cancelled.wait()
    model.gate.open()
    assert await ask_question(client, "slow", idempotency_key="k") == ["Q:slow", "A:slow"]


@pytest.mark.parametrize("is_interleaved", [False, True])
async def test_crash_repeats_a_call_only_if_none_of_it_was_saved(
    runtime, start_runtime, client, model, is_interleaved
):
    call = asyncio.create_task(ask_question(client, "slow"))
    await model.gate.reached.wait()
    if is_interleaved:
        await ask_question(client, "quick")
    silo = runtime._transport.session.silo
    address = silo.address
    await silo.crash()
    model.gate.open()
    await start_runtime(listen=address)
    if is_interleaved:
        with pytest.raises(OutcomeUnknown, match="part of its changes is committed"):
            await call
        assert await ask_question(client, "") == ["Q:slow", "Q:quick", "A:quick"]
    else:
        assert await call == ["Q:slow", "A:slow"]
