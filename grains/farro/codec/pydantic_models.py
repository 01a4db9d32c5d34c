"""The converter for pydantic models. Pydantic is optional, so it is only imported lazily."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any, get_args

from farro.codec.containers import TYPE_TAG
from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.codec.json_data import decode_json, encode_json
from farro.codec.pydantic_values import (
    ZoneLostError,
    check_round_trip,
    find_unserializable_path,
    is_model,
)
from farro.codec.pydantic_zones import ZonedModelCodec, contains_zoned_datetime
from farro.codec.records import create_migrator

_FieldNames = Mapping[type, Collection[str]]


class ModelConverter(Converter):
    """Converts a pydantic model.

    Pydantic silently drops a subclass's fields, masks secrets and replaces NaN with null, so each
    serialized value is decoded again and compared with the original. `delegated_fields` names,
    for each class, the fields that a subclass converts without pydantic.
    """

    json_types = (dict,)

    def __init__(self, cls: type, delegated_fields: _FieldNames = frozendict()) -> None:
        self.origin = cls
        self.delegated_fields = delegated_fields
        self.label = cls.__name__
        self._model: Any = cls
        # The model's fields may refer to classes that were defined after the model.
        cls.model_rebuild(raise_errors=False)  # type: ignore[attr-defined]
        self._migrate = create_migrator(cls)
        for nested_class in find_nested_classes(cls):
            if create_migrator(nested_class):
                raise TypeError(
                    f"pydantic decodes the {nested_class.__name__} inside {cls.__name__}, and "
                    'would skip its @migration; use @model_validator(mode="before") there'
                )

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) is not self.origin:
            raise self.create_type_error(value)
        try:
            data = self._serialize(value, keeps_zones=bool(self.delegated_fields))
        except ZoneLostError:
            data = self._serialize(value, keeps_zones=True)
        if unknown:
            for model, fields, _ in list(
                _iterate_nested_models(value, data, "", self.delegated_fields)
            ):
                fields.update(unknown.get_fields(model))
        return data

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is dict and self._migrate:
            data = self._migrate(data)
        value = self._validate(encode_json(data))
        if unknown is not None:
            for model, fields, path in _iterate_nested_models(
                value, data, "", self.delegated_fields
            ):
                try:
                    if extra := _find_unknown_fields(model, fields):
                        unknown.record_fields(model, extra)
                except ConversionError as error:
                    raise error.prepend_path(path) from None
        return value

    def generate_json_schema(self, ref_template: str) -> dict[str, Any]:
        return dict(self._model.model_json_schema(by_alias=False, ref_template=ref_template))

    @cached_property
    def _zoned_codec(self) -> ZonedModelCodec:
        return ZonedModelCodec(self._model.__pydantic_core_schema__)

    def _serialize(self, value: Any, keeps_zones: bool) -> Any:
        try:
            if keeps_zones:
                text = self._zoned_codec.serializer.to_json(
                    value, round_trip=True, by_alias=False, warnings=False
                )
            else:
                text = value.model_dump_json(
                    round_trip=True, by_alias=False, warnings=False
                ).encode()
            data = decode_json(text)
        except (ValueError, TypeError) as error:
            raise ConversionError(str(error), find_unserializable_path(value)) from None
        check_round_trip(value, self._validate(text))
        return data

    def _validate(self, text: bytes) -> Any:
        if self.delegated_fields or contains_zoned_datetime(text):
            validator = self._zoned_codec.validator
            validate_json, validate_python = validator.validate_json, validator.validate_python
        else:
            validate_json = self._model.model_validate_json
            validate_python = self._model.model_validate
        try:
            try:
                return validate_json(text, by_name=True)
            except TypeError:
                # In JSON mode, a union tries members that it would skip in Python mode, and some
                # raise TypeError for another member's data, as AutoGen's Image does.
                return validate_python(decode_json(text), by_name=True)
        except Exception as error:
            raise convert_validation_error(error, self.label) from error


def convert_validation_error(error: Exception, label: str) -> ConversionError:
    if not isinstance(error, import_module("pydantic_core").ValidationError):
        return ConversionError(f"{label} rejected its fields: {error!r}")
    first_error = error.errors()[0]
    path = "".join(f"[{key}]" if type(key) is int else f".{key}" for key in first_error["loc"])
    match getattr(first_error.get("ctx", {}).get("error"), "args", ()):
        case [ConversionError() as cause]:  # from a delegated field
            return cause.prepend_path(path)
    return ConversionError(first_error["msg"], path)


def find_nested_classes(model: type, is_leaf: Callable[[type], bool] | None = None) -> set[type]:
    """Returns the classes that the fields of `model` refer to, at any depth outside a leaf."""
    classes: set[type] = set()
    pending = _list_field_annotations(model)
    while pending:
        annotation = pending.pop()
        pending += get_args(annotation)
        if isinstance(annotation, type) and annotation not in classes:
            classes.add(annotation)
            if not (is_leaf and is_leaf(annotation)):
                pending += _list_field_annotations(annotation)
    return classes


def _list_field_annotations(cls: type) -> list[Any]:
    if dataclasses.is_dataclass(cls):
        return [field.type for field in dataclasses.fields(cls)]
    return [field.annotation for field in getattr(cls, "__pydantic_fields__", {}).values()]


def _map_json_keys_to_fields(record: Any) -> dict[str, str]:
    """Maps each JSON key of `record`, a model or a dataclass, to the name of its field."""
    model_fields = getattr(record, "__pydantic_fields__", None)
    if model_fields is None:
        return {field.name: field.name for field in dataclasses.fields(record)}
    names = {name: name for name in model_fields}
    for name, field in model_fields.items():
        if validation_alias := field.validation_alias:
            for alias in getattr(validation_alias, "choices", [validation_alias]):
                names[getattr(alias, "path", [alias])[0]] = name
    return names


def _find_unknown_fields(record: Any, fields: dict[str, Any]) -> dict[str, Any]:
    known_keys = {
        TYPE_TAG,
        *_map_json_keys_to_fields(record),
        *(getattr(record, "__pydantic_extra__", None) or ()),
    }
    return {name: item for name, item in fields.items() if name not in known_keys}


def _iterate_nested_models(
    value: Any, data: Any, path: str, skipped_fields: _FieldNames
) -> Iterator[tuple[Any, dict[str, Any], str]]:
    """Yields each model and dataclass in `value`, with its JSON object in `data` and its path."""
    if getattr(value, "__pydantic_root_model__", False):
        if type(value) not in skipped_fields:
            yield from _iterate_nested_models(value.root, data, path, skipped_fields)
    elif type(data) is dict and (is_model(type(value)) or dataclasses.is_dataclass(value)):
        yield value, data, path
        skipped_names = skipped_fields.get(type(value), ())
        for key, name in _map_json_keys_to_fields(value).items():
            if type(data.get(key)) in (dict, list) and name not in skipped_names:
                yield from _iterate_nested_models(
                    getattr(value, name), data[key], f"{path}.{key}", skipped_fields
                )
    elif type(data) is dict and isinstance(value, dict):
        for (key, item), item_data in zip(value.items(), data.values(), strict=False):
            yield from _iterate_nested_models(item, item_data, f"{path}[{key!r}]", skipped_fields)
    elif type(data) is list and isinstance(value, list | tuple):
        for index, (item, item_data) in enumerate(zip(value, data, strict=False)):
            yield from _iterate_nested_models(item, item_data, f"{path}[{index}]", skipped_fields)
