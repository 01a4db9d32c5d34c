"""The agent of support.py behind FastAPI, with a reminder and two subscribers to its events."""

import asyncio
import json
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import aiohttp
import uvicorn
from endpoint import open_endpoint
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from payment_server import PaymentServer
from scripted_model import ToolCall
from support import Chat, Support, openai

from farro import Agent, AgentId, App, Context, RunContext, handler
from farro_silo.testing import LocalCluster

COMPLAINT = "Order A-17 arrived damaged. Please refund its 1250 cents."
FOLLOW_UP = "Is there anything else that I can do?"
FOLLOW_UP_DELAY = 1
SCRIPT = {
    COMPLAINT: [ToolCall("Refund", {"order": "A-17", "cents": 1250}), "Your refund is on its way."]
}

app = App()
app.resource(openai)


@dataclass
class Line:
    """One message of a chat."""

    role: str
    content: str


@dataclass
class FollowUp:
    """The reminder that fires `FOLLOW_UP_DELAY` seconds after the latest reply."""


@dataclass
class Approval:
    """A person's answer to the question `request_id`."""

    request_id: str
    is_approved: bool


@app.agent("support")
class SupportBot(Support):
    """One user's chat, whose lines are published when their run completes."""

    @handler
    async def chat(self, message: Chat, run: RunContext) -> str:
        reply = await super().chat(message, run)
        await self.publish(f"chat/{self.id.key}", Line("user", message.text))
        await self.publish(f"chat/{self.id.key}", Line("assistant", reply))
        await self.remind("follow-up", FollowUp(), after=FOLLOW_UP_DELAY)
        return reply

    @handler
    async def send_follow_up(self, message: FollowUp) -> None:
        self.state.messages.append({"role": "assistant", "content": FOLLOW_UP})
        await self.publish(f"chat/{self.id.key}", Line("assistant", FOLLOW_UP))


@app.agent("printer", topics=["chat"])
class Printer(Agent):
    """Prints each line of a chat."""

    @handler
    async def print_line(self, line: Line) -> None:
        print(f"[printer] {self.id.key} {line.role}: {line.content}")


@app.agent("archivist", topics=["chat"])
class Archivist(Agent):
    """Appends each line of a chat to the file `archive`."""

    def __init__(self, archive: Path) -> None:
        self.archive = archive

    @handler
    def archive_line(self, line: Line, ctx: Context) -> None:  # A plain def runs on a thread.
        # A crash can repeat a write, so each line has an id for deduplication.
        with self.archive.open("a", encoding="utf-8") as file:
            print(ctx.message_id, self.id.key, line.role, repr(line.content), file=file)


def create_web_app(client) -> FastAPI:
    """A real service must also check who may read each run, and who may approve a refund."""
    web_app = FastAPI()

    @web_app.post("/chat/{user}")
    async def start_chat(user: str, message: Chat) -> str:
        return (await client.start_run(AgentId("support", user), message)).id

    @web_app.get("/runs/{run_id}")
    async def stream_events(run_id: str, after: int = 0) -> StreamingResponse:
        events = client.get_run(run_id).stream_events(after)
        lines = (f"{json.dumps(asdict(event))}\n" async for event in events)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    @web_app.post("/runs/{run_id}")
    async def send_approval(run_id: str, answer: Approval) -> None:
        await client.get_run(run_id).send_input(answer.is_approved, request_id=answer.request_id)

    return web_app


@asynccontextmanager
async def serve_web_app(web_app: FastAPI) -> AsyncIterator[str]:
    listening_socket = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(web_app, log_level="warning"))
    server_task = asyncio.create_task(server.serve([listening_socket]))
    try:
        yield f"http://127.0.0.1:{listening_socket.getsockname()[1]}"
    finally:
        server.should_exit = True
        await server_task


async def read_events(
    browser: aiohttp.ClientSession, run_id: str, after: int
) -> AsyncIterator[dict[str, Any]]:
    """Prints and yields the run's events after the number `after`. A token has the number 0."""
    async with browser.get(f"/runs/{run_id}", params={"after": after}) as response:
        async for line in response.content:
            event = json.loads(line)
            print(f"[browser] {event['number']} {event['kind']}: {event['text'] or event['name']}")
            yield event


async def simulate_browser(url: str) -> None:
    """Closes the tab at each question, and then approves it and reads the events that follow."""
    async with aiohttp.ClientSession(url, raise_for_status=True) as browser:
        async with browser.post("/chat/alice", json={"text": COMPLAINT}) as response:
            run_id, last_number = await response.json(), 0
        while True:
            async with aclosing(read_events(browser, run_id, last_number)) as events:
                async for event in events:
                    if event["kind"] == "failure":
                        raise RuntimeError(f"the run {run_id} failed: {event['text']}")
                    if event["kind"] == "question":
                        break
                else:
                    return
            last_number, approval = event["number"], Approval(event["data"], is_approved=True)
            print(f"[browser] closes the tab, approves, and reconnects after event {last_number}")
            async with browser.post(f"/runs/{run_id}", json=asdict(approval)):
                pass


async def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        app.provide("archive", archive := Path(directory, "events.log"))
        async with (
            open_endpoint(SCRIPT),
            PaymentServer() as payments,
            LocalCluster(app) as cluster,
            serve_web_app(create_web_app(cluster.client)) as url,
            cluster.client.listen("chat", Line) as lines,
        ):
            os.environ["PAYMENTS_URL"] = payments.url
            await simulate_browser(url)
            while (await anext(lines)).message.content != FOLLOW_UP:
                pass
            while any((await cluster.client.backlog()).waiting.values()):
                await asyncio.sleep(0.05)
            for line in archive.read_text(encoding="utf-8").splitlines():
                print(f"[{archive.name}] {line}")
            print("[payments]", list(payments.refunds.values()))


if __name__ == "__main__":
    asyncio.run(main())
