"""The fast path for types that msgspec decodes exactly as their converters do.

msgspec's decoder is several times faster than a converter.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect as info

from farro.codec.records import create_migrator

_SCALAR_TYPES = (info.AnyType, info.NoneType, info.BoolType, info.IntType, info.StrType)


def create_fast_decoder(annotation: Any, type_info: info.Type) -> Callable[[bytes], Any] | None:
    """Returns msgspec's decoder for `annotation`, or None if its results could differ.

    A body that this decoder rejects must be decoded again by the converter, which may accept the
    body, or else reports the field at fault.
    """
    if not _supports_fast_decoding(type_info, set()):
        return None
    try:
        return msgspec.json.Decoder(annotation).decode
    except TypeError:  # a union that msgspec doesn't support
        return None


def _supports_fast_decoding(type_info: info.Type, enclosing_classes: set[type]) -> bool:
    match type_info:
        case info.ListType():
            return _supports_fast_decoding(type_info.item_type, enclosing_classes)
        case info.DictType(key_type=info.StrType()):
            return _supports_fast_decoding(type_info.value_type, enclosing_classes)
        case info.UnionType(types=(_, _)) if type_info.includes_none:
            return all(
                _supports_fast_decoding(member, enclosing_classes) for member in type_info.types
            )
        case info.DataclassType(cls=cls) | info.StructType(cls=cls):
            if cls in enclosing_classes:
                return True
            return _is_plain_record(cls) and all(
                _supports_fast_decoding(field.type, enclosing_classes | {cls})
                for field in type_info.fields
            )
    return isinstance(type_info, _SCALAR_TYPES)


def _is_plain_record(cls: type) -> bool:
    if not isinstance(cls, type) or hasattr(cls, "__post_init__") or create_migrator(cls):
        return False
    if issubclass(cls, msgspec.Struct):
        return not cls.__struct_config__.array_like and cls.__struct_config__.tag is None
    return dataclasses.is_dataclass(cls) and all(field.init for field in dataclasses.fields(cls))
