from __future__ import annotations

import enum
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, RootModel

from farro import AgentId, InvalidValue
from farro.codec import Codec, UnknownFields, compress

T = TypeVar("T")
UserId = NewType("UserId", int)
PARIS = ZoneInfo("Europe/Paris")


class Colour(enum.Enum):
    RED = "red"
    ONE = 1
    HALF = 0.5


class Permissions(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Cat:
    name: str


@dataclass(frozen=True)
class Dog:
    name: str


@dataclass
class Box[T]:
    item: T


@dataclass
class Tree:
    children: list[Tree | Cat]
    _secret: int = 0
    non_init: int = field(init=False, default=0)


@dataclass
class Cats:
    _cats: list[Cat]
    metadata: Any


class Point(msgspec.Struct, rename="camel", frozen=True):
    x_pos: Annotated[int, msgspec.Meta(ge=0)]


class Pair(NamedTuple):
    left: int
    right: bytes


class Row(TypedDict):
    when: date


class Text(BaseModel):
    kind: Literal["text"] = Field("text", alias="type")
    body: str = Field(alias="Body")


class Image(BaseModel):
    kind: Literal["image"] = Field("image", alias="type")
    url: str = Field(validation_alias=AliasChoices("src", "href"))


class Post(BaseModel):
    parts: list[Annotated[Text | Image, Field(discriminator="kind")]] = []
    pet: Cat | None = None
    reply: Post | None = None
    at: datetime | None = None


class Page[T](BaseModel):
    items: list[T]


class OpenModel(BaseModel):
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="strings")
    score: float = 0.0


Numbers = RootModel[list[int]]


def round_trip(annotation, value):
    body = compress(Codec(annotation).encode(value).ljust(5000))
    as_message = Codec(annotation).decode(body)
    as_state = Codec(annotation).decode(body, UnknownFields())
    assert repr(as_message) == repr(as_state)
    return as_message


ROUND_TRIP_CASES = [
    (float, float("nan")),
    (list[float | str], [float("-inf"), "-inf", -0.0]),
    (list[int], [2**64 - 1, -(2**63)]),
    (list[Colour], list(Colour)),
    (Permissions, Permissions.READ | Permissions.WRITE),
    (UserId, 7),
    (Decimal, Decimal("1.10")),
    (datetime, datetime(2030, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30)))),
    (datetime, datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1)),
    (datetime, datetime(2030, 3, 31, 2, 30, tzinfo=PARIS)),
    (time, time(1, 2, tzinfo=UTC)),
    (dict[AgentId, Point], {AgentId("a", "b/c"): Point(1)}),
    (dict[int | str, bool], {1: True, "1": False}),
    (list[Cat | Dog | dict[str, str]], [Cat("x"), Dog("x"), {"name": "x"}, {"$type": "Cat"}]),
    (list[Literal["red"] | Colour | bytes], ["red", Colour.RED, b"red"]),
    (list[list[bytes] | list[str]], [["YQ=="], [b"a"]]),
    (Box[Box[bytes]], Box(Box(b"\xff"))),
    (Cats, Cats([Cat("x")], {"k": [1.0, 2**64 - 1]})),
    (Tree, Tree([Tree([Cat("x")], _secret=3)])),
    (list[Pair | Row], [Pair(1, b"x"), {"when": date(2030, 1, 1)}]),
    (Box[Post], Box(Post(parts=[Text(Body="x"), Image(src="y")], reply=Post(pet=Cat("z"))))),
    (Page[UUID], Page[UUID](items=[UUID(int=1)])),
    (OpenModel, OpenModel(score=float("nan"), more=[1])),
    (list[Numbers | Text | list[int]], [Numbers([1]), Text(Body="x"), [1]]),
]


@pytest.mark.parametrize(("annotation", "value"), ROUND_TRIP_CASES, ids=lambda case: str(case)[:30])
def test_a_value_round_trips_unchanged(annotation, value):
    assert repr(round_trip(annotation, value)) == repr(value)


def test_an_aware_datetime_in_a_model_keeps_its_instant_and_offset():
    original = datetime(2030, 7, 1, tzinfo=PARIS)
    assert round_trip(Post, Post(at=original)).at.isoformat() == original.isoformat()


def test_private_and_non_init_fields_round_trip():
    tree = Tree([], _secret=1)
    tree.non_init = 2
    assert round_trip(Tree, tree) == tree


@dataclass
class Chat:
    title: str
    lines: list[str]

    def __post_init__(self):
        self.title += "!"
        self.lines.insert(0, "system")


def test_post_init_is_not_applied_twice():
    assert round_trip(Chat, Chat("hi", [])) == Chat("hi", [])


def test_equal_sets_encode_to_equal_bytes():
    assert Codec(set[int]).encode({0, 8}) == Codec(set[int]).encode({8, 0})


def test_external_json_may_use_aliases_and_omit_tags():
    def decode_external(annotation, body):
        return Codec(annotation).decode(body, UnknownFields(rejects_unknown=True))

    post = decode_external(Post, b'{"parts": [{"type": "image", "href": "y"}]}')
    assert post.parts == [Image(src="y")]
    assert decode_external(Cat | Point, b'{"xPos": 1}') == Point(1)


LEAF_STRATEGIES = {
    int: st.integers(-(2**63), 2**64 - 1),
    str: st.text() | st.sampled_from(["nan", "red", "YQ==", "$type", "$value", "2030-01-01"]),
    bool: st.booleans(),
    float: st.floats(allow_nan=False).map(lambda number: number + 0.0),
    bytes: st.binary(),
    date: st.dates(),
    datetime: st.datetimes(timezones=st.sampled_from([None, UTC])).map(
        lambda value: value.replace(fold=0)
    ),
    timedelta: st.timedeltas(),
    Decimal: st.decimals(allow_nan=False),
    UUID: st.uuids(),
    Colour: st.sampled_from(Colour),
    Cat: st.builds(Cat, st.text()),
    Dog: st.builds(Dog, st.text()),
}
leaf_types = st.sampled_from(list(LEAF_STRATEGIES.items()))


def create_compound_strategy(item_types):
    """Each example, like those of `item_types`, is an annotation and a strategy for its values."""
    return st.one_of(
        item_types.map(lambda item: (list[item[0]], st.lists(item[1], max_size=3))),
        item_types.map(
            lambda item: (tuple[item[0], ...], st.lists(item[1], max_size=3).map(tuple))
        ),
        item_types.map(lambda item: (item[0] | None, item[1] | st.none())),
        st.builds(
            lambda left, right: (left[0] | right[0], left[1] | right[1]), item_types, item_types
        ),
        st.builds(
            lambda left, right: (tuple[left[0], right[0]], st.tuples(left[1], right[1])),
            item_types,
            item_types,
        ),
        st.builds(
            lambda key, item: (dict[key[0], item[0]], st.dictionaries(key[1], item[1], max_size=3)),
            leaf_types,
            item_types,
        ),
    )


@settings(max_examples=300)
@given(st.recursive(leaf_types, create_compound_strategy, max_leaves=6), st.data())
def test_any_value_of_any_generated_type_round_trips_unchanged(generated_type, data):
    annotation, values = generated_type
    value = data.draw(values)
    assert repr(round_trip(annotation, value)) == repr(value)


@given(leaf_types, leaf_types, st.data())
def test_the_order_of_a_union_does_not_matter(first, second, data):
    value = data.draw(first[1] | second[1])
    body = Codec(first[0] | second[0]).encode(value)
    assert repr(Codec(second[0] | first[0]).decode(body)) == repr(value)


@given(
    st.recursive(
        st.none()
        | LEAF_STRATEGIES[int]
        | LEAF_STRATEGIES[str]
        | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner) | st.dictionaries(LEAF_STRATEGIES[str], inner),
        max_leaves=8,
    )
)
def test_plain_json_needs_no_type(value):
    assert repr(round_trip(Any, value)) == repr(value)
    assert repr(round_trip(Page[Any], Page[Any](items=[value])).items) == repr([value])


def test_a_frozendict_decodes_as_a_frozendict():
    codec = Codec(frozendict[int, Cat] | list[int])
    body = codec.encode(frozendict({1: Cat("Tom")}))
    assert body == b'{"1":{"name":"Tom"}}'
    assert type(decoded := codec.decode(body)) is frozendict and decoded == {1: Cat("Tom")}
    with pytest.raises(InvalidValue, match="frozendict"):
        codec.encode({1: Cat("Tom")})


def test_a_generic_class_may_be_written_with_a_type_variable():
    codec = Codec(make_dataclass("Crate", [("item", T)], bases=(Generic[T],))[Cat])
    assert codec.decode(b'{"item":{"name":"Tom"}}').item == Cat("Tom")


@pytest.mark.parametrize(
    ("annotation", "stored", "expected"),
    [
        (list[float], b"[1e+16,1.2345678901234568e+17,1e-7]", [1e16, 1.2345678901234568e17, 1e-7]),
        (dict[float, int], b'{"1e+22":1}', {1e22: 1}),
        (list[int], b"[18446744073709551615,-9223372036854775808]", [2**64 - 1, -(2**63)]),
        (Any, b'["\\u001f\\b\xe2\x80\xa8",5e-324,1e+16]', ["\x1f\b\u2028", 5e-324, 1e16]),
    ],
)
def test_json_as_store_format_1_wrote_it_decodes_to_the_same_value(annotation, stored, expected):
    assert Codec(annotation).decode(stored) == expected
    assert Codec(annotation).decode(stored, UnknownFields()) == expected
