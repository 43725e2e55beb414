"""Arrays that cross between ggml's quantized blocks and float32 values."""

from __future__ import annotations

from collections.abc import Hashable

from dltensor.arrays.base import Array, Grid, Scratch, Wrapper
from dltensor.kernels import blocks
from dltensor.model.box import Box, box_shape
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.errors import DltError
from dltensor.model.lazy import NDArray


class Dequantized(Wrapper):
    __slots__ = ()

    def __init__(self, inner: Array) -> None:
        super().__init__(inner, FLOAT32, inner.dtype.values_in(inner.shape))

    @property
    def obstacle(self) -> DltError | None:
        return self.inner.obstacle or blocks.obstacle_to_dequantizing(self.inner.dtype)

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
