"""Blocks that were deflated apart make one stream, which zlib and gzip read."""

import gzip
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dltensor.codecs.checksums import adler32_combine, crc32_combine
from dltensor.codecs.deflate import GZIP, ZIP, ZLIB, Deflater

NOISE = np.random.default_rng(0).standard_normal(80_000, "f4").tobytes()
PARTS = st.lists(st.sampled_from([b"", b"a", bytes(70_000), b"text, " * 9000, NOISE]), max_size=4)


@pytest.mark.parametrize(
    ("framing", "inflate"),
    [(GZIP, gzip.decompress), (ZLIB, zlib.decompress), (ZIP, lambda x: zlib.decompress(x, -15))],
    ids=["gzip", "zlib", "zip"],
)
@given(parts=PARTS, level=st.sampled_from([0, 1, 6]))
def test_joined_blocks_are_one_stream(framing, inflate, parts, level):
    assert inflate(Deflater(framing, level).whole(parts)) == b"".join(parts)


@pytest.mark.parametrize(
    ("checksum", "combine"), [(zlib.crc32, crc32_combine), (zlib.adler32, adler32_combine)]
)
@given(first=st.binary(), second=st.binary(), zeros=st.integers(0, 100_000))
def test_checksums_combine(checksum, combine, first, second, zeros):
    second += bytes(zeros)
    assert combine(checksum(first), checksum(second), len(second)) == checksum(first + second)
