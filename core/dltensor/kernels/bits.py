"""Changes of encoding that keep every value: byte order, and the packing of sub-byte types.

Packed values run from the lowest bit of the first byte upward, as DLPack specifies.
"""

from __future__ import annotations

import math

from dltensor.model.dtype import COMPLEX_HALVES, DType
from dltensor.model.lazy import NDArray, np


def as_bytes(array: NDArray) -> NDArray:
    """A flat uint8 view of a C-contiguous array."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def swap_bytes(array: NDArray, dtype: DType) -> None:
    """Reverse the byte order in place; each half of a complex value separately."""
    width = COMPLEX_HALVES.get(dtype, dtype).itemsize
    as_bytes(array).view(f"u{width}").byteswap(inplace=True)


def without_spare_bits(values: NDArray, dtype: DType) -> NDArray:
    """Give equal values equal bytes, whatever a writer left in the bits that do not count."""
    if dtype.kind == "bool":
        values = values.view(np.uint8) != 0
    elif dtype.bits < 8:
        values = values & ((1 << dtype.bits) - 1)
    return np.asarray(values)


def group_size(bits: int) -> int:
    """The fewest values of this width that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def unpack(packed: NDArray, bits: int) -> NDArray:
    """One value to a byte. A last, partly filled group comes out padded with zeros."""
    group = group_size(bits)
    width = group * bits // 8
    columns = np.pad(packed, (0, -len(packed) % width)).reshape(-1, width)
    words: NDArray = columns[:, 0].astype(np.uint8 if width == 1 else np.uint32)
    for byte in range(1, width):
        words |= columns[:, byte].astype(np.uint32) << 8 * byte
    values = np.empty((len(words), group), np.uint8)
    for slot in range(group):
        values[:, slot] = (words >> slot * bits) & ((1 << bits) - 1)
    return values.reshape(-1)


def pack(values: NDArray, bits: int) -> NDArray:
    """The inverse of `unpack`: exactly the bytes that the values need."""
    group = group_size(bits)
    width = group * bits // 8
    slots = np.pad(values & ((1 << bits) - 1), (0, -len(values) % group)).reshape(-1, group)
    words: NDArray = slots[:, 0].astype(np.uint8 if width == 1 else np.uint32)
    for slot in range(1, group):
        words |= slots[:, slot].astype(words.dtype) << slot * bits
    packed = np.stack([(words >> 8 * byte).astype(np.uint8) for byte in range(width)], axis=-1)
    return packed.reshape(-1)[: (len(values) * bits + 7) // 8]
