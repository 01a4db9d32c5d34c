"""The parameters and responses that several operations of the OpenAPI document share."""

from typing import Any

from farro.limits import DEFAULT_TIMEOUT, MAX_KEY_BYTES, MAX_TIMEOUT
from farro_silo.http import problem_details, sse

KEY_PARAMETER = {
    "name": "key",
    "in": "path",
    "required": True,
    "description": f"Any string of 1 to {MAX_KEY_BYTES:,} bytes of UTF-8.",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_KEY_BYTES},
}
IDEMPOTENCY_KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A message that is resent with the same key takes effect only once.",
    "schema": {"type": "string", "pattern": f"^[!#-~]{{1,{MAX_KEY_BYTES}}}$"},
}
TIMEOUT_PARAMETER = {
    "name": "timeout",
    "in": "query",
    "description": f"The timeout in seconds; {DEFAULT_TIMEOUT:g} by default.",
    "schema": {"type": "number", "exclusiveMinimum": 0, "maximum": MAX_TIMEOUT},
}
PROBLEM_SCHEMA = {
    "type": "object",
    "required": ["title", "status", "detail"],
    "properties": {
        **{name: {"type": "string"} for name in ("title", "detail")},
        "status": {"type": "integer"},
        "path": {"type": "string", "description": "The path of the invalid field."},
        "error": {"type": "string", "description": "The class of the handler's exception."},
    },
}
_ERROR_RESPONSE = {
    "description": "The request failed.",
    "content": {problem_details.CONTENT_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
SSE_RESPONSES = {"200": {"description": "Server-sent events.", "content": {sse.CONTENT_TYPE: {}}}}
ERROR_RESPONSES = {"4XX": _ERROR_RESPONSE, "5XX": _ERROR_RESPONSE}


def describe_json(description: str, schema: Any) -> dict[str, Any]:
    """Return a response or a request body whose content is JSON."""
    return {"description": description, "content": {"application/json": {"schema": schema}}}
