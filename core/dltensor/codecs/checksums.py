"""The checksums that formats record. Each library is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dltensor.model.lazy import LazyModule, np

if TYPE_CHECKING:
    import google_crc32c
    from zlib_ng import zlib_ng
else:
    google_crc32c, zlib_ng = LazyModule("google_crc32c"), LazyModule("zlib_ng.zlib_ng")

_ADLER_MODULUS = 65521
_FLETCHER_WORDS = 1 << 15


def crc32(data: bytes | memoryview, before: int = 0) -> int:
    """Return what `zlib.crc32` does, but faster than the data can be read and written."""
    return zlib_ng.crc32(data, before)


def crc32_combine(first: int, second: int, second_nbytes: int) -> int:
    """Return the CRC of two runs of bytes in a row, given the CRC of each."""
    return zlib_ng.crc32_combine(first, second, second_nbytes) if first else second


def adler32_combine(first: int, second: int, second_nbytes: int) -> int:
    """Return the Adler-32 of two runs of bytes in a row, given that of each."""
    # The low half is 1 plus the sum of the bytes; the high half sums each value of the low half.
    carried = (first & 0xFFFF) - 1
    low = (carried + (second & 0xFFFF)) % _ADLER_MODULUS
    high = ((first >> 16) + (second >> 16) + carried * second_nbytes) % _ADLER_MODULUS
    return high << 16 | low


def crc32c(data: bytes | memoryview, before: int = 0) -> int:
    return int(google_crc32c.extend(before, bytes(data)))


class Fletcher32:
    """A running Fletcher-32 in HDF5's form: big-endian words, and an odd last byte padded."""

    def __init__(self) -> None:
        self._sum = self._sum_of_sums = 0
        self._odd = b""

    def update(self, data: bytes | memoryview) -> None:
        data = self._odd + data if self._odd else data
        words = np.frombuffer(data, ">u2", len(data) // 2)
        self._odd = bytes(data[2 * len(words) :])
        for start in range(0, len(words), _FLETCHER_WORDS):
            block = words[start : start + _FLETCHER_WORDS].astype(np.int64)
            weighted = int(block @ np.arange(len(block), 0, -1))
            self._sum_of_sums += len(block) * self._sum + weighted
            self._sum += int(block.sum())

    def digest(self) -> int:
        self.update(bytes(len(self._odd)))
        high, low = (n and (n - 1) % 0xFFFF + 1 for n in (self._sum_of_sums, self._sum))
        return high << 16 | low
