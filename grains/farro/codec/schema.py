"""Generates JSON Schemas (2020-12) for the JSON that the codec reads and writes."""

import datetime
import decimal
import inspect
import uuid
from typing import Any

from farro.codec.containers import (
    TYPE_TAG,
    VALUE_TAG,
    CollectionConverter,
    MappingConverter,
    OptionalConverter,
    RecursiveConverter,
    TupleConverter,
)
from farro.codec.converter import Converter
from farro.codec.json_data import MAX_INTEGER, MIN_INTEGER
from farro.codec.pydantic_models import ModelConverter
from farro.codec.records import RecordConverter, TypedDictConverter
from farro.codec.registered import RegisteredConverter
from farro.codec.scalars import (
    ConstrainedConverter,
    EnumConverter,
    FloatConverter,
    LiteralConverter,
    PrimitiveConverter,
    StringEncodedConverter,
)
from farro.codec.sdk_messages import SdkConverter
from farro.codec.unions import UnionConverter

Schema = dict[str, Any]

DEFINITIONS_PREFIX = "#/$defs/"
TYPE_TAG_PATTERN = "^\\$type$"

_PRIMITIVE_SCHEMAS: dict[Any, Schema] = {
    str: {"type": "string"},
    bool: {"type": "boolean"},
    int: {"type": "integer", "minimum": MIN_INTEGER, "maximum": MAX_INTEGER},
    type(None): {"type": "null"},
}
_STRING_SCHEMAS: dict[Any, Schema] = {
    bytes: {"contentEncoding": "base64"},
    bytearray: {"contentEncoding": "base64"},
    datetime.date: {"format": "date"},
    datetime.datetime: {"examples": ["2030-07-01T09:00:00Z"]},
    datetime.time: {"examples": ["09:00:00"]},
    datetime.timedelta: {"examples": ["PT90S"]},
    decimal.Decimal: {"examples": ["1.50"]},
    uuid.UUID: {"format": "uuid"},
}
_CONSTRAINT_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
}
_LENGTH_SUFFIXES = {"string": "Length", "array": "Items", "object": "Properties"}


def _allow_type_tag(schema: Schema, label: str) -> None:
    """Declares the tag by a pattern, so that `properties` lists only the class's fields."""
    if "properties" in schema:
        schema["patternProperties"] = {TYPE_TAG_PATTERN: {"const": label}}


class SchemaGenerator:
    """Generates schemas from converters.

    Each class is defined once, in `definitions`, and other schemas refer to it with ``$ref``.
    """

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._names: dict[Any, str] = {}

    def generate_schema(self, converter: Converter) -> Schema:
        match converter:
            case PrimitiveConverter():
                return dict(_PRIMITIVE_SCHEMAS[converter.origin])
            case FloatConverter():
                return {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]}
            case StringEncodedConverter():
                return {"type": "string", **_STRING_SCHEMAS[converter.origin]}
            case EnumConverter():
                return {"enum": [member.value for member in converter.origin]}
            case LiteralConverter():
                return {"enum": [value for _, value in converter.values]}
            case ConstrainedConverter():
                return self._generate_constrained(converter)
            case CollectionConverter():
                return {"type": "array", "items": self.generate_schema(converter.item)}
            case TupleConverter():
                length_limits = {"minItems": len(converter.items), "maxItems": len(converter.items)}
                items = (
                    {"prefixItems": list(map(self.generate_schema, converter.items))}
                    if converter.items
                    else {}
                )
                return {"type": "array", **items, **length_limits}
            case MappingConverter():
                return self._generate_mapping(converter)
            case OptionalConverter():
                return {"anyOf": [self.generate_schema(converter.inner), {"type": "null"}]}
            case UnionConverter():
                return self._generate_union(converter)
            case RegisteredConverter():
                return self.generate_schema(converter.stored)
            case SdkConverter():
                # An SDK's own schemas are very large, and a provider's responses violate them.
                schema = {"type": "object", "title": converter.label}
                other_schemas = list(map(self.generate_schema, converter.other_members))
                return {"anyOf": [schema, *other_schemas]} if other_schemas else schema
            case RecordConverter() | ModelConverter() | RecursiveConverter():
                return {"$ref": DEFINITIONS_PREFIX + self._add_definition(converter)}
        return {}

    def _generate_constrained(self, converter: ConstrainedConverter) -> Schema:
        schema = (
            {"type": "number"}
            if isinstance(converter.inner, FloatConverter)
            else self.generate_schema(converter.inner)
        )
        for name, constraint in converter.constraints.items():
            if name in _CONSTRAINT_KEYWORDS:
                schema[_CONSTRAINT_KEYWORDS[name]] = constraint
            elif name.endswith("_length") and "contentEncoding" not in schema:
                schema[name[:3] + _LENGTH_SUFFIXES[schema["type"]]] = constraint
        return schema

    def _generate_mapping(self, converter: MappingConverter) -> Schema:
        schema: Schema = {
            "type": "object",
            "additionalProperties": self.generate_schema(converter.item),
        }
        if converter.key.origin is int:
            schema["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]{0,17})$"}
        elif converter.has_string_keys and converter.key.origin is not str:
            schema["propertyNames"] = self.generate_schema(converter.key)
        return schema

    def _generate_union(self, converter: UnionConverter) -> Schema:
        alternatives = []
        for label, member in converter.members.items():
            alternatives.append(schema := self.generate_schema(member))
            if isinstance(member, ModelConverter | TypedDictConverter):
                _allow_type_tag(self.definitions[self._add_definition(member)], label)
            is_untagged = all(
                member in converter.untagged_members.get(json_type, ())
                for json_type in member.json_types
            )
            if not (is_untagged or isinstance(member, RecordConverter | ModelConverter)):
                tagged = {TYPE_TAG: {"const": label}, VALUE_TAG: schema}
                alternatives.append(
                    {"type": "object", "properties": tagged, "required": list(tagged)}
                )
                if isinstance(member, RegisteredConverter) and dict in member.json_types:
                    # The tag is beside the fields, where the stored type's schema forbids it.
                    tagged = {TYPE_TAG: {"const": label}}
                    alternatives.append(
                        {"type": "object", "properties": tagged, "required": [TYPE_TAG]}
                    )
        return {"anyOf": alternatives}

    def _add_definition(
        self, converter: RecordConverter | ModelConverter | RecursiveConverter
    ) -> str:
        # A generic class has different field types for each set of type arguments.
        fields = converter.fields if isinstance(converter, RecordConverter) else ()
        identity = (
            converter.origin or converter,
            converter.label,
            *(field.converter.label for field in fields),
        )
        if identity not in self._names:
            name = self._names[identity] = self._find_unused_name(converter.label)
            self.definitions[name] = {}
            match converter:
                case RecordConverter():
                    self.definitions[name] = self._generate_record(converter)
                case ModelConverter():
                    self.definitions[name] = self._generate_model(converter, name)
                case RecursiveConverter():
                    self.definitions[name] = self.generate_schema(converter.inner)
        return self._names[identity]

    def _find_unused_name(self, label: str) -> str:
        base_name = "".join(
            character if character.isascii() and character.isalnum() else "_" for character in label
        )
        names = (base_name + str(suffix or "") for suffix in range(len(self.definitions) + 1))
        return next(name for name in names if name not in self.definitions)

    def _generate_record(self, converter: RecordConverter) -> Schema:
        properties = {
            field.json_name: self.generate_schema(field.converter) for field in converter.fields
        }
        schema: Schema = {"type": "object", "title": converter.label, "properties": properties}
        if required := [field.json_name for field in converter.fields if field.required]:
            schema["required"] = required
        if not isinstance(converter, TypedDictConverter):
            _allow_type_tag(schema, converter.label)
            schema["additionalProperties"] = False
        docstring = converter.origin.__doc__ or ""
        if (
            docstring
            and converter.origin is not dict
            and not docstring.startswith(f"{converter.label}(")
        ):
            schema["description"] = inspect.cleandoc(docstring)
        return schema

    def _generate_model(self, converter: ModelConverter, name: str) -> Schema:
        try:
            schema = converter.generate_json_schema(f"{DEFINITIONS_PREFIX}{name}.{{model}}")
        except Exception:  # a field's class has no schema, though it has a JSON form
            return {"type": "object", "title": converter.label}
        self.definitions |= {
            f"{name}.{nested_name}": nested_schema
            for nested_name, nested_schema in schema.pop("$defs", {}).items()
        }
        return schema
