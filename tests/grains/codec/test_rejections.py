import enum
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, SecretStr

from farro import AgentId, DefinitionError, InvalidValue, TooLarge
from farro.codec import PLAIN_CODEC, Codec, UnknownFields, compress, decompress
from farro.limits import MAX_NESTING, MAX_VALUE_BYTES

NAN = float("nan")


@dataclass
class Box[T]:
    item: T


@dataclass
class Base:
    name: str


@dataclass
class Derived(Base):
    pass


class Role(enum.StrEnum):
    USER = "user"


class Maybe(enum.Enum):
    NOTHING = None


class Part(BaseModel):
    size: int = 0


class BigPart(Part):
    more: int = 0


class Form(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")
    parts: list[Part] = []
    anything: Any = None
    count: int = 0
    score: float = 0
    secret: SecretStr | None = None


class Rated(BaseModel):
    score: float | None


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (int, True, ""),
        (int, "1", ""),
        (list[int], [1, 2**64], "[1]"),
        (float, 2**53 + 1, ""),
        (str, "\ud800", ""),
        (str, Role.USER, ""),
        (list[int], (1,), ""),
        (tuple[int, int], (1,), ""),
        (dict[str, int], defaultdict(int), ""),
        (list[Base], [Base("a"), Derived("b")], "[1]"),
        (Base | int, Derived("b"), ""),
        (Maybe | None, Maybe.NOTHING, ""),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ""),
        (Literal[1], True, ""),
        (time, time(1, tzinfo=ZoneInfo("Europe/Paris")), ""),
        (datetime, datetime(2030, 1, 1, tzinfo=timezone(timedelta(seconds=20))), ""),
        *[
            (Any, {"k": [invalid]}, "['k'][0]")
            for invalid in (NAN, (1,), b"x", {1}, {1: 2}, Base("a"))
        ],
        (Form, Form(parts=[BigPart()]), ".parts[0]"),
        (Form, Form(secret="hush"), ".secret"),
        (Form, Form(score=NAN), ".score"),
        (Form, Form(count=2**70), ".count"),
        (Rated, Rated(score=NAN), ".score"),
        *[
            (Form, Form(anything=[invalid]), ".anything[0]")
            for invalid in (
                (1,),
                b"x",
                b"\xff",
                2**70,
                Role.USER,
                defaultdict(int),
                object(),
                Part(),
            )
        ],
    ],
)
def test_a_value_that_would_not_round_trip_is_rejected_with_its_path(annotation, value, path):
    with pytest.raises(InvalidValue) as raised:
        Codec(Box[annotation]).encode(Box(value))
    assert str(raised.value).startswith(f"Box.item{path}: ")


@pytest.mark.parametrize(
    ("annotation", "text", "path"),
    [
        (int, "1180591620717411303424", ""),
        (int, "null", ""),
        (list[Base], '[{"name": "a"}, {}]', "[1].name"),
        (Base, '{"name": "a", "nmae": 1}', ".nmae"),
        (Base | Part, '{"$type": "Other"}', ""),
        (dict[int, int], '{"x": 1}', "['x']"),
        (Role, '"admin"', ""),
        (AgentId, '{"type": "a b", "key": "k"}', ""),
        (datetime, '"2030-01-01T00:00:00Z[Mars/Olympus]"', ""),
        (Form, '{"parts": [{"size": "big"}]}', ".parts[0].size"),
        (Form, '{"parts": [{"szie": 1}]}', ".parts[0].szie"),
    ],
)
def test_json_that_does_not_match_the_type_is_rejected_with_its_path(annotation, text, path):
    with pytest.raises(InvalidValue) as raised:
        Codec(Box[annotation]).decode(
            f'{{"item": {text}}}'.encode(), UnknownFields(rejects_unknown=True)
        )
    assert str(raised.value).startswith(f"Box.item{path}: ")


Corner = enum.Enum("Corner", {"ORIGIN": (0, 0)})


@pytest.mark.parametrize("annotation", [Path, complex, Callable[[], int], type[int], Corner])
def test_a_type_with_no_json_form_is_rejected_when_its_codec_is_created(annotation):
    with pytest.raises(DefinitionError, match=r"Box\.item"):
        Codec(Box[annotation])


CODECS = [
    Codec(annotation)
    for annotation in (
        *(float, bytes, datetime, time, timedelta, Decimal, UUID, Role, Form, AgentId, set[Any]),
        Base | Part | list[int] | tuple[str, float],
        dict[tuple[Any, ...], int],
    )
]
json_strings = st.sampled_from(
    ["$type", "$value", "Base", "name", "parts", "type", "key", "[[1]]", "x]"]
)


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**63), 2**63)
        | st.floats()
        | st.text()
        | json_strings,
        lambda inner: st.lists(inner) | st.dictionaries(json_strings, inner),
        max_leaves=6,
    ).map(msgspec.json.encode)
    | st.binary()
)
def test_decoding_arbitrary_bytes_returns_a_value_or_raises_invalid_value(body):
    for codec in CODECS:
        with suppress(InvalidValue):
            codec.decode(body, UnknownFields())


@dataclass
class Left:
    next: Left | Right | None
    left: int


@dataclass
class Right:
    next: Left | Right | None
    right: int


def test_untagged_recursive_unions_are_not_tried_in_every_combination():
    def create_nested_json(innermost):
        return b'{"right": 1, "next": ' * 60 + innermost + b"}" * 60

    assert repr(Codec(Right).decode(create_nested_json(b"null"))).count("Right") == 60
    with pytest.raises(InvalidValue):
        Codec(Right).decode(create_nested_json(b"7"))


def create_nested_list(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_nesting_beyond_the_limit_is_rejected():
    assert PLAIN_CODEC.decode(
        PLAIN_CODEC.encode(create_nested_list(MAX_NESTING))
    ) == create_nested_list(MAX_NESTING)
    for depth in (300, 5000):
        with pytest.raises(InvalidValue, match="nested"):
            PLAIN_CODEC.encode(create_nested_list(depth))
    with pytest.raises(InvalidValue):
        PLAIN_CODEC.decode(b"[" * 1_000_000 + b"]" * 1_000_000)


def test_a_value_that_contains_itself_is_rejected():
    node, form = Left(None, 0), Form()
    node.next, form.anything = node, form
    for value in (node, form):
        with pytest.raises(InvalidValue, match="contains itself"):
            Codec(type(value)).encode(value)


def test_a_value_over_the_size_limit_is_rejected():
    largest = PLAIN_CODEC.encode("x" * (MAX_VALUE_BYTES - 2))
    assert decompress(compress(largest)) == largest
    with pytest.raises(TooLarge):
        PLAIN_CODEC.encode("x" * (MAX_VALUE_BYTES - 1))
