"""Reads strings, records and cells, a block at a time: to compare them, or to find NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from dltensor.arrays.entry import Items
from dltensor.kernels.compare import Tolerance
from dltensor.model.box import Box, box_shape, slabs, unravelled
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

_BLOCK_BYTES, _MOST_ITEMS = 4 << 20, 1 << 16
_NUMERIC = "biufc"


class Mismatch(NamedTuple):
    """The first item that differs, and its value on each side."""

    at: Shape
    a: Any
    b: Any


def _boxes(shape: Shape, *sides: Items) -> Iterator[Box]:
    if sides[0].what == "null":
        return iter(())
    width = max(np.dtype(items.dtype).itemsize for items in sides)
    count = 1 if sides[0].what == "cells" else min(_BLOCK_BYTES // max(width, 1), _MOST_ITEMS)
    return slabs(shape, max(count, 1))


def first_mismatch(a: Items, b: Items, shape: Shape, within: Tolerance) -> Mismatch | None:
    """Compare by value: text equals its UTF-8 bytes, and NaN equals NaN."""
    for box in _boxes(shape, a, b):
        ours, theirs = (side.read(box).reshape(-1) for side in (a, b))
        if len(unequal := np.flatnonzero(~_equal(ours, theirs, within))):
            inside = unravelled(at := int(unequal[0]), box_shape(box))
            index = tuple(axis.start + n for axis, n in zip(box, inside, strict=True))
            return Mismatch(index, ours[at : at + 1].tolist()[0], theirs[at : at + 1].tolist()[0])
    return None


def _equal(a: NDArray, b: NDArray, within: Tolerance) -> NDArray:
    """Return whether the sides are equal at each place along their first axis."""
    is_numeric = {side.dtype.kind in _NUMERIC for side in (a, b)}
    if (a.shape, a.dtype.names) != (b.shape, b.dtype.names) or len(is_numeric) > 1:
        return np.zeros(len(a), bool)
    equal: NDArray
    if a.dtype.names:
        equal = np.all([_equal(a[key], b[key], within) for key in a.dtype.names], axis=0)
    elif is_numeric == {True}:
        equal = (a == b) | ((a != a) & (b != b))
        if any(within):
            equal |= np.isclose(a, b, within.rtol, within.atol)
    else:
        pairs = zip(a.reshape(-1).tolist(), b.reshape(-1).tolist(), strict=True)
        equal = np.array([_same_object(*pair, within) for pair in pairs], bool)
    return np.asarray(equal.reshape(len(a), equal.size // max(len(a), 1)).all(axis=1))


def _same_object(a: Any, b: Any, within: Tolerance) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return bool(_equal(np.asarray(a)[None], np.asarray(b)[None], within)[0])
    a, b = (x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in (a, b))
    return bool(a == b)


class NumberCounts(NamedTuple):
    values: int = 0
    nan: int = 0
    inf: int = 0


def count_numbers(items: Items, shape: Shape) -> NumberCounts:
    """Read everything, and count the numbers in it."""
    values = nan = inf = 0
    for numbers in (found for box in _boxes(shape, items) for found in _numbers(items.read(box))):
        values += math.prod(numbers.shape)
        nan += int(np.count_nonzero(np.isnan(numbers)))
        inf += int(np.count_nonzero(np.isinf(numbers)))
    return NumberCounts(values, nan, inf)


def _numbers(block: NDArray) -> Iterator[NDArray]:
    if block.dtype.kind in _NUMERIC:
        yield block
    inner = block.flat if block.dtype.kind == "O" else (block[k] for k in block.dtype.names or ())
    for each in inner:
        if isinstance(each, np.ndarray):
            yield from _numbers(each)
