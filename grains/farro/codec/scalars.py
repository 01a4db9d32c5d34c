"""Converters for values that have no declared fields or items."""

import enum
import math
from typing import Annotated, Any

import msgspec

from farro.codec.converter import ConversionError, Converter, UnknownFields, format_type_name

_PRIMITIVE_TYPES: frozenset[type] = frozenset({str, int, bool, type(None)})


class PrimitiveConverter(Converter):
    """Validates a str, an int, a bool or None, which need no conversion."""

    def __init__(self, origin: type) -> None:
        self.origin = self.passthrough_type = origin
        self.json_types = (origin,)
        self.label = "None" if origin is type(None) else origin.__name__

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        return value

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is self.origin:
            return data
        # To other languages and to JSON Schema, 2.0 is an integer.
        is_whole = type(data) is float and data.is_integer() and abs(data) < 2**53
        if is_whole and self.origin is int and unknown is not None and unknown.rejects_unknown:
            return int(data)
        raise self.create_type_error(data)


class FloatConverter(Converter):
    """Converts a float. JSON has no infinity or NaN, so those are encoded as strings."""

    label = "float"
    origin = float
    json_types = (float,)

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        number = value if type(value) is float else self._coerce_to_float(value)
        return number if math.isfinite(number) else str(number)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is float:
            return data
        return float(data) if data in ("inf", "-inf", "nan") else self._coerce_to_float(data)

    def _coerce_to_float(self, value: Any) -> float:
        if isinstance(value, float) or (type(value) is int and abs(value) <= 2**53):
            return float(value)
        raise self.create_type_error(value)


class StringEncodedConverter(Converter):
    """Converts bytes, times, decimals and UUIDs to strings, in msgspec's formats."""

    json_types = (str,)

    def __init__(self, origin: type) -> None:
        self.origin: type = origin
        self.label = origin.__name__

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        return msgspec.to_builtins(value)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        try:
            return msgspec.convert(data, self.origin)
        except msgspec.ValidationError as error:
            raise ConversionError(str(error)) from None


class EnumConverter(Converter):
    """Converts an enum member to its value."""

    def __init__(self, origin: type[enum.Enum]) -> None:
        self.origin: type[enum.Enum] = origin
        self.label = origin.__name__
        values = [member.value for member in origin.__members__.values()]
        self.json_types = tuple({type(value) for value in values})
        for value in values:
            if type(value) not in _PRIMITIVE_TYPES and not (
                type(value) is float and math.isfinite(value)
            ):
                raise TypeError(
                    f"{self.label} has the value {value!r:.80}; "
                    "use strings or numbers as its members' values"
                )

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        return value.value

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) not in self.json_types and not (
            type(data) is int and float in self.json_types
        ):
            raise self.create_type_error(data)
        try:
            return self.origin(data)
        except ValueError:
            raise ConversionError(f"{data!r:.80} is not a value of {self.label}") from None


class LiteralConverter(Converter):
    """Validates a value of a `Literal`."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        if unsupported := [value for value in values if type(value) not in _PRIMITIVE_TYPES]:
            raise TypeError(
                f"a Literal can't contain {unsupported[0]!r}; use strings, integers or an enum"
            )
        self.values = [(type(value), value) for value in values]
        self.json_types = tuple({type(value) for value in values})
        self.label = " or ".join(sorted(map(repr, values)))

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if (type(value), value) not in self.values:
            raise ConversionError(f"expected {self.label}, got {value!r:.80}")
        return value

    load = dump  # type: ignore[assignment]


class AnyConverter(Converter):
    """Validates a value of type `Any`.

    Only plain JSON data is accepted, because there is no declared type to restore any other value.
    """

    label = "Any"
    json_types = (*_PRIMITIVE_TYPES, float, list, dict)

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        value_type = type(value)
        if value_type is dict:
            for key, item in value.items():
                if type(key) is not str:
                    raise ConversionError(
                        f"the key {key!r:.80} is not a str; declare the key's type"
                    )
                if type(item) not in _PRIMITIVE_TYPES:
                    self._check_item(item, key)
        elif value_type is list:
            for index, item in enumerate(value):
                if type(item) not in _PRIMITIVE_TYPES:
                    self._check_item(item, index)
        elif value_type not in _PRIMITIVE_TYPES and not (
            value_type is float and math.isfinite(value)
        ):
            actual = value if value_type is float else format_type_name(value_type)
            raise ConversionError(
                f"{actual} is not plain JSON, and no type is declared to restore it"
            )
        return value

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        return data

    def _check_item(self, item: Any, key: str | int) -> None:
        try:
            self.dump(item, None)
        except ConversionError as error:
            raise error.prepend_path(f"[{key!r}]") from None


class ConstrainedConverter(Converter):
    """Wraps the converter `inner`, and enforces the constraints of a ``msgspec.Meta``."""

    def __init__(self, inner: Converter, constraints: dict[str, Any]) -> None:
        self.inner = inner
        self.constraints = constraints
        self._constrained_type: Any = Annotated[inner.origin, msgspec.Meta(**constraints)]
        self.label, self.json_types = inner.label, inner.json_types
        self.origin = inner.origin

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        data = self.inner.dump(value, unknown)
        self._check_constraints(value)
        return data

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        value = self.inner.load(data, unknown)
        self._check_constraints(value)
        return value

    def _check_constraints(self, value: Any) -> None:
        try:
            msgspec.convert(value, self._constrained_type)
        except msgspec.ValidationError as error:
            raise ConversionError(str(error)) from None
