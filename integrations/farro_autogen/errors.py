"""Carries a handler's exception to another process, so that ``except ValueError`` still works.

The exception's class is looked up among the loaded modules. No module is imported, and no
constructor runs.
"""

import asyncio
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from farro.codec import PLAIN_CODEC
from farro.errors import AgentError, FarroError

INTERRUPTIONS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt)

# Raised in the caller, these would misreport the state of the call or of the caller's process.
_NEVER_REBUILT = (*INTERRUPTIONS, FarroError, StopAsyncIteration, StopIteration, SystemExit)


def to_agent_error(error: BaseException) -> AgentError:
    """Converts `error` for the wire, keeping its public attributes that are plain JSON."""
    if isinstance(error, AgentError):
        return error
    cls, agent_error, attributes = type(error), AgentError.from_exception(error), {}
    for name, value in vars(error).items():
        with suppress(FarroError):
            if not name.startswith("_"):
                attributes[name] = PLAIN_CODEC.decode(PLAIN_CODEC.encode(value))
    module_prefix = "" if cls.__module__ == "builtins" else f"{cls.__module__}."
    with suppress(FarroError):
        agent_error.attributes = PLAIN_CODEC.encode(attributes) if attributes else b""
    agent_error.type = module_prefix + cls.__name__
    return agent_error


def rebuild_error(error: AgentError) -> AgentError:
    """Returns a copy of `error` that is also an instance of the original exception's class.

    Returns `error` itself if this process has not loaded that class or cannot subclass it.
    """
    module_name, _, class_name = error.type.rpartition(".")
    module = sys.modules.get(module_name or "builtins")
    cls: Any = vars(module).get(class_name) if module else None
    is_exception_class = isinstance(cls, type) and issubclass(cls, BaseException)
    if not is_exception_class or issubclass(cls, _NEVER_REBUILT):
        return error
    try:
        combined_class = _create_combined_class(cls)
        rebuilt = combined_class.__new__(combined_class)
        attributes = PLAIN_CODEC.decode(error.attributes or b"{}")
        vars(rebuilt).update({**attributes, **vars(error)})
        rebuilt.args = (error.text,)
        rebuilt.add_note(f"In the handler:\n{error.traceback}")
    except TypeError, AttributeError:  # The class is final, or its __new__ requires arguments.
        return error
    return rebuilt


@lru_cache(maxsize=1024)
def _create_combined_class(cls: type) -> type[AgentError]:
    members = {
        "__module__": cls.__module__,
        "__str__": lambda self: vars(self)["text"],
        "__repr__": BaseException.__repr__,
    }
    return type(cls.__name__, (cls, AgentError), members)
