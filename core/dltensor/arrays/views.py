"""Views of one array: transposed, cast, sliced, reshaped, or with any strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from dltensor.arrays.base import Array, DirectCopy, DiskLayout, Grid, Repetition, Scratch
from dltensor.arrays.derived import Derived, concatenate
from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Extent, Source
from dltensor.kernels.bits import copy_array
from dltensor.kernels.cast import CastCounts, Caster
from dltensor.model.box import (
    Box,
    box_shape,
    boxes_of_run,
    c_strides,
    cover_of,
    dense_span,
    is_nearly_all,
    runs,
    tile_counts,
)
from dltensor.model.dtype import DType
from dltensor.model.indexing import parse_basic_index
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.threads import new_lock

_STEP_BYTES = 1 << 20
# A gap this short costs less to read through than a second call does.
_NEAR_BYTES = 8 << 10


class _View(Derived):
    __slots__ = ("inner",)

    def __init__(self, inner: Array, dtype: DType, shape: Shape) -> None:
        super().__init__((inner,), dtype, shape)
        self.inner = inner


class Transposed(_View):
    """Axis `i` is axis `axes[i]` of the inner array. By default the axes are reversed."""

    __slots__ = ("axes",)

    def __init__(self, inner: Array, axes: Shape | None = None) -> None:
        self.axes = tuple(reversed(range(len(inner.shape)))) if axes is None else axes
        super().__init__(inner, inner.dtype, tuple(inner.shape[axis] for axis in self.axes))

    @property
    def grid(self) -> Grid:
        return _grid_along(self.inner, self.axes)

    @property
    def identity(self) -> Hashable | None:
        return self._identity_with(("transposed", self.axes))

    def repetition(self) -> Repetition | None:
        return (found := self.inner.repetition()) and found.transposed(self.axes)

    def on_disk(self) -> DiskLayout | None:
        found = self.inner.on_disk()
        return found and found._replace(strides=tuple(found.strides[axis] for axis in self.axes))

    def unordered(self) -> tuple[Array, Shape]:
        stored, axes = self.inner.unordered()
        return stored, tuple(axes[axis] for axis in self.axes)

    def regions(self, box: Box) -> list[tuple[Array, Box]]:
        return [(self.inner, tuple(box[self.axes.index(axis)] for axis in range(len(box))))]

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        ((_, region),) = self.regions(box)
        with scratch.array(box_shape(region), self.dtype) as values:
            self.inner.read(region, values, scratch)
            copy_array(out, values.transpose(self.axes))

    def read_cast(self, box: Box, out: NDArray, scratch: Scratch, caster: Caster) -> CastCounts:
        if caster.target.bits > self.dtype.bits:
            return super().read_cast(box, out, scratch, caster)
        ((_, region),) = self.regions(box)
        with scratch.array(box_shape(region), caster.target) as values:  # fewer bytes to turn
            counts = self.inner.read_cast(region, values, scratch, caster)
            copy_array(out, values.transpose(self.axes))
        return counts


def _grid_along(inner: Array, axes: Sequence[int | None]) -> Grid:
    """Return the grid of a view whose axes are these of `inner`. None is a new axis."""
    grid, new = inner.grid, [at for at, axis in enumerate(axes) if axis is None]
    order = (*new, *(axes.index(axis) for axis in grid.axes(len(inner.shape)) if axis in axes))
    chunk = grid.chunk and tuple(1 if axis is None else grid.chunk[axis] for axis in axes)
    return Grid(order, chunk, grid.sequential)


class Cast(_View):
    """Values cast to another dtype. `counts` adds up the losses in those read so far."""

    __slots__ = ("_caster", "counts")
    _lock = new_lock()

    def __init__(self, inner: Array, caster: Caster) -> None:
        super().__init__(inner, caster.target, inner.shape)
        self._caster = caster
        self.counts: CastCounts | None = None

    @property
    def grid(self) -> Grid:
        return self.inner.grid

    @property
    def identity(self) -> Hashable | None:
        return self._identity_with(self.dtype.name)

    def repetition(self) -> Repetition | None:
        return self.inner.repetition()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self._count(self.inner.read_cast(box, out, scratch, self._caster))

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


def astype(array: Array, dtype: DType) -> Array:
    """Return `array` as `dtype`, for a cast whose losses nobody has to count."""
    return array if array.dtype == dtype else Cast(array, Caster(array.dtype, dtype))


class Sliced(_View):
    """What numpy's basic indexing selects. Raises `IndexError` where numpy would."""

    __slots__ = ("_axes", "_ranges")

    def __init__(self, inner: Array, index: Any) -> None:
        self._ranges, self._axes, shape = parse_basic_index(index, inner.shape)
        super().__init__(inner, inner.dtype, shape)

    @property
    def grid(self) -> Grid:
        grid = _grid_along(self.inner, self._axes)
        steps = (1 if axis is None else abs(self._ranges[axis].step) for axis in self._axes)
        return grid._replace(chunk=grid.chunk and tile_counts(grid.chunk, tuple(steps)))

    @property
    def identity(self) -> Hashable | None:
        return self._identity_with((*self._ranges, *self._axes))

    def verify(self) -> None:
        """Skip a small slice: a checksum covers the whole, which would then have to be read."""
        if 2 * self.size >= self.inner.size:
            self.inner.verify()

    def _ranges_of(self, box: Box) -> list[range]:
        parts = dict(zip(self._axes, box, strict=True))
        return [r[parts[axis]] if axis in parts else r for axis, r in enumerate(self._ranges)]

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        """Give none for a slice with steps, whose region is mostly not read."""
        cover = cover_of(self._ranges_of(box))
        if is_nearly_all(math.prod(box_shape(box)), math.prod(box_shape(cover))):
            yield self.inner, cover

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        ranges = self._ranges_of(box)
        self._read_ranges(ranges, out.reshape(tuple(map(len, ranges))), scratch)

    def _read_ranges(self, ranges: list[range], out: NDArray, scratch: Scratch) -> None:
        cover = cover_of(ranges)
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


def stack(arrays: Sequence[Array]) -> Array:
    """Return arrays of one dtype and shape along a new first axis, as `np.stack` does."""
    return concatenate([Sliced(array, None) for array in arrays])


class Reshaped(_View):
    """The same values in C order, under another shape."""

    __slots__ = ()

    def __init__(self, inner: Array, shape: Shape) -> None:
        assert math.prod(shape) == inner.size
        super().__init__(inner, inner.dtype, shape)

    @property
    def extent(self) -> Extent | None:
        return self.inner.extent

    @property
    def identity(self) -> Hashable | None:
        return self._identity_with(("reshaped", self.shape))

    def on_disk(self) -> DiskLayout | None:
        found = self.inner.on_disk()
        is_compact = found and found.strides == c_strides(self.inner.shape)
        return found._replace(strides=c_strides(self.shape)) if found and is_compact else None

    def flattened(self) -> Array:
        return self.inner.flattened()

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        if span := dense_span(box, self.shape):
            for part in boxes_of_run(span.start, span.stop, self.inner.shape):
                yield self.inner, part

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        _, length, starts = runs(box, self.shape)
        flat, at = out.reshape(-1), 0
        for start in starts:
            for piece in boxes_of_run(start, start + length, self.inner.shape):
                shape = box_shape(piece)
                self.inner.read(piece, flat[at : at + math.prod(shape)].reshape(shape), scratch)
                at += math.prod(shape)


def reshaped(array: Array, shape: Shape) -> Array:
    """Return the cheapest array of the same values under another shape."""
    if array.shape == shape:
        return array
    if type(array) is StoredArray:
        layout = {"big_endian": array.big_endian, "packed": array.packed}
        return StoredArray(array.source, array.offset, array.dtype, shape, **layout)
    return Reshaped(array, shape)


def span_of(shape: Shape, strides: Shape) -> int:
    """Return the number of items from a view's first to its last."""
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
    """Return the simplest array for a view. Strides count items, packed if sub-byte."""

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
    """Return the axes from slowest to fastest. Those of length 1 or stride 0 stay put."""
    moving = [axis for axis, dim in enumerate(shape) if dim > 1 and strides[axis]]
    ranked = dict(zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True))
    return tuple(ranked.get(axis, axis) for axis in range(len(shape)))


class StridedView(_View):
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
        return self._identity_with((self.shape, self.strides))

    def on_disk(self) -> DiskLayout | None:
        return (found := self.inner.on_disk()) and found._replace(strides=self.strides)

    def repetition(self) -> Repetition | None:
        return Repetition(strides=self.strides)

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        if dense_span(box, self.shape):
            first = self._offset_of(box)
            yield self.inner, (slice(first, first + span_of(box_shape(box), self.strides)),)

    def _offset_of(self, box: Box) -> int:
        return sum(axis.start * stride for axis, stride in zip(box, self.strides, strict=True))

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

        first = self._offset_of(box)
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
