"""Operations that keep every value: byte swapping, packing of sub-byte types, and copying.

Packed values run from the lowest bit of the first byte upward, as DLPack specifies.
"""

from __future__ import annotations

import math

from dltensor.model.box import tiles, whole
from dltensor.model.dtype import COMPLEX_HALVES, DType
from dltensor.model.lazy import NDArray, np

# Items along the target's and the source's fastest axes. The first is also the number of source
# cache lines in use at once, and rows a power of two apart compete for the same few cache sets.
_TILE_ALONG_TARGET, _TILE_ALONG_SOURCE = 128, 512


def as_bytes(array: NDArray) -> NDArray:
    """Return a flat uint8 view of a C-contiguous array."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def swap_bytes(array: NDArray, dtype: DType) -> None:
    """Reverse the byte order in place; each half of a complex value separately."""
    width = COMPLEX_HALVES.get(dtype, dtype).itemsize
    as_bytes(array).view(f"u{width}").byteswap(inplace=True)


def without_spare_bits(values: NDArray, dtype: DType) -> NDArray:
    """Return `values` with the unused bits cleared, so that equal values have equal bytes."""
    if dtype.kind == "bool":
        values = values.view(np.uint8) != 0
    elif dtype.bits < 8:
        values = values & ((1 << dtype.bits) - 1)
    return np.asarray(values)


def group_size(bits: int) -> int:
    """Return the fewest values of this width that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def _word(width: int) -> str:
    """Return the narrowest unsigned dtype that holds `width` bytes."""
    return f"u{1 << (width - 1).bit_length()}"


def unpack(packed: NDArray, bits: int) -> NDArray:
    """Return one value in each byte. A last, partly filled group is padded with zeros."""
    group = group_size(bits)
    width = group * bits // 8
    columns = np.pad(packed, (0, -len(packed) % width)).reshape(-1, width)
    words: NDArray = columns[:, 0].astype(_word(width))
    for byte in range(1, width):
        words |= columns[:, byte].astype(words.dtype) << 8 * byte
    values = np.empty((len(words), group), np.uint8)
    for slot in range(group):
        values[:, slot] = (words >> slot * bits) & ((1 << bits) - 1)
    return values.reshape(-1)


def pack(values: NDArray, bits: int) -> NDArray:
    """Return exactly the bytes that the values need. This is the inverse of `unpack`."""
    group = group_size(bits)
    width = group * bits // 8
    slots = np.pad(values & ((1 << bits) - 1), (0, -len(values) % group)).reshape(-1, group)
    words: NDArray = slots[:, 0].astype(_word(width))
    for slot in range(1, group):
        words |= slots[:, slot].astype(words.dtype) << slot * bits
    packed = np.stack([(words >> 8 * byte).astype(np.uint8) for byte in range(width)], axis=-1)
    return packed.reshape(-1)[: (len(values) * bits + 7) // 8]


def copy_array(target: NDArray, source: NDArray) -> None:
    """Copy like `np.copyto`, but in tiles where a plain walk would miss the cache at every item."""
    if target.size <= _TILE_ALONG_TARGET * _TILE_ALONG_SOURCE:
        np.copyto(target, source)
        return
    written, read = _fastest_axis(target), _fastest_axis(source)
    if written == read:
        np.copyto(target, source)
        return
    tile = list(target.shape)
    tile[written], tile[read] = _TILE_ALONG_TARGET, _TILE_ALONG_SOURCE
    if target.shape[read] < _TILE_ALONG_TARGET // 4:  # thin: longer tiles keep the calls few
        tile[written] *= _TILE_ALONG_SOURCE // target.shape[read]
    for box in tiles(whole(target.shape), tuple(tile)):
        # Gathering the tile first reads whole source lines, and leaves them packed in cache.
        np.copyto(target[box], source[box].copy(order="K"))


def _fastest_axis(array: NDArray) -> int:
    long_axes = [axis for axis, dim in enumerate(array.shape) if dim > 1]
    return min(long_axes, key=lambda axis: abs(array.strides[axis]))
