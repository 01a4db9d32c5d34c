"""Makes Farro convert the fields of a pydantic model that hold SDK messages or registered classes.

Pydantic would reject a provider's response that violates its types, and knows nothing of a
registered converter. So those fields' schemas are replaced with calls to Farro's converters.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from importlib import import_module
from typing import Any, get_args, get_origin

from farro.codec.converter import ConversionError, Converter, UnknownFields
from farro.codec.generics import get_alias
from farro.codec.pydantic_models import ModelConverter, find_nested_classes
from farro.codec.pydantic_values import is_model, iterate_children
from farro.codec.pydantic_zones import ZonedModelCodec, transform_schema
from farro.codec.registered import get_registration, mark_as_used
from farro.codec.sdk_classes import is_sdk_class

_WRAPPER_SCHEMAS = ("nullable", "function-before", "function-after", "function-wrap")
_CUSTOM_FORMAT_MARKERS = ("PlainSerializer", "WrapSerializer", "PlainValidator")

# Pydantic's own `context` argument would be visible to the model's validators.
_unknown_fields: ContextVar[UnknownFields | None] = ContextVar("farro.unknown_fields")


def create_model_converter(
    cls: type, create_converter: Callable[[Any], Converter]
) -> ModelConverter:
    converter = ModelConverter(cls)
    classes = {cls, *find_nested_classes(cls, is_leaf=_is_delegated_class)}
    mark_as_used(classes)
    models: list[Any] = [
        model for model in classes if is_model(model) and not _is_delegated_class(model)
    ]
    # A custom `__init__` always uses its class's own validator, which can't be replaced.
    if any(model.__pydantic_custom_init__ for model in models):
        return converter
    field_names = {model: names for model in models if (names := _list_delegated_fields(model))}
    if not field_names:
        return converter
    return DelegatingModelConverter(cls, field_names, create_converter)


class DelegatingModelConverter(ModelConverter):
    """Converts a model. Farro converts the `field_names` of each class that the model contains."""

    def __init__(
        self,
        cls: type,
        field_names: dict[type, list[str]],
        create_converter: Callable[[Any], Converter],
    ) -> None:
        super().__init__(cls, field_names)
        self._create_converter = create_converter

    def dump(self, value: Any, unknown: UnknownFields | None) -> Any:
        with _unknown_fields.set(unknown):
            try:
                return super().dump(value, unknown)
            except ConversionError:
                self._check_delegated_fields(value)  # pydantic's error lacks the path
                raise

    def load(self, data: Any, unknown: UnknownFields | None) -> Any:
        with _unknown_fields.set(unknown):
            return super().load(data, unknown)

    def generate_json_schema(self, ref_template: str) -> dict[str, Any]:
        generator = import_module("pydantic.json_schema").GenerateJsonSchema(False, ref_template)
        return dict(generator.generate(self._core_schema))

    @cached_property
    def _converters(self) -> dict[type, dict[str, Converter]]:
        """Built on first use, because a field's annotation may refer to this model."""
        converters: dict[Any, dict[str, Converter]] = {model: {} for model in self.delegated_fields}
        for model in converters:
            for name in self.delegated_fields[model]:
                with suppress(TypeError):  # the annotation also has a type that only pydantic knows
                    annotation = model.__pydantic_fields__[name].annotation
                    converters[model][name] = self._create_converter(annotation)
        return converters

    @cached_property
    def _core_schema(self) -> Any:
        return transform_schema(self._model.__pydantic_core_schema__, self._delegate_fields)

    @cached_property
    def _zoned_codec(self) -> ZonedModelCodec:
        return ZonedModelCodec(self._core_schema)

    def _delegate_fields(self, schema: dict[str, Any]) -> dict[str, Any]:
        if schema["type"] == "model" and (converters := self._converters.get(schema["cls"])):
            if schema.get("root_model"):
                schema["schema"] = _delegate_field(schema["schema"], converters["root"])
                return schema
            inner = schema
            while inner["type"] != "model-fields":
                inner = inner["schema"]
            for name, converter in converters.items():
                field = inner["fields"][name]
                field["schema"] = _delegate_field(field["schema"], converter)
        return schema

    def _check_delegated_fields(self, value: Any) -> None:
        converters = self._converters.get(type(value), {})
        for key, segment, item in iterate_children(value):
            try:
                if key in converters:
                    converters[key].dump(item, None)
                else:
                    self._check_delegated_fields(item)
            except ConversionError as error:
                raise error.prepend_path(segment) from None


def _is_delegated_class(cls: object) -> bool:
    return is_sdk_class(cls) or get_registration(cls) is not None


def _list_delegated_fields(model: Any) -> list[str]:
    """Omits a field that has its own serializer, which defines that field's JSON."""
    serializers = model.__pydantic_decorators__.field_serializers.values()
    custom_names = {name for serializer in serializers for name in serializer.info.fields}
    return [
        name
        for name, field in model.__pydantic_fields__.items()
        if _contains_delegated_class(field.annotation, set())
        and custom_names.isdisjoint((name, "*"))
        and not any(type(item).__name__ in _CUSTOM_FORMAT_MARKERS for item in field.metadata)
    ]


def _contains_delegated_class(annotation: Any, visited_aliases: set[Any]) -> bool:
    children = get_args(annotation)
    if (alias := get_alias(annotation)) and alias not in visited_aliases:
        visited_aliases.add(alias)
        with suppress(NameError):
            children += (alias.__value__,)
    return _is_delegated_class(get_origin(annotation) or annotation) or any(
        _contains_delegated_class(child, visited_aliases) for child in children
    )


def _delegate_field(schema: dict[str, Any], converter: Converter) -> dict[str, Any]:
    if schema["type"] == "default":
        return schema | {"schema": _delegate_field(schema["schema"], converter)}
    serialization = import_module("pydantic_core.core_schema").plain_serializer_function_ser_schema(
        lambda value: converter.dump(value, _unknown_fields.get(None))
    )
    return _replace_validator(schema, converter) | {"serialization": serialization}


def _replace_validator(schema: dict[str, Any], converter: Converter) -> dict[str, Any]:
    """Replaces the validation of the field's type, and keeps its validators and length limits."""
    if schema["type"] in _WRAPPER_SCHEMAS:
        return schema | {"schema": _replace_validator(schema["schema"], converter)}

    def load_field(data: Any) -> Any:
        try:
            return converter.load(data, _unknown_fields.get(None))
        except ConversionError as error:
            raise ValueError(error) from None

    limits: dict[str, int] = {
        key: schema[key] for key in ("min_length", "max_length") if key in schema
    }
    core_schema = import_module("pydantic_core.core_schema")
    inner = {"type": schema["type"] if limits else "any", **limits}
    return dict(core_schema.no_info_before_validator_function(load_field, inner))
