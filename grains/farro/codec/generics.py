"""Resolves `type` aliases and type parameters."""

import sys
from collections.abc import Sequence
from types import GenericAlias, SimpleNamespace
from typing import (
    Any,
    TypeAliasType,
    TypeVar,
    TypeVarTuple,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

UNDECLARED: Any = object()


def get_alias(annotation: Any) -> TypeAliasType | None:
    alias = get_origin(annotation) or annotation
    return alias if isinstance(alias, TypeAliasType) else None


def expand_alias(alias: TypeAliasType, arguments: Sequence[Any]) -> Any:
    return _substitute_parameters(evaluate_alias(alias), alias.__type_params__, arguments)


def evaluate_alias(alias: TypeAliasType) -> Any:
    """Returns the value of `alias`, with each quoted name resolved in the alias's module."""
    module_names = getattr(sys.modules.get(alias.__module__ or ""), "__dict__", {})
    local_names = {parameter.__name__: parameter for parameter in (alias, *alias.__type_params__)}
    holder = SimpleNamespace(__annotations__={"value": alias.__value__})
    try:
        return get_type_hints(holder, module_names, local_names, include_extras=True)["value"]
    except NameError:
        return alias.__value__  # The converter's builder reports the name, with its field.


def resolve_alias(annotation: Any) -> Any:
    """Returns the value of a `type` alias with its arguments substituted, or else `annotation`."""
    alias = get_alias(annotation)
    return resolve_alias(expand_alias(alias, get_args(annotation))) if alias else annotation


def get_default(variable: TypeVar, fallback: Any = UNDECLARED) -> Any:
    has_concrete_default = variable.has_default() and not isinstance(variable.__default__, TypeVar)
    return variable.__default__ if has_concrete_default else fallback


def bind_any_arguments(cls: Any) -> Any:
    """Returns the type of all instances of `cls`, which its parameters' defaults would narrow."""
    parameters = [
        parameter
        for parameter in getattr(cls, "__parameters__", ())
        if isinstance(parameter, TypeVar)
    ]
    if not any(parameter.has_default() for parameter in parameters):
        return cls
    return cls[tuple(parameter.__bound__ or Any for parameter in parameters)]


def get_type_argument(cls: type, generic: type) -> Any:
    """Returns the type argument that `cls` passes to its base `generic`, or `UNDECLARED`.

    The argument is resolved through any generic classes between the two.
    """
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if origin is generic:
            return next(iter(get_args(base)), UNDECLARED)
        if isinstance(origin, type) and issubclass(origin, generic):
            argument = get_type_argument(origin, generic)
            if isinstance(argument, TypeVar) and not get_args(base):
                return get_default(argument)
            return _substitute_parameters(
                argument, getattr(origin, "__parameters__", ()), get_args(base)
            )
    return UNDECLARED


def _substitute_parameters(
    annotation: Any, parameters: Sequence[Any], arguments: Sequence[Any]
) -> Any:
    """Replaces `parameters` in `annotation` with `arguments`.

    A parameter with no argument is replaced with its default, its bound, or else `Any`.
    """
    if not parameters:
        return annotation
    bound_arguments = list(arguments)
    for parameter in parameters[len(bound_arguments) :]:
        if isinstance(parameter, TypeVar):
            implied_argument = (
                parameter.__default__ if parameter.has_default() else parameter.__bound__ or Any
            )
            bound_arguments.append(
                _substitute_parameters(
                    implied_argument, parameters[: len(bound_arguments)], bound_arguments
                )
            )
    # Python binds arguments in the order in which variables appear, so the variables come first.
    variables = [
        Unpack[parameter] if isinstance(parameter, TypeVarTuple) else parameter
        for parameter in parameters
    ]
    template: Any = GenericAlias(tuple, (*variables, annotation))
    return get_args(template[*bound_arguments, *template.__parameters__[len(parameters) :]])[-1]
