"""The validated definition of an agent type: its class, options, handlers and state type."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeVar, get_origin

from farro.agent import Agent
from farro.codec import Codec, UnknownFields
from farro.codec.generics import UNDECLARED, get_default, get_type_argument, resolve_alias
from farro.codec.schema import SchemaGenerator
from farro.conversation_agent import ConversationAgent
from farro.errors import DefinitionError, InvalidMessage, InvalidValue, NoHandler
from farro.handlers import HANDLER_MARK, find_handlers, get_signature
from farro.ids import check_agent_type
from farro.journal import Journal
from farro.messages import get_message_type
from farro.run_messages import BUILTIN_PREFIX
from farro.subscriptions import Subscription
from farro.system_messages import HandlerRecord, TypeRecord

DEFAULT_TURN_LIMIT = 3600.0

# A handler may have one of the excluded names: `this_agent` has the method that it hides.
_RESERVED_NAMES = {*dir(Agent), "id", "state"} - {
    "get_run",
    "list_runs",
    "on_dead_letter",
    "run_step",
    "start_run",
}


class StateType:
    """The codec and the default value of an agent type's state."""

    def __init__(self, annotation: Any, owner_name: str) -> None:
        # A state is encoded after every turn, and needs validation only if it has changed.
        self.codec = Codec(annotation, validate_on_encode=False)
        self.migrations = " ".join(sorted(self.codec.migrations)) or None
        """Stored with each state, so that older code can detect a state that it would misread."""
        self.create_default = get_origin(annotation) or annotation
        try:
            self.default_json = self.codec.encode(self.create_default())
        except Exception as error:
            raise DefinitionError(
                f"{owner_name} starts with {self.codec.label}() as its state, which fails "
                f"({error}); use a class whose every field has a default of its type"
            ) from None

    def check_migrations(self, stored_migrations: str, unknown: UnknownFields) -> None:
        """Raises `InvalidValue` if `stored_migrations` names a migration that this code lacks.

        Such a migration may have produced the fields in `unknown`.
        """
        if missing := sorted(set(stored_migrations.split()) - self.codec.migrations):
            raise InvalidValue(
                f"{self.codec.label} lacks the fields {', '.join(unknown.list_names())}, which "
                f"were written by code with the migrations {', '.join(missing)}; deploy that "
                "code again, or define a migration of each name"
            )


@dataclass(eq=False)
class AgentType:
    """An agent class with its validated options and handlers. `App.agent` documents the options."""

    name: str
    cls: type[Agent[Any]]
    _: KW_ONLY
    topics: Sequence[str] = ()
    topic_prefixes: Sequence[str] = ()
    idle: float | None = None
    group: str | None = None
    reentrant: bool = False
    turn_limit: float = DEFAULT_TURN_LIMIT
    pinned: bool = False
    local: bool = False
    attempts: int | None = None
    is_mirrored: bool = False
    """For integrations: `state` is a copy of another object's data, made at the end of each turn.
    The state can't be rolled back in place, so a rejected commit reactivates the agent.
    """

    def __post_init__(self) -> None:
        self._check_class()
        self.subscriptions = self._check_options()
        self.handlers = find_handlers(self.cls)
        if not self.handlers:
            raise DefinitionError(f"{self.cls.__name__} has no handler; mark one with @handler")
        self.streaming_messages = {
            name for name, handler in self.handlers.items() if name and handler.is_streaming
        }
        state = get_type_argument(self.cls, Agent)
        state = resolve_alias(get_default(state) if isinstance(state, TypeVar) else state)
        is_stateless = state in (UNDECLARED, None, type(None))
        if is_stateless and "state" in get_annotations(self.cls, format=Format.STRING):
            raise DefinitionError(
                f"{self.cls.__name__} annotates `state`, which would not be stored; "
                f"write `class {self.cls.__name__}(Agent[YourState])`"
            )
        self.state_type = None if is_stateless else StateType(state, self.cls.__name__)
        journals = inspect.getmembers_static(self.cls, lambda member: isinstance(member, Journal))
        self.is_persistent = bool(journals) or not (is_stateless or self.is_mirrored)
        """Whether the outcome of every call to this type is committed, except readonly calls."""
        self.has_activate_hook = self.cls.on_activate is not Agent.on_activate
        self.has_deactivate_hook = self.cls.on_deactivate is not Agent.on_deactivate
        hook = self.cls.on_dead_letter
        self.has_dead_letter_hook = not (
            hook is Agent.on_dead_letter or hasattr(hook, HANDLER_MARK)
        )
        if self.has_dead_letter_hook:
            check_async(hook, f"{self.cls.__name__}.on_dead_letter", "self", "message", "error")
        self.is_conversation = issubclass(self.cls, ConversationAgent)
        self.has_runs = any(handler.is_run for handler in self.handlers.values())

    def select_arguments(self, resources: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the constructor's keyword arguments, selected by name from `resources`."""
        return select_resources(self.cls, self.cls.__name__, resources)

    @cached_property
    def record(self) -> TypeRecord:
        generator = SchemaGenerator()
        handlers = [
            HandlerRecord(
                message=name,
                description=inspect.getdoc(handler.function) or "",
                message_schema=generator.generate_schema(handler.message_codec.converter),
                reply_schema=generator.generate_schema(handler.reply_codec.converter),
                readonly=handler.is_readonly,
                streams=handler.is_streaming,
                tool=handler.is_tool,
                starts_run=handler.is_run,
            )
            for name, handler in self.handlers.items()
            if name == handler.message_class.__name__ and not name.startswith(BUILTIN_PREFIX)
        ]
        names = [name for name in self.handlers if name and not name.startswith(BUILTIN_PREFIX)]
        if self.is_conversation:
            for message_class, is_readonly in ConversationAgent.protocol.items():
                handlers.append(_describe_message(message_class, is_readonly, generator))
                names.append(message_class.__name__)
        return TypeRecord(
            name=self.name,
            description=inspect.cleandoc(self.cls.__doc__ or ""),
            messages=sorted(names),
            catch_all=None in self.handlers,
            subscriptions=self.subscriptions,
            handlers=handlers,
            definitions=generator.definitions,
        )

    def _check_class(self) -> None:
        if not (isinstance(self.cls, type) and issubclass(self.cls, Agent)):
            raise DefinitionError(f"{self.cls!r} must subclass farro.Agent")
        for name, member in inspect.getmembers_static(self.cls, inspect.isfunction):
            if name in ("on_activate", "on_deactivate"):
                check_async(member, f"{self.cls.__name__}.{name}", "self")
            if hasattr(member, HANDLER_MARK) and name in _RESERVED_NAMES:
                raise DefinitionError(
                    f"the handler {self.cls.__name__}.{name} hides Agent.{name}; rename it"
                )

    def _check_options(self) -> list[Subscription]:
        for option in ("topics", "topic_prefixes"):
            if isinstance(topic_types := getattr(self, option), str):
                raise DefinitionError(
                    f"{self.cls.__name__}: {option}= takes a list; write {option}=[{topic_types!r}]"
                )
            if not isinstance(topic_types, Collection) or not all(
                isinstance(topic_type, str) for topic_type in topic_types
            ):
                raise DefinitionError(
                    f"{self.cls.__name__}: {option}= takes a list of topic types, each a str, "
                    f"not {topic_types!r:.80}"
                )
        for option in ("turn_limit",) if self.idle is None else ("idle", "turn_limit"):
            if not (isinstance(seconds := getattr(self, option), int | float) and seconds > 0):
                raise DefinitionError(
                    f"{self.cls.__name__}: {option}= must be a positive number of seconds, "
                    f"not {seconds!r}"
                )
        if self.attempts is not None and not (type(self.attempts) is int and self.attempts > 0):
            raise DefinitionError(
                f"{self.cls.__name__}: attempts= must be an integer above 0, not {self.attempts!r}"
            )
        try:
            check_agent_type(self.name)
            check_agent_type(self.name if self.group is None else self.group)
            exact = {Subscription(topic, self.name) for topic in self.topics}
            prefixes = {Subscription(prefix, self.name, True) for prefix in self.topic_prefixes}
        except InvalidMessage as error:
            raise DefinitionError(f"{self.cls.__name__}: {error}") from None
        return sorted(exact | prefixes)


def _describe_message(cls: type, is_readonly: bool, generator: SchemaGenerator) -> HandlerRecord:
    message_type = get_message_type(cls)
    assert message_type.reply_codec is not None
    return HandlerRecord(
        message=message_type.name,
        description=inspect.getdoc(cls) or "",
        message_schema=generator.generate_schema(message_type.codec.converter),
        reply_schema=generator.generate_schema(message_type.reply_codec.converter),
        readonly=is_readonly,
        streams=message_type.is_streaming,
    )


def check_async(function: Any, label: str, *parameters: str) -> None:
    """Raises `DefinitionError` unless `function` is async and accepts `parameters`."""
    try:
        get_signature(function).bind(*parameters)
        is_valid = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    except TypeError:
        is_valid = False
    if not is_valid:
        raise DefinitionError(
            f"{label} must be an `async def` that takes ({', '.join(parameters)})"
        )


def create_no_handler_error(record: TypeRecord, message_name: str) -> NoHandler:
    return NoHandler(
        f"{record.name} has no handler for {message_name:.255}; "
        f"it handles {', '.join(record.messages)}"
    )


def select_resources(
    function: Any, owner_name: str, resources: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the entries of `resources` that `function` names as parameters."""
    selected = {}
    for name, parameter in get_signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in resources:
            selected[name] = resources[name]
        elif parameter.default is parameter.empty:
            raise DefinitionError(
                f"{owner_name} takes `{name}`, but no resource of that name is available; "
                f"add one with app.provide({name!r}, ...) or @app.resource"
            )
    return selected
