"""A tensor shrunk to a small picture, and the scale of that picture's colours."""

from __future__ import annotations

import math
import threading
from typing import Any, NamedTuple

from dltensor.arrays.base import Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import CallbackSink
from dltensor.arrays.sparse import load_points
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.numbers import is_marked
from dltensor.kernels.stats import real_values
from dltensor.model.box import Box, c_strides
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE

# The share of the colours at one end that is kept for outliers, if there are any.
_FOR_OUTLIERS = 0.2


class Scale(NamedTuple):
    """Maps `values` to `levels` from 0 to 1, and runs straight between them."""

    values: list[float]
    levels: list[float]
    is_diverging: bool

    def __call__(self, cells: NDArray) -> NDArray:
        unit = max(map(abs, self.values)) or 1  # or the slopes could overflow
        found = np.interp(cells / unit, np.divide(self.values, unit), self.levels)
        return np.where(np.isnan(cells), np.nan, found)


class Picture(NamedTuple):
    """A tensor as a matrix of `shape`, its leading axes joined into rows, and cut into `block`s.

    `cells` has each block's mean, less the missing values, and `shown` what is drawn for it, which
    `statistic` names. Both are NaN if all are missing or any is not finite. For a sparse tensor, a
    `pattern`, they are the share that is stored. `labels` name the rows and the columns.
    """

    cells: NDArray
    shown: NDArray
    statistic: str
    shape: tuple[int, int]
    block: Shape
    pattern: bool
    labels: tuple[str, str] = ("", "")

    @property
    def caption(self) -> str:
        is_plain = self.statistic == "values"
        return self.statistic if is_plain else f"{self.statistic} in each {shape_text(self.block)}"

    @property
    def scale(self) -> Scale:
        """The colours cover the cells' own range. Outliers cannot wash out the rest."""
        finite = np.sort(self.shown[np.isfinite(self.shown)], axis=None).tolist() or [0.0]
        low, high = 0.0 if self.pattern else finite[0], finite[-1]
        if low == high:
            return Scale([low], [0.5], False)
        skip = 0 if self.pattern else len(finite) // 100 + (len(finite) > 20)
        near, far = (finite[skip], finite[-1 - skip]) if skip else (low, high)
        stops, half = {low: 0.0, high: 1.0}, far / 2 - near / 2
        if half and near / 2 - low / 2 > half / 2:
            stops[near] = _FOR_OUTLIERS
        if half and high / 2 - far / 2 > half / 2:
            stops[far] = 1 - _FOR_OUTLIERS
        if is_diverging := _is_about_zero(near, far):
            stops[0.0] = 0.5
        return Scale(sorted(stops), sorted(stops.values()), is_diverging)

    def to_json(self) -> dict[str, Any]:
        record = {"cells": self.cells.tolist(), "block": self.block, "pattern": self.pattern}
        return record | {"shown": self.shown.tolist(), "statistic": self.statistic}


def _is_about_zero(low: float, high: float) -> bool:
    return min(-low, high) > max(-low, high) / 4


def picture_of(entry: Entry, most: tuple[int, int], progress: Progress | None) -> Picture:
    shape = math.prod(entry.shape[:-1]), math.prod(entry.shape[-1:])
    if not math.prod(shape):
        raise UsageError("it has no values to draw", name=entry.name)
    steps = [-(-dim // n) for dim, n in zip(shape, most, strict=True)]
    sides = [np.diff([*range(0, dim, step), dim]) for dim, step in zip(shape, steps, strict=True)]
    totals = np.zeros((4, *map(len, sides)))
    sums, gaps, lows, highs = totals
    # Sums of the widest floats are kept in a larger unit, or they could overflow.
    is_wide = entry.stype == DENSE and entry.dtype.itemsize >= 8
    unit = 2.0 ** (math.prod(steps) - 1).bit_length() if is_wide else 1
    if entry.stype == DENSE:
        totals[2:] = np.nan
        _add_cells(entry, steps, unit, totals, progress)
    else:
        with located(name=entry.name):
            rows, columns = np.divmod(load_points(entry).positions, shape[1])
        np.add.at(sums, (rows // steps[0], columns // steps[1]), 1)
    with np.errstate(all="ignore"):
        means = sums / (np.outer(*(side.astype(np.float64) for side in sides)) - gaps) * unit
        is_finite = np.isfinite(means)
        cells = np.where(is_finite, means, np.nan)
        shown, statistic = cells, "values" if entry.stype == DENSE else "share stored"
        if entry.stype == DENSE and steps != [1, 1] and is_finite.any():
            extremes, statistic = _extremes(lows, highs, cells, is_finite)
            shown = np.where(is_finite, extremes, np.nan)
    names = [name or "" for name in entry.dims or ("",)]
    labels = " x ".join(names[:-1]) if all(names[:-1]) else "", names[-1]
    return Picture(cells, shown, statistic, shape, tuple(steps), entry.stype != DENSE, labels)


def _extremes(lows: NDArray, highs: NDArray, means: NDArray, kept: NDArray) -> tuple[NDArray, str]:
    """Return one extreme of each block, since in a mean, signs cancel and an outlier is lost."""
    low, high, middle = (float(np.median(each[kept])) for each in (lows, highs, means))
    if _is_about_zero(low, high):
        return np.maximum(-lows, highs), "largest magnitude"
    return np.where(highs - middle >= middle - lows, highs, lows), "most extreme value"


def _add_cells(
    entry: Entry, steps: list[int], unit: float, totals: NDArray, progress: Progress | None
) -> None:
    """Gather each cell's sum, its count of missing values, its least value and its greatest."""
    array = entry.data
    lock, row_strides = threading.Lock(), c_strides(array.shape[:-1])

    def add(box: Box, carried: NDArray) -> None:
        rows = np.zeros(1, np.int64)
        for axis, stride in zip(box[:-1], row_strides, strict=True):
            rows = np.add.outer(rows, np.arange(axis.start, axis.stop) * stride).reshape(-1)
        last = box[-1] if box else slice(0, 1)
        columns = np.arange(last.start // steps[1], (last.stop - 1) // steps[1] + 1)
        cuts = np.maximum(columns * steps[1] - last.start, 0)
        values = real_values(carried.reshape(-1), array.dtype).reshape(len(rows), -1)
        cells, firsts = np.unique(rows // steps[0], return_index=True)
        addends = values if unit == 1 else values / unit
        terms, place = [addends, None, values, values], np.ix_(cells, columns)
        if entry.markers:
            marked = is_marked(carried.reshape(-1), array.dtype, entry.markers)
            marked = marked.reshape(values.shape)
            terms = [np.where(marked, 0, addends), marked, *[np.where(marked, np.nan, values)] * 2]
        with np.errstate(all="ignore"):
            for total, term, how in zip(
                totals, terms, (np.add, np.add, np.fmin, np.fmax), strict=True
            ):
                if term is not None:
                    narrow = how.reduceat(term, cuts, axis=1, dtype=np.float64)
                    found = how.reduceat(narrow, firsts, axis=0)
                    with lock:
                        total[place] = how(total[place], found)

    Mover(None, progress, array.nbytes)([Transfer(entry.name, array, CallbackSink(add))])
