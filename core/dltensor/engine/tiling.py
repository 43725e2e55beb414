"""Picks the boxes for one transfer from the grids of its two ends. Pure arithmetic.

The choice never depends on the number of threads, so compressed output does not either.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dltensor.arrays.base import Grid
from dltensor.model.box import slab
from dltensor.model.info import Shape

_CAST_FOOTPRINT = 6
# Runs this many times too short cost more than a spill, whose tiles should be this many runs long.
_SHORT_RUNS, _TILE_RUNS = 3, 64


class Budget(NamedTuple):
    """Bytes of working memory.

    A box aims at `box`, which stays in cache from the read to the write, and grows towards
    `largest_box` only when the two ends disagree. Positional I/O is efficient from `run` bytes a
    call. All threads together stay within `total`.
    """

    box: int = 1536 << 10
    largest_box: int = 16 << 20
    run: int = 8 << 10
    total: int = 40 << 20


class Tiling(NamedTuple):
    """Boxes of shape `box`, visited with the axes in `order`, slowest first."""

    box: Shape
    order: tuple[int, ...]


class Spill(NamedTuple):
    """The verdict that no boxes suit both ends, and the axis order for a temporary file between."""

    order: tuple[int, ...]


class TiledSpill(NamedTuple):
    """The same verdict for ends that take boxes in any order, with the boxes that each wants."""

    reading: Tiling
    writing: Tiling

    @property
    def tile(self) -> Shape:
        """What a box of each has in common, which is then one write and one read."""
        return tuple(map(min, self.reading.box, self.writing.box))


def choose_tiling(
    shape: Shape, footprint: int, source: Grid, sink: Grid, budget: Budget, on_disk: bool = False
) -> Tiling | Spill | TiledSpill:
    """Choose the boxes for a transfer. `footprint` is the bytes of memory that one item needs.

    `on_disk` says that an end without chunks is a file, where each run costs a system call.
    """
    rank = len(shape)
    aim, most, run = (max(1, n // footprint) for n in (budget.box, budget.largest_box, budget.run))
    # A long formula spends its time in the interpreter unless its boxes hold as many as a cast's.
    aim = max(aim, min(budget.box // _CAST_FOOTPRINT, most // 4))
    if math.prod(shape) <= aim:
        return Tiling(tuple(max(dim, 1) for dim in shape), sink.axes(rank))
    if source.sequential:
        return _along_stream(shape, source, sink, aim, most, run, other_is_sink=True)
    if sink.sequential:
        return _along_stream(shape, sink, source, aim, most, run, other_is_sink=False)

    for shorter in (run >> halvings for halvings in range(run.bit_length())):
        wanted = map(max, _tile(shape, source, shorter), _tile(shape, sink, shorter))
        box = _rounded_up(tuple(wanted), sink.chunk or source.chunk or (1,) * rank, shape)
        if math.prod(box) <= most:
            break
    if source.chunk and sink.chunk:  # chunks may cross, as rows do columns
        is_slow = math.prod(box) > max(most, 2 * math.prod(source.chunk))
    else:
        is_slow = on_disk and bool(source.chunk or sink.chunk) and shorter * _SHORT_RUNS < run
    if not is_slow:
        return Tiling(_grown(box, shape, sink.axes(rank), aim), sink.axes(rank))
    # The larger the boxes, the more they have in common, but the less of them stays in cache.
    size = min(max(aim, math.isqrt(math.prod(shape) * run * _TILE_RUNS)), most)
    ends = ((_tile(shape, end, run), end.axes(rank)) for end in (source, sink))
    return TiledSpill(*(Tiling(_grown(tile, shape, order, size), order) for tile, order in ends))


def _along_stream(
    shape: Shape, stream: Grid, other: Grid, aim: int, most: int, run: int, *, other_is_sink: bool
) -> Tiling | Spill:
    """Choose slabs in the stream's order, thick enough for the other end if memory allows."""
    order = stream.axes(len(shape))
    if other.sequential:
        long_axes = [[a for a in o if shape[a] > 1] for o in (order, other.axes(len(shape)))]
        same = long_axes[0] == long_axes[1]
        return Tiling(slab(shape, aim, order), order) if same else Spill(order)

    while True:
        tile = _tile(shape, other, run)
        box = _enclosing_slab(tile, shape, order)
        if math.prod(box) <= most:
            return Tiling(_grown(box, shape, order, aim), order)
        if other.chunk or run <= 32:
            break
        run //= 2
    box = slab(shape, most, order)
    passes = math.prod(-(-n // m) for n, m in zip(tile, box, strict=True))
    if other.chunk and not other_is_sink and passes <= 2:
        return Tiling(box, order)  # decoding each chunk twice still beats a trip to the disk
    return Spill(order)


def _tile(shape: Shape, grid: Grid, run: int) -> Shape:
    """Return the smallest box that an end handles efficiently."""
    if grid.chunk:
        return tuple(map(min, grid.chunk, shape))
    return slab(shape, run, grid.order)


def _enclosing_slab(tile: Shape, shape: Shape, order: tuple[int, ...]) -> Shape:
    box, spans_rest = list(tile), False
    for axis in order:
        box[axis] = shape[axis] if spans_rest else tile[axis]
        spans_rest = spans_rest or tile[axis] > 1
    return tuple(box)


def _rounded_up(box: Shape, step: Shape, shape: Shape) -> Shape:
    return tuple(min(-(-n // s) * s, dim) for n, s, dim in zip(box, step, shape, strict=True))


def _grown(box: Shape, shape: Shape, order: tuple[int, ...], aim: int) -> Shape:
    """Multiply the sides of a box, fastest axis first, until it nears `aim` items."""
    sides = list(box)
    for axis in reversed(order):
        sides[axis] = min(shape[axis], sides[axis] * max(1, aim // math.prod(sides)))
        if sides[axis] < shape[axis]:
            break
    return tuple(sides)
