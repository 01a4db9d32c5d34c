"""Responses that the real OpenAI and Anthropic clients build from mock HTTP responses.

The bodies have what providers really send: undeclared fields, nulls, missing required fields and
unknown enum values. The SDKs take seconds to import, so each is imported on first use.
"""

import dataclasses
import json
from importlib import import_module

from pydantic import BaseModel

from farro.codec import UnknownFields, get_codec

TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
CHAT_COMPLETION = {
    "id": "completion-1",
    "object": "chat.completion",
    "created": None,
    "service_tier": "unknown-tier",
    "provider": {"$type": "builtins:int", "$value": "1"},
    "choices": [
        {
            "index": 0,
            "finish_reason": "unknown_reason",
            "message": {
                "role": "assistant",
                "content": '{"total": 3}',
                "reasoning_content": "é",
                "tool_calls": [TOOL_CALL],
            },
        }
    ],
    "usage": {"prompt_tokens": 1.5, "completion_tokens": None, "$type": "usage"},
}
RESPONSE = {
    "id": "response-1",
    "created_at": 1,
    "status": "unknown_status",
    "tools": None,
    "text": {"format": {"type": "json_schema", "name": "invoice", "schema": {"type": "object"}}},
    "output": [
        {"type": "reasoning", "id": "1", "summary": []},
        {"type": "function_call", "call_id": "2", "name": "refund", "arguments": "{}"},
        {"type": "unknown_item", "payload": [1]},
        {
            "type": "message",
            "id": "3",
            "role": "assistant",
            "content": [{"type": "output_text", "text": '{"total": 3}', "annotations": None}],
        },
    ],
}
ANTHROPIC_MESSAGE = {
    "id": "message-1",
    "type": "message",
    "role": "assistant",
    "model": "unknown-model",
    "stop_reason": "unknown_reason",
    "content": [
        {"type": "thinking", "thinking": "half an emoji: \ud83d", "signature": "c2ln"},
        {"type": "text", "text": '{"total": 3}'},
        {"type": "tool_use", "id": "1", "name": "refund", "input": {"order": 10**30}},
        {"type": "unknown_block", "payload": [1]},
    ],
    "usage": {"input_tokens": 1, "output_tokens": None},
}


class Invoice(BaseModel):
    total: int


def create_client(class_path, body, requests=None):
    """Returns a client that gets `body` for each request, and appends its JSON to `requests`."""
    package_name, class_name = class_path.split(".")
    package = import_module(package_name)
    httpx = import_module(package.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0])

    def handle_request(request):
        if requests is not None:
            requests.append(json.loads(request.content))
        headers = {"content-type": "application/json", "x-request-id": "1", "request-id": "1"}
        return httpx.Response(200, content=json.dumps(body), headers=headers)

    return getattr(package, class_name)(
        api_key="test",
        base_url="http://127.0.0.1",
        http_client=httpx.Client(transport=httpx.MockTransport(handle_request)),
    )


def create_chat_completion():
    client = create_client("openai.OpenAI", CHAT_COMPLETION)
    return client.chat.completions.create(model="test", messages=[])


def describe_classes(value):
    """Returns the class of `value` and of everything in it, which `==` doesn't always compare."""
    if isinstance(value, list | tuple):
        children = dict(enumerate(value))
    elif isinstance(value, BaseModel):
        children = dict(value)
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        children = value if isinstance(value, dict) else {}
    return type(value), {key: describe_classes(child) for key, child in children.items()}


def assert_round_trip(annotation, value):
    """Decodes `value` as a message and as a state, and returns the decoded state."""
    codec = get_codec(annotation)
    body = codec.encode(value)
    for unknown in (None, UnknownFields()):
        decoded = codec.decode(body, unknown)
        assert decoded == value
        assert describe_classes(decoded) == describe_classes(value)
        assert codec.encode(decoded, unknown) == body
    return decoded
