"""The questions of a run, and the checks on their answers.

A waiting run is not in memory, so an answer is checked against its question's stored JSON Schema.
"""

from functools import lru_cache
from typing import Any

import msgspec
lazy import jsonschema_rs

from farro.codec import PLAIN_CODEC, Codec, parse_external_json
from farro.codec.schema import SchemaGenerator
from farro.errors import InvalidMessage, InvalidValue, RunConflict, TooLarge
from farro.events import Event
from farro.limits import MIB
from farro.runs import InputRequest
from farro_silo.runs.queue import RunQueue
from farro_silo.store.runs import RunRecord

MAX_INPUT_BYTES = 4 * MIB
"""The maximum size of a prompt or of an answer, as JSON."""

_BOOLEAN_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


@lru_cache(maxsize=256)
def generate_response_schema(codec: Codec) -> dict[str, Any]:
    generator = SchemaGenerator()
    schema = generator.generate_schema(codec.converter)
    return {**schema, "$defs": generator.definitions} if generator.definitions else schema


def check_input_size(body: bytes, label: str) -> None:
    if len(body) > MAX_INPUT_BYTES:
        raise TooLarge(
            f"{label} takes {len(body):,} bytes as JSON; the limit is {MAX_INPUT_BYTES:,}"
        )


def format_text(value: Any) -> str:
    """Returns the plain JSON `value` as a person reads it."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def format_prompt(request: InputRequest) -> str:
    text = format_text(request.prompt)
    return f"{request.name} {text}" if isinstance(request.prompt, dict) else text


def select_request(record: RunRecord, request_id: str | None, now: float) -> InputRequest:
    """Returns the pending question `request_id`, by default the only one."""
    requests = [
        request
        for request in record.list_requests()
        if request.expires_at is None or request.expires_at > now
    ]
    matches = [request for request in requests if request_id in (None, request.id)]
    if len(matches) == 1:
        return matches[0]
    pending_ids = ", ".join(repr(request.id) for request in requests)
    if matches:
        raise RunConflict(
            f"the run {record.id} has several pending questions, so pass the request_id of one: "
            f"{pending_ids}"
        )
    raise RunConflict(
        f"the run {record.id} has no pending question"
        + (f" {request_id!r:.100}" if request_id else "")
        + (f"; it is waiting for the answer to {pending_ids}" if requests else "")
    )


def convert_text_answer(request: InputRequest, text: str) -> Any:
    """Returns what a person means by `text`: the text itself, yes or no, or JSON."""
    validator = jsonschema_rs.validator_for(request.response_schema)
    if validator.is_valid(text):
        return text
    if validator.is_valid(True):
        word = text.strip().lower()
        if word in _BOOLEAN_WORDS:
            return _BOOLEAN_WORDS[word]
        if request.response_schema == {"type": "boolean"}:
            raise InvalidMessage(f"the answer must be yes or no, not {text!r:.100}")
    try:
        return PLAIN_CODEC.decode(PLAIN_CODEC.encode(parse_external_json(text)))
    except InvalidValue, InvalidMessage:
        return text.strip()


def accept_answer(
    queue: RunQueue, record: RunRecord, request: InputRequest, value: Any, text: str
) -> None:
    """Raises `InvalidMessage`, and leaves the question pending, if `value` has the wrong type."""
    check_input_size(body := PLAIN_CODEC.encode(value), "the answer")
    validator = jsonschema_rs.validator_for(request.response_schema, validate_formats=True)
    for error in validator.iter_errors(value):
        path = "".join(
            f"[{part}]" if type(part) is int else f".{part}" for part in error.instance_path
        )
        raise InvalidMessage(f"answer{path}: {error.message:.500}", path=path)
    event = Event("answer", record.id, source=request.source, text=text, data=request.id)
    event.value = None if value is text else value
    queue.add_event(record, event)
    queue.close_input(record, request.id, body.decode())
