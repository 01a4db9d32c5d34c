"""Converts typed values to JSON and back. A value round-trips unchanged, or is rejected."""

from farro.codec.codec import PLAIN_CODEC, Codec, get_codec, get_plain_codec
from farro.codec.compression import compress, decompress
from farro.codec.converter import UnknownFields
from farro.codec.external_json import parse_external_json
from farro.codec.records import migration
from farro.codec.registered import register_converter

__all__ = [
    "PLAIN_CODEC",
    "Codec",
    "UnknownFields",
    "compress",
    "decompress",
    "get_codec",
    "get_plain_codec",
    "migration",
    "parse_external_json",
    "register_converter",
]
