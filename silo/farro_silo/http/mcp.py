"""Serves the handlers marked ``tool=True`` over MCP's streamable HTTP, with no sessions."""

from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from farro import FarroError, InvalidMessage, RawMessage
from farro.codec import PLAIN_CODEC
from farro.codec.schema import DEFINITIONS_PREFIX, Schema
from farro.system_messages import HandlerRecord, TypeRecord
from farro_client.protocol.frames import Envelope, sanitize_error_text
from farro_client.tracing import select_trace_headers
from farro_silo.http import problem_details, requests
from farro_silo.http.backend import Backend

_PROTOCOL_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")

# The error codes of JSON-RPC 2.0.
_PARSE_ERROR = -32700
_INVALID_REQUEST = -32600
_METHOD_NOT_FOUND = -32601
_INVALID_PARAMS = -32602
# MCP's own error code, after which a client negotiates one of the supported versions.
_UNSUPPORTED_PROTOCOL_VERSION = -32022


class _JsonRpcError(Exception):
    """An error that is reported in the `error` member of a JSON-RPC response."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Tool(NamedTuple):
    """A handler that is served as an MCP tool, and the agent type that it belongs to."""

    agent_type: TypeRecord
    handler: HandlerRecord

    @property
    def message_schema(self) -> Schema:
        return self.agent_type.get_message_schema(self.handler)

    @property
    def key_argument(self) -> str:
        """The name of the argument that holds the agent's key, which no message field has."""
        return "agent_key" if "key" in self.message_schema.get("properties", ()) else "key"


class McpHandlers:
    """The handler of ``/mcp``, and of each JSON-RPC method that it supports."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def handle_rpc(self, request: web.Request) -> web.Response:
        try:
            rpc = await requests.read_json(request)
        except InvalidMessage as error:
            return _create_error_response(None, _PARSE_ERROR, str(error), status=400)
        if not isinstance(rpc, dict) or not isinstance(rpc.get("params", {}), dict):
            message = "the body must be one JSON-RPC request, whose params is an object"
            return _create_error_response(None, _INVALID_REQUEST, message, status=400)
        protocol_version = request.headers.get("MCP-Protocol-Version", _PROTOCOL_VERSIONS[-1])
        if protocol_version not in _PROTOCOL_VERSIONS and rpc.get("method") != "initialize":
            return _create_version_error_response(rpc.get("id"), protocol_version)
        if "id" not in rpc or "method" not in rpc:
            return web.Response(status=202)  # A notification or a response needs no reply.
        try:
            result = await self._dispatch_method(request, rpc["method"], rpc.get("params", {}))
        except _JsonRpcError as error:
            return _create_error_response(rpc["id"], error.code, str(error))
        return requests.create_json_response({"jsonrpc": "2.0", "id": rpc["id"], "result": result})

    async def _dispatch_method(
        self, request: web.Request, method: Any, params: dict[str, Any]
    ) -> Any:
        match method:
            case "initialize":
                protocol_version = params.get("protocolVersion")
                if protocol_version not in _PROTOCOL_VERSIONS:
                    protocol_version = _PROTOCOL_VERSIONS[0]
                return {
                    "protocolVersion": protocol_version,
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "farro", "version": version("farro")},
                }
            case "ping":
                return {}
            case "tools/list":
                tools = await self._fetch_tools()
                return {"tools": [_describe_tool(name, tool) for name, tool in tools.items()]}
            case "tools/call":
                name, arguments = str(params.get("name")), params.get("arguments") or {}
                if (tool := (await self._fetch_tools()).get(name)) is None:
                    raise _JsonRpcError(_INVALID_PARAMS, f"no tool is named {name[:100]!r}")
                if not isinstance(arguments, dict):
                    raise _JsonRpcError(
                        _INVALID_PARAMS, f"the arguments of tool {name!r} must be an object"
                    )
                return await self._call_tool(tool, arguments, _parse_trace_context(request, params))
        raise _JsonRpcError(_METHOD_NOT_FOUND, "Method not found")

    async def _fetch_tools(self) -> dict[str, _Tool]:
        return {
            f"{agent_type.name}_{handler.message}": _Tool(agent_type, handler)
            for agent_type in await self._backend.fetch_types()
            for handler in agent_type.handlers
            if handler.tool
        }

    async def _call_tool(
        self, tool: _Tool, arguments: dict[str, Any], trace_headers: dict[str, str] | None
    ) -> dict[str, Any]:
        try:
            key = arguments.pop(tool.key_argument, None)
            if not isinstance(key, str):
                raise InvalidMessage(f"{tool.key_argument}: expected the agent's key, as a string")
            address = requests.build_agent_address(tool.agent_type.name, key)
            message = RawMessage(tool.handler.message, arguments)
            envelope = Envelope(headers=trace_headers)
            reply = PLAIN_CODEC.decode(await self._backend.send_request(address, message, envelope))
        except FarroError as error:
            detail = problem_details.build_problem(error)["detail"]
            return {"content": [{"type": "text", "text": detail}], "isError": True}
        text = reply if isinstance(reply, str) else msgspec.json.encode(reply).decode()
        return {
            "content": [{"type": "text", "text": text}],
            "structuredContent": reply if isinstance(reply, dict) else {"result": reply},
        }


def _parse_trace_context(request: web.Request, params: dict[str, Any]) -> dict[str, str] | None:
    """Return the trace context in the call's ``_meta``, or else that in the HTTP headers."""
    if isinstance(metadata := params.get("_meta"), dict):
        strings = {name: value for name, value in metadata.items() if isinstance(value, str)}
        if "traceparent" in (trace_headers := select_trace_headers(strings)):
            return trace_headers
    return requests.parse_trace_headers(request)


def _describe_tool(name: str, tool: _Tool) -> dict[str, Any]:
    agent_type, message_schema = tool.agent_type, tool.message_schema
    key_schema = {
        "type": "string",
        "description": f"The key of the {agent_type.name} agent to call.",
    }
    input_schema = {
        "type": "object",
        "properties": {tool.key_argument: key_schema, **message_schema.get("properties", {})},
        "required": [tool.key_argument, *message_schema.get("required", ())],
    }
    if DEFINITIONS_PREFIX in str(input_schema):
        input_schema["$defs"] = agent_type.definitions
    description = (
        tool.handler.description or message_schema.get("description") or agent_type.description
    )
    return {
        "name": name,
        "description": description,
        "inputSchema": input_schema,
        "annotations": {"readOnlyHint": tool.handler.readonly},
    }


def _create_version_error_response(request_id: Any, protocol_version: str) -> web.Response:
    error = {
        "code": _UNSUPPORTED_PROTOCOL_VERSION,
        "message": f"MCP-Protocol-Version is {protocol_version!a:.80}; "
        f"the supported versions are {', '.join(_PROTOCOL_VERSIONS)}",
        "data": {
            "supported": _PROTOCOL_VERSIONS,
            "requested": sanitize_error_text(protocol_version),
        },
    }
    return requests.create_json_response({"jsonrpc": "2.0", "id": request_id, "error": error}, 400)


def _create_error_response(
    request_id: Any, code: int, message: str, status: int = 200
) -> web.Response:
    body = {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
    return requests.create_json_response(body, status)
