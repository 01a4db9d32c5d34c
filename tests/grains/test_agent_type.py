from __future__ import annotations

import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import pytest
from pydantic import BaseModel

from farro import (
    Agent,
    App,
    Ask,
    DefinitionError,
    InvalidMessage,
    RawMessage,
    Stream,
    TopicId,
    handler,
)
from farro.agent_type import AgentType

if TYPE_CHECKING:
    from farro import Context


@dataclass
class Add(Ask[int]):
    amount: int


class Name(BaseModel, Ask[str]):
    pass


@dataclass
class Draft(Stream[str]):
    pass


@dataclass
class Note[T]:
    item: T


@dataclass
class Open:
    path: Path


@dataclass
class Quoted(Ask["Add"]):
    pass


OtherAdd = make_dataclass("Add", [])


def create_method(message_class, return_type=Any, *, yields=False):
    async def reply(self, message):
        pass

    async def stream(self, message):
        yield

    function = stream if yields else reply
    function.__annotations__ = {"message": message_class, "return": return_type}
    return function


def create_agent_class(base=Agent, **members):
    class Parent(base):
        pass

    return type("Sample", (Parent,), members)


def create_adder_class(base=Agent, **members):
    return create_agent_class(base, add=handler(create_method(Add)), **members)


def wrap_in_sync_decorator(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))


def blocking_stream(self, message: Draft):
    yield ""


@pytest.mark.parametrize(
    ("function", "expected_fix"),
    [
        (lambda self: None, r"must take \(self, message\)"),
        (lambda self, *, message: None, r"must take \(self, message\)"),
        (lambda self, message: None, "must annotate `message`"),
        (create_method(str), "must be a dataclass"),
        (create_method(Add | None), "must be a dataclass"),
        (create_method(Note[int]), "declare a subclass"),
        (create_method("Missing"), "at module level"),
        (create_method(Open), r"Open\.path: Path has no JSON form; use"),
        (create_method(Note, Path), "has no JSON form; use"),
        (create_method(Quoted), "define that class first"),
        (create_method(Add, str), r"returns str, but Add is declared Ask\[int\]; change"),
        (create_method(Add, int | None), "change one of them"),
        (create_method(Add | Name, bytes), "change one of them"),
        (create_method(Add | OtherAdd), "rename one"),
        (create_method(Draft), "must be an `async def` that yields"),
        (create_method(Add, AsyncIterator[int], yields=True), "make Add a Stream"),
        (create_method(Draft, str, yields=True), r"-> AsyncIterator\[Chunk\]"),
        (create_method(Draft, AsyncIterator[int], yields=True), r"Stream\[str\]; change"),
        (blocking_stream, "must be an `async def`"),
        (wrap_in_sync_decorator(create_method(Add)), "make its wrapper an `async def`"),
        (staticmethod(create_method(Add)), "ordinary method"),
        (Add, "ordinary method"),
    ],
)
def test_an_invalid_handler_raises_an_error_that_states_the_fix(function, expected_fix):
    with pytest.raises(DefinitionError, match=expected_fix):
        App().agent("sample")(create_agent_class(handle=handler(function)))


@pytest.mark.parametrize(
    ("cls", "expected_fix"),
    [
        (Add, "must subclass farro.Agent"),
        (create_agent_class(), "mark one with @handler"),
        (create_adder_class(again=handler(create_method(Add))), "keep one of them"),
        (create_adder_class(other=classmethod(handler(create_method(Name)))), "ordinary method"),
        (create_adder_class(delete=handler(create_method(Name))), "rename it"),
        (create_adder_class(state=handler(create_method(Name))), "rename it"),
        (
            create_adder_class(old=handler(formerly={"Old": Note})(create_method(Name))),
            "doesn't take it",
        ),
        (create_adder_class(on_activate=lambda self: None), "must be an `async def`"),
        (create_adder_class(on_deactivate=create_method(Add)), r"takes \(self\)"),
        (create_adder_class(Agent[Add]), "has a default"),
        (create_adder_class(__annotations__={"state": Add}), r"Agent\[YourState\]"),
    ],
)
def test_an_invalid_agent_class_raises_an_error_that_states_the_fix(cls, expected_fix):
    with pytest.raises(DefinitionError, match=expected_fix):
        App().agent("sample")(cls)


@pytest.mark.parametrize(
    ("options", "expected_fix"),
    [
        ({"name": create_adder_class()}, r'write @app\.agent\("name"\)'),
        ({"name": "a/b"}, "letters, digits"),
        ({"name": "farro.mine"}, "Farro's own"),
        ({"group": ""}, "letters, digits"),
        ({"topics": "news"}, r"topics=\['news'\]"),
        ({"topics": [TopicId("news")]}, "each a str"),
        ({"topic_prefixes": ["news.*"]}, "letters, digits"),
        ({"idle": 0}, "positive number"),
        ({"idle": "5"}, "positive number"),
        ({"turn_limit": None}, "positive number"),
    ],
)
def test_an_invalid_option_raises_an_error_that_states_the_fix(options, expected_fix):
    with pytest.raises(DefinitionError, match=expected_fix):
        App().agent(**{"name": "sample", **options})(create_adder_class())


def test_names_are_unique_across_an_app():
    app = App()
    app.agent("one")(create_adder_class())
    with pytest.raises(DefinitionError, match="another name"):
        app.agent("one")(create_adder_class())
    with pytest.raises(DefinitionError, match="rename one"):
        app.agent("two")(create_agent_class(add=handler(create_method(OtherAdd))))


@pytest.mark.parametrize(
    ("reply_type", "return_type", "is_compatible"),
    [
        (None, None, True),
        (int | None, int, True),
        (float, int, True),
        (int, NoReturn, True),
        (str, Literal["a"], True),
        (Literal["a", "b"], Literal["a"], True),
        (Literal["a"], str, False),
        (dict[str, int], dict, True),
        (list[int | str], list[str | int], True),
        (tuple[int, ...], tuple[int, ...], True),
        (list[int], list[str], False),
        (Note[int], Note[str], False),
        (Add, OtherAdd, False),
        (tuple[int, ...], tuple[int, str], False),
    ],
)
def test_a_return_type_must_match_the_declared_reply_type(reply_type, return_type, is_compatible):
    @dataclass
    class Question(Ask[reply_type]):
        pass

    cls = create_agent_class(reply=handler(create_method(Question, return_type)))
    if is_compatible:
        assert AgentType("sample", cls).handlers["Question"].message_class is Question
    else:
        with pytest.raises(DefinitionError, match="change one of them"):
            AgentType("sample", cls)


class GenericStateAgent[T](Agent[T]):
    @handler(formerly={"Increase": Add})
    async def handle(self, message: Add | Name, ctx: Context) -> int | str: ...


class Counter(GenericStateAgent[dict[str, int]]):
    """Counts."""

    async def handle(self, message: Add | Name) -> int | str: ...


def test_handlers_and_state_are_inherited():
    assert AgentType("generic", GenericStateAgent).state_type is None
    counter = AgentType("counter", Counter)
    assert counter.state_type.default_json == b"{}"
    assert counter.handlers["Add"].function is Counter.handle
    assert [counter.handlers[name].reply_codec.label for name in ("Add", "Name")] == ["int", "str"]
    assert "Other" not in counter.handlers


def test_a_renamed_message_is_decoded_under_its_former_name():
    message_handler = AgentType("counter", Counter).handlers["Increase"]
    assert message_handler.decode_message("Increase", b'{"amount": 1}', False) == Add(1)


def test_an_unknown_field_is_rejected_only_in_external_json():
    message_handler, body = AgentType("counter", Counter).handlers["Add"], b'{"amount": 1, "by": 2}'
    assert message_handler.decode_message("Add", body, False) == Add(1)
    with pytest.raises(InvalidMessage, match=r"Add\.by"):
        message_handler.decode_message("Add", body, True)


@pytest.mark.parametrize("message_class", [Note, RawMessage])
def test_an_integer_in_external_json_is_never_rounded(message_class):
    [message_handler] = AgentType(
        "sample", create_agent_class(take=handler(create_method(message_class)))
    ).handlers.values()
    assert str(2**64 - 1) in repr(
        message_handler.decode_message("Note", b'{"item": %d}' % (2**64 - 1), True)
    )
    with pytest.raises(InvalidMessage, match=r"Note\.item: .*64-bit"):
        message_handler.decode_message("Note", b'{"item": %d}' % (2**64 + 1), True)
