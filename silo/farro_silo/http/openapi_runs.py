"""Describes the routes under ``/v1/runs`` in the OpenAPI document."""

from typing import Any, get_args
from urllib.parse import quote

from farro.codec import get_codec
from farro.codec.schema import Schema, SchemaGenerator
from farro.events import Event
from farro.runs import BusyPolicy, HistoryEntry, RunState, RunStatus
from farro_silo.http import sse
from farro_silo.http.openapi_components import (
    ERROR_RESPONSES,
    IDEMPOTENCY_KEY_PARAMETER,
    TIMEOUT_PARAMETER,
    describe_json,
)
from farro_silo.http.runs import DEFAULT_POLL_SECONDS, MAX_POLL_SECONDS, RunInput
from farro_silo.system_grains.run_reader import MAX_LISTED_RUNS

_TAG = "farro.runs"
_STRING = {"type": "string"}


def _describe_parameter(
    name: str, description: str, schema: Schema, location: str = "query"
) -> dict[str, Any]:
    parameter = {"name": name, "in": location, "description": description, "schema": schema}
    return {**parameter, "required": location == "path"}


def _create_reference(cls: type) -> Schema:
    return {"$ref": f"#/components/schemas/{cls.__name__}"}


_RUN_PARAMETER = _describe_parameter(
    "run", "The run's id.", {"type": "string", "pattern": "^[0-9a-f]{32}$"}, "path"
)
_LAST_EVENT_ID_PARAMETER = _describe_parameter(
    "Last-Event-ID", "Resumes a stream after the event with this id.", _STRING, "header"
)
_AFTER_PARAMETER = _describe_parameter(
    "after", "Skips the events up to this number.", {"type": "integer", "minimum": 0}
)
_IF_BUSY_PARAMETER = _describe_parameter(
    "if_busy",
    "What happens if the agent has unfinished runs; enqueue by default.",
    {"type": "string", "enum": get_args(BusyPolicy)},
)
_POLL_PARAMETER = _describe_parameter(
    "timeout",
    f"The seconds to wait for the run to finish; {DEFAULT_POLL_SECONDS:g} by default.",
    {"type": "number", "minimum": 0, "maximum": MAX_POLL_SECONDS},
)
_LIST_PARAMETERS = [
    _describe_parameter("agent_type", "Selects the runs of one agent type.", _STRING),
    _describe_parameter("key_prefix", "Selects agents by key. It needs agent_type.", _STRING),
    _describe_parameter("state", "Selects by state.", {**_STRING, "enum": get_args(RunState)}),
    _describe_parameter(
        "since", "The earliest creation time, in Unix seconds.", {"type": "number", "minimum": 0}
    ),
    _describe_parameter("before", "The last id of the previous page.", _STRING),
    _describe_parameter(
        "limit",
        "The maximum number of runs; 100 by default.",
        {"type": "integer", "minimum": 1, "maximum": MAX_LISTED_RUNS},
    ),
]
_EVENT_RESPONSES = {
    "200": {
        "description": "Server-sent events. After `open`, the data of each is an `Event`.",
        "content": {sse.CONTENT_TYPE: {}},
    },
    "204": {"description": "The run has finished, and the client has its last event."},
}
_STARTED_SCHEMA = {"type": "object", "required": ["id"], "properties": {"id": _STRING}}


def generate_definitions() -> dict[str, Schema]:
    """Return the schemas of the classes that the routes of all runs share."""
    generator = SchemaGenerator()
    for cls in (RunStatus, HistoryEntry, Event, RunInput):
        generator.generate_schema(get_codec(cls).converter)
    # Unlike a message, this body can't have a type tag.
    del generator.definitions[RunInput.__name__]["patternProperties"]
    return generator.definitions


def build_shared_paths() -> dict[str, Any]:
    """Return the path item of each route that serves the runs of every handler."""
    status = _create_reference(RunStatus)
    statuses = describe_json("The runs.", {"type": "array", "items": status})
    history = {"type": "array", "items": _create_reference(HistoryEntry)}
    list_operation = _build_operation("list_runs", "Lists runs, newest first.", {"200": statuses})
    list_operation["parameters"] = _LIST_PARAMETERS
    operations = {
        "": _build_operation(
            "get_run", "Returns a run's status.", {"200": describe_json("The status.", status)}
        ),
        "/result": _build_result_operation("get_run_result", {}),
        "/history": _build_operation(
            "get_run_history",
            "Returns a run's steps, nested calls, inputs and attempts.",
            {"200": describe_json("The history.", history)},
        ),
        "/events": _build_operation(
            "watch_run",
            "Streams a run's events until it finishes.",
            _EVENT_RESPONSES,
            _AFTER_PARAMETER,
            _LAST_EVENT_ID_PARAMETER,
        ),
    }
    paths = {"/v1/runs": {"get": list_operation}}
    paths |= {f"/v1/runs/{{run}}{suffix}": {"get": get} for suffix, get in operations.items()}
    return paths | _build_control_paths()


def build_handler_paths(
    agent_type: str, message: str, start_operation: dict[str, Any], result_schema: Schema
) -> dict[str, Any]:
    """Return the path items that start a run of one handler, and that return its typed result."""
    result_id = f"result_{agent_type}_{message}"
    shared_ids = ("get_run", "get_run_history", "send_run_input", "cancel_run", "resume_run")
    links = {"result": result_id} | {operation_id: operation_id for operation_id in shared_ids}
    started = describe_json("The run is stored.", _STARTED_SCHEMA) | {
        "headers": {"Location": {"description": "The run's path.", "schema": _STRING}},
        "links": {
            name: {"operationId": operation_id, "parameters": {"run": "$response.body#/id"}}
            for name, operation_id in links.items()
        },
    }
    start = start_operation | {
        "parameters": [
            *start_operation["parameters"],
            _IF_BUSY_PARAMETER,
            _LAST_EVENT_ID_PARAMETER,
        ],
        "responses": {"202": started, **_EVENT_RESPONSES, **ERROR_RESPONSES},
    }
    result = _build_result_operation(result_id, result_schema) | {"tags": [agent_type]}
    type_name, message_name = quote(agent_type), quote(message)
    return {
        f"/v1/runs/{type_name}/{{key}}/{message_name}": {"post": start},
        f"/v1/runs/{{run}}/result/{type_name}/{message_name}": {"get": result},
    }


def _build_control_paths() -> dict[str, Any]:
    parameters = (IDEMPOTENCY_KEY_PARAMETER, TIMEOUT_PARAMETER)
    stored = {"204": {"description": "The change is stored."}}
    cancelled = {"200": describe_json("Whether the run was unfinished.", {"type": "boolean"})}
    body = describe_json("The answer.", _create_reference(RunInput)) | {"required": True}
    operations = {
        "input": _build_operation("send_run_input", "Answers a question.", stored, *parameters)
        | {"requestBody": body},
        "cancel": _build_operation("cancel_run", "Cancels a run.", cancelled, *parameters),
        "resume": _build_operation("resume_run", "Resumes a failed run.", stored, *parameters),
    }
    return {f"/v1/runs/{{run}}/{name}": {"post": post} for name, post in operations.items()}


def _build_result_operation(operation_id: str, result_schema: Schema) -> dict[str, Any]:
    responses = {
        "200": describe_json("The result.", result_schema),
        "202": describe_json("The run is unfinished.", _create_reference(RunStatus)),
    }
    return _build_operation(operation_id, "Waits for a run's result.", responses, _POLL_PARAMETER)


def _build_operation(
    operation_id: str, description: str, responses: dict[str, Any], *parameters: object
) -> dict[str, Any]:
    return {
        "operationId": operation_id,
        "tags": [_TAG],
        "description": description,
        "parameters": [_RUN_PARAMETER, *parameters],
        "responses": {**responses, **ERROR_RESPONSES},
    }
