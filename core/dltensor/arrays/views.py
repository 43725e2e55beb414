"""Arrays that wrap another: transposed, cast or sliced.

The same values in C order, under another shape.

Views of stored values with any strides: transposed, stepped, overlapping or repeating.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Hashable
from typing import Any

from dltensor.arrays.base import Array, DirectCopy, Grid, Scratch, Wrapper
from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Extent, Source
from dltensor.kernels.bits import copy_array
from dltensor.kernels.cast import CastCounts, Caster
from dltensor.model.box import Box, box_shape, boxes_of_run, c_strides, runs
from dltensor.model.dtype import DType
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

_STEP_BYTES = 1 << 20


class Transposed(Wrapper):
    """Axis `i` is axis `axes[i]` of the inner array; by default they are reversed."""

    __slots__ = ("axes",)

    def __init__(self, inner: Array, axes: tuple[int, ...] | None = None) -> None:
        self.axes = tuple(reversed(range(len(inner.shape)))) if axes is None else axes
        super().__init__(inner, inner.dtype, tuple(inner.shape[axis] for axis in self.axes))

    @property
    def grid(self) -> Grid:
        grid = self.inner.grid
        order = tuple(self.axes.index(axis) for axis in grid.axes(len(self.axes)))
        chunk = grid.chunk and tuple(grid.chunk[axis] for axis in self.axes)
        return Grid(order, chunk, grid.sequential)

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, self.axes)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        inner_box = tuple(box[self.axes.index(axis)] for axis in range(len(box)))
        with scratch.array(box_shape(inner_box), self.dtype) as values:
            self.inner.read(inner_box, values, scratch)
            copy_array(out, values.transpose(self.axes))


class Cast(Wrapper):
    """`counts` adds up what happened to the values read so far."""

    __slots__ = ("_caster", "counts")
    _lock = threading.Lock()

    def __init__(self, inner: Array, caster: Caster) -> None:
        super().__init__(inner, caster.target, inner.shape)
        self._caster = caster
        self.counts: CastCounts | None = None

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, self.dtype.name)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with scratch.array(out.shape, self.inner.dtype) as values:
            self.inner.read(box, values, scratch)
            self._count(self._caster(values, out))

    @property
    def direct_copy(self) -> DirectCopy | None:
        extent = self.inner.extent if self._caster.kernels != "numpy" else None
        return extent and DirectCopy(
            extent, (self.inner.dtype.itemsize, self.dtype.itemsize), self._recode
        )

    def _recode(self, values: memoryview, out: memoryview) -> None:
        self._count(self._caster.on_buffers(values, out))

    def _count(self, counts: CastCounts) -> None:
        if any(counts):
            with self._lock:
                self.counts = counts.plus(self.counts or CastCounts())


class Sliced(Wrapper):
    """What numpy's basic indexing selects. Raises IndexError where numpy would."""

    __slots__ = ("_kept", "_ranges")

    def __init__(self, inner: Array, index: Any) -> None:
        self._ranges: list[range] = []
        self._kept: list[int] = []  # the inner axes that were sliced rather than indexed
        for axis, item in enumerate(one_per_axis(index, inner.shape)):
            dim = inner.shape[axis]
            if isinstance(item, slice):
                self._kept.append(axis)
                self._ranges.append(range(dim)[item])
            else:
                self._ranges.append(range(item % dim, item % dim + 1))
        super().__init__(inner, inner.dtype, tuple(len(self._ranges[a]) for a in self._kept))

    @property
    def grid(self) -> Grid:
        grid, kept = self.inner.grid, self._kept
        order = tuple(kept.index(axis) for axis in grid.axes(len(self._ranges)) if axis in kept)
        chunk = grid.chunk and tuple(-(-grid.chunk[a] // abs(self._ranges[a].step)) for a in kept)
        return Grid(order, chunk, grid.sequential)

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, *self._ranges, *self._kept)

    def prefetch(self) -> bool:
        return 20 * self.size >= 19 * self.inner.size and self.inner.prefetch()

    def verify(self) -> None:
        """A checksum covers the whole, and reading the rest would defeat a small slice."""
        if 2 * self.size >= self.inner.size:
            self.inner.verify()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        ranges = list(self._ranges)
        for axis, part in zip(self._kept, box, strict=True):
            ranges[axis] = ranges[axis][part]
        self._read_ranges(ranges, out.reshape(tuple(map(len, ranges))), scratch)

    def _read_ranges(self, ranges: list[range], out: NDArray, scratch: Scratch) -> None:
        cover = tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in ranges)
        if all(r.step == 1 for r in ranges):
            self.inner.read(cover, out, scratch)
        elif math.prod(box_shape(cover)) <= max(out.size, _STEP_BYTES // self.dtype.itemsize):
            with scratch.array(box_shape(cover), self.dtype) as values:
                self.inner.read(cover, values, scratch)
                out[...] = values[tuple(slice(None, None, r.step) for r in ranges)]
        else:  # long steps: halve until the skipped values are few enough to read past
            axis = next(axis for axis, r in enumerate(ranges) if len(r) > 1)
            middle = len(ranges[axis]) // 2
            for half in (slice(middle), slice(middle, None)):
                part = [r[half] if at == axis else r for at, r in enumerate(ranges)]
                self._read_ranges(part, out[(slice(None),) * axis + (half,)], scratch)


def one_per_axis(index: Any, shape: Shape) -> list[int | slice]:
    """Raises what numpy would."""
    items = _spread(index, len(shape))
    for axis, (item, dim) in enumerate(zip(items, shape, strict=True)):
        if isinstance(item, slice):
            item.indices(dim)
        elif not -dim <= item < dim:
            raise IndexError(f"index {item} is out of range for axis {axis} of size {dim}")
    return items


def _spread(index: Any, rank: int) -> list[int | slice]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1:
        raise IndexError("an index can have only one ellipsis")
    given = len(items) - len(gaps)
    if given > rank:
        raise IndexError(f"{given} indices are too many for a tensor of rank {rank}")
    at = gaps[0] if gaps else len(items)
    items[at : at + 1] = [slice(None)] * (rank - given)
    try:
        if not any(isinstance(item, bool) for item in items):
            return [item if isinstance(item, slice) else operator.index(item) for item in items]
    except TypeError:
        pass
    raise IndexError("only integers, slices and ... can index a tensor that is still in a file")


class Reshaped(Wrapper):
    __slots__ = ()

    def __init__(self, inner: Array, shape: Shape) -> None:
        assert math.prod(shape) == inner.size
        super().__init__(inner, inner.dtype, shape)

    @property
    def is_awkward(self) -> bool:
        """Whether runs in C order cut across the way that the inner array is stored."""
        grid, shape = self.inner.grid, self.inner.shape
        long_axes = [axis for axis in grid.axes(len(shape)) if shape[axis] > 1]
        return grid.chunk is not None or long_axes != sorted(long_axes)

    @property
    def grid(self) -> Grid:
        return Grid(sequential=self.inner.grid.sequential)

    @property
    def extent(self) -> Extent | None:
        return self.inner.extent

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, "reshaped", self.shape)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        _, length, starts = runs(box, self.shape)
        flat, at = out.reshape(-1), 0
        for start in starts:
            for piece in boxes_of_run(start, start + length, self.inner.shape):
                shape = box_shape(piece)
                self.inner.read(piece, flat[at : at + math.prod(shape)].reshape(shape), scratch)
                at += math.prod(shape)


def sliced(array: Array, index: Any) -> Array:
    """numpy's basic indexing, new axes included. Raises what numpy would."""
    items = index if isinstance(index, tuple) else (index,)
    part = Sliced(array, tuple(item for item in items if item is not None))
    shape = indexed_shape(array.shape, items)
    return part if part.shape == shape else Reshaped(part, shape)


def indexed_shape(shape: Shape, index: tuple[Any, ...]) -> Shape:
    """For an index that is known to fit."""
    dims, result = iter(shape), []
    skipped = len(shape) - sum(item is not None and item is not Ellipsis for item in index)
    for item in index:
        if item is None:
            result.append(1)
        elif item is Ellipsis:
            result += itertools.islice(dims, skipped)
        elif isinstance(item, slice):
            result.append(len(range(next(dims))[item]))
        else:
            next(dims)
    return (*result, *dims)


# A gap this short costs less to read through than a second call does.
_NEAR_BYTES = 8 << 10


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
        return StridedView(stored((span_of(shape, strides),)), shape, strides)
    if list(order) == sorted(order):
        return stored(shape)
    return Transposed(stored(laid_out), tuple(map(order.index, range(len(shape)))))


def _storage_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """The axes from slowest to fastest. Those that never move through storage keep their place."""
    moving = [axis for axis, dim in enumerate(shape) if dim > 1 and strides[axis]]
    ranked = dict(zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True))
    return tuple(ranked.get(axis, axis) for axis in range(len(shape)))


class StridedView(Wrapper):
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
