"""Represents, as plain JSON, the values that AutoGen accepts and that Farro's JSON can't hold.

Each such value becomes ``{"$farro": [kind, payload]}``. The kinds are stored in snapshots and
events, so they must not change.
"""

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from autogen_core import Image
from pydantic_core import to_jsonable_python

from farro.codec.json_data import MAX_INTEGER, MIN_INTEGER

ESCAPE_KEY = "$farro"

_SURROGATE = re.compile("[\ud800-\udfff]")
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "text": lambda payload: b64decode(payload).decode(errors="surrogatepass"),
    "bytes": b64decode,
    "integer": lambda payload: int(payload, 16),
    "float": float,
    "tuple": lambda payload: tuple(unescape_value(payload)),
    "image": Image.from_base64,
    "items": lambda payload: {unescape_value(key): unescape_value(item) for key, item in payload},
}


def escape_value(value: Any, convert_unknown: Callable[[Any], Any] = lambda value: value) -> Any:
    """Returns an escaped copy of `value`. `convert_unknown` maps each object of another type."""
    match value:
        case str() if _has_surrogate(value):
            return _create_escape("text", b64encode(value.encode(errors="surrogatepass")).decode())
        case int() if not MIN_INTEGER <= value <= MAX_INTEGER:
            return _create_escape("integer", hex(value))
        case float() if not math.isfinite(value):
            return _create_escape("float", str(value))
        case str() | int() | float() | None:
            return value
        case list():
            return [escape_value(item, convert_unknown) for item in value]
        case dict() if all(map(_is_plain_key, value)):
            return {key: escape_value(item, convert_unknown) for key, item in value.items()}
        case dict():
            pairs = [list(pair) for pair in value.items()]
            return _create_escape("items", escape_value(pairs, convert_unknown))
        case tuple():
            return _create_escape("tuple", escape_value(list(value), convert_unknown))
        case bytes():
            return _create_escape("bytes", b64encode(value).decode())
        case Image():
            return _create_escape("image", value.to_base64())
    return convert_unknown(value)


def convert_object(value: Any) -> Any:
    """Returns the JSON form of `value`, or its `repr` if it has none."""
    if isinstance(value, set | frozenset):
        return sorted(escape_value(list(value), convert_object), key=repr)
    # Pydantic would consume an iterator.
    if not isinstance(value, Iterator):
        with suppress(ValueError):
            return escape_value(to_jsonable_python(value))
    # An address would differ in each process, so a memory entry would never match its copy.
    return escape_value(re.sub(r" at 0x[0-9a-f]+", "", repr(value)))


def unescape_value(data: Any) -> Any:
    """Returns the value from which `escape_value` produced `data`."""
    if type(data) is list:
        return [unescape_value(item) for item in data]
    if type(data) is not dict:
        return data
    match data.get(ESCAPE_KEY):
        case [str(kind), payload] if len(data) == 1 and kind in _DECODERS:
            return _DECODERS[kind](payload)
    return {key: unescape_value(item) for key, item in data.items()}


def replace_surrogates(text: str) -> str:
    """Returns `text` for display, with U+FFFD instead of each lone surrogate."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _has_surrogate(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def _is_plain_key(key: Any) -> bool:
    return isinstance(key, str) and key != ESCAPE_KEY and not _has_surrogate(key)


def _create_escape(kind: str, payload: Any) -> dict[str, Any]:
    return {ESCAPE_KEY: [kind, payload]}
