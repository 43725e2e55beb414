"""Arithmetic on lazy arrays. Each function returns a `Map`, and reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map, Region
from dltensor.arrays.stored import Unreadable
from dltensor.arrays.views import astype
from dltensor.kernels.bits import as_bytes, swap_bytes
from dltensor.kernels.sparse import is_zero
from dltensor.model.box import Box
from dltensor.model.dtype import COMPLEX_HALVES, FLOAT32, DType
from dltensor.model.errors import DamagedError
from dltensor.model.lazy import NDArray, np


def elementwise(key: Hashable, fn: Callable[..., NDArray], *arrays: Array) -> Array:
    """Return `fn` of the arrays as float32. Each has the shape of the first, or is of rank 0.

    `key` must be equal only for equal functions.
    """

    def compute(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        with np.errstate(all="ignore"):
            out[...] = fn(*blocks)

    regions: list[Region] = [(lambda box: box) if a.shape else (lambda _: ()) for a in arrays]
    inputs = [astype(array, FLOAT32) for array in arrays]
    return Map(compute, inputs, FLOAT32, arrays[0].shape, regions=regions, key=key, temporaries=4)


def reinterpreted(array: Array, dtype: DType) -> Array:
    """Return the same bits as another dtype of the same width."""

    def copy(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        as_bytes(out)[:] = as_bytes(blocks[0])

    return Map(copy, [array], dtype, array.shape, key=("as", dtype.name))


def cast_lossless(array: Array, dtype: DType) -> Array:
    """Return `array` as `dtype`. Reading raises `DamagedError` if a value would change.

    Both types must be real ones that numpy has. As bool, any value but zero is true.
    """

    def convert(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        (stored,) = blocks
        with np.errstate(all="ignore"):
            np.copyto(out, stored, "unsafe")
            if dtype == "bool" or (stored.itemsize < 8 and np.can_cast(stored.dtype, out.dtype)):
                return
            # Each comparison alone can be fooled: the first by rounding, the second by wrapping.
            changed = (out != stored) | (out.astype(stored.dtype) != stored)
        if (changed := changed & ~(np.isnan(out) & np.isnan(stored))).any():
            raise DamagedError(f"damaged: the stored {stored[changed][0]} is not {dtype}")

    return array if array.dtype == dtype else Map(convert, [array], dtype, array.shape)


def join_complex(real: Array, imaginary: Array) -> Array:
    """Return complex values from parts of one float type and shape, bit for bit."""

    def interleave(_: Box, halves: list[NDArray], out: NDArray) -> None:
        for at, half in enumerate(halves):
            as_bytes(out).view(half.dtype)[at::2] = half.reshape(-1)

    dtype = next(whole for whole, half in COMPLEX_HALVES.items() if half == real.dtype)
    return Map(interleave, [real, imaginary], dtype, real.shape)


def can_negate(dtype: DType) -> bool:
    """Some of the smallest floats have no sign bit, or keep their NaN where minus zero would be."""
    return dtype.in_numpy if dtype.is_integer else dtype.bits >= 16


def negate(array: Array, *, real: bool, imaginary: bool) -> Array:
    """Return `array` with the signs of the chosen parts flipped. Integers wrap around."""
    dtype = array.dtype
    flips = (real, imaginary) if dtype in COMPLEX_HALVES else (real,)
    width = dtype.itemsize // len(flips)

    def flip(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        as_bytes(out)[:] = as_bytes(blocks[0])
        parts = as_bytes(out).view(f"u{width}").reshape(-1, len(flips)).T
        for part in (part for part, is_flipped in zip(parts, flips, strict=True) if is_flipped):
            if dtype.is_integer:
                np.negative(part, out=part)
            else:
                part ^= part.dtype.type(1 << 8 * width - 1)

    return Map(flip, [array], dtype, array.shape, key=("negated", flips))


def without_minus_zeros(array: Array) -> Array:
    """Return `array` with zero in place of each minus zero."""

    def clear(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        out[...] = blocks[0]
        out[is_zero(blocks[0], array.dtype)] = 0

    return Map(clear, [array], array.dtype, array.shape, key="without minus zeros")


def unpacked_region(size: int) -> Region:
    """Return the region of values for items that each pack `size` along the last axis."""
    return lambda box: (*box[:-1], slice(box[-1].start * size, box[-1].stop * size))


def dequantize(packed: Array) -> Array:
    """Return the float32 values that ggml's quantized blocks stand for."""
    from dltensor.kernels import blocks

    dtype, size, shape = packed.dtype, packed.dtype.block_size, packed.dtype.values_in(packed.shape)
    if error := packed.read_error or blocks.dequantize_error(dtype):
        return Unreadable(FLOAT32, shape, error)

    def cover(box: Box) -> Box:
        return (*box[:-1], slice(box[-1].start // size, -(-box[-1].stop // size)))

    def decode(box: Box, inputs: list[NDArray], out: NDArray) -> None:
        covered = dtype.values_in(inputs[0].shape)
        values = out if out.shape == covered else np.empty(covered, np.float32)
        blocks.dequantize(dtype, inputs[0], values)
        if values is not out:
            out[...] = values[..., box[-1].start % size :][..., : out.shape[-1]]

    return Map(decode, [packed], FLOAT32, shape, regions=[cover], key="dequantized")


def quantize(values: Array, dtype: DType) -> Array:
    """Return float32 values as ggml's blocks. The last axis must divide into them."""
    from dltensor.kernels import blocks

    def encode(_: Box, inputs: list[NDArray], out: NDArray) -> None:
        blocks.quantize(dtype, inputs[0], out)

    blocks.check_quantizes(dtype)
    shape = (*values.shape[:-1], values.shape[-1] // dtype.block_size)
    return Map(encode, [values], dtype, shape, regions=[unpacked_region(dtype.block_size)])


def byte_swapped(array: Array) -> Array:
    """Return each value with its bytes reversed, for a format that is big-endian."""

    def swap(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        as_bytes(out)[:] = as_bytes(blocks[0])
        swap_bytes(out, array.dtype)

    return Map(swap, [array], array.dtype, array.shape)
