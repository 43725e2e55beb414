"""numpy's basic indexing, transposing and reshaping, applied to shapes and strides alone."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dltensor.model.errors import UsageError
from dltensor.model.info import Shape, shape_text


class Selection(NamedTuple):
    """What an index takes from each axis, and for each axis of the result where it came from."""

    ranges: list[range]
    axes: list[int | None]
    shape: Shape


def parse_basic_index(index: Any, shape: Shape) -> Selection:
    """Apply integers, slices, `...` and None to a shape. Raise what numpy would."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1:
        raise IndexError("an index can have only one ellipsis")
    given = sum(item is not None for item in items) - len(gaps)
    if given > len(shape):
        raise IndexError(f"{given} indices are too many for a tensor of rank {len(shape)}")
    at = gaps[0] if gaps else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - given)
    ranges, axes = list[range](), list[int | None]()
    for item in items:
        axis = len(ranges)
        if item is None:
            axes.append(None)
        elif isinstance(item, slice):
            axes.append(axis)
            ranges.append(range(shape[axis])[item])
        else:
            at = _position(item, axis, shape[axis])
            ranges.append(range(at, at + 1))
    return Selection(ranges, axes, tuple(1 if a is None else len(ranges[a]) for a in axes))


def _position(item: Any, axis: int, dim: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(item, bool):
            if not -dim <= (at := operator.index(item)) < dim:
                raise IndexError(f"index {at} is out of range for axis {axis} of size {dim}")
            return at % dim
    raise IndexError("only integers, slices, ... and None can index this; for more, use np.asarray")


def integers(given: Sequence[int | Sequence[int]]) -> Shape:
    """Return arguments given as `f(2, 3)` or as `f((2, 3))`."""
    flat = (n for each in given for n in (each if isinstance(each, Iterable) else [each]))
    return tuple(map(operator.index, flat))


def axis_order(axes: Shape, shape: Shape) -> Shape:
    """Return `axes` counted from 0. Raise unless each axis of `shape` is there once."""
    order = tuple(axis + len(shape) * (axis < 0) for axis in axes)
    if sorted(order) != [*range(len(shape))]:
        raise UsageError(f"{axes} is not an order of the axes of {shape_text(shape)}")
    return order


def resolved_shape(wanted: Shape, shape: Shape) -> Shape:
    """Return `wanted` with its -1 worked out. Raise unless it holds as many values as `shape`."""
    size, known = math.prod(shape), math.prod(dim for dim in wanted if dim != -1)
    result = tuple(size // known if dim == -1 and known else dim for dim in wanted)
    if wanted.count(-1) > 1 or min(result, default=0) < 0 or math.prod(result) != size:
        raise UsageError(
            f"cannot reshape {shape_text(shape)} ({size:,} values) to {shape_text(wanted)}"
        )
    return result


def reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Return the strides that give the same values the shape `wanted`, or None if none do."""
    # Axes that follow one another evenly in memory merge into a run, which can be cut anew.
    runs: list[tuple[int, int]] = []
    for dim, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == dim * stride:
            runs[-1] = (runs[-1][0] * dim, stride)
        elif dim > 1:
            runs.append((dim, stride))
    result, (left, stride) = [], (1, 1)
    for dim in reversed(wanted):
        if left == 1 and dim > 1 and runs:
            left, stride = runs.pop()
        if 0 not in shape and left % dim:
            return None
        result.append(stride)
        left, stride = left // max(dim, 1), stride * max(dim, 1)
    return tuple(reversed(result))
