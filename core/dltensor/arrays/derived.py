"""Arrays put together from others, for files that keep one tensor's values in several places.

Values whose signs are flipped as they are read: negated, conjugated or both.

Arrays that cross between ggml's quantized blocks and float32 values.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

from dltensor.arrays.base import Array, Grid, Scratch, Wrapper
from dltensor.arrays.unwritten import check_written
from dltensor.kernels import blocks
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box, box_shape
from dltensor.model.dtype import COMPLEX_HALVES, FLOAT32, DType
from dltensor.model.errors import DamagedError, DltError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np


class Assembled(Array):
    """Made from `parts`, whose obstacles and checksums are its own."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Array], dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self.parts = parts

    def verify(self) -> None:
        for part in self.parts:
            part.verify()

    def prefetch(self) -> bool:
        for part in self.parts:
            check_written(part)
        return False

    @property
    def read_error(self) -> DltError | None:
        return next(filter(None, (part.read_error for part in self.parts)), None)

    @property
    def checksum(self) -> str | None:
        return self.parts[0].checksum

    @property
    def grid(self) -> Grid:
        return Grid(sequential=any(part.grid.sequential for part in self.parts))


class Stacked(Assembled):
    """Arrays of one dtype and shape, along a new first axis."""

    __slots__ = ()

    def __init__(self, *parts: Array) -> None:
        super().__init__(parts, parts[0].dtype, (len(parts), *parts[0].shape))

    @property
    def footprint(self) -> int:
        return max(part.footprint for part in self.parts)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for at, part in enumerate(self.parts[box[0]]):
            part.read(box[1:], out[at, ...], scratch)


class Complex(Assembled):
    """Real and imaginary parts of one float type and shape, joined bit for bit."""

    __slots__ = ()

    def __init__(self, real: Array, imaginary: Array) -> None:
        dtype = next(whole for whole, half in COMPLEX_HALVES.items() if half == real.dtype)
        super().__init__((real, imaginary), dtype, real.shape)

    @property
    def grid(self) -> Grid:
        return self.parts[0].grid

    @property
    def footprint(self) -> int:
        return self.dtype.itemsize + self.parts[0].footprint

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for at, part in enumerate(self.parts):
            with scratch.array(out.shape, part.dtype) as values:
                part.read(box, values, scratch)
                as_bytes(out).view(values.dtype)[at::2] = values.reshape(-1)


class _Exact(Wrapper):
    __slots__ = ()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with scratch.array(out.shape, self.inner.dtype) as stored, np.errstate(all="ignore"):
            self.inner.read(box, stored, scratch)
            np.copyto(out, stored, "unsafe")
            if self.dtype == "bool" or (
                stored.itemsize < 8 and np.can_cast(stored.dtype, out.dtype)
            ):
                return
            # Each comparison alone can be fooled: the first by rounding, the second by wrapping.
            changed = (out != stored) | (out.astype(stored.dtype) != stored)
            if (changed := changed & ~(np.isnan(out) & np.isnan(stored))).any():
                raise DamagedError(f"damaged: the stored {stored[changed][0]} is not {self.dtype}")


def cast_lossless(array: Array, dtype: DType) -> Array:
    """Values that a file stores in one of numpy's real types and declares to be of another.

    Unlike a cast, it changes no value: one that does not fit is damage. Non-zero is true.
    """
    return array if array.dtype == dtype else _Exact(array, dtype, array.shape)


class DeferredArray(Wrapper):
    """An array that is costly to find or make, which waits for the first read.

    Until then `like`, which lies in the same source, answers for it.
    """

    __slots__ = ("_lock", "_made", "_make")

    def __init__(self, like: Array, shape: Shape, make: Callable[[], Array]) -> None:
        super().__init__(like, like.dtype, shape)
        self._make, self._lock = make, threading.Lock()
        self._made: Array | None = None

    @property
    def grid(self) -> Grid:
        return Grid(sequential=self.inner.grid.sequential)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with self._lock:
            made = self._made = self._made or self._make()
        made.read(box, out, scratch)

    def verify(self) -> None:
        self._made = None  # a conversion holds its arrays to the end
        self.inner.verify()


def can_negate(dtype: DType) -> bool:
    """Some of the smallest floats have no sign bit, or keep their NaN where minus zero would be."""
    return dtype.in_numpy if dtype.is_integer else dtype.bits >= 16


class Negated(Wrapper):
    """`real` and `imaginary` say which parts change sign. Integers wrap around."""

    __slots__ = ("_flips",)

    def __init__(self, inner: Array, *, real: bool, imaginary: bool) -> None:
        super().__init__(inner, inner.dtype, inner.shape)
        self._flips = (real, imaginary) if inner.dtype in COMPLEX_HALVES else (real,)

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, "negated", self._flips)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self.inner.read(box, out, scratch)
        width = self.dtype.itemsize // len(self._flips)
        parts = as_bytes(out).view(f"u{width}").reshape(-1, len(self._flips)).T
        for part in (part for part, flips in zip(parts, self._flips, strict=True) if flips):
            if self.dtype.is_integer:
                np.negative(part, out=part)
            else:
                part ^= part.dtype.type(1 << 8 * width - 1)


class Dequantized(Wrapper):
    __slots__ = ()

    def __init__(self, inner: Array) -> None:
        super().__init__(inner, FLOAT32, inner.dtype.values_in(inner.shape))

    @property
    def read_error(self) -> DltError | None:
        return self.inner.read_error or blocks.dequantize_error(self.inner.dtype)

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, "dequantized")

    @property
    def footprint(self) -> int:
        return self.dtype.itemsize + 2

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        size, last = self.inner.dtype.block_size, box[-1]
        cover = (*box[:-1], slice(last.start // size, -(-last.stop // size)))
        with scratch.array(box_shape(cover), self.inner.dtype) as packed:
            self.inner.read(cover, packed, scratch)
            if not (last.start % size or last.stop % size):
                blocks.dequantize(self.inner.dtype, packed, out)
                return
            with scratch.array(self.inner.dtype.values_in(packed.shape), FLOAT32) as values:
                blocks.dequantize(self.inner.dtype, packed, values)
                out[...] = values[..., last.start % size :][..., : out.shape[-1]]


class Quantized(Wrapper):
    """`inner` is float32, and its last axis divides into blocks."""

    __slots__ = ()

    def __init__(self, inner: Array, dtype: DType) -> None:
        blocks.check_quantizes(dtype)
        super().__init__(inner, dtype, (*inner.shape[:-1], inner.shape[-1] // dtype.block_size))

    @property
    def grid(self) -> Grid:
        grid = self.inner.grid
        chunk = grid.chunk and (*grid.chunk[:-1], -(-grid.chunk[-1] // self.dtype.block_size))
        return grid._replace(chunk=chunk)

    @property
    def footprint(self) -> int:
        return self.inner.footprint * self.dtype.block_size + self.dtype.itemsize

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        size, last = self.dtype.block_size, box[-1]
        cover = (*box[:-1], slice(last.start * size, last.stop * size))
        with scratch.array(box_shape(cover), FLOAT32) as values:
            self.inner.read(cover, values, scratch)
            blocks.quantize(self.dtype, values, out)
