"""Index arithmetic on a sparse tensor's points. All take and give them in rising order."""

from __future__ import annotations

from collections.abc import Sequence

from dltensor.kernels.sparse import Points, is_rising
from dltensor.model.box import c_strides
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np


def coordinates(positions: NDArray, shape: Shape, axis: int) -> NDArray:
    found: NDArray = positions // c_strides(shape)[axis] % max(shape[axis], 1)
    return found


def sliced_points(points: Points, shape: Shape, items: Sequence[int | slice]) -> Points:
    positions, values = points
    moved = np.zeros(len(positions), np.int64)
    for axis, item in enumerate(items):
        taken = range(shape[axis])[item]
        taken = taken if isinstance(taken, range) else range(taken, taken + 1)
        along, between = np.divmod(coordinates(positions, shape, axis) - taken.start, taken.step)
        kept = (between == 0) & (along >= 0) & (along < len(taken))
        positions, values = positions[kept], values[kept]
        moved = moved[kept] * len(taken) + along[kept]
    return _sorted(moved, values)


def transposed_points(points: Points, shape: Shape, axes: Shape) -> Points:
    moved = np.zeros(len(points.positions), np.int64)
    for axis in axes:
        moved = moved * shape[axis] + coordinates(points.positions, shape, axis)
    return _sorted(moved, points.values)


def aligned(a: Points, b: Points) -> tuple[NDArray, NDArray, NDArray]:
    """The positions that either stores, and the values of each there."""
    if np.array_equal(a.positions, b.positions):
        return a.positions, a.values, b.values
    positions = np.union1d(a.positions, b.positions)
    spread = []
    for side in (a, b):
        spread.append(np.zeros(len(positions), side.values.dtype))
        spread[-1][np.searchsorted(positions, side.positions)] = side.values
    return positions, spread[0], spread[1]


def _sorted(positions: NDArray, values: NDArray) -> Points:
    if is_rising(positions):
        return Points(positions, values)
    order = np.argsort(positions)
    return Points(positions[order], values[order])
