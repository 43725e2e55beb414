"""Views of stored values with any strides: transposed, stepped, overlapping or repeating."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable

from dltensor.arrays.base import Array, Grid, Scratch, Wrapper
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Transposed
from dltensor.files.source import Source
from dltensor.kernels.copy import copy_array
from dltensor.model.box import Box, box_shape, c_strides
from dltensor.model.dtype import DType
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

# A gap this short costs less to read through than a second call does.
_NEAR_BYTES = 8 << 10
_STEP_BYTES = 1 << 20


def span_of(shape: Shape, strides: Shape) -> int:
    """The number of items from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((dim - 1) * stride for dim, stride in zip(shape, strides, strict=True))


def strided_view(
    source: Source,
    offset: int,
    dtype: DType,
    shape: Shape,
    strides: Shape,
    *,
    big_endian: bool = False,
) -> Array:
    """The simplest array for a view. Strides count items, which are packed if sub-byte."""

    def stored(shape: Shape) -> StoredArray:
        return StoredArray(source, offset, dtype, shape, big_endian=big_endian, packed=True)

    if strides == c_strides(shape) or 0 in shape:
        return stored(shape)
    order = _storage_order(shape, strides)
    laid_out = tuple(shape[axis] for axis in order)
    compact = zip(order, c_strides(laid_out), strict=True)
    if any(shape[axis] > 1 and strides[axis] != stride for axis, stride in compact):
        return Strided(stored((span_of(shape, strides),)), shape, strides)
    if list(order) == sorted(order):
        return stored(shape)
    return Transposed(stored(laid_out), tuple(map(order.index, range(len(shape)))))


def _storage_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """The axes from slowest to fastest. Those that never move through storage keep their place."""
    moving = [axis for axis, dim in enumerate(shape) if dim > 1 and strides[axis]]
    ranked = dict(zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True))
    return tuple(ranked.get(axis, axis) for axis in range(len(shape)))


class Strided(Wrapper):
    """Item `index` is item `index · strides` of the inner array, which has one axis."""

    __slots__ = ("strides",)

    def __init__(self, inner: Array, shape: Shape, strides: Shape) -> None:
        super().__init__(inner, inner.dtype, shape)
        self.strides = strides

    @property
    def grid(self) -> Grid:
        return Grid(_storage_order(self.shape, self.strides), None, self.inner.grid.sequential)

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, self.shape, self.strides)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        sides, strides, width = box_shape(box), self.strides, self.dtype.itemsize
        moving = [axis for axis in _storage_order(sides, strides) if sides[axis] > 1]
        moving = [axis for axis in moving if strides[axis]]
        # The fastest axes make up one run, gaps included. Each step along the others is a read.
        run, apart = 1, list(moving)
        while apart and (strides[apart[-1]] - run) * width <= _NEAR_BYTES:
            axis = apart.pop()
            run += (sides[axis] - 1) * strides[axis]
        held = (*(sides[axis] for axis in apart), run)
        if math.prod(held) * width > _STEP_BYTES:
            self._read_halves(box, moving[0], out, scratch)
            return

        first = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
        offsets = itertools.product(*(range(0, sides[a] * strides[a], strides[a]) for a in apart))
        with scratch.array(held, self.dtype) as runs:
            for row, start in zip(runs.reshape(-1, run), map(sum, offsets), strict=True):
                self.inner.read((slice(first + start, first + start + run),), row, scratch)
            steps = dict(zip(apart, runs.strides, strict=False))
            in_bytes = [
                steps.get(axis, strides[axis] * width if axis in moving else 0)
                for axis in range(len(sides))
            ]
            copy_array(out, np.ndarray(sides, runs.dtype, runs, 0, in_bytes))

    def _read_halves(self, box: Box, axis: int, out: NDArray, scratch: Scratch) -> None:
        start, stop = box[axis].start, box[axis].stop
        middle = (start + stop) // 2
        halves = slice(start, middle), slice(middle, stop)
        for half, part in zip(halves, np.split(out, [middle - start], axis), strict=True):
            self.read((*box[:axis], half, *box[axis + 1 :]), part, scratch)
