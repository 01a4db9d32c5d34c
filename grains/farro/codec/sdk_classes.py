"""Recognizes the message classes of model SDKs, and maps classes to tags and back.

The SDKs are optional, so their classes are recognized by module name.
"""

import dataclasses
import re
import sys
from annotationlib import type_repr
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from farro.codec.converter import ConversionError
from farro.codec.pydantic_values import is_model

_SDK_MODULE_PREFIXES = (
    "anthropic.types.",
    "langchain_core.documents.",
    "langchain_core.messages.",
    "openai.types.",
    "pydantic_ai.messages.",
    "pydantic_ai.usage.",
)

# A union's tags have no module, so they never match.
_match_class_tag = re.compile(r"(\w+(?:\.\w+)*):([\w.]+)(\[.*\])?").fullmatch


def is_typed_dict(cls: type) -> bool:
    """Unlike `typing.is_typeddict`, recognizes the TypedDict of `typing_extensions` too."""
    return issubclass(cls, dict) and hasattr(cls, "__total__")


def is_sdk_class(cls: object) -> bool:
    """Returns whether `cls` is a model, a dataclass or a TypedDict of an SDK's messages."""
    if not isinstance(cls, type):
        return False
    # Pydantic AI defines some parts of its messages in private modules.
    is_message_part = get_package_name(cls) == "pydantic_ai" and cls is getattr(
        sys.modules.get("pydantic_ai.messages"), cls.__name__, None
    )
    return (is_message_part or _is_sdk_module(cls.__module__)) and (
        is_model(cls) or dataclasses.is_dataclass(cls) or is_typed_dict(cls)
    )


def get_package_name(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def get_generic_origin(cls: type) -> type:
    """Returns `Page` for the pydantic model `Page[int]`, and any other class unchanged."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def format_class_tag(cls: type) -> str:
    origin = get_generic_origin(cls)
    tag = f"{origin.__module__}:{origin.__qualname__}"
    if origin is cls:
        return tag
    arguments = vars(cls)["__pydantic_generic_metadata__"]["args"]
    return f"{tag}[{', '.join(map(_format_type_argument, arguments))}]"


def is_class_tag(tag: object) -> bool:
    return type(tag) is str and _match_class_tag(tag) is not None


def find_class(tag: str) -> type:
    """Returns the class that `tag` names. Only an SDK's message modules are imported for it."""
    if match := _match_class_tag(tag):
        module_name, qualified_name, arguments = match.groups()
        cls = _find_attribute(module_name, qualified_name)
        # A later release of an SDK may move the class, and still export it from a parent package.
        while cls is None and _is_sdk_module(module_name := module_name.rpartition(".")[0]):
            cls = _find_attribute(module_name, qualified_name)
        if isinstance(cls, type):
            # Pydantic creates `Page[int]` on first use, and its instances equal those of `Page`.
            variants: list[type] = type.__subclasses__(cls) if arguments else []
            return next((variant for variant in variants if format_class_tag(variant) == tag), cls)
    raise ConversionError(f"the class {tag!r:.200} is not defined in any imported module")


def _format_type_argument(argument: Any) -> str:
    # OpenAI has several type variables with one name, and each gives a distinct class.
    is_variable = isinstance(argument, TypeVar)
    return f"{argument.__module__}.{argument.__name__}" if is_variable else type_repr(argument)


def _is_sdk_module(module_name: str) -> bool:
    return f"{module_name}.".startswith(_SDK_MODULE_PREFIXES)


def _find_attribute(module_name: str, qualified_name: str) -> Any:
    owner: Any = sys.modules.get(module_name)
    if _is_sdk_module(module_name):
        with suppress(ImportError, AttributeError):
            return getattr(import_module(module_name), qualified_name)
    # `getattr` could run a module's `__getattr__`, which may import other modules.
    for name in qualified_name.split("."):
        owner = getattr(owner, "__dict__", {}).get(name)
    return owner
