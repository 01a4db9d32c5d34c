"""Finds an agent class's handlers, and validates them when the class is registered."""

import inspect
import types
from annotationlib import Format, get_annotations
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import (
    Annotated,
    Any,
    Literal,
    Never,
    NoReturn,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from farro.codec import PLAIN_CODEC, Codec, UnknownFields, decompress, get_codec, get_plain_codec
from farro.codec.converter_factory import format_undefined_name_error
from farro.codec.generics import UNDECLARED, resolve_alias
from farro.errors import DefinitionError, InvalidMessage, InvalidValue
from farro.introspection import find_marked_methods
from farro.messages import Ask, Encoded, RawMessage, Run, get_message_type, is_message_class

HANDLER_MARK = "_farro_handler"
_CATCH_ALL_CLASSES = (RawMessage, Encoded)
_ASYNC_ITERATORS = (abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)


@dataclass(frozen=True)
class _HandlerOptions:
    """The arguments of `@handler`, which are stored on the decorated method."""

    readonly: bool = False
    formerly: Mapping[str, type] = field(default_factory=dict)
    tool: bool = False


@overload
def handler[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def handler[F: Callable[..., Any]](
    *, readonly: bool = False, formerly: Mapping[str, type] | None = None, tool: bool = False
) -> Callable[[F], F]: ...
def handler[F: Callable[..., Any]](
    function: F | None = None,
    /,
    *,
    readonly: bool = False,
    formerly: Mapping[str, type] | None = None,
    tool: bool = False,
) -> F | Callable[[F], F]:
    """Marks a method as the handler of the message class in its annotation.

    A `readonly` handler interleaves with other turns, on a copy of the last committed state.
    `formerly` maps a renamed message's old name to its class. A `tool` is served over MCP.
    """

    def mark_handler(method: F) -> F:
        if not inspect.isfunction(method):
            raise DefinitionError(
                f"@handler can't mark {method!r}; put it on an ordinary method, "
                "whose annotation names the message"
            )
        setattr(method, HANDLER_MARK, _HandlerOptions(readonly, formerly or {}, tool))
        return method

    return mark_handler(function) if function else mark_handler


@dataclass(frozen=True, slots=True)
class Handler:
    """A handler method, with the codecs for one of the message classes that it accepts."""

    function: Callable[..., Any]
    message_class: type
    message_codec: Codec
    reply_codec: Codec
    is_readonly: bool = False
    is_streaming: bool = False
    is_threaded: bool = False
    takes_context: bool = False
    is_plain_coroutine: bool = False
    is_tool: bool = False
    is_catch_all: bool = False
    is_run: bool = False
    is_control: bool = False
    """Whether the silo implements it. Its turn has no instance, and runs beside any other turn."""

    is_interleaved: bool = field(init=False)
    """Whether its turns run beside others even if its type isn't reentrant."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_interleaved", self.is_readonly or self.is_control)

    def decode_message(self, name: str, body: bytes, strict: bool) -> Any:
        """Decodes `body`. If `strict` is true, it is validated as external JSON."""
        try:
            if not self.is_catch_all:
                return self.message_codec.decode(
                    body, UnknownFields(rejects_unknown=True) if strict else None
                )
            if strict:
                get_plain_codec(name).decode(body, UnknownFields(rejects_unknown=True))
            if self.message_class is Encoded:
                return Encoded(name, decompress(body))
            return RawMessage(name, PLAIN_CODEC.decode(body))
        except InvalidValue as error:
            raise InvalidMessage.from_invalid_value(error) from None


def find_handlers(cls: type) -> dict[str | None, Handler]:
    """Returns the handlers of `cls` by message name. The key None holds the catch-all handler."""
    handlers: dict[str | None, Handler] = {}
    for name, options in find_marked_methods(cls, HANDLER_MARK).items():
        method_name = f"{cls.__name__}.{name}"
        method = inspect.getattr_static(cls, name)
        if not inspect.isfunction(method):
            raise DefinitionError(f"{method_name} is a handler, so it must be an ordinary method")
        method_handlers = _create_handlers(method, options, method_name)
        named_handlers = [
            (None if candidate.is_catch_all else candidate.message_class.__name__, candidate)
            for candidate in method_handlers
        ]
        for old_name, message_class in options.formerly.items():
            named_handlers += [
                (old_name, candidate)
                for candidate in method_handlers
                if candidate.message_class is message_class
            ]
            if all(candidate.message_class is not message_class for candidate in method_handlers):
                raise DefinitionError(
                    f"{method_name} lists {message_class!r} in formerly=, but doesn't take it"
                )
        for message_name, new_handler in named_handlers:
            if existing := handlers.get(message_name):
                raise DefinitionError(_format_handler_conflict(method_name, new_handler, existing))
            handlers[message_name] = new_handler
    return handlers


def _format_handler_conflict(method_name: str, new_handler: Handler, existing: Handler) -> str:
    if new_handler.message_class is existing.message_class:
        return (
            f"{method_name} and {existing.function.__qualname__} both handle "
            f"{new_handler.message_class.__name__}; keep one of them"
        )
    return (
        f"{method_name}: {format_name_conflict(new_handler.message_class, existing.message_class)}"
    )


def format_name_conflict(message_class: type, other_class: type) -> str:
    first, second = (f"{cls.__module__}.{cls.__qualname__}" for cls in (message_class, other_class))
    return f"the messages {first} and {second} have the same wire name; rename one of them"


def _create_handlers(
    function: Callable[..., Any], options: _HandlerOptions, method_name: str
) -> list[Handler]:
    parameters = list(get_signature(function).parameters.values())[1:]
    are_all_positional = all(
        parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for parameter in parameters
    )
    if len(parameters) not in (1, 2) or not are_all_positional:
        raise DefinitionError(f"{method_name} must take (self, message) or (self, message, ctx)")
    if inspect.isgeneratorfunction(function):
        raise DefinitionError(f"{method_name} yields, so it must be an `async def`")
    if _is_async(inspect.unwrap(function)) and not _is_async(function):
        raise DefinitionError(
            f"a decorator hides that {method_name} is async; make its wrapper an `async def`"
        )
    hints = _resolve_type_hints(function, (parameters[0].name, "return"), method_name)
    if parameters[0].name not in hints:
        raise DefinitionError(
            f"{method_name} must annotate `{parameters[0].name}` with a message class"
        )

    is_streaming = inspect.isasyncgenfunction(function)
    return_type = resolve_alias(hints.get("return", UNDECLARED))
    if is_streaming and return_type is not UNDECLARED:
        if (get_origin(return_type) or return_type) not in _ASYNC_ITERATORS:
            raise DefinitionError(f"{method_name} yields, so annotate it `-> AsyncIterator[Chunk]`")
        return_type = next(iter(get_args(return_type)), Any)
    message_classes = _list_union_members(hints[parameters[0].name])
    if options.tool and (
        is_streaming
        or any(message_class in _CATCH_ALL_CLASSES for message_class in message_classes)
    ):
        raise DefinitionError(
            f"{method_name} is a tool, so it must take a class and return one reply"
        )
    for message_class in message_classes:
        if is_message_class(generic := get_origin(message_class)):
            raise DefinitionError(
                f"{method_name} takes {_format_type(message_class)}, but only a class's name is "
                f"sent; declare a subclass of it, or take a bare {_format_type(generic)}"
            )
        if not is_message_class(message_class):
            raise DefinitionError(
                f"{method_name} takes {_format_type(message_class)}; a message must be a "
                "dataclass, a msgspec Struct or a pydantic model"
            )
        if issubclass(message_class, Run) and (is_streaming or options.readonly or options.tool):
            raise DefinitionError(
                f"{message_class.__name__} is a Run, so {method_name} must return its result, and "
                "can't be readonly or a tool"
            )
    return [
        Handler(
            function=function,
            message_class=message_class,
            message_codec=get_codec(message_class),
            reply_codec=_resolve_reply_codec(
                message_class, return_type, is_streaming, len(message_classes) > 1, method_name
            ),
            is_readonly=options.readonly,
            is_streaming=is_streaming,
            is_threaded=not is_streaming and not inspect.iscoroutinefunction(function),
            takes_context=len(parameters) == 2,
            is_plain_coroutine=inspect.iscoroutinefunction(function)
            and not (options.readonly or issubclass(message_class, Run)),
            is_tool=options.tool,
            is_catch_all=message_class in _CATCH_ALL_CLASSES,
            is_run=issubclass(message_class, Run),
        )
        for message_class in message_classes
    ]


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature of `function`, even if it names types imported only for checkers."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _resolve_type_hints(
    function: Callable[..., Any], names: tuple[str, ...], method_name: str
) -> dict[str, Any]:
    """Resolves only the annotations in `names`: `Context` may be imported only for checkers."""
    try:
        annotations = get_annotations(function, format=Format.FORWARDREF)
        annotated_stub = types.SimpleNamespace(
            __annotations__={name: annotations[name] for name in names if name in annotations}
        )
        return get_type_hints(
            annotated_stub, inspect.unwrap(function).__globals__, include_extras=True
        )
    except NameError as error:
        raise DefinitionError(f"{method_name}: {format_undefined_name_error(error)}") from None


def _resolve_reply_codec(
    message_class: type,
    return_type: Any,
    is_streaming: bool,
    handles_many_messages: bool,
    method_name: str,
) -> Codec:
    message_type = get_message_type(message_class)
    if message_type.is_streaming and not is_streaming:
        raise DefinitionError(
            f"{message_type.name} is a Stream, so {method_name} must be an `async def` that yields"
        )
    if is_streaming and issubclass(message_class, Ask):
        raise DefinitionError(
            f"{method_name} yields, so make {message_type.name} a Stream, not an Ask"
        )
    if message_type.reply_codec is None:
        return get_codec(Any if return_type in (UNDECLARED, NoReturn, Never) else return_type)
    if return_type is not UNDECLARED and not _is_return_type_compatible(
        return_type, message_type.reply, handles_many_messages
    ):
        base = "Stream" if is_streaming else "Run" if issubclass(message_class, Run) else "Ask"
        raise DefinitionError(
            f"{method_name} returns {_format_type(return_type)}, but {message_type.name} is "
            f"declared {base}[{_format_type(message_type.reply)}]; change one of them to match"
        )
    return message_type.reply_codec


def _is_return_type_compatible(
    return_type: Any, expected: Any, handles_many_messages: bool
) -> bool:
    """Returns whether `return_type` matches the reply type `expected`.

    If `handles_many_messages` is true, `return_type` may be the union of several messages' replies.
    """
    matches = (
        any(
            _is_assignable(member, expected_member)
            for expected_member in _list_union_members(expected)
        )
        for member in _list_union_members(return_type)
    )
    return any(matches) if handles_many_messages else all(matches)


def _is_assignable(actual: Any, expected: Any) -> bool:
    if actual in (Any, NoReturn, Never) or expected in (Any, object):
        return True
    if actual is expected or (actual, expected) == (int, float):
        return True
    if get_origin(actual) is Literal:
        allowed = get_args(expected) if get_origin(expected) is Literal else ()
        return all(type(value) is expected or value in allowed for value in get_args(actual))
    if (get_origin(actual) or actual) is (get_origin(expected) or expected):
        arguments = get_args(actual), get_args(expected)
        if not all(arguments):
            return True
        if len(arguments[0]) == len(arguments[1]):
            return all(
                _is_return_type_compatible(actual_argument, expected_argument, False)
                for actual_argument, expected_argument in zip(*arguments, strict=True)
            )
    if is_message_class(actual) or is_message_class(expected) or ... in (actual, expected):
        return False
    return get_codec(actual).label == get_codec(expected).label


def _list_union_members(annotation: Any) -> tuple[Any, ...]:
    annotation = resolve_alias(annotation)
    if get_origin(annotation) is Annotated:
        return _list_union_members(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return tuple(
            member for part in get_args(annotation) for member in _list_union_members(part)
        )
    return (annotation,)


def _format_type(annotation: Any) -> str:
    if annotation in (None, type(None)):
        return "None"
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)
