"""CRC-32, and joining those of adjacent stretches so that threads can each checksum their own."""

from __future__ import annotations

import functools
import zlib

from dltensor.kernels import native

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
