"""Translates an annotation to msgspec's type info, by Python's rules where the two differ.

msgspec binds an alias's arguments in the order of their use, ignores a type parameter's default,
doesn't support `ReadOnly`, `Iterable` or `InitVar`, and recurses infinitely on an alias that
contains itself.
"""

import dataclasses
from collections.abc import Iterable
from typing import (
    Annotated,
    Any,
    Final,
    NewType,
    NotRequired,
    ReadOnly,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from msgspec import inspect as info

from farro.codec.generics import evaluate_alias, expand_alias, get_alias, get_default
from farro.codec.records import list_init_vars
from farro.codec.registered import Registration, get_registration
from farro.codec.sdk_classes import is_sdk_class

_QUALIFIERS = (Final, NotRequired, ReadOnly, Required)

# The public type_info first applies msgspec's own rules, which reject most unions of classes.
_Translator: Any = vars(info)["_Translator"]


class RecursiveType(info.Type, eq=False):
    """A reference to a `type` alias from inside its own definition."""

    name: str
    type: info.Type


class SdkType(info.Type):
    """A message class of a model SDK, whose fields are not translated."""

    cls: type


class RegisteredType(info.Type):
    """A class that has a registered converter."""

    registration: Registration
    stored_type: info.Type


class TypeTranslator(_Translator):  # type: ignore[misc]
    """msgspec's annotation translator, corrected for aliases, defaults and qualifiers."""

    def __init__(self) -> None:
        super().__init__([])
        self.is_msgspec_compatible = True
        """Whether msgspec's decoder interprets every annotation so far as this class does."""
        self.classes: set[type] = set()
        """Every class that the annotations so far refer to."""
        self._enclosing: list[tuple[Any, RecursiveType]] = []

    def translate(self, annotation: Any) -> info.Type:
        name, resolved = self._unwrap_annotation(annotation)
        for outer, recursive_type in self._enclosing:
            if name and outer == resolved:
                self.is_msgspec_compatible, recursive_type.name = False, name
                return recursive_type
        self._enclosing.append((resolved, RecursiveType("", info.AnyType())))
        type_info: info.Type = super().translate(resolved)
        self._enclosing.pop()[1].type = type_info
        return type_info

    def _translate_inner(self, origin: Any, arguments: Any, **constraints: Any) -> info.Type:
        if origin is Iterable:
            self.is_msgspec_compatible, origin = False, list
        # A class breaks a cycle by itself, and the tags of its unions must not depend on the
        # aliases through which the class was reached.
        enclosing = self._enclosing
        if origin is not Union and getattr(origin, "__module__", None) != "builtins":
            self._enclosing = []
        type_info: info.Type
        if isinstance(origin, type):
            self.classes.add(origin)
        if registration := get_registration(origin):
            self.is_msgspec_compatible = False
            type_info = RegisteredType(registration, self.translate(registration.stored_type))
        elif is_sdk_class(origin):
            self.is_msgspec_compatible, type_info = False, SdkType(origin)
        elif isinstance(origin, type) and list_init_vars(origin):
            type_info = self._translate_dataclass(origin, arguments)
        else:
            type_info = super()._translate_inner(origin, arguments, **constraints)
        self._enclosing = enclosing
        if isinstance(type_info, info.TypedDictType):
            hints = self._get_class_annotations(type_info.cls)
            for field in type_info.fields:
                field.required = _is_required(hints[field.name], field.required)
        return type_info

    def _translate_dataclass(self, origin: Any, arguments: Any) -> info.Type:
        """Translates a dataclass's fields, and omits its `InitVar`s."""
        self.is_msgspec_compatible = False
        cls = origin[arguments] if arguments else origin
        if cls not in self.cache:
            record = self.cache[cls] = info.DataclassType(cls, ())
            hints = self._get_class_annotations(cls)
            record.fields = tuple(
                info.Field(
                    field.name,
                    field.name,
                    self.translate(hints[field.name]),
                    required=field.default is field.default_factory is dataclasses.MISSING,
                )
                for field in dataclasses.fields(origin)
            )
        type_info: info.Type = self.cache[cls]
        return type_info

    def _unwrap_annotation(self, annotation: Any) -> tuple[str, Any]:
        """Returns the name of the outermost alias (empty if none), and the underlying type."""
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            name, resolved = self._unwrap_annotation(arguments[0])
            return name, Annotated[resolved, *arguments[1:]]
        if origin in _QUALIFIERS:
            return self._unwrap_annotation(arguments[0])
        if isinstance(annotation, NewType):
            return self._unwrap_annotation(annotation.__supertype__)
        if isinstance(annotation, TypeVar) and annotation.has_default():
            self.is_msgspec_compatible = False
            return self._unwrap_annotation(get_default(annotation, annotation.__bound__ or Any))
        if alias := get_alias(annotation):
            self.is_msgspec_compatible &= evaluate_alias(alias) == alias.__value__
            if declared_parameters := alias.__type_params__:
                used_parameters = getattr(alias.__value__, "__parameters__", ())
                self.is_msgspec_compatible &= used_parameters == declared_parameters and len(
                    arguments
                ) == len(declared_parameters)
            return alias.__name__, self._unwrap_annotation(expand_alias(alias, arguments))[1]
        return "", annotation


def _is_required(annotation: Any, default: bool) -> bool:
    """Returns whether a TypedDict key is required, which Python misses in a quoted annotation."""
    origin = get_origin(annotation)
    if origin in (Annotated, ReadOnly):
        return _is_required(get_args(annotation)[0], default)
    return origin is Required or (default and origin is not NotRequired)
