"""Arrays that wrap another: transposed, cast or sliced."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Hashable
from typing import Any

from dltensor.arrays.base import Array, Flat, Grid, Scratch, Wrapper
from dltensor.kernels.cast import Caster, Tally
from dltensor.kernels.copy import copy_array
from dltensor.model.box import Box, box_shape
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray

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
    """`tally` adds up what happened to the values read so far."""

    __slots__ = ("_caster", "tally")
    _lock = threading.Lock()

    def __init__(self, inner: Array, caster: Caster) -> None:
        super().__init__(inner, caster.target, inner.shape)
        self._caster = caster
        self.tally: Tally | None = None

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, self.dtype.name)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with scratch.array(out.shape, self.inner.dtype) as values:
            self.inner.read(box, values, scratch)
            self._count(self._caster(values, out))

    @property
    def flat(self) -> Flat | None:
        extent = self.inner.extent if self._caster.kernels != "numpy" else None
        return extent and Flat(
            extent, (self.inner.dtype.itemsize, self.dtype.itemsize), self._recode
        )

    def _recode(self, values: memoryview, out: memoryview) -> None:
        self._count(self._caster.on_buffers(values, out))

    def _count(self, tally: Tally) -> None:
        if any(tally):
            with self._lock:
                self.tally = tally.plus(self.tally or Tally())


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

    def announce(self) -> bool:
        return 20 * self.size >= 19 * self.inner.size and self.inner.announce()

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
