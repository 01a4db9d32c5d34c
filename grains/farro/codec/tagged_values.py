"""Converts a value by its actual classes, for the contents of an SDK's messages.

The annotations inside those messages don't describe the values. A client builds a response without
validating it, and a field of type `Any` may hold a tool's result. So plain JSON is left as it is,
and every other value is tagged with its class.
"""

import base64
import enum
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from farro.codec.containers import TYPE_TAG, VALUE_TAG
from farro.codec.converter import ConversionError, Converter, UnknownFields, format_type_name
from farro.codec.json_data import MAX_INTEGER, MIN_INTEGER
from farro.codec.object_layouts import ObjectLayout, create_layout
from farro.codec.registered import get_registration, mark_as_used
from farro.codec.sdk_classes import (
    find_class,
    format_class_tag,
    get_generic_origin,
    is_class_tag,
    is_sdk_class,
)

_COLLECTION_CLASSES = (tuple, set, frozenset)
_SCALAR_MODULES = ("datetime", "decimal", "uuid")
_MAX_CACHED_CLASSES = 4096


class _ClassFormat(NamedTuple):
    """The tag of a class, and either its layout or the converter of its `$value`."""

    cls: type
    tag: str
    handler: ObjectLayout | Converter
    allows_external_json: bool


class TaggedValueConverter(Converter):
    """Converts any supported value. `create_converter` builds the converter of an annotation."""

    def __init__(self, create_converter: Callable[[Any], Converter]) -> None:
        self._create_converter = create_converter
        self._formats_by_class: dict[type, _ClassFormat] = {}
        self._formats_by_tag: dict[str, _ClassFormat] = {}

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        cls = type(value)
        if cls is str:
            if value.isascii() or _is_valid_text(value):
                return value
            return _tag_value(str, base64.b64encode(value.encode(errors="surrogatepass")).decode())
        if value is None or cls is bool:
            return value
        if cls is dict:
            if _has_plain_keys(value):
                return _convert_entries(self.dump, value, unknown, "[{!r}]")
            return self.dump_tagged_dict(value, unknown)
        if cls is list:
            return _convert_items(self.dump, value, unknown)
        if cls is int:
            return value if MIN_INTEGER <= value <= MAX_INTEGER else _tag_value(int, hex(value))
        if cls is float:
            return value if math.isfinite(value) else _tag_value(float, str(value))
        if cls in _COLLECTION_CLASSES:
            items = _convert_items(self.dump, value, unknown)
            return _tag_value(cls, items if cls is tuple else sorted(items, key=repr))
        _, tag, handler, _ = self._formats_by_class.get(cls) or self._add_class(cls)
        if isinstance(handler, Converter):
            return {TYPE_TAG: tag, VALUE_TAG: handler.dump(value, unknown)}
        fields = handler.read_fields(value)
        if unknown:
            fields |= unknown.get_fields(value)
        if _has_plain_keys(fields):
            return {TYPE_TAG: tag} | _convert_entries(self.dump, fields, unknown, ".{}")
        return {TYPE_TAG: tag, VALUE_TAG: self.dump_tagged_dict(fields, unknown)}

    def dump_tagged_dict(self, value: dict[Any, Any], unknown: UnknownFields | None) -> Any:
        """Returns a tagged list of pairs, in which a key may be any value."""
        items = _convert_entries(self.dump, value, unknown, "[{!r}]")
        return _tag_value(dict, [[self.dump(key, None), item] for key, item in items.items()])

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is list:
            return _convert_items(self.load, data, unknown)
        if type(data) is not dict:
            return data
        tag = data.get(TYPE_TAG)
        if type(tag) is not str or not (tag in self._formats_by_tag or is_class_tag(tag)):
            return _convert_entries(self.load, data, unknown, "[{!r}]")
        if load_builtin := _BUILTIN_LOADERS.get(tag):
            content = self.load(data.get(VALUE_TAG), unknown)
            try:
                return load_builtin(content)
            except (TypeError, ValueError) as error:
                raise ConversionError(f"invalid {tag}: {error}") from None
        cls, _, handler, allows_external_json = self._formats_by_tag.get(tag) or self._add_tag(tag)
        if not allows_external_json and unknown is not None and unknown.rejects_unknown:
            raise ConversionError(f"hand-written JSON can't name the class {cls.__name__}")
        if isinstance(handler, Converter):
            return handler.load(data.get(VALUE_TAG), unknown)
        if VALUE_TAG in data:
            fields = self.load(data[VALUE_TAG], unknown)
            if type(fields) is not dict or not all(type(name) is str for name in fields):
                raise ConversionError(f"expected the fields of {cls.__name__}", f".{VALUE_TAG}")
        else:
            fields = data.copy()
            del fields[TYPE_TAG]
            if handler.migrate:
                fields = handler.migrate(fields)
            fields = _convert_entries(self.load, fields, unknown, ".{}")
        return handler.restore_value(fields, unknown)

    def _add_class(self, cls: type) -> _ClassFormat:
        class_format = self._create_format(cls)
        try:
            is_found = get_generic_origin(find_class(class_format.tag)) is get_generic_origin(cls)
        except ConversionError:
            is_found = False
        if not is_found:
            raise ConversionError(
                f"{cls.__qualname__} can't be found by its name; define it at module level"
            )
        self._formats_by_class[cls] = class_format
        return class_format

    def _add_tag(self, tag: str) -> _ClassFormat:
        class_format = self._create_format(find_class(tag))
        if len(self._formats_by_tag) < _MAX_CACHED_CLASSES:
            self._formats_by_tag[tag] = class_format
        return class_format

    def _create_format(self, cls: type) -> _ClassFormat:
        # Only these converters and a registered one may run code on data that names its own class.
        is_scalar = cls in (bytes, bytearray) or (
            cls.__module__ in _SCALAR_MODULES and not issubclass(cls, enum.Enum)
        )
        registered_class = next(filter(get_registration, cls.__mro__), None)
        handler: ObjectLayout | Converter | None = None
        if registered_class or is_scalar or issubclass(cls, enum.Enum):
            try:
                handler = self._create_converter(registered_class or cls)
            except TypeError as error:
                raise ConversionError(str(error)) from None
        elif issubclass(cls, Iterator):
            raise ConversionError(
                f"{cls.__name__} can be read only once; use a list, and keep it in a dataclass, "
                "because a pydantic model's constructor converts an Iterable field to an iterator"
            )
        elif (handler := create_layout(cls)) is None:
            raise ConversionError(
                f"{format_type_name(cls)} can't be restored from its attributes; convert the "
                "value, or call farro.register_converter"
            )
        mark_as_used([cls])
        return _ClassFormat(cls, format_class_tag(cls), handler, is_scalar or is_sdk_class(cls))


def _is_valid_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return False
    return True


def _has_plain_keys(entries: dict[Any, Any]) -> bool:
    for key in entries:
        if type(key) is not str or not (key.isascii() or _is_valid_text(key)):
            return False
    return TYPE_TAG not in entries and VALUE_TAG not in entries


def _tag_value(cls: type, data: Any) -> dict[str, Any]:
    return {TYPE_TAG: f"builtins:{cls.__name__}", VALUE_TAG: data}


_BUILTIN_LOADERS: dict[str, Callable[[Any], Any]] = {
    "builtins:str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "builtins:int": lambda text: int(text, 16),
    **{f"builtins:{cls.__name__}": cls for cls in (float, dict, *_COLLECTION_CLASSES)},
}


def _convert_items(convert: Callable[[Any, Any], Any], items: Any, unknown: Any) -> list[Any]:
    results = []
    try:
        for item in items:
            results.append(convert(item, unknown))
    except ConversionError as error:
        raise error.prepend_path(f"[{len(results)}]") from None
    return results


def _convert_entries(
    convert: Callable[[Any, Any], Any], entries: dict[Any, Any], unknown: Any, path_format: str
) -> dict[Any, Any]:
    results = entries.copy()
    try:
        for key, item in entries.items():
            if item is not None and not (type(item) is str and item.isascii()):
                results[key] = convert(item, unknown)
    except ConversionError as error:
        raise error.prepend_path(path_format.format(key)) from None
    return results
