"""Parses the parts of a request that several endpoints share, and creates JSON responses."""

from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from farro.codec import parse_external_json
from farro.errors import InvalidMessage, TooLarge, UnknownAgentType
from farro.ids import check_agent_type, check_key, format_agent_address
from farro.limits import MAX_VALUE_BYTES
from farro.system_messages import RESERVED_PREFIX
from farro_client.tracing import select_trace_headers

_QUERY_NUMBER_LIMIT = 2**62
_DEFAULT_PAGE_SIZE = 100


def parse_key(request: web.Request) -> str:
    """Return the agent's key or the topic's source.

    A URL's path cannot contain the keys ``.`` and ``..``, so ``?key=`` overrides the path's key.
    """
    if "%" in request.raw_path:
        try:
            unquote(request.raw_path, errors="strict")
        except UnicodeDecodeError:  # aiohttp would decode different URLs to the same key.
            raise InvalidMessage("the URL's percent-encoded bytes are not valid UTF-8") from None
    if request.query_string and "key" in request.query:
        return request.query["key"]
    return request.match_info["key"]


def parse_agent_address(request: web.Request) -> str:
    return build_agent_address(request.match_info["type"], parse_key(request))


def build_agent_address(agent_type: str, key: str) -> str:
    """Validate `agent_type` and `key`, which an HTTP client supplied, and join them."""
    check_agent_type(agent_type)
    # HTTP requests go through the silo's own router, which has privileges that a client lacks.
    if agent_type.startswith(RESERVED_PREFIX):
        raise UnknownAgentType(f"{agent_type} is a system agent type, and is not served over HTTP")
    return format_agent_address(f"{agent_type}/{key}")


def parse_timeout(request: web.Request) -> float | None:
    return parse_query_number(request, "timeout", float) if request.query_string else None


def parse_query_number[T: (int, float)](
    request: web.Request, name: str, number_type: type[T]
) -> T | None:
    """Return the non-negative query parameter `name`, or None if it is absent."""
    if (text := request.query.get(name)) is None:
        return None
    try:
        value = msgspec.convert(text, number_type, strict=False)
    except msgspec.ValidationError:
        value = None
    if value is None or not 0 <= value < _QUERY_NUMBER_LIMIT:
        expected = "an integer" if number_type is int else "a number"
        raise InvalidMessage(
            f"query parameter {name} is {text[:100]!r}; expected {expected} from 0 to below 2**62"
        )
    return value


def parse_limit(request: web.Request) -> int:
    limit = parse_query_number(request, "limit", int)
    return _DEFAULT_PAGE_SIZE if limit is None else limit


def parse_query_choice(request: web.Request, name: str, choices: tuple[Any, ...]) -> Any:
    """Return the query parameter `name`, which must be in `choices`, or None if it is absent."""
    if (text := request.query.get(name)) is not None and text not in choices:
        raise InvalidMessage(
            f"query parameter {name} is {text[:100]!r}; expected one of {', '.join(choices)}"
        )
    return text


def parse_idempotency_key(request: web.Request) -> str | None:
    if (key := request.headers.get("Idempotency-Key")) is not None:
        key = key.strip('"')
        check_key(key, "an idempotency key")
    return key


def parse_trace_headers(request: web.Request) -> dict[str, str] | None:
    if "traceparent" not in request.headers:
        return None
    return select_trace_headers(request.headers)


async def read_body(request: web.Request) -> bytes:
    """Return the body of `request`, or ``{}`` if the body is empty."""
    if (request.content_length or 0) > MAX_VALUE_BYTES:
        raise TooLarge(
            f"the request body is {request.content_length:,} bytes;"
            f" the limit is {MAX_VALUE_BYTES:,}"
        )
    return await request.read() or b"{}"


async def read_json(request: web.Request) -> Any:
    return parse_external_json(await read_body(request))


async def read_object[T](request: web.Request, object_type: type[T]) -> T:
    """Return the body of `request` as an `object_type`."""
    try:
        return msgspec.convert(await read_json(request), object_type)
    except msgspec.ValidationError as error:
        raise InvalidMessage(str(error)) from None


def create_json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
