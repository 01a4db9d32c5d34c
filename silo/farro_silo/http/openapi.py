"""Builds the cluster's OpenAPI 3.1 document from the handlers of its agent types."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from farro.codec.containers import TYPE_TAG
from farro.codec.schema import DEFINITIONS_PREFIX, TYPE_TAG_PATTERN, Schema
from farro.system_messages import HandlerRecord, TypeRecord
from farro_silo.http import openapi_runs
from farro_silo.http.openapi_components import (
    ERROR_RESPONSES,
    IDEMPOTENCY_KEY_PARAMETER,
    KEY_PARAMETER,
    PROBLEM_SCHEMA,
    SSE_RESPONSES,
    TIMEOUT_PARAMETER,
    describe_json,
)

_ENQUEUE_RESPONSES = {"202": {"description": "The message is stored."}}


def build_document(agent_types: Iterable[TypeRecord], requires_token: bool) -> dict[str, Any]:
    paths = openapi_runs.build_shared_paths()
    schemas: dict[str, Schema] = {"Problem": PROBLEM_SCHEMA}
    for name, schema in openapi_runs.generate_definitions().items():
        schemas[name] = _rewrite_references(_adapt_definition(schema), "")
    for agent_type in agent_types:
        # Two agent types may define different classes with the same name.
        schema_prefix = quote(agent_type.name).replace("%", "-") + "."
        for name, schema in agent_type.definitions.items():
            schemas[schema_prefix + name] = _rewrite_references(
                _adapt_definition(schema), schema_prefix
            )
        for handler in agent_type.handlers:
            paths |= _build_paths(agent_type, handler, schema_prefix)
    document: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "Farro", "version": version("farro")},
        "paths": paths,
        "components": {"schemas": schemas},
    }
    if requires_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


def _build_paths(
    agent_type: TypeRecord, handler: HandlerRecord, schema_prefix: str
) -> dict[str, Any]:
    """Return the path item of each route through which a message can reach `handler`."""

    def build_path_item(verb: str, responses: dict[str, Any], tag: str = agent_type.name) -> Any:
        request_schema = _rewrite_references(handler.message_schema, schema_prefix)
        operation = {
            "operationId": f"{verb}_{tag}_{handler.message}",
            "tags": [tag],
            "description": handler.description or agent_type.description,
            "parameters": [KEY_PARAMETER, IDEMPOTENCY_KEY_PARAMETER, TIMEOUT_PARAMETER],
            "requestBody": {
                "content": {"application/json": {"schema": request_schema}},
                "required": "required" in agent_type.get_message_schema(handler),
            },
            "responses": {**responses, **ERROR_RESPONSES},
        }
        return {"post": operation}

    type_name, message_name = quote(agent_type.name), quote(handler.message)
    call_path = f"/v1/agents/{type_name}/{{key}}/{message_name}"
    if handler.streams:
        return {call_path: build_path_item("stream", SSE_RESPONSES)}
    reply_schema = _rewrite_references(handler.reply_schema, schema_prefix)
    if handler.starts_run:
        start_operation = build_path_item("start", {})["post"]
        paths = openapi_runs.build_handler_paths(
            agent_type.name, handler.message, start_operation, reply_schema
        )
    else:
        call_responses = {"200": describe_json("The reply.", reply_schema)}
        paths = {call_path: build_path_item("call", call_responses)}
    if not handler.readonly:
        tell_path = f"/v1/inboxes/{type_name}/{{key}}/{message_name}"
        paths[tell_path] = build_path_item("tell", _ENQUEUE_RESPONSES)
        for subscription in agent_type.subscriptions:
            if not subscription.prefix:
                topic_type = subscription.topic_type
                publish_path = f"/v1/topics/{quote(topic_type)}/{{key}}/{message_name}"
                paths[publish_path] = build_path_item("publish", _ENQUEUE_RESPONSES, topic_type)
    if handler.message == "StartRun":
        run_path = f"/v1/conversations/{type_name}/{{key}}/runs"
        paths[run_path] = build_path_item("run", SSE_RESPONSES)
    return paths


def _adapt_definition(schema: Schema) -> Schema:
    """Return a class's `schema` in the form that client generators translate correctly.

    openapi-typescript applies a pattern's schema to every property, and makes a property that has
    a default required.
    """
    if "properties" not in schema:
        return schema
    adapted = dict(schema)
    adapted["properties"] = {
        name: {keyword: value for keyword, value in field.items() if keyword != "default"}
        if isinstance(field, dict)
        else field
        for name, field in schema["properties"].items()
    }
    if TYPE_TAG_PATTERN in schema.get("patternProperties", ()):
        adapted["properties"][TYPE_TAG] = adapted.pop("patternProperties")[TYPE_TAG_PATTERN]
    return adapted


def _rewrite_references(schema: Any, schema_prefix: str) -> Any:
    """Return a copy of `schema` whose references point into the document's components."""
    if isinstance(schema, dict):
        return {name: _rewrite_references(value, schema_prefix) for name, value in schema.items()}
    if isinstance(schema, list):
        return [_rewrite_references(item, schema_prefix) for item in schema]
    if isinstance(schema, str) and schema.startswith(DEFINITIONS_PREFIX):
        return f"#/components/schemas/{schema_prefix}{schema.removeprefix(DEFINITIONS_PREFIX)}"
    return schema
