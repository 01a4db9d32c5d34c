# support.py
import os
from dataclasses import dataclass, field

import httpx
from openai import AsyncOpenAI, pydantic_function_tool
from openai.types.chat import ChatCompletionMessage, ChatCompletionMessageParam
from pydantic import BaseModel

from farro import Agent, App, Run, RunContext, get_idempotency_key, handler

app = App()
MODEL = os.environ.get("OPENAI_MODEL", "gpt-4o-mini")


class Refund(BaseModel):  # the model's tool, and what a person approves
    order: str
    cents: int


@dataclass
class Chat(Run[str]):  # a message that starts a run, whose result is a str
    text: str


@dataclass
class History:
    messages: list[ChatCompletionMessageParam] = field(default_factory=list)


@app.resource
async def openai():
    async with AsyncOpenAI() as client:
        yield client


@app.agent("support")
class Support(Agent[History]):
    def __init__(self, openai: AsyncOpenAI) -> None:
        self.openai = openai

    @handler
    async def chat(self, message: Chat, run: RunContext) -> str:
        messages = self.state.messages
        if not run.resumed:  # from the checkpoint below
            messages.append({"role": "user", "content": message.text})
        while True:
            reply = await self.run_step("model", self.call_model, run)
            messages.append(reply)
            if not reply.tool_calls:
                return reply.content or ""
            for call in reply.tool_calls:
                refund, result = Refund.model_validate_json(call.function.arguments), "Declined."
                if await run.wait_for_input(refund, response_type=bool):  # for days, if need be
                    result = await self.run_step("refund", send_refund, refund)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            await self.checkpoint()  # the history keeps the refund, even if the reply is cancelled

    async def call_model(self, run: RunContext) -> ChatCompletionMessage:
        async with self.openai.chat.completions.stream(
            model=MODEL, messages=self.state.messages, tools=[pydantic_function_tool(Refund)]
        ) as stream:
            async for event in stream:
                if event.type == "content.delta":
                    run.emit_token(event.delta)
            return (await stream.get_final_completion()).choices[0].message


async def send_refund(refund: Refund) -> str:
    headers = {"Idempotency-Key": get_idempotency_key()}  # the same after a crash
    async with httpx.AsyncClient(base_url=os.environ["PAYMENTS_URL"], timeout=60) as payments:
        response = await payments.post("/refunds", json=refund.model_dump(), headers=headers)
    return response.raise_for_status().text
