"""The same values in C order, under another shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any

from dltensor.arrays.base import Array, Grid, Scratch, Wrapper
from dltensor.arrays.views import Sliced
from dltensor.files.source import Extent
from dltensor.model.box import Box, box_shape, boxes_of_run, runs
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray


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
