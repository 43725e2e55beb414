import random
import zlib

from dltensor.codecs.checksums import crc32


def test_crc32_equals_zlibs_at_every_length_and_alignment():
    data = memoryview(random.Random(0).randbytes(20_000))
    for length in (0, 1, *range(8192, 8192 + 130), 19_000):
        part, before = data[length % 17 :][:length], length * 2654435761 % (1 << 32)
        assert crc32(part, before) == zlib.crc32(part, before)
