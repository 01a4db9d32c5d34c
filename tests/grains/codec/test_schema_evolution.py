from dataclasses import dataclass, field, replace

import msgspec
import pytest
from pydantic import BaseModel

from farro import DefinitionError, InvalidValue, migration
from farro.codec import Codec, UnknownFields, get_codec


@dataclass
class Line:
    text: str = ""


@dataclass
class Book:
    lines: list[Line] = field(default_factory=list)


class LineStruct(msgspec.Struct):
    text: str = ""


class BookStruct(msgspec.Struct):
    lines: list[LineStruct] = []


class LineModel(BaseModel):
    text: str = ""


class BookModel(BaseModel):
    lines: list[LineModel] = []


class MixedBook(BaseModel):
    lines: list[Line] = []


NEWER_VERSION_JSON = {
    "lines": [{"text": "a", "by": "ann"}, {"text": "b", "by": {"id": 2}}],
    "title": "t",
}


def decode_and_reencode(cls, modify):
    codec, unknown = Codec(cls), UnknownFields()
    value = codec.decode(msgspec.json.encode(NEWER_VERSION_JSON), unknown)
    return msgspec.json.decode(codec.encode(modify(value) or value, unknown))


@pytest.mark.parametrize("cls", [Book, BookStruct, BookModel, MixedBook])
def test_unknown_fields_follow_their_object(cls):
    reordered = decode_and_reencode(cls, lambda book: book.lines.reverse())
    assert reordered == {"lines": NEWER_VERSION_JSON["lines"][::-1], "title": "t"}
    assert decode_and_reencode(cls, lambda book: book.lines.clear()) == {"lines": [], "title": "t"}


def test_unknown_fields_transfer_to_a_state_that_replaces_the_decoded_state():
    assert decode_and_reencode(Book, replace) == NEWER_VERSION_JSON


def test_a_new_field_takes_its_default():
    assert Codec(Book).decode(b"{}") == Book()


def test_a_field_may_widen_to_a_union():
    assert Codec(int | Line | Book | None).decode(Codec(Line).encode(Line("a"))) == Line("a")


class MigrationsMixin:
    @migration
    @staticmethod
    def rename_count(fields):
        if "count" in fields:
            fields["total"] = fields.pop("count")
        return fields

    @staticmethod
    @migration
    def parse_total(fields):
        return fields | {"total": int(fields["total"])}


@dataclass
class Counter(MigrationsMixin):
    total: int


class CounterModel(BaseModel, MigrationsMixin):
    total: int


class ModelWithOwnMigration(BaseModel):
    total: int

    @migration
    @staticmethod
    def rename_count(fields):
        return MigrationsMixin.parse_total(MigrationsMixin.rename_count(fields))


@pytest.mark.parametrize("cls", [Counter, CounterModel, ModelWithOwnMigration])
def test_migrations_run_in_order_and_leave_no_old_field(cls):
    codec, unknown = Codec(list[cls]), UnknownFields()
    value = codec.decode(b'[{"count": "3"}, {"total": 4}]', unknown)
    assert codec.encode(value, unknown) == b'[{"total":3},{"total":4}]'
    with pytest.raises(InvalidValue, match=r"\[0\]: the migration of \w+ failed"):
        codec.decode(b'[{"count": "many"}]')


def test_a_migration_that_pydantic_would_skip_is_rejected():
    class Outer(BaseModel):
        counters: list[ModelWithOwnMigration | None]

    with pytest.raises(DefinitionError, match="model_validator"):
        Codec(Outer)


def test_an_untagged_object_decodes_as_the_first_member_despite_the_codec_cache():
    assert get_codec(LineStruct | Line).decode(b'{"text":"a"}') == LineStruct("a")
    assert get_codec(Line | LineStruct).decode(b'{"text":"a"}') == Line("a")
