"""Parses a CloudEvent, and finds the message class that it stands for."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import web

from farro.errors import InvalidMessage, NoHandler
from farro.ids import TopicId
from farro_client.protocol.idempotency import compute_digest
from farro_silo.http import requests
from farro_silo.store.registry_cache import RegistryCache

_is_version_or_extension = re.compile(
    r"v?\d+(?:(?:alpha|beta)\d*)?|json|schema|ya?ml|avsc|proto"
).fullmatch


class CloudEvent(NamedTuple):
    """The parts of a CloudEvent that Farro uses."""

    topic: TopicId
    deduplication_key: str
    """A hash of `source` and `id`, which alone identify the event."""
    candidate_names: list[str]
    """The names that the event's message class may have, most specific first."""
    data: Any


async def read_cloud_event(request: web.Request) -> CloudEvent:
    """Read and validate a CloudEvent in structured or binary mode."""
    event = await requests.read_json(request)
    if request.content_type != "application/cloudevents+json":
        attributes = {
            name.lower().removeprefix("ce-"): _decode_header(name, value)
            for name, value in request.headers.items()
            if name.lower().startswith("ce-")
        }
        event = attributes | {"data": event}
    if not isinstance(event, dict) or event.get("specversion") != "1.0":
        raise InvalidMessage(
            "CloudEvent.specversion: expected 1.0, in the body or in the ce-specversion header",
            path=".specversion",
        )
    for name in ("id", "source", "type"):
        if not (isinstance(event.get(name), str) and event[name]):
            raise InvalidMessage(f"CloudEvent.{name}: this field is required", path=f".{name}")
    if "data_base64" in event:
        raise InvalidMessage(
            "CloudEvent.data_base64: only JSON data is supported", path=".data_base64"
        )
    identity = (event[name].encode(errors="surrogatepass") for name in ("source", "id"))
    return CloudEvent(
        TopicId(event["type"], event.get("subject") or event["source"]),
        compute_digest("cloudevent", *identity),
        _list_candidate_names(event["type"], str(event.get("dataschema") or "")),
        event.get("data", {}),
    )


def select_message_name(event: CloudEvent, registry: RegistryCache) -> str:
    """Return the name of the message class as which `event` is published.

    Raise `NoHandler` if the event's topic has subscribers, and all of them would ignore it.
    """
    subscribers = sorted(registry.subscriptions.match(event.topic.type))
    records = [registry.types[name] for name in subscribers if name in registry.types]
    handled_names = sorted({name for record in records for name in record.messages})
    for candidate in event.candidate_names:
        if candidate in handled_names:
            return candidate
        for name in handled_names:
            if _to_pascal_case(name).lower() == _to_pascal_case(candidate).lower():
                return name
    name = event.candidate_names[0]
    if any(record.catch_all for record in records):
        return name
    if not subscribers or len(records) < len(subscribers):
        return _to_pascal_case(name)  # The subscriber that will receive it is not declared yet.
    raise NoHandler(
        f"no subscriber of {event.topic.type} ({', '.join(subscribers)}) handles a message named "
        f"{name!r:.80}; end the CloudEvent's dataschema or type with one of: "
        f"{', '.join(handled_names)}"
    )


def _decode_header(name: str, value: str) -> str:
    """Remove HTTP's quoting and then the percent-encoding, as CloudEvents' HTTP binding says."""
    if quoted := re.fullmatch(r'"((?:[^"\\]|\\.)*)"', value):
        value = re.sub(r"\\(.)", r"\1", quoted[1])
    try:
        return unquote(value, errors="strict")
    except UnicodeDecodeError:
        raise InvalidMessage(
            f"the percent-encoded bytes of the header {name} are not valid UTF-8"
        ) from None


def _list_candidate_names(event_type: str, schema_uri: str) -> list[str]:
    names = []
    for text in (re.sub(r"\?[^#]*", "", schema_uri), event_type):
        words = [
            word
            for word in re.split(r"[/.:#]", text)
            if word and not _is_version_or_extension(word)
        ]
        names += words[-1:]
        # A protobuf message's name contains dots.
        names += filter(None, [text.rpartition("/")[2]])
    return names


def _to_pascal_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in re.split(r"[-_]", name)) or name
