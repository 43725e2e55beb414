"""Arrays whose values already exist: at an offset in a byte source, or in memory."""

from __future__ import annotations

import math
from collections.abc import Hashable

from dltensor.arrays.base import PLAIN, STREAM, Array, DiskLayout, Grid, Scratch
from dltensor.files.source import Extent, LocalFile, Source
from dltensor.kernels.bits import as_bytes, copy_array, group_size, swap_bytes, unpack
from dltensor.model.box import (
    Box,
    box_shape,
    c_strides,
    dense_span,
    relative,
    run_axis,
    runs,
    slab,
    tiles,
    view_of,
    whole,
)
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

# Runs closer together than a page are cheaper to read with their gaps than one by one.
_NEAR_BYTES = 4096
_STEP_BYTES = 1 << 20


class StoredArray(Array):
    """C-order values in a source. Sub-byte values take a byte each unless `packed`."""

    __slots__ = ("big_endian", "offset", "packed", "source")

    def __init__(
        self,
        source: Source,
        offset: int,
        dtype: DType,
        shape: Shape,
        *,
        big_endian: bool = False,
        packed: bool = False,
    ) -> None:
        super().__init__(dtype, shape)
        self.source, self.offset = source, offset
        self.big_endian = big_endian and dtype.itemsize > 1
        self.packed = packed and dtype.bits < 8
        source.require(offset + self.stored_nbytes, "the data")

    @property
    def stored_nbytes(self) -> int:
        return self.nbytes if self.packed else self.memory_nbytes

    @property
    def grid(self) -> Grid:
        return STREAM if self.source.sequential else PLAIN

    @property
    def extent(self) -> Extent | None:
        if self.big_endian or self.dtype.bits < 8 or not isinstance(self.source, LocalFile):
            return None
        return Extent(self.source, self.offset, self.stored_nbytes)

    def on_disk(self) -> DiskLayout | None:
        found = None if self.big_endian or self.packed else self.source.on_disk()
        return found and DiskLayout(found[0], found[1] + self.offset, c_strides(self.shape))

    @property
    def identity(self) -> Hashable | None:
        return (self.source, self.offset, self.dtype.name, self.shape) if self.size else None

    @property
    def checksum(self) -> str | None:
        return self.source.checksum

    def prefetch(self, box: Box) -> bool:
        # Every remote source is sequential, so this spares local tensors the arithmetic.
        if not self.source.sequential or not (span := dense_span(box, self.shape)):
            return False
        bits = self.dtype.bits if self.packed else 8 * self.dtype.itemsize
        start, stop = span.start * bits // 8, -(-span.stop * bits // 8)
        return self.source.prefetch(self.offset + start, stop - start)

    def verify(self) -> None:
        self.source.verify()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        if out.shape == self.shape and not (self.packed or self.big_endian):
            self.source.read_into(self.offset, as_bytes(out).data)
            return
        axis, width = run_axis(box, self.shape), self.dtype.itemsize
        is_near = axis and math.prod(self.shape[axis:]) * width <= _NEAR_BYTES
        if is_near and math.prod(out.shape[:axis]) > 1:
            self._read_with_gaps(box, axis, out, scratch)
            return
        _, length, starts = runs(box, self.shape)
        view, run_bytes = as_bytes(out).data, length * width
        for number, start in enumerate(starts):
            run = view[number * run_bytes : (number + 1) * run_bytes]
            if self.packed:
                run[:] = self._unpacked(start, length).data
            else:
                self.source.read_into(self.offset + start * width, run)
        if self.big_endian:
            swap_bytes(out, self.dtype)

    def _read_with_gaps(self, box: Box, axis: int, out: NDArray, scratch: Scratch) -> None:
        wide = box[:axis] + whole(self.shape[axis:])
        for piece in tiles(wide, slab(box_shape(wide), _STEP_BYTES // self.dtype.itemsize)):
            with scratch.array(box_shape(piece), self.dtype) as rows:
                self.read(piece, rows, scratch)
                out[relative(piece, wide)[:axis]] = view_of(rows, box, skip=axis)

    def _unpacked(self, start: int, count: int) -> NDArray:
        bits = self.dtype.bits
        lead = start % group_size(bits)
        first, nbytes = (start - lead) * bits // 8, ((lead + count) * bits + 7) // 8
        packed = np.frombuffer(self.source.read(self.offset + first, nbytes), np.uint8)
        return unpack(packed, bits)[lead : lead + count]


class MemoryArray(Array):
    """A numpy array of carriers, with any strides and byte order."""

    __slots__ = ("values",)

    def __init__(self, values: NDArray, dtype: DType | None = None) -> None:
        """Without `dtype`, `values` holds true values, in a numpy or ml_dtypes type."""
        dtype = dtype or DType.parse(values.dtype)
        super().__init__(dtype, values.shape)
        self.values = values if dtype.in_numpy else values.view(dtype.carrier)

    @property
    def grid(self) -> Grid:
        return PLAIN if self.values.flags.c_contiguous else Grid.of_strides(self.values.strides)

    @property
    def identity(self) -> Hashable | None:
        values = self.values
        where = (values.__array_interface__["data"][0], values.shape, values.strides)
        return (*where, values.dtype.str, self.dtype.name) if values.size else None

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        copy_array(out, view_of(self.values, box))


class Unreadable(Array):
    """A tensor that can be listed but not read. Reading it raises `error`."""

    __slots__ = ("_error",)

    def __init__(self, dtype: DType, shape: Shape, error: DltError) -> None:
        super().__init__(dtype, shape)
        self._error = error

    @property
    def read_error(self) -> DltError:
        return type(self._error)(self._error.detail, self._error.path)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        raise self.read_error


class Zeros(Array):
    __slots__ = ()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        as_bytes(out).fill(0)
