"""Reads and restores the attributes of models and dataclasses, without running their code."""

import dataclasses
import inspect
from functools import cached_property
from typing import Any

from farro.codec.converter import ConversionError, UnknownFields
from farro.codec.pydantic_values import is_model
from farro.codec.records import Fields, create_migrator
from farro.codec.sdk_classes import is_sdk_class

_EXTRA_KEY = "$extra"

# The OpenAI and Anthropic clients set these public attributes on a response.
_RESPONSE_ATTRIBUTES = ("_request_id", "_workspace_id")


class ObjectLayout:
    """The attributes that make up an instance of `cls`."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.migrate = create_migrator(cls)

    def read_fields(self, value: Any) -> Fields:
        raise NotImplementedError

    def restore_value(self, fields: Fields, unknown: UnknownFields | None) -> Any:
        raise NotImplementedError


def create_layout(cls: Any) -> ObjectLayout | None:
    """Returns None unless an instance of `cls` is complete without a call to its constructor."""
    # `@deprecated` gives some classes of an SDK a `__new__` that only warns.
    has_custom_new = cls.__new__ is not object.__new__ and not is_sdk_class(cls)
    if has_custom_new or hasattr(cls, "__del__") or inspect.isabstract(cls):
        return None
    if is_model(cls):
        return None if getattr(cls, "__pydantic_post_init__", None) else _ModelLayout(cls)
    return _DataclassLayout(cls) if dataclasses.is_dataclass(cls) else None


class _ModelLayout(ObjectLayout):
    """The fields of a pydantic model.

    An unset field that is None is omitted and stays unset, because a client sends only the set
    fields of an object in a request, and a provider may reject a null.
    """

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self._fields: dict[str, Any] = cls.__pydantic_fields__
        self._allows_extra = cls.model_config.get("extra") == "allow"
        # A client sets a required field to None if the response lacks it.
        self._none_defaults = {
            name
            for name, field in self._fields.items()
            if field.default is None or (field.is_required() and is_sdk_class(cls))
        }

    def read_fields(self, value: Any) -> Fields:
        set_names, none_defaults = value.__pydantic_fields_set__, self._none_defaults
        fields = {
            name: item
            for name, item in value.__dict__.items()
            if (name in self._fields or name in _RESPONSE_ATTRIBUTES)
            and (item is not None or name in set_names or name not in none_defaults)
        }
        if extra := value.__pydantic_extra__:
            is_flat = self._allows_extra and not any(map(self._is_reserved, extra))
            fields |= extra if is_flat else {_EXTRA_KEY: extra}
        return fields

    def restore_value(self, fields: Fields, unknown: UnknownFields | None) -> Any:
        set_names = fields.keys() & self._fields.keys()
        attributes: Fields = {}
        for name, field in self._fields.items():
            if name in set_names:
                attributes[name] = fields.pop(name)
            elif name in self._none_defaults:
                attributes[name] = None
            elif field.is_required():
                raise ConversionError("this field is required", f".{name}")
            else:
                attributes[name] = field.get_default(
                    call_default_factory=True, validated_data=attributes
                )
        attributes |= {name: fields.pop(name) for name in _RESPONSE_ATTRIBUTES if name in fields}
        value = object.__new__(self.cls)
        extra = fields.pop(_EXTRA_KEY, None)
        if extra is not None and type(extra) is not dict:
            raise ConversionError("expected a dict", f".{_EXTRA_KEY}")
        if self._allows_extra:
            extra = fields | (extra or {})
        elif fields and unknown is not None:
            unknown.record_fields(value, fields)
        object.__setattr__(value, "__dict__", attributes)
        object.__setattr__(value, "__pydantic_fields_set__", set_names)
        if not self.cls.__pydantic_root_model__:
            object.__setattr__(value, "__pydantic_extra__", extra)
            object.__setattr__(value, "__pydantic_private__", None)
        return value

    def _is_reserved(self, name: str) -> bool:
        return name in self._fields or name in _RESPONSE_ATTRIBUTES or name == _EXTRA_KEY


class _DataclassLayout(ObjectLayout):
    """The fields of a dataclass, and the other attributes that its constructor has set."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self._fields = {field.name: field for field in dataclasses.fields(cls)}

    def read_fields(self, value: Any) -> Fields:
        try:
            fields = {name: getattr(value, name) for name in self._fields}
        except AttributeError as error:
            raise ConversionError("the field was never set", f".{error.name}") from None
        for name, item in getattr(value, "__dict__", {}).items():
            if name not in fields and self._is_data_attribute(name):
                fields[name] = item
        return fields

    def restore_value(self, fields: Fields, unknown: UnknownFields | None) -> Any:
        value = object.__new__(self.cls)
        for name, field in self._fields.items():
            if name in fields:
                item = fields.pop(name)
            elif field.default_factory is not dataclasses.MISSING:
                item = field.default_factory()
            elif (item := field.default) is dataclasses.MISSING:
                raise ConversionError("this field is required", f".{name}")
            object.__setattr__(value, name, item)
        if fields and hasattr(value, "__dict__"):
            vars(value).update(
                (name, item) for name, item in fields.items() if self._is_data_attribute(name)
            )
        elif fields and unknown is not None:
            unknown.record_fields(value, fields)
        return value

    def _is_data_attribute(self, name: str) -> bool:
        class_attribute = getattr(self.cls, name, None)
        return not (
            name.startswith("__")
            or callable(class_attribute)
            or isinstance(class_attribute, cached_property)
        )
