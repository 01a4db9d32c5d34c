"""Aliases, type parameters and lazy annotations, in codecs and in agent types.

This file omits `from __future__ import annotations`, so that Python evaluates its annotations.
"""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, ReadOnly, TypedDict

import jsonschema_rs
import pytest
from msgspec import Meta
from pydantic import BaseModel

from farro import Agent, Ask, DefinitionError, InvalidValue, Stream, handler
from farro.agent_type import AgentType
from farro.codec import Codec
from farro.codec.converter_factory import analyze_type
from farro.codec.generics import resolve_alias
from farro.codec.schema import SchemaGenerator
from farro.messages import encode_message

if TYPE_CHECKING:
    from decimal import Decimal


class Order(BaseModel):
    lines: list[Line]


class Line(BaseModel):
    item: Item


@dataclass
class Item:
    name: str


def test_a_model_may_refer_to_a_class_defined_after_it():
    order = Codec(Order).decode(b'{"lines": [{"item": {"name": "rye"}}]}')
    assert order.lines[0].item == Item("rye")


def test_a_model_may_defer_its_build():
    class DeferredModel(BaseModel, defer_build=True):
        size: int

    assert Codec(DeferredModel).decode(b'{"size": 1}') == DeferredModel(size=1)


type Maybe[T] = T | None
type Many[T] = list[T]
type Stock = dict[str, int]
type Words = AsyncIterator[str]
type Request = Query
type Query = Find


@dataclass
class Find(Ask[Maybe[int]]):
    pass


@dataclass
class Count(Ask[Many[int]]):
    pass


@dataclass
class Draft(Stream[str]):
    pass


def test_an_alias_may_annotate_state_a_message_a_reply_or_a_stream():
    class Sample(Agent[Stock]):
        @handler
        async def find(self, message: Request) -> int | None: ...

        @handler
        async def draft(self, message: Draft) -> Words:
            yield ""

    sample = AgentType("sample", Sample)
    assert sample.state_type.default_json == b"{}"
    assert sample.handlers["Find"].message_class is Find
    assert sample.streaming_messages == {"Draft"}


def test_a_generic_alias_is_checked_with_its_arguments():
    class Sample(Agent):
        @handler
        async def count(self, message: Count) -> Many[str]: ...

    with pytest.raises(DefinitionError, match="change one of them"):
        AgentType("sample", Sample)


def test_a_type_imported_under_type_checking_raises_an_error_that_states_the_fix():
    @dataclass
    class Price:
        amount: Decimal

    class Sample(Agent):
        @handler
        async def price(self, message: Item) -> Decimal: ...

    with pytest.raises(DefinitionError, match=r"'Decimal'.*TYPE_CHECKING"):
        Codec(Price)
    with pytest.raises(DefinitionError, match=r"'Decimal'.*TYPE_CHECKING"):
        AgentType("sample", Sample)


type Json = dict[str, Json] | list[Json] | str | int | float | bool | None
type Nest[T] = T | tuple[Nest[T], ...] | list[Nest[T] | None]
type Chain = list[Chain | bytes] | bytes
type Even = list[Odd]
type Odd = dict[int, Even]
type Forest = list[Node]
type Swapped[V, K] = dict[K, V]
type Renamed = Swapped[str, Any]
type Same[T] = T
type Table[K, V = bytes] = dict[K, V]
type Number = int | float
type Row[K, *Ts] = tuple[*Ts, K]
type Pair[A, B = list[A]] = tuple[A, B]
type Part = Item | Assembly


@dataclass
class Assembly:
    parts: list[Part] | tuple[Part, ...]


class Quoted(TypedDict):
    note: "ReadOnly[NotRequired[str]]"  # noqa: UP037


@dataclass
class Node:
    children: Forest | None


@dataclass
class Box[T = Item]:
    content: T


class Settings(TypedDict):
    name: ReadOnly[str]
    key: ReadOnly[NotRequired[bytes]]
    size: NotRequired[ReadOnly[Annotated[int, Meta(gt=0)]]]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Json, {"a": [1, 1.0, True, None, {"b": "nan"}], "$type": {"$value": []}}),
        (Nest[bytes], [(b"a", [None, (b"b",)]), b"c"]),
        (Chain, [b"a", [[b"b"], []]]),
        (Even, [{1: [{2: []}]}]),
        (Forest, [Node([Node(None)])]),
        (Swapped[bytes, int], {1: b"a"}),
        (Same[bytes], b"a"),
        (Table[str], {"a": b"b"}),
        (Number | int | str, 1),
        (Literal[0] | Literal[False], False),
        (Row[bytes, int, str], (1, "a", b"b")),
        (Pair[bytes], (b"a", [b"b"])),
        (Quoted, {}),
        (Box, Box(Item("rye"))),
        (Settings, {"name": "a", "key": b"b"}),
        (Settings, {"name": "a", "size": 1}),
    ],
)
def test_aliases_defaults_and_qualifiers_accept_what_a_type_checker_accepts(annotation, value):
    codec, generator = Codec(annotation), SchemaGenerator()
    body = codec.encode(value)
    assert repr(codec.decode(body)) == repr(value)
    schema = generator.generate_schema(codec.converter) | {"$defs": generator.definitions}
    assert jsonschema_rs.is_valid(schema, json.loads(body))


@pytest.mark.parametrize(
    ("annotation", "body", "expected_error"),
    [
        (Even, b'[{"1": [7]}]', r"\[0\]\['1'\]\[0\]: expected"),
        (Renamed, b'{"a": 1}', "expected str"),
        (Box, b'{"content": 1}', "content: expected Item"),
        (Settings, b'{"name": "a", "size": 0}', "size: Expected `int` >= 1"),
        (Json, b"[" * 1000 + b"]" * 1000, "nested"),
    ],
)
def test_aliases_defaults_and_qualifiers_reject_what_a_type_checker_rejects(
    annotation, body, expected_error
):
    with pytest.raises(InvalidValue, match=expected_error):
        Codec(annotation).decode(body)


@pytest.mark.parametrize(
    ("alias", "value"),
    [(Part, Assembly((Assembly([]),))), (Nest[bytes], [(b"a", [()])]), (Json, {"$type": 1})],
)
def test_an_alias_and_its_resolved_type_encode_identically(alias, value):
    assert Codec(alias).encode(value) == Codec(resolve_alias(alias)).encode(value)


def test_a_generic_message_is_not_restricted_to_its_default_type_argument():
    assert encode_message(Box[int](1))[1] == b'{"content":1}'


def test_a_generic_alias_uses_the_fast_decoder_only_if_msgspec_binds_it_correctly():
    assert analyze_type(Many[str]).fast_decoder(b'["a"]') == ["a"]
    assert analyze_type(Swapped[str, str]).fast_decoder is None


def test_an_infinitely_expanding_alias_raises_an_error_that_states_the_fix():
    type Loop = Loop | int
    type Growing[T] = list[Growing[list[T]]]

    for annotation in (Loop, Growing[int]):
        with pytest.raises(DefinitionError, match="only inside a container"):
            Codec(annotation)


def test_annotations_may_name_what_only_a_type_checker_imports():
    class Sample(Agent):
        last: Decimal

        def __init__(self, model: Decimal) -> None: ...

        async def on_activate(self: Sample) -> None: ...

        @handler
        async def add(self, message: Item, ctx: Decimal) -> int: ...

    assert AgentType("sample", Sample).select_arguments({"model": 1}) == {"model": 1}


def test_the_error_names_a_message_class_imported_under_type_checking():
    class Sample(Agent):
        @handler
        async def add(self, message: Decimal) -> int: ...

    with pytest.raises(DefinitionError, match="'Decimal' is not defined"):
        AgentType("sample", Sample)


def test_a_type_parameters_default_is_the_state():
    class GenericStateAgent[T = list[int]](Agent[T]):
        @handler
        async def store_item(self, message: Item) -> None: ...

    class DerivedAgent(GenericStateAgent):
        pass

    assert [
        AgentType("generic", cls).state_type.default_json
        for cls in (GenericStateAgent, DerivedAgent)
    ] == [
        b"[]",
        b"[]",
    ]
