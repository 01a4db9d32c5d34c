"""Compresses large JSON bodies.

No flag marks a compressed body, because JSON never starts with zstandard's magic number.
"""

import zstandard

from farro.errors import InvalidValue, TooLarge
from farro.limits import MAX_VALUE_BYTES

_MAGIC = zstandard.FRAME_HEADER

COMPRESSION_THRESHOLD_BYTES = 4 * 1024


def compress(body: bytes, level: int = 1, min_bytes: int = COMPRESSION_THRESHOLD_BYTES) -> bytes:
    if len(body) <= min_bytes or body.startswith(_MAGIC):
        return body
    compressed = zstandard.ZstdCompressor(level=level, write_checksum=True).compress(body)
    return compressed if len(compressed) < len(body) else body


def decompress(body: bytes) -> bytes:
    if not body.startswith(_MAGIC):
        return body
    try:
        # A declared size overrides max_output_size, so it has to be checked separately.
        check_size(zstandard.frame_content_size(body))
        return zstandard.decompress(body, max_output_size=MAX_VALUE_BYTES)
    except zstandard.ZstdError as error:
        raise InvalidValue(f"the compressed value is corrupt: {error}") from None


def get_decompressed_size(body: bytes) -> int:
    """Returns the size that a compressed body declares, or the limit if it declares none."""
    try:
        size = zstandard.frame_content_size(body)
    except zstandard.ZstdError:
        return len(body)  # decoding it reports the error
    return size if size >= 0 else MAX_VALUE_BYTES


def check_size(size: int, label: str = "the value") -> None:
    if size > MAX_VALUE_BYTES:
        raise TooLarge(f"{label} takes {size:,} bytes as JSON; the limit is {MAX_VALUE_BYTES:,}")
