"""The kinds of annotation that other libraries' message types use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal, Required

import pytest
from openai.types.chat import ChatCompletionMessageParam
from typing_extensions import TypedDict

from farro import InvalidValue
from farro.codec import Codec


class Prompt(TypedDict, total=False):
    role: Required[Literal["user"]]
    images: Iterable[bytes]


@dataclass
class Scaled:
    amount: int
    factor: InitVar[int] = 2

    def __post_init__(self, factor):
        if self.amount < 0:
            raise ValueError("amount is negative")
        self.amount *= factor


@dataclass(frozen=True, slots=True)
class Account[T]:
    password: InitVar[str]
    owner: T
    password_length: int = field(init=False)
    children: list[Account[T]] = field(default_factory=list)

    def __post_init__(self, password):
        object.__setattr__(self, "password_length", len(password))


type ToolResult = str | Scaled | Mapping[str, "ToolResult"] | Sequence["ToolResult"] | Any


def round_trip(annotation, value):
    codec = Codec(annotation)
    return codec.decode(codec.encode(value))


def test_typing_extensions_typed_dict_is_converted_and_validated():
    prompt = {"role": "user", "images": [b"\xff"]}
    assert round_trip(Prompt, prompt) == prompt
    with pytest.raises(InvalidValue, match=r"Prompt\.role: this field is required"):
        Codec(Prompt).encode({})


def test_iterator_is_rejected_without_being_consumed():
    images = iter([b"a"])
    with pytest.raises(InvalidValue, match=r"Prompt\.images"):
        Codec(Prompt).encode({"role": "user", "images": images})
    assert list(images) == [b"a"]


def test_openai_chat_messages_round_trip():
    tool_call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "hello"}]},
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    assert round_trip(list[ChatCompletionMessageParam], messages) == messages


def test_alias_may_refer_to_itself_by_quoted_name():
    result = {"items": [Scaled(1), "text", 1.5, None, {"count": 2}]}
    assert round_trip(ToolResult, result) == result


def test_init_var_with_default_is_not_stored_and_post_init_still_validates():
    codec = Codec(Scaled)
    assert codec.encode(Scaled(1, factor=10)) == b'{"amount":10}'
    assert codec.decode(b'{"amount":10}').amount == 10
    with pytest.raises(InvalidValue, match="amount is negative"):
        codec.decode(b'{"amount":-1}')


def test_dataclass_with_required_init_var_is_restored_from_its_fields():
    codec = Codec(Account[bytes])
    account = Account("secret", b"a", [Account("pin", b"b")])
    assert b"secret" not in codec.encode(account)
    assert codec.decode(codec.encode(account)) == account
    assert codec.decode(b'{"owner":"YQ==","password_length":3}') == Account("pin", b"a")
    with pytest.raises(InvalidValue, match="password_length is required"):
        codec.decode(b'{"owner":"YQ=="}')


@pytest.mark.parametrize("annotation", [bool, bool | str, list[bool], Any])
def test_error_qualifies_class_that_has_name_of_builtin(annotation):
    value = type("bool", (), {"__module__": "numpy"})()
    with pytest.raises(InvalidValue, match=r"numpy\.bool"):
        Codec(annotation).encode([value] if annotation == list[bool] else value)
