"""Makes pydantic write and read a datetime's zone name, in the form that `DateTimeConverter` uses.

Pydantic's own JSON has only the UTC offset, which loses the zone's daylight-saving rules.
"""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from farro.codec.converter import ConversionError
from farro.codec.datetimes import DateTimeConverter, get_zone_name

_ZONED_DATETIME = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)\[[\w/+-]+\]"
_is_zoned_datetime = re.compile(_ZONED_DATETIME).fullmatch
_search_zoned_datetime = re.compile(f'"{_ZONED_DATETIME}"'.encode()).search

# These keys of a core schema hold the user's values, which may resemble schemas.
_VALUE_KEYS = frozenset({"default", "metadata", "expected"})

_DATETIME_CONVERTER = DateTimeConverter()


def contains_zoned_datetime(body: bytes) -> bool:
    return b']"' in body and _search_zoned_datetime(body) is not None


class ZonedModelCodec:
    """A serializer and a validator for the core `schema`, whose datetimes keep their zone names."""

    def __init__(self, schema: Any) -> None:
        pydantic_core = import_module("pydantic_core")
        # A prebuilt serializer or validator is the class's own, and ignores the rewritten schema.
        self.serializer = pydantic_core.SchemaSerializer(
            transform_schema(schema, _add_zone_serializer), _use_prebuilt=False
        )
        self.validator = pydantic_core.SchemaValidator(
            transform_schema(schema, _add_zone_validator), _use_prebuilt=False
        )


def transform_schema(node: Any, transform: Callable[[dict[str, Any]], Any]) -> Any:
    """Returns a copy of the core schema `node`, with `transform` applied to each nested schema."""
    if type(node) in (list, tuple):
        return type(node)(transform_schema(item, transform) for item in node)
    if type(node) is not dict:
        return node
    is_schema = isinstance(node.get("type"), str)
    schema = {
        key: item if is_schema and key in _VALUE_KEYS else transform_schema(item, transform)
        for key, item in node.items()
    }
    return transform(schema) if is_schema else schema


def _add_zone_serializer(schema: dict[str, Any]) -> Any:
    if schema["type"] == "datetime" and "serialization" not in schema:
        core_schema = import_module("pydantic_core.core_schema")
        schema["serialization"] = core_schema.wrap_serializer_function_ser_schema(
            _serialize_datetime, when_used="json"
        )
    return schema


def _add_zone_validator(schema: dict[str, Any]) -> Any:
    core_schema = import_module("pydantic_core.core_schema")
    if schema["type"] == "datetime":
        reference = schema.pop("ref", None)
        return core_schema.union_schema(
            [schema, core_schema.no_info_before_validator_function(_parse_datetimes, schema)],
            mode="left_to_right",
            custom_error_type="zoned_datetime",
            custom_error_message="Input should be a valid datetime, in a known time zone",
            ref=reference,
        )
    if schema.get("custom_init"):
        # Pydantic passes the input to the model's `__init__`, which uses the class's own validator.
        reference = schema.pop("ref", None)
        return core_schema.no_info_before_validator_function(
            _parse_datetimes, schema, ref=reference
        )
    return schema


def _serialize_datetime(value: Any, serialize_default: Any) -> Any:
    if get_zone_name(value):
        return _DATETIME_CONVERTER.dump(value, None)
    return serialize_default(value)


def _parse_datetimes(data: Any) -> Any:
    """Returns a copy of the JSON `data` in which each zoned datetime's text is a `datetime`."""
    if type(data) is dict:
        return {_parse_datetimes(key): _parse_datetimes(item) for key, item in data.items()}
    if type(data) is list:
        return [_parse_datetimes(item) for item in data]
    if type(data) is not str or not _is_zoned_datetime(data):
        return data
    try:
        return _DATETIME_CONVERTER.load(data, None)
    except ConversionError as error:
        raise ValueError(error.reason) from None
