"""Index arithmetic on boxes: N-d rectangles, given as one step-less slice for each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray

Box: TypeAlias = tuple[slice, ...]


@functools.lru_cache(256)
def whole(shape: Shape) -> Box:
    return tuple(slice(0, dim) for dim in shape)


def box_shape(box: Box) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def cover_of(ranges: Sequence[range]) -> Box:
    """Return the smallest box around a range on each axis. None may be empty."""
    return tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in ranges)


def relative(box: Box, outer: Box) -> Box:
    """Return `box` counted from the corner of `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def view_of(array: NDArray, box: Box, skip: int = 0) -> NDArray:
    """Return `array[box]`, as a view even at rank 0. The first `skip` axes are taken whole."""
    index: Any = (*[slice(None)] * skip, *box[skip:], ...)
    view: NDArray = array[index]
    return view


def c_strides(shape: Shape) -> Shape:
    """Return the strides, in items, of a C-contiguous array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def unravelled(position: int, shape: Shape) -> Shape:
    """Return the index of a flat position in C order, like `np.unravel_index`."""
    return tuple(position // n % dim for n, dim in zip(c_strides(shape), shape, strict=True))


def tiles(box: Box, tile: Shape, order: Sequence[int] | None = None) -> Iterator[Box]:
    """Cut `box` into tiles. `order` lists the axes from slowest to fastest; C order by default."""
    if any(axis.start >= axis.stop for axis in box):
        return
    fastest_first = list(range(len(box)) if order is None else order)[::-1]
    first = [slice(a.start, min(a.start + n, a.stop)) for a, n in zip(box, tile, strict=True)]
    current = list(first)
    while True:
        yield tuple(current)
        for axis in fastest_first:
            start, end = current[axis].stop, box[axis].stop
            if start < end:
                current[axis] = slice(start, min(start + tile[axis], end))
                break
            current[axis] = first[axis]
        else:
            return


def tile_counts(shape: Shape, tile: Shape) -> Shape:
    """Return how many tiles it takes to cover each axis."""
    return tuple(-(-dim // n) for dim, n in zip(shape, tile, strict=True))


def tile_count(shape: Shape, tile: Shape) -> int:
    return math.prod(tile_counts(shape, tile))


def slab(shape: Shape, items: int, order: Sequence[int] | None = None) -> Shape:
    """Return the largest tile of at most `items` that is contiguous in the given axis order."""
    tile = [1] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        tile[axis] = max(1, min(shape[axis], items))
        items //= max(shape[axis], 1)
    return tuple(tile)


def slabs(shape: Shape, items: int) -> Iterator[Box]:
    """Cut an array into contiguous boxes of at most `items`, in C order."""
    return tiles(whole(shape), slab(shape, items))


def boxes_of_run(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """Yield the fewest boxes that cover the flat positions `start:stop`, in C order."""
    strides = c_strides(shape)
    if not shape:
        yield ()
    while shape and start < stop:
        axis = next(a for a, n in enumerate(strides) if start % n == 0 and stop - start >= n)
        corner = unravelled(start, shape)
        count = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        outer = (slice(at, at + 1) for at in corner[:axis])
        yield (*outer, slice(corner[axis], corner[axis] + count), *whole(shape[axis + 1 :]))
        start += count * strides[axis]


def is_nearly_all(part: int, total: int) -> bool:
    """Return whether a part is so large that it is best treated as the whole."""
    return 20 * part >= 19 * total


def dense_span(box: Box, shape: Shape) -> range | None:
    """Return the flat positions from a box's first item to its last, if it holds nearly all."""
    first, length, count = 0, 1, 1
    for axis, dim in zip(box, shape, strict=True):
        side = axis.stop - axis.start
        first, length, count = first * dim + axis.start, (length - 1) * dim + side, count * side
    return range(first, first + length) if count and is_nearly_all(count, length) else None


class Runs(NamedTuple):
    """The contiguous ranges that a box covers in a C-order array, counted in items.

    Each is `length` long, and spans `axis` and the axes after it.
    """

    axis: int
    length: int
    starts: Sequence[int]


def run_axis(box: Box, shape: Shape) -> int:
    """Return the last axis that the box does not span whole, or else 0."""
    axis = len(shape) - 1
    while axis > 0 and box[axis].stop - box[axis].start == shape[axis]:
        axis -= 1
    return max(axis, 0)


def runs(box: Box, shape: Shape) -> Runs:
    if not box:
        return Runs(0, 1, (0,))
    axis = run_axis(box, shape)
    inner = math.prod(shape[axis + 1 :])
    starts: Sequence[int] = (box[axis].start * inner,)
    stride = inner * shape[axis]
    for outer in range(axis - 1, -1, -1):
        first, end = box[outer].start * stride, box[outer].stop * stride
        if len(starts) == 1:
            starts = range(starts[0] + first, starts[0] + end, stride)
        else:
            starts = [step + start for step in range(first, end, stride) for start in starts]
        stride *= shape[outer]
    return Runs(axis, (box[axis].stop - box[axis].start) * inner, starts)
