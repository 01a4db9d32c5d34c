"""Converters for annotations that name the message classes of a model SDK."""

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, Required, get_args, get_origin, get_type_hints

from farro.codec.containers import TYPE_TAG
from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.codec.json_data import encode_json
from farro.codec.pydantic_models import ModelConverter, convert_validation_error
from farro.codec.pydantic_values import is_model
from farro.codec.sdk_classes import (
    get_generic_origin,
    get_package_name,
    is_class_tag,
    is_sdk_class,
    is_typed_dict,
)
from farro.codec.tagged_values import TaggedValueConverter
from farro.codec.unions import SDK_LABEL_SUFFIX, UnionConverter


class UntaggedSdkConverter(Converter):
    """Loads one SDK class from the SDK's own JSON, which has no class tags, and validates it."""

    json_types = (dict,)

    def __init__(self, cls: type, values: TaggedValueConverter) -> None:
        self.cls = cls
        self.label = cls.__name__
        self._values = values

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        raise self.create_type_error(value)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is not dict:
            raise self.create_type_error(data)
        if is_model(self.cls):
            return self._model_converter.load(data, unknown)
        if is_typed_dict(self.cls):
            self._check_required_keys(data)
            return self._values.load(data, unknown)
        try:
            return self._type_adapter.validate_json(encode_json(data), by_name=True)
        except Exception as error:
            raise convert_validation_error(error, self.label) from error

    @cached_property
    def _model_converter(self) -> ModelConverter:
        return ModelConverter(self.cls)

    @cached_property
    def _type_adapter(self) -> Any:
        return import_module("pydantic").TypeAdapter(self.cls)

    @cached_property
    def _required_keys(self) -> dict[str, Any]:
        hints = get_type_hints(self.cls, include_extras=True)
        return {
            key: get_args(hint)[0] for key, hint in hints.items() if get_origin(hint) is Required
        }

    def _check_required_keys(self, data: dict[str, Any]) -> None:
        for key, hint in self._required_keys.items():
            if key not in data:
                raise ConversionError("this field is required", f".{key}")
            if get_origin(hint) is Literal and data[key] not in get_args(hint):
                expected = " or ".join(map(repr, get_args(hint)))
                raise ConversionError(f"expected {expected}, got {data[key]!r:.80}", f".{key}")


class SdkConverter(Converter):
    """Converts one SDK class, or a union whose `members` include some.

    An instance of a declared class, or of its subclass, is tagged with its actual class. A declared
    TypedDict accepts any dict, and also the objects of the same SDK, as the SDK's client does.
    """

    def __init__(self, members: Sequence[Converter], values: TaggedValueConverter) -> None:
        classes = [member.cls for member in members if isinstance(member, UntaggedSdkConverter)]
        self.other_members = [
            member for member in members if not isinstance(member, UntaggedSdkConverter)
        ]
        self._values = values
        self._object_classes = tuple(
            get_generic_origin(cls) for cls in classes if not is_typed_dict(cls)
        )
        self._dict_packages = {get_package_name(cls) for cls in classes if is_typed_dict(cls)}
        self._other_classes = {member.origin for member in self.other_members} - {dict}
        self._has_untagged_dicts = bool(self._dict_packages) and not any(
            dict in member.json_types for member in self.other_members
        )
        # An SDK reuses class names, and a union's members need distinct labels.
        distinct_members = list(members)
        labels = {member.label for member in self.other_members}
        for member in members:
            if isinstance(member, UntaggedSdkConverter) and member.label in labels:
                distinct_members.remove(member)
            labels.add(member.label)
        self._fallback = (
            UnionConverter(distinct_members) if len(distinct_members) > 1 else distinct_members[0]
        )
        self.json_types = self._fallback.json_types
        # A label is stored as a tag, so it must not change when an SDK adds a member to a union.
        packages = {get_package_name(cls) + SDK_LABEL_SUFFIX for cls in classes}
        names = packages if len(classes) > 1 else {classes[0].__name__}
        self.label = " | ".join(sorted(names | {member.label for member in self.other_members}))

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        if type(value) in self._other_classes or not self._is_accepted(value):
            if not self.other_members:
                raise self.create_type_error(value)
            return self._fallback.dump(value, unknown)
        if type(value) is dict and not self._has_untagged_dicts:
            return self._values.dump_tagged_dict(value, unknown)
        return self._values.dump(value, unknown)

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        if type(data) is dict:
            if is_class_tag(data.get(TYPE_TAG)):
                value = self._values.load(data, unknown)
                if not self._is_accepted(value):
                    raise self.create_type_error(value)
                return value
            is_external = unknown is not None and unknown.rejects_unknown
            if self._has_untagged_dicts and TYPE_TAG not in data and not is_external:
                return self._values.load(data, unknown)
        return self._fallback.load(data, unknown)

    def _is_accepted(self, value: Any) -> bool:
        cls = type(value)
        if cls is dict:
            return bool(self._dict_packages)
        return issubclass(cls, self._object_classes) or (
            get_package_name(cls) in self._dict_packages and is_sdk_class(cls)
        )
