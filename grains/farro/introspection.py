"""Finds the methods that a decorator has marked."""

import inspect
from typing import Any


def find_marked_methods(cls: type, mark: str) -> dict[str, Any]:
    """Maps the name of each method of `cls` that has the attribute `mark` to that attribute.

    Methods are in definition order. An override needn't repeat the decorator.
    """
    return {
        name: getattr(function, mark)
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(function := unwrap_method(member)) and hasattr(function, mark)
    }


def unwrap_method(member: Any) -> Any:
    """Returns the function inside a static method or a class method, or else `member` itself.

    Other members are never probed for attributes, because probing a pydantic model's unbuilt
    validator would rebuild the model's class.
    """
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member
