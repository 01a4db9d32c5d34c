"""Converters for lists, sets, tuples, dicts, optional values and recursive aliases."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import msgspec

from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.codec.json_data import decode_json, encode_json
from farro.codec.scalars import AnyConverter, PrimitiveConverter

TYPE_TAG = "$type"
VALUE_TAG = "$value"

_ConvertFunction = Callable[[Any, UnknownFields | None], Any]


def _convert_items(
    converters: Iterable[_ConvertFunction],
    items: Iterable[Any],
    unknown: UnknownFields | None,
    keys: Iterable[Any] | None = None,
) -> list[Any]:
    """Converts `items`. An error's path names the item's entry in `keys`, or else its index."""
    results: list[Any] = []
    try:
        for convert, item in zip(converters, items, strict=False):
            results.append(convert(item, unknown))
    except ConversionError as error:
        failed_key = len(results) if keys is None else list(keys)[len(results)]
        raise error.prepend_path(f"[{failed_key!r}]") from None
    return results


def _are_all_passthrough(converter: Converter, items: Iterable[Any]) -> bool:
    return converter.passthrough_type is not None and set(map(type, items)) <= {
        converter.passthrough_type
    }


class CollectionConverter(Converter):
    """Converts a list, a set, a frozenset or a variable-length tuple."""

    json_types = (list,)

    def __init__(self, origin: type, item: Converter) -> None:
        self.origin: type[Any] = origin
        self.item = item
        self.label = f"{origin.__name__}[{item.label}]"

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        if _are_all_passthrough(self.item, value):
            data = list(value)
        else:
            data = _convert_items(repeat(self.item.dump), value, unknown)
        if self.origin in (set, frozenset):
            # Equal sets must encode identically, because state changes are detected by bytes.
            data.sort(key=repr)
        return data

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is not list:
            raise self.create_type_error(data)
        if not _are_all_passthrough(self.item, data):
            data = _convert_items(repeat(self.item.load), data, unknown)
        try:
            return data if self.origin is list else self.origin(data)
        except TypeError as error:
            raise ConversionError(str(error)) from None


class TupleConverter(Converter):
    """Converts a fixed-length tuple, which has one converter for each item."""

    origin = tuple
    json_types = (list,)

    def __init__(self, items: Sequence[Converter]) -> None:
        self.items = items
        self.label = f"tuple[{', '.join(item.label for item in items)}]"

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        self._check_items(value, tuple)
        return _convert_items((item.dump for item in self.items), value, unknown)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        self._check_items(data, list)
        return tuple(_convert_items((item.load for item in self.items), data, unknown))

    def _check_items(self, items: Any, expected_type: type[Any]) -> None:
        if type(items) is not expected_type:
            raise self.create_type_error(items)
        if len(items) != len(self.items):
            raise ConversionError(f"expected {len(self.items)} items, got {len(items)}")


class MappingConverter(Converter):
    """Converts a dict or a frozendict. A non-string key is encoded as its JSON text."""

    json_types = (dict,)

    def __init__(self, origin: type, key: Converter, item: Converter) -> None:
        self.origin: type[Any] = origin
        self.key = PrimitiveConverter(str) if isinstance(key, AnyConverter) else key
        self.has_string_keys = self.key.json_types == (str,)
        self.item = item
        self.label = f"{origin.__name__}[{self.key.label}, {item.label}]"

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        return self._convert_entries(value, self._dump_key, self.item.dump, unknown)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is not dict:
            raise self.create_type_error(data)
        loaded = self._convert_entries(data, self._load_key, self.item.load, unknown)
        return loaded if self.origin is dict else self.origin(loaded)

    def _convert_entries(
        self,
        source: Any,
        convert_key: _ConvertFunction,
        convert_item: _ConvertFunction,
        unknown: UnknownFields | None,
    ) -> dict[Any, Any]:
        keys: Iterable[Any] = source
        items: Iterable[Any] = source.values()
        if not (self.has_string_keys and _are_all_passthrough(self.key, keys)):
            keys = _convert_items(repeat(convert_key), keys, None, source)
        if not _are_all_passthrough(self.item, items):
            items = _convert_items(repeat(convert_item), items, unknown, source)
        return dict(zip(keys, items, strict=True))

    def _dump_key(self, key: Any, unknown: UnknownFields | None) -> Any:
        data = self.key.dump(key, unknown)
        return data if self.has_string_keys else encode_json(data).decode()

    def _load_key(self, text: str, unknown: UnknownFields | None) -> Any:
        try:
            return self.key.load(text if self.has_string_keys else decode_json(text), unknown)
        except msgspec.DecodeError:
            raise self.key.create_type_error(text) from None


class OptionalConverter(Converter):
    """Converts ``T | None``, where `inner` is the converter of ``T``."""

    def __init__(self, inner: Converter) -> None:
        self.inner = inner
        self.passthrough_type = inner.passthrough_type
        self.label = f"{inner.label} | None"
        self.json_types = (*inner.json_types, type(None))

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if value is None:
            return None
        data = self.inner.dump(value, unknown)
        if data is None:
            raise ConversionError(f"{value!r:.80} would be decoded as None")
        return data

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        return None if data is None else self.inner.load(data, unknown)


class RecursiveConverter(Converter):
    """A forward reference to the converter of a `type` alias that contains itself."""

    inner: Converter
    """Assigned once the alias's converter, which refers to this one, has been built."""

    def __init__(self, label: str) -> None:
        self.label = label

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        return self.inner.dump(value, unknown)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        return self.inner.load(data, unknown)
