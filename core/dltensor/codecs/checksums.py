"""CRC-32, and joining those of adjacent stretches so that threads can each checksum their own.

The checksums of chunked formats that zlib lacks.
"""

from __future__ import annotations

import functools
import zlib

from dltensor.kernels import native
from dltensor.model.lazy import NDArray, np

# Polynomials over GF(2) in zip's reflected form: bit 31 is the constant term.
_MODULUS = 0xEDB88320
_ONE = 1 << 31
_X_TO_THE_8 = _ONE >> 8
_WORTH_FOLDING_BYTES = 8 << 10


def crc32(data: bytes | memoryview, before: int = 0) -> int:
    """`zlib.crc32`, which on long data would be slower than reading and writing it."""
    if len(data) >= _WORTH_FOLDING_BYTES and native.chosen() == "avx2":
        from dltensor.kernels import _native

        if (folded := _native.crc32(data, before)) is not None:
            return folded
    return zlib.crc32(data, before)


def crc32_join(first: int, second: int, second_nbytes: int) -> int:
    """The CRC of two stretches in a row, given the CRC of each."""
    return _product(first, _shift_by(second_nbytes)) ^ second if first else second


def _product(a: int, b: int) -> int:
    result = 0
    for power in range(32):
        if a & (_ONE >> power):
            result ^= b
        b = (b >> 1) ^ (_MODULUS if b & 1 else 0)
    return result


@functools.lru_cache(maxsize=1024)
def _shift_by(nbytes: int) -> int:
    """x to the power 8 * nbytes, by which appending that many bytes multiplies a CRC."""
    if nbytes == 0:
        return _ONE
    root = _shift_by(nbytes // 2)
    square = _product(root, root)
    return _product(square, _X_TO_THE_8) if nbytes % 2 else square


_CASTAGNOLI = 0x82F63B78
_ROW, _ROWS_AT_ONCE = 256, 256
_FLETCHER_WORDS = 1 << 15


def crc32c(data: bytes | memoryview) -> int:
    """A CRC is linear: that of a row is the XOR of a table entry for each byte and its place."""
    table, (first, second, third, fourth, last) = _crc_tables()
    crc, lead = 0xFFFFFFFF, len(data) % _ROW
    for byte in data[:lead]:
        crc = crc >> 8 ^ last[crc & 0xFF ^ byte]
    rows = np.frombuffer(data, np.uint8)[lead:].reshape(-1, _ROW)
    places = np.arange(_ROW) * 256
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        entries = table.take(rows[start : start + _ROWS_AT_ONCE] + places)
        for row in np.bitwise_xor.reduce(entries, axis=1).tolist():
            low = first[crc & 0xFF] ^ second[crc >> 8 & 0xFF]
            crc = row ^ low ^ third[crc >> 16 & 0xFF] ^ fourth[crc >> 24]
    return crc ^ 0xFFFFFFFF


@functools.cache
def _crc_tables() -> tuple[NDArray, list[list[int]]]:
    """The table for every place in a row, and as lists those for the first four and the last."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = last >> 1 ^ (last & 1) * np.uint32(_CASTAGNOLI)
    table = np.tile(last, (_ROW, 1))
    for place in range(_ROW - 2, -1, -1):
        table[place] = table[place + 1] >> 8 ^ last[table[place + 1] & 0xFF]
    return table.reshape(-1), table[[0, 1, 2, 3, -1]].tolist()


class Fletcher32:
    """HDF5's form: big-endian words, an odd last byte padded. Takes pieces of any length."""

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
