"""Converts errors to problem details (``application/problem+json``, RFC 9457)."""

from typing import Any

import msgspec
from aiohttp import web

from farro import errors
from farro_client.protocol.frames import sanitize_error_text

CONTENT_TYPE = "application/problem+json"

# An error gets the status of the first class that it is an instance of.
_STATUS_BY_ERROR_CLASS: dict[type[Exception], int] = {
    errors.InvalidMessage: 400,
    errors.Unauthorized: 403,
    errors.UnknownAgentType: 404,
    errors.NoHandler: 404,
    errors.RunNotFound: 404,
    errors.CallCycle: 409,
    errors.RunConflict: 409,
    errors.RunCancelled: 409,
    errors.TooLarge: 413,
    errors.IdempotencyKeyReused: 422,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
    errors.OutcomeUnknown: 502,
    errors.FarroError: 500,
}


def build_problem(error: errors.FarroError) -> dict[str, Any]:
    """Return the problem details of `error`. A handler's traceback is logged, and not included."""
    status = next(
        status
        for error_class, status in _STATUS_BY_ERROR_CLASS.items()
        if isinstance(error, error_class)
    )
    problem = {
        "title": type(error).__name__,
        "status": status,
        "detail": sanitize_error_text(str(error)),
    }
    if isinstance(error, errors.AgentError):
        problem["error"] = error.type
    elif isinstance(error, errors.InvalidMessage) and error.path:
        problem["path"] = sanitize_error_text(error.path.removeprefix("."))
    return problem


def create_problem_response(error: errors.FarroError | web.HTTPException) -> web.Response:
    headers = {}
    problem: dict[str, Any]
    if isinstance(error, web.HTTPException):
        detail = (error.text or "").strip()
        problem = {"title": error.reason, "status": error.status, "detail": detail}
        if "Allow" in error.headers:
            headers["Allow"] = error.headers["Allow"]
    else:
        problem = build_problem(error)
    status = problem["status"]
    if status in (429, 503):
        headers["Retry-After"] = "1"
    elif status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.Response(
        body=msgspec.json.encode(problem), status=status, headers=headers, content_type=CONTENT_TYPE
    )
