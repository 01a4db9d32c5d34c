"""A fake of OpenAI's chat completions API. A reply depends only on its request."""

import asyncio
import json
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web
from aiohttp.typedefs import Handler


@dataclass
class ToolCall:
    """A reply that calls the tool `name`."""

    name: str
    arguments: dict[str, Any]


Reply = str | ToolCall
Script = dict[str, list[Reply] | Callable[[str], Reply]]
"""Maps a substring of a request's first message to that speaker's replies, of which the last one
repeats, or to a function that computes the reply from the request's last message."""


async def start_local_server(path: str, handle_post: Handler) -> tuple[web.AppRunner, str]:
    """Serves POST requests to `path` on a free port. Returns the runner and the base URL."""
    server = web.Application()
    server.router.add_post(path, handle_post)
    runner = web.AppRunner(server, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    listening_socket = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listening_socket).start()
    return runner, f"http://127.0.0.1:{listening_socket.getsockname()[1]}"


class ScriptedModel:
    """An HTTP server that replies from `script`, and records each request.

    The streamed request number `stall_at` blocks after its first word until its client disconnects.
    """

    def __init__(self, script: Script, stall_at: int | None = None) -> None:
        self.requests: list[dict[str, Any]] = []
        self._script = script
        self._stall_at = stall_at

    async def __aenter__(self) -> Self:
        self._runner, url = await start_local_server(
            "/v1/chat/completions", self._handle_completion
        )
        self.url = f"{url}/v1"
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._runner.cleanup()

    def should_stall(self, request_number: int) -> bool:
        return request_number == self._stall_at

    def _select_reply(self, messages: list[dict[str, Any]]) -> Reply:
        for substring, replies in self._script.items():
            if substring in messages[0]["content"]:
                if callable(replies):
                    return replies(messages[-1]["content"])
                reply_count = sum(message["role"] == "assistant" for message in messages)
                return replies[min(reply_count, len(replies) - 1)]
        raise web.HTTPBadRequest(text=f"the script has no entry for {messages[0]['content']!r}")

    async def _handle_completion(self, request: web.Request) -> web.StreamResponse:
        request_body = await request.json()
        self.requests.append(request_body)
        request_number, reply = len(self.requests), self._select_reply(request_body["messages"])
        if isinstance(reply, ToolCall):
            function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
            call = {
                "index": 0,
                "id": f"call-{request_number}",
                "type": "function",
                "function": function,
            }
            message_fields, finish_reason = {"tool_calls": [call]}, "tool_calls"
            deltas = [message_fields]
        else:
            message_fields, finish_reason = {"content": reply}, "stop"
            deltas = [{"content": word} for word in re.findall(r"\s*\S+", reply)]

        def encode_response(object_type: str, **choice: Any) -> str:
            token_count = len(deltas)
            usage = {
                "prompt_tokens": 0,
                "completion_tokens": token_count,
                "total_tokens": token_count,
            }
            metadata = {
                "id": f"chat-{request_number}",
                "object": object_type,
                "created": 0,
                "model": request_body["model"],
            }
            return json.dumps({**metadata, "choices": [{"index": 0, **choice}], "usage": usage})

        if not request_body.get("stream"):
            message = {"role": "assistant", **message_fields}
            text = encode_response("chat.completion", message=message, finish_reason=finish_reason)
            return web.json_response(text=text)
        deltas[0] = {"role": "assistant", **deltas[0]}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for delta in [*deltas, {}]:
            text = encode_response(
                "chat.completion.chunk", delta=delta, finish_reason=None if delta else finish_reason
            )
            await response.write(f"data: {text}\n\n".encode())
            if self.should_stall(request_number):
                await asyncio.Future()
        await response.write(b"data: [DONE]\n\n")
        return response
