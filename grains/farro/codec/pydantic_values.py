"""Walks the contents of pydantic models, and compares a model with its decoded copy."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import Enum
from functools import lru_cache
from importlib import import_module
from typing import Any

from farro.codec.converter import ConversionError, format_type_name
from farro.codec.datetimes import get_zone_name
from farro.codec.registered import get_registration
from farro.limits import MAX_NESTING

_PRIMITIVE_TYPES = frozenset({str, int, float, bool, type(None)})


def is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_validate_json")


class ZoneLostError(ConversionError):
    """A datetime would be decoded without its `ZoneInfo`."""

    def __init__(self, zone_name: str) -> None:
        super().__init__(
            f"the time zone {zone_name} would be lost; remove the field's custom serializer or "
            "validator, or convert the datetime to UTC"
        )


def _get_children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    cls: type = type(value)
    if (names := _get_field_names(cls)) is None:
        return None
    fields = {name: getattr(value, name) for name in names}
    return fields | extra if (extra := getattr(value, "__pydantic_extra__", None)) else fields


@lru_cache(maxsize=4096)
def _get_field_names(cls: Any) -> tuple[str, ...] | None:
    if is_model(cls):
        return tuple(cls.__pydantic_fields__)
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def _format_path_segment(owner: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(owner, dict | list | tuple) else f".{key}"


def iterate_children(value: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yields the key, the path segment and the value of each field or item of `value`."""
    for key, item in (_get_children(value) or {}).items():
        yield key, _format_path_segment(value, key), item


def find_unserializable_path(value: Any, depth: int = 0) -> str:
    """Returns the path of the likeliest cause of a failed dump, which pydantic's error lacks."""
    if depth > MAX_NESTING:
        raise RecursionError
    for _, segment, item in iterate_children(value):
        if _get_children(item) is not None:
            if path := find_unserializable_path(item, depth + 1):
                return segment + path
        elif isinstance(item, float) and not math.isfinite(item):
            return segment
        else:
            try:
                import_module("pydantic_core").to_json(item)
            except ValueError:
                return segment
    return ""


def _has_identity_equality(cls: type) -> bool:
    return not any("__eq__" in vars(base) for base in cls.__mro__[:-1])


def _are_flat_and_equal(original: Any, decoded: Any) -> bool:
    """The fast path, with no Python loop, for a model whose fields are all primitive values."""
    if getattr(original, "__pydantic_extra__", True) is not None or decoded.__pydantic_extra__:
        return False
    original_fields, decoded_fields = original.__dict__, decoded.__dict__
    field_types = [*map(type, original_fields.values())]
    return (
        _PRIMITIVE_TYPES.issuperset(field_types)
        and field_types == [*map(type, decoded_fields.values())]
        and [*original_fields.items()] == [*decoded_fields.items()]
    )


def _check_datetime(original: datetime, decoded: datetime) -> None:
    if (zone_name := get_zone_name(original)) and zone_name != get_zone_name(decoded):
        raise ZoneLostError(zone_name)
    # `==` ignores `fold` within a zone, and is false for an ambiguous time across zones.
    is_equal = not zone_name and original == decoded
    if not is_equal and original.isoformat() != decoded.isoformat():
        raise ConversionError("the decoded value would differ from the original")


def _check_member_zones(original: Iterable[Any], decoded: Iterable[Any]) -> None:
    """Checks a dict's keys, or a set's or a deque's members, whose equality ignores time zones."""
    if not _PRIMITIVE_TYPES.issuperset(map(type, original)) and (
        lost_names := _find_zone_names(original) - _find_zone_names(decoded)
    ):
        raise ZoneLostError(min(lost_names))


def _find_zone_names(values: Iterable[Any]) -> set[str]:
    zone_names = set()
    for value in values:
        if zone_name := get_zone_name(value):
            zone_names.add(zone_name)
        elif children := _get_children(value):
            zone_names |= _find_zone_names(children.values())
    return zone_names


def check_round_trip(original: Any, decoded: Any) -> None:
    """Raises `ConversionError` at the first field where `decoded` differs from `original`.

    Private attributes are ignored. Types are compared too, because equality isn't enough: an enum
    equals its value, and a defaultdict equals a dict.
    """
    value_type = type(original)
    if value_type is not type(decoded):
        if value_type is int and type(decoded) is float and original == decoded:
            return
        original_name = format_type_name(value_type, type(decoded).__name__)
        raise ConversionError(f"{original_name} would be decoded as {type(decoded).__name__}")
    if _are_flat_and_equal(original, decoded):
        return
    if isinstance(original, datetime):
        return _check_datetime(original, decoded)
    if isinstance(original, (dict, set, frozenset, deque)):
        _check_member_zones(original, decoded)
    original_children, decoded_children = _get_children(original), _get_children(decoded)
    if original_children is None or decoded_children is None:
        if _has_identity_equality(value_type) and not isinstance(original, Enum):
            return  # no copy would be equal, so its own serializer has to be trusted
        if get_registration(value_type):
            return  # its converter is trusted, and its `==` may not return a bool
        if original != decoded and (
            original == original or decoded == decoded
        ):  # NaN is unequal to itself
            raise ConversionError("the decoded value would differ from the original")
        return
    if original_children.keys() != decoded_children.keys():
        raise ConversionError("the decoded value's keys or length would differ from the original's")
    try:
        for key, item in original_children.items():
            decoded_item = decoded_children[key]
            if not (type(item) is type(decoded_item) in _PRIMITIVE_TYPES and item == decoded_item):
                check_round_trip(item, decoded_item)
    except ConversionError as error:
        raise error.prepend_path(_format_path_segment(original, key)) from None
