"""Converters for dataclasses, Structs, named tuples and typed dicts, and their migrations."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from farro.codec.containers import TYPE_TAG
from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.codec.scalars import AnyConverter
from farro.ids import AgentId, TopicId
from farro.introspection import find_marked_methods, unwrap_method

Fields = dict[str, Any]

_MIGRATION_MARK = "_farro_migration"


def migration[F: Callable[..., Fields]](function: F) -> F:
    """Marks a static method that upgrades the JSON fields of an older version of its class.

    The method runs whenever the class is decoded, so it must leave current fields unchanged.
    """
    vars(unwrap_method(function))[_MIGRATION_MARK] = True
    return function


def list_migrations(cls: type) -> list[str]:
    """Returns the names of a class's migrations, in the order of their definition."""
    return list(find_marked_methods(cls, _MIGRATION_MARK))


def list_init_vars(cls: Any) -> list[dataclasses.Field[Any]]:
    """Returns a dataclass's `InitVar` pseudo-fields, which `dataclasses.fields` omits."""
    return [
        field
        for field in getattr(cls, "__dataclass_fields__", {}).values()
        if field._field_type is vars(dataclasses)["_FIELD_INITVAR"]
    ]


def create_migrator(cls: type) -> Callable[[Fields], Fields] | None:
    """Returns a function that applies the migrations of `cls` in definition order, or None."""
    migrations = [getattr(cls, name) for name in list_migrations(cls)]

    def migrate(fields: Fields) -> Fields:
        try:
            for apply_migration in migrations:
                fields = dict(apply_migration(dict(fields)))
        except Exception as error:
            raise ConversionError(f"the migration of {cls.__name__} failed: {error!r}") from error
        return fields

    return migrate if migrations else None


class Field(NamedTuple):
    """One field of a record, with its key in JSON and its converter."""

    name: str
    json_name: str
    required: bool
    passthrough_type: type | None
    converter: Converter


class RecordConverter(Converter):
    """Converts a class with named fields.

    The builder calls `add_field` after construction, because a field may refer to this class.
    """

    json_types = (dict,)

    def __init__(self, cls: type) -> None:
        self.origin: type = cls
        self.label = cls.__name__
        self.fields: list[Field] = []
        self._field_tuples: list[tuple[str, str, bool, type | None, Converter]] = []
        self._migrate = create_migrator(cls)
        config = getattr(cls, "__struct_config__", None)
        self._forbids_unknown = bool(config and config.forbid_unknown_fields)
        self._set_attribute = msgspec.structs.force_setattr if config else object.__setattr__
        dataclass_fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self._non_init_fields = {field.name for field in dataclass_fields if not field.init}
        self._requires_init_var = any(
            field.default is dataclasses.MISSING for field in list_init_vars(cls)
        )
        self._has_plain_constructor = not (
            self._non_init_fields or self._requires_init_var or hasattr(cls, "__post_init__")
        )
        # An id is immutable, so it can't become invalid after construction.
        self.has_validation = hasattr(cls, "__post_init__") and cls not in (AgentId, TopicId)

    def add_field(self, field: Field) -> None:
        self.fields.append(field)
        self._field_tuples.append(field[:])  # a plain tuple unpacks much faster than a named one

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        data = {}
        try:
            for name, json_name, _, passthrough_type, converter in self._field_tuples:
                item = getattr(value, name)
                data[json_name] = (
                    item if type(item) is passthrough_type else converter.dump(item, unknown)
                )
        except ConversionError as error:
            raise error.prepend_path(f".{name}") from None
        except AttributeError:
            raise ConversionError("the field was never set", f".{name}") from None
        return data | unknown.get_fields(value) if unknown else data

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is not dict:
            raise self.create_type_error(data)
        if self._migrate:
            data = self._migrate(data)
        values = {}
        try:
            for name, json_name, required, passthrough_type, converter in self._field_tuples:
                if json_name in data:
                    item = data[json_name]
                    values[name] = (
                        item if type(item) is passthrough_type else converter.load(item, unknown)
                    )
                elif required and name not in self._non_init_fields:
                    raise ConversionError("this field is required")
        except ConversionError as error:
            raise error.prepend_path(f".{json_name}") from None
        try:
            value = (
                self.origin(**values)
                if self._has_plain_constructor
                else self._construct_value(values, unknown)
            )
        except Exception as error:
            raise ConversionError(f"{self.label} rejected its fields: {error}") from error
        if len(values) < len(data):
            self._handle_unknown_fields(value, data, unknown)
        return value

    def _construct_value(self, values: Fields, unknown: UnknownFields | None) -> Any:
        if self._requires_init_var:
            return self._restore_value(values)
        # The fields of an encoded object have already passed through __post_init__, so they are
        # restored afterwards. External JSON has not, so it keeps what __post_init__ assigns.
        arguments = {
            name: item.copy() if type(item) in (list, dict, set, bytearray) else item
            for name, item in values.items()
            if name not in self._non_init_fields
        }
        value = self.origin(**arguments)
        is_external = unknown is not None and unknown.rejects_unknown
        for name, item in values.items():
            if not is_external or name in self._non_init_fields:
                self._set_attribute(value, name, item)
        return value

    def _restore_value(self, values: Fields) -> Any:
        """Creates a dataclass without its constructor, whose `InitVar` arguments aren't stored."""
        value: Any = object.__new__(self.origin)
        for field in dataclasses.fields(value):
            if field.name in values:
                item = values[field.name]
            elif field.default_factory is not dataclasses.MISSING:
                item = field.default_factory()
            elif (item := field.default) is dataclasses.MISSING:
                raise ValueError(f"{field.name} is required")
            self._set_attribute(value, field.name, item)
        return value

    def _handle_unknown_fields(
        self, value: Any, data: Fields, unknown: UnknownFields | None
    ) -> None:
        known_keys = {TYPE_TAG, *(field.json_name for field in self.fields)}
        extra = {name: item for name, item in data.items() if name not in known_keys}
        if (
            unknown is not None
            and unknown.rejects_unknown
            and data.get(TYPE_TAG, self.label) != self.label
        ):
            raise ConversionError(
                f"expected {self.label}, got {data[TYPE_TAG]!r:.80}", f".{TYPE_TAG}"
            )
        policy = UnknownFields(rejects_unknown=True) if self._forbids_unknown else unknown
        if extra and policy is not None:
            policy.record_fields(value, extra)


class TypedDictConverter(RecordConverter):
    """Converts a TypedDict. Undeclared keys stay in the dict, as plain JSON."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.origin = dict

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not dict:
            raise self.create_type_error(value)
        data = dict(value)
        for field in self.fields:
            try:
                if field.name in value:
                    data[field.name] = field.converter.dump(value[field.name], unknown)
                elif field.required:
                    raise ConversionError("this field is required")
            except ConversionError as error:
                raise error.prepend_path(f".{field.name}") from None
        return AnyConverter().dump(data, None)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        declared = super().load(data, unknown)
        return data | declared  # in the order in which the keys were encoded

    def _handle_unknown_fields(
        self, value: Any, data: Fields, unknown: UnknownFields | None
    ) -> None:
        pass
