"""Converters that an application registers. Each test has its own classes, as they are global."""

import json
from dataclasses import dataclass
from pathlib import PurePath

import jsonschema_rs
import pytest

from farro import DefinitionError, InvalidValue, register_converter
from farro.codec import get_codec
from farro.codec.schema import SchemaGenerator
from harness.model_responses import assert_round_trip


@dataclass
class Box[T]:
    item: T


@dataclass
class MoneyFields:
    cents: int


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return type(other) is Money and self.cents == other.cents


class Tip(Money):
    pass


register_converter(
    Money, MoneyFields, lambda money: MoneyFields(money.cents), lambda fields: Money(fields.cents)
)
register_converter(PurePath, str, str, PurePath)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (PurePath, PurePath("a"), "a"),
        (Box[list[Money | None]], Box([Money(1), None]), {"item": [{"cents": 1}, None]}),
        (dict[PurePath, int], {PurePath("a"): 1}, {"a": 1}),
        (list[PurePath | str], [PurePath("a"), "a"], [{"$type": "PurePath", "$value": "a"}, "a"]),
        (Money | MoneyFields, Money(1), {"$type": "Money", "cents": 1}),
    ],
)
def test_value_round_trips_as_stored_type_and_matches_schema(annotation, value, expected):
    assert_round_trip(annotation, value)
    codec, generator = get_codec(annotation), SchemaGenerator()
    assert json.loads(codec.encode(value)) == expected
    schema = generator.generate_schema(codec.converter) | {"$defs": generator.definitions}
    assert jsonschema_rs.is_valid(schema, expected)
    assert not jsonschema_rs.is_valid(schema, 1)


def test_converter_applies_inside_sdk_message():
    from openai.types.chat import ChatCompletionMessageParam

    assert_round_trip(ChatCompletionMessageParam, {"content": [PurePath("a"), Money(1)]})


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (1, "expected Money, got int"),
        (Tip(1), "Tip would be decoded as Money"),
        (Money("1"), r"the dump function of Money returned an invalid MoneyFields\.cents"),
        (object.__new__(Money), "the dump function of Money raised AttributeError"),
    ],
)
def test_invalid_value_is_rejected_with_its_path(value, reason):
    with pytest.raises(InvalidValue, match=rf"Box\.item: {reason}"):
        get_codec(Box[Money]).encode(Box(value))


def test_value_that_load_rejects_is_neither_encoded_nor_decoded():
    class Port:
        pass

    register_converter(Port, str, lambda port: "http", int)
    with pytest.raises(InvalidValue, match="the load function of Port raised ValueError"):
        get_codec(Port).encode(Port())
    with pytest.raises(InvalidValue, match="the load function of Port raised ValueError"):
        get_codec(Port).decode(b'"http"')


def test_converter_replaces_json_form_of_dataclass():
    @dataclass
    class Name:
        text: str

    register_converter(Name, str, lambda name: name.text, Name)
    assert get_codec(list[Name]).encode([Name("a")]) == b'["a"]'
    assert_round_trip(list[Name], [Name("a")])


def test_error_for_unsupported_class_names_register_converter_which_then_succeeds():
    class Token:
        pass

    with pytest.raises(DefinitionError, match=r"farro\.register_converter"):
        get_codec(Box[Token])
    register_converter(Token, None, lambda token: None, lambda _: Token())
    assert type(get_codec(Box[Token]).decode(b'{"item":null}').item) is Token


def test_late_repeated_or_invalid_registration_is_rejected():
    @dataclass
    class Used:
        pass

    get_codec(list[Used])
    for cls, reason in [
        (Used, "Used is already in use without a converter"),
        (Money, "Money already has a converter"),
        (str, "cls must be a class"),
        (list[int], "cls must be a class"),
    ]:
        with pytest.raises(DefinitionError, match=reason):
            register_converter(cls, str, str, str)
