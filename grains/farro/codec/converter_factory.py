"""Builds the converter for a type annotation."""

import dataclasses
import datetime
import decimal
import uuid
from collections.abc import Callable
from typing import Any, ForwardRef, NamedTuple, get_origin

from msgspec import inspect as info

from farro.codec.containers import (
    CollectionConverter,
    MappingConverter,
    OptionalConverter,
    RecursiveConverter,
    TupleConverter,
)
from farro.codec.converter import Converter
from farro.codec.datetimes import DateTimeConverter, TimeConverter
from farro.codec.fast_decoder import create_fast_decoder
from farro.codec.pydantic_delegation import create_model_converter
from farro.codec.pydantic_models import ModelConverter
from farro.codec.pydantic_values import is_model
from farro.codec.records import Field, RecordConverter, TypedDictConverter, list_migrations
from farro.codec.registered import RegisteredConverter, mark_as_used
from farro.codec.scalars import (
    AnyConverter,
    ConstrainedConverter,
    EnumConverter,
    FloatConverter,
    LiteralConverter,
    PrimitiveConverter,
    StringEncodedConverter,
)
from farro.codec.sdk_messages import SdkConverter, UntaggedSdkConverter
from farro.codec.tagged_values import TaggedValueConverter
from farro.codec.type_info import RecursiveType, RegisteredType, SdkType, TypeTranslator
from farro.codec.unions import UnionConverter

_SCALAR_CONVERTERS: dict[type, Converter] = {
    info.AnyType: AnyConverter(),
    info.NoneType: PrimitiveConverter(type(None)),
    info.BoolType: PrimitiveConverter(bool),
    info.IntType: PrimitiveConverter(int),
    info.StrType: PrimitiveConverter(str),
    info.FloatType: FloatConverter(),
    info.BytesType: StringEncodedConverter(bytes),
    info.ByteArrayType: StringEncodedConverter(bytearray),
    info.DateTimeType: DateTimeConverter(),
    info.DateType: StringEncodedConverter(datetime.date),
    info.TimeType: TimeConverter(),
    info.TimeDeltaType: StringEncodedConverter(datetime.timedelta),
    info.DecimalType: StringEncodedConverter(decimal.Decimal),
    info.UUIDType: StringEncodedConverter(uuid.UUID),
}
_COLLECTION_CLASSES: dict[type, type] = {
    info.ListType: list,
    info.SetType: set,
    info.FrozenSetType: frozenset,
    info.VarTupleType: tuple,
}
_CONSTRAINT_NAMES = (
    "gt",
    "ge",
    "lt",
    "le",
    "multiple_of",
    "min_length",
    "max_length",
    "pattern",
    "tz",
)

_RecordInfo = info.DataclassType | info.StructType | info.NamedTupleType | info.TypedDictType


class TypeAnalysis(NamedTuple):
    """The converter for an annotation, and the properties of the type that a `Codec` needs."""

    converter: Converter
    has_validation: bool
    """Whether any class in the type has a `__post_init__` that may reject its fields."""
    may_contain_integers: bool
    migrations: frozenset[str]
    """The names of the migrations of every class in the type."""
    fast_decoder: Callable[[bytes], Any] | None


def analyze_type(annotation: Any) -> TypeAnalysis:
    """Raises `TypeError` if values of `annotation` can't be serialized."""
    translator, builder = TypeTranslator(), _ConverterBuilder()
    try:
        type_info = translator.translate(annotation)
        converter = builder.build_converter(type_info)
        builder.resolve_recursive_aliases()
    except NameError as error:
        raise TypeError(format_undefined_name_error(error)) from None
    except RecursionError:
        raise TypeError(
            "a `type` alias expands infinitely; an alias may contain itself only inside a "
            "container or a class, and with the same arguments, and a converter's "
            "stored_type may contain the converted class only inside another class"
        ) from None
    mark_as_used(translator.classes)
    return TypeAnalysis(
        converter,
        any(record.has_validation for record in builder.records.values()),
        builder.may_contain_integers,
        frozenset(builder.migrations),
        create_fast_decoder(annotation, type_info) if translator.is_msgspec_compatible else None,
    )


def _create_converter(annotation: Any) -> Converter:
    return analyze_type(annotation).converter


_TAGGED_VALUES = TaggedValueConverter(_create_converter)


def format_undefined_name_error(error: NameError) -> str:
    return (
        f"{error}; define or import it at module level, above the agent, "
        "and not under `if TYPE_CHECKING:`"
    )


class _ConverterBuilder:
    """Builds the converter tree of one annotation, with one converter for each record class."""

    def __init__(self) -> None:
        self.records: dict[Any, RecordConverter] = {}
        self.may_contain_integers = False
        self.migrations: set[str] = set()
        self._recursive_converters: dict[int, RecursiveConverter] = {}
        self._unresolved: list[tuple[RecursiveConverter, info.Type]] = []

    def resolve_recursive_aliases(self) -> None:
        while self._unresolved:
            recursive, type_info = self._unresolved.pop()
            recursive.inner = self._build_union(_flatten_union(type_info, unroll=True))

    def build_converter(self, type_info: info.Type) -> Converter:
        converter = self._build_unconstrained(type_info)
        # A model and a TypedDict can also hold fields that they don't declare.
        allows_extra_fields = isinstance(converter, ModelConverter | TypedDictConverter)
        self.may_contain_integers |= allows_extra_fields or int in converter.json_types
        if isinstance(converter, RecordConverter | ModelConverter) and converter.origin:
            self.migrations.update(list_migrations(converter.origin))
        constraints = {name: getattr(type_info, name, None) for name in _CONSTRAINT_NAMES}
        constraints = {
            name: constraint for name, constraint in constraints.items() if constraint is not None
        }
        return ConstrainedConverter(converter, constraints) if constraints else converter

    def _build_unconstrained(self, type_info: info.Type) -> Converter:
        match type_info:
            case _ if type(type_info) in _SCALAR_CONVERTERS:
                return _SCALAR_CONVERTERS[type(type_info)]
            case info.Metadata():
                return self.build_converter(type_info.type)
            case RegisteredType():
                return RegisteredConverter(
                    type_info.registration, self.build_converter(type_info.stored_type)
                )
            case SdkType():
                return self._build_union([type_info])
            case info.CollectionType() if type(type_info) in _COLLECTION_CLASSES:
                return CollectionConverter(
                    _COLLECTION_CLASSES[type(type_info)], self.build_converter(type_info.item_type)
                )
            case info.TupleType():
                return TupleConverter([self.build_converter(item) for item in type_info.item_types])
            case info.DictType() | info.FrozenDictType():
                origin = dict if type(type_info) is info.DictType else frozendict
                return MappingConverter(
                    origin,
                    key=self.build_converter(type_info.key_type),
                    item=self.build_converter(type_info.value_type),
                )
            case info.LiteralType():
                return LiteralConverter(type_info.values)
            case info.EnumType():
                return EnumConverter(type_info.cls)
            case info.UnionType() | RecursiveType():
                types = _flatten_union(type_info)
                is_recursive = any(isinstance(member, RecursiveType) for member in types)
                return (
                    self._build_recursive(type_info, types)
                    if is_recursive
                    else self._build_union(types)
                )
            case info.CustomType() if type_info.cls is object:
                return AnyConverter()
            case info.CustomType() if isinstance(type_info.cls, ForwardRef | str):
                raise TypeError(
                    f"the forward reference {type_info.cls!r} can't be resolved; "
                    "define that class first"
                )
            case info.CustomType() if is_model(type_info.cls):
                return create_model_converter(type_info.cls, _create_converter)
            case info.StructType() | info.NamedTupleType() | info.TypedDictType():
                return self._build_record(type_info)
            case info.DataclassType() if dataclasses.is_dataclass(_get_class(type_info)):
                return self._build_record(type_info)
        name = getattr(getattr(type_info, "cls", type_info), "__name__", type_info)
        raise TypeError(
            f"{name} has no JSON form; use a dataclass, a Struct, a pydantic model or a built-in, "
            "or call farro.register_converter"
        )

    def _build_union(self, types: list[info.Type]) -> Converter:
        members = [
            UntaggedSdkConverter(member.cls, _TAGGED_VALUES)
            if isinstance(member, SdkType)
            else self.build_converter(member)
            for member in types
            if type(member) is not info.NoneType
        ]
        if not members:
            return _SCALAR_CONVERTERS[info.NoneType]
        inner: Converter
        if any(isinstance(member, SdkType) for member in types):
            inner, self.may_contain_integers = SdkConverter(members, _TAGGED_VALUES), True
        else:
            inner = UnionConverter(members) if len(members) > 1 else members[0]
        return OptionalConverter(inner) if len(members) < len(types) else inner

    def _build_recursive(self, type_info: info.Type, types: list[info.Type]) -> RecursiveConverter:
        """Defers the whole union, because a union's converter needs its members' JSON types."""
        if id(type_info) not in self._recursive_converters:
            names = (
                member.name if type(member) is RecursiveType else self.build_converter(member).label
                for member in types
            )
            recursive = self._recursive_converters[id(type_info)] = RecursiveConverter(
                " | ".join(sorted(names))
            )
            self._unresolved.append((recursive, type_info))
        return self._recursive_converters[id(type_info)]

    def _build_record(self, type_info: _RecordInfo) -> RecordConverter:
        if type_info.cls not in self.records:
            converter_class = (
                TypedDictConverter if isinstance(type_info, info.TypedDictType) else RecordConverter
            )
            record = self.records[type_info.cls] = converter_class(_get_class(type_info))
            for field in type_info.fields:
                try:
                    converter = self.build_converter(field.type)
                except TypeError as error:
                    raise TypeError(f"{record.label}.{field.name}: {error}") from None
                record.add_field(
                    Field(
                        field.name,
                        field.encode_name,
                        field.required,
                        converter.passthrough_type,
                        converter,
                    )
                )
        return self.records[type_info.cls]


def _flatten_union(type_info: info.Type, unroll: bool = False) -> list[info.Type]:
    """Returns a union's distinct members, including those nested in an alias or an `Annotated`.

    If `unroll` is true, recursive aliases are expanded too.
    """
    if isinstance(type_info, info.Metadata) or (unroll and isinstance(type_info, RecursiveType)):
        return _flatten_union(type_info.type, unroll)
    if isinstance(type_info, info.UnionType):
        members = [
            nested for member in type_info.types for nested in _flatten_union(member, unroll)
        ]
        # Literal[0] == Literal[False], so the values' repr is part of the deduplication key.
        keys = [(member, repr(getattr(member, "values", None))) for member in members]
        return [key[0] for index, key in enumerate(keys) if key not in keys[:index]]
    return [type_info]


def _get_class(type_info: _RecordInfo) -> type:
    return get_origin(type_info.cls) or type_info.cls
