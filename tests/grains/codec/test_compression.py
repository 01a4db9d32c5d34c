import pytest
import zstandard

from farro import InvalidValue, TooLarge
from farro.codec import PLAIN_CODEC, compress, decompress
from farro.limits import MAX_VALUE_BYTES


@pytest.mark.parametrize(("declares_size", "error"), [(True, TooLarge), (False, InvalidValue)])
def test_a_body_that_decompresses_beyond_the_size_limit_is_rejected(declares_size, error):
    compressor = zstandard.ZstdCompressor(write_content_size=declares_size)
    with pytest.raises(error):
        decompress(compressor.compress(b" " * (MAX_VALUE_BYTES + 1)))


def test_a_corrupt_compressed_body_is_rejected():
    compressed = compress(PLAIN_CODEC.encode("abc" * 5000))
    for corrupt in (compressed[:-5], compressed[:4], compressed.replace(b"abc", b"abd")):
        with pytest.raises(InvalidValue, match="corrupt"):
            decompress(corrupt)
