"""Encodes and decodes plain JSON data, within Farro's limits on integers and nesting."""

import gc
from typing import Any

import msgspec

from farro.codec.converter import ConversionError
from farro.limits import MAX_NESTING

MIN_INTEGER, MAX_INTEGER = -(2**63), 2**64 - 1

# The limit is on a value's own levels, and a union's tag or an envelope adds a few around them.
_MAX_JSON_DEPTH = MAX_NESTING + 4

MAX_SHALLOW_BYTES = 2 * _MAX_JSON_DEPTH
"""JSON of up to this length has too few brackets to exceed the depth limit."""

SCALAR_ERRORS = (OverflowError, UnicodeEncodeError, TypeError)
"""What `check_integers` and `encode_unchecked` raise, for `convert_scalar_error`."""

decode_json = msgspec.json.Decoder().decode
encode_unchecked = msgspec.json.Encoder().encode
# MessagePack has the same integer range, and checks it in C.
check_integers = msgspec.msgpack.Encoder().encode


def encode_json(data: Any) -> bytes:
    """Raises `ConversionError` for an invalid scalar, or `RecursionError` if nested too deeply."""
    try:
        check_integers(data)
        check_depth(data)
        return encode_unchecked(data)
    except SCALAR_ERRORS as error:
        raise convert_scalar_error(error, data) from None


def convert_scalar_error(error: Exception, data: Any) -> ConversionError:
    return _find_invalid_scalar(data) or ConversionError(str(error))


def check_depth(data: Any) -> None:
    level = [data]
    for _ in range(_MAX_JSON_DEPTH):
        # The referents of a list or a dict are its items, so this descends a whole level in C.
        if not (level := gc.get_referents(*level)):
            return
    raise RecursionError


def _find_invalid_scalar(data: Any) -> ConversionError | None:
    """Returns the error with its field's path, which msgspec's encoding errors lack."""
    if type(data) in (dict, list):
        for key, item in data.items() if type(data) is dict else enumerate(data):
            if error := _find_invalid_scalar(key) or _find_invalid_scalar(item):
                return error.prepend_path(
                    f"[{key}]" if type(key) is int else f".{ascii(key)[1:-1]}"
                )
        return None
    try:
        check_integers(data)
    except OverflowError:
        return ConversionError(
            f"the integer is outside the 64-bit range, {MIN_INTEGER} to {MAX_INTEGER}"
        )
    except UnicodeEncodeError:
        return ConversionError("the text has a lone surrogate, which UTF-8 can't encode")
    except TypeError as error:
        return ConversionError(str(error))
    return None
