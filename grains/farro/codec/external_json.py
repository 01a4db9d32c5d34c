"""Parses JSON from outside Farro, such as an HTTP body, a file or a command-line argument."""

import json
from typing import Any, NoReturn

from farro.errors import InvalidMessage


def parse_external_json(text: str | bytes) -> Any:
    """Uses the standard library, which accepts a byte-order mark and UTF-16, unlike msgspec."""
    try:
        return json.loads(text, parse_constant=_reject_constant)
    except (ValueError, RecursionError) as error:
        raise InvalidMessage(f"the message is not valid JSON: {error}") from None


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f'JSON has no {constant}; for a float field, write "{float(constant)}"')
