"""Counts assignments to the attributes of messages. Importing this module patches their classes.

While the count is unchanged, no message's attributes need to be compared with an earlier copy.
"""

import itertools
from typing import Any

from autogen_agentchat.messages import BaseMessage
from autogen_core.memory import MemoryContent
from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    SystemMessage,
    UserMessage,
)
from pydantic import BaseModel

_TRACKED_CLASSES: tuple[Any, ...] = (
    AssistantMessage,
    BaseMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
    MemoryContent,
    SystemMessage,
    UserMessage,
)

# `next` is atomic, so an assignment in another thread can't repeat a number.
_assignment_numbers = itertools.count(1)
_last_assignment_number = 0


def get_last_assignment_number() -> int:
    """Returns a number that changes whenever a tracked object's attribute is set or deleted."""
    return _last_assignment_number


def is_tracked(value: object) -> bool:
    value_type = type(value)
    return (
        value_type.__setattr__ is _set_attribute
        and value_type.__delattr__ is _delete_attribute
        # The only way to mutate a frozen model is to bypass `__setattr__`.
        and not getattr(value_type, "model_config", {}).get("frozen")
    )


def _count_assignment() -> None:
    global _last_assignment_number
    _last_assignment_number = next(_assignment_numbers)


def _get_super(model: BaseModel) -> Any:
    """Returns `super()` for the patched class of `model`, so that a mixin's methods still run."""
    patched_class = next(base for base in type(model).__mro__[::-1] if base in _TRACKED_CLASSES)
    return super(patched_class, model)


def _set_attribute(self: BaseModel, name: str, value: Any) -> None:
    # Some model clients assign `content.rstrip()` on each call, which is usually the same object.
    is_same_value = name in vars(self) and vars(self)[name] is value
    _get_super(self).__setattr__(name, value)
    if not is_same_value:
        _count_assignment()


def _delete_attribute(self: BaseModel, name: str) -> None:
    _get_super(self).__delattr__(name)
    _count_assignment()


for _tracked_class in _TRACKED_CLASSES:
    _tracked_class.__setattr__ = _set_attribute
    _tracked_class.__delattr__ = _delete_attribute
