"""The codec of one type, which converts between JSON bytes and validated values."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import zstandard

from farro.codec.compression import check_size, decompress
from farro.codec.converter import ConversionError, UnknownFields
from farro.codec.converter_factory import analyze_type
from farro.codec.json_data import (
    MAX_SHALLOW_BYTES,
    SCALAR_ERRORS,
    check_depth,
    check_integers,
    convert_scalar_error,
    decode_json,
    encode_json,
    encode_unchecked,
)
from farro.errors import DefinitionError, InvalidValue
from farro.limits import MAX_NESTING

COMPRESSED_PREFIX = zstandard.FRAME_HEADER[:1]
"""The first byte of a compressed body."""

_NESTING_ERROR = (
    f"the value is nested deeper than the limit of {MAX_NESTING} levels, or contains itself"
)


class Codec:
    """Encodes values of the type `annotation` as JSON, and decodes them.

    With `validate_on_encode=False`, the caller must pass each body to `check` before storing it.
    `label` replaces the type's name in error messages.
    """

    __slots__ = (
        "_dump",
        "_fast_decode",
        "_load",
        "_may_contain_integers",
        "_passthrough_type",
        "_validates_on_encode",
        "converter",
        "has_validation",
        "label",
        "migrations",
    )

    def __init__(
        self, annotation: Any, *, validate_on_encode: bool = True, label: str = ""
    ) -> None:
        try:
            analysis = analyze_type(annotation)
        except TypeError as error:
            name = getattr(annotation, "__name__", annotation)
            raise DefinitionError(f"{name} can't be sent or stored: {error}") from None
        converter = analysis.converter
        self.has_validation = analysis.has_validation
        self._may_contain_integers = analysis.may_contain_integers
        self._fast_decode = analysis.fast_decoder
        self.migrations = analysis.migrations
        self._dump, self._load = converter.dump, converter.load
        self._validates_on_encode = validate_on_encode and self.has_validation
        self._passthrough_type = converter.passthrough_type
        self.label, self.converter = label or converter.label, converter

    def encode(self, value: Any, unknown: UnknownFields | None = None) -> bytes:
        if unknown:
            unknown.replace_root(value)
        try:
            data = value if type(value) is self._passthrough_type else self._dump(value, unknown)
            try:
                if self._may_contain_integers:
                    check_integers(data)
                body = encode_unchecked(data)
            except SCALAR_ERRORS as error:
                raise convert_scalar_error(error, data) from None
            if len(body) > MAX_SHALLOW_BYTES:
                check_depth(data)
                check_size(len(body), self.label)
        except (ConversionError, RecursionError) as error:
            raise self._create_invalid_value_error(error) from None
        if self._validates_on_encode:
            self.validate_body(body)
        return body

    def validate_body(self, body: bytes) -> None:
        """Raises `InvalidValue` if a `__post_init__` would reject `body` when it is decoded.

        Without this check, a value that can never be decoded could be stored permanently.
        """
        self.decode(body)

    def decode(self, body: bytes, unknown: UnknownFields | None = None) -> Any:
        if unknown is None and self._fast_decode is not None:
            try:
                return self._fast_decode(body)
            except ValueError, RecursionError:
                if body[:1] == COMPRESSED_PREFIX:
                    body = decompress(body)
                    with suppress(ValueError, RecursionError):
                        return self._fast_decode(body)
        try:
            data = decode_json(decompress(body))
            if unknown is not None and unknown.rejects_unknown:
                encode_json(data)  # only external JSON can exceed the limits
            value = self._load(data, unknown)
        except msgspec.DecodeError as error:
            raise InvalidValue(f"{self.label} is not valid JSON: {error}") from None
        except (ConversionError, RecursionError) as error:
            raise self._create_invalid_value_error(error) from None
        if unknown:
            unknown.root = value
        return value

    def _create_invalid_value_error(self, error: ConversionError | RecursionError) -> InvalidValue:
        if isinstance(error, ConversionError):
            return InvalidValue(f"{self.label}{error.path}: {error.reason}", path=error.path)
        return InvalidValue(f"{self.label}: {_NESTING_ERROR}")


def get_codec(annotation: Any) -> Codec:
    # Unions compare equal in any member order, but an untagged value is decoded as the first
    # matching member. So the cache key includes the repr, which preserves the order.
    return _get_cached_codec(annotation, "" if isinstance(annotation, type) else repr(annotation))


@lru_cache(maxsize=4096)
def _get_cached_codec(annotation: Any, annotation_repr: str) -> Codec:
    return Codec(annotation)


PLAIN_CODEC = get_codec(Any)


@lru_cache(maxsize=4096)
def get_plain_codec(label: str) -> Codec:
    """Returns a codec of plain JSON whose errors name `label`, such as a message's name."""
    return Codec(Any, label=label)
