"""What `dlt show` draws: a tensor's edges, its histogram, and a small picture of it."""

from __future__ import annotations

import itertools
import math
import threading
from typing import Any, NamedTuple

from dltensor.analysis.stats import stats_of, stored_values, unmarked
from dltensor.arrays.base import Scratch, Transfer
from dltensor.arrays.condensed import condensed, sample_runs
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import CallbackSink
from dltensor.arrays.sparse import dense_array, load_points
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.numbers import as_numbers, is_marked
from dltensor.kernels.stats import Moments, histogram, real_values
from dltensor.model.box import Box, box_shape, c_strides
from dltensor.model.errors import LimitError, UsageError, located
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE

# As numpy prints: all of up to 1000 values, and otherwise three from each end of every axis.
_WHOLE_UP_TO, _EDGE = 1000, 3
_TRIMMED_FROM = 4000
_MOST_ELIDED, _MOST_IN_FULL = 50_000, 10_000_000


class Excerpt(NamedTuple):
    """Values to print, which lie at every combination of `indices`: a list for each axis."""

    values: NDArray
    indices: list[list[int]]

    def to_json(self) -> dict[str, Any]:
        """Return the record, with each complex value as its two parts."""
        values = self.values
        values = np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
        return {"indices": self.indices, "values": values.tolist()}


def excerpt(entry: Entry, in_full: bool) -> Excerpt:
    """Read only the values that will be printed."""
    array = dense_array(entry)
    spans = _spans(array.shape, in_full or array.size <= _WHOLE_UP_TO)
    indices = [[at for span in axis for at in range(span.start, span.stop)] for axis in spans]
    values = np.empty(tuple(map(len, indices)), array.dtype.carrier)
    places = [_side_by_side(axis) for axis in spans]
    with located(name=entry.name):
        if values.size == array.size:
            values = Mover().read(entry.name, array)
        else:
            scratch = Scratch()
            for box, place in zip(
                itertools.product(*spans), itertools.product(*places), strict=True
            ):
                with scratch.array(box_shape(box), array.dtype) as corner:
                    array.read(box, corner, scratch)
                    values[place] = corner
    if not array.dtype.in_numpy:
        values = as_numbers(values.reshape(-1), array.dtype).reshape(values.shape)
    return Excerpt(values, indices)


def _spans(shape: Shape, whole: bool) -> list[list[slice]]:
    if not math.prod(shape):
        return [[slice(0, min(dim, _EDGE))] for dim in shape]
    for edge in (max(shape, default=0),) if whole else range(_EDGE, 0, -1):
        if math.prod(min(dim, 2 * edge) for dim in shape) <= (
            _MOST_IN_FULL if whole else _MOST_ELIDED
        ):
            return [
                [slice(0, dim)] if dim <= 2 * edge else [slice(0, edge), slice(dim - edge, dim)]
                for dim in shape
            ]
    raise LimitError("too many values to print; take a part with --slice, or convert to text")


def _side_by_side(spans: list[slice]) -> list[slice]:
    ends = list(itertools.accumulate(box_shape(tuple(spans))))
    return [slice(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]


class Histogram(NamedTuple):
    """Counts of the finite values. There is one more edge than there are counts."""

    moments: Moments
    edges: list[float]
    counts: list[int]
    missing: int = 0

    @property
    def not_drawn(self) -> str:
        counts = {"missing": self.missing, "NaN": self.moments.nan, "inf": self.moments.inf}
        return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)

    def to_json(self) -> dict[str, Any]:
        left_out = {"nan": self.moments.nan, "inf": self.moments.inf, "missing": self.missing}
        return {"edges": self.edges, "counts": self.counts} | left_out


def histogram_of(entry: Entry, bins: int, progress: Progress | None) -> Histogram:
    """Count exactly. The values are read twice, the first time for their range."""
    stats = stats_of([entry], progress)[entry.name]
    if not (moments := stats.moments).finite:
        return Histogram(moments, [], [], stats.missing)
    low, high = moments.low, moments.high
    if entry.dtype.kind in ("int", "uint", "bool") and abs(low) + abs(high) < 2**52:
        width = -(-(high - low + 1) // bins)  # so that each bin holds as many integers
        bins = int(-(-(high - low + 1) // width))
        low, high = low - 0.5, low - 0.5 + bins * width
    bins = bins if low < high else 1
    values, zeros = stored_values(entry)
    (values,) = condensed(values)
    counts, lock = histogram(np.zeros(1), low, high, bins) * zeros, threading.Lock()

    def add(box: Box, carried: NDArray) -> None:
        for part, (_, times), _ in sample_runs(values, box, carried):
            present = real_values(unmarked(part, values.dtype, entry.markers), values.dtype)
            found = histogram(present, low, high, bins)
            with lock:
                counts[:] += found * times

    Mover(None, progress, values.nbytes)([Transfer(entry.name, values, CallbackSink(add))])
    edges = [low * (1 - at / bins) + high * (at / bins) for at in range(bins + 1)]
    return Histogram(moments, edges, counts.tolist(), stats.missing)


class Picture(NamedTuple):
    """A tensor as a matrix of `shape`, its leading axes joined into rows, shrunk to `cells`.

    A cell is the mean of a `block` of values, less the missing ones. It is NaN if all are missing
    or any is not finite. For a sparse tensor, a `pattern`, it is the share of them that is stored.
    `labels` name the rows and the columns, where the axes have names.
    """

    cells: NDArray
    shape: tuple[int, int]
    block: Shape
    pattern: bool
    labels: tuple[str, str] = ("", "")

    @property
    def span(self) -> tuple[float, float]:
        """What the colours should cover: where the signs differ, with zero in the middle.

        A few outliers are left beyond it, or they would wash all the rest out.
        """
        finite = self.cells[np.isfinite(self.cells)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        if finite.size >= _TRIMMED_FROM and not self.pattern:
            most = np.sort(finite)[finite.size // 200 : -(finite.size // 200)]
            low, high = (float(most[0]), float(most[-1])) if most[0] < most[-1] else (low, high)
        if low < 0 < high:
            return min(low, -high), max(high, -low)
        return 0.0 if self.pattern else low, high

    def to_json(self) -> dict[str, Any]:
        return {"cells": self.cells.tolist(), "block": self.block, "pattern": self.pattern}


def picture_of(entry: Entry, most: tuple[int, int], progress: Progress | None) -> Picture:
    shape = math.prod(entry.shape[:-1]), math.prod(entry.shape[-1:])
    if not math.prod(shape):
        raise UsageError("it has no values to draw", name=entry.name)
    steps = [-(-dim // n) for dim, n in zip(shape, most, strict=True)]
    sides = [np.diff([*range(0, dim, step), dim]) for dim, step in zip(shape, steps, strict=True)]
    sums, gaps = np.zeros((2, *map(len, sides)))
    if entry.stype == DENSE:
        _add_cells(entry, steps, sums, gaps, progress)
    else:
        with located(name=entry.name):
            rows, columns = np.divmod(load_points(entry).positions, shape[1])
        np.add.at(sums, (rows // steps[0], columns // steps[1]), 1)
    with np.errstate(all="ignore"):
        means = sums / (np.outer(*(side.astype(np.float64) for side in sides)) - gaps)
    names = [name or "" for name in entry.dims or ("",)]
    labels = " x ".join(names[:-1]) if all(names[:-1]) else "", names[-1]
    cells = np.where(np.isfinite(means), means, np.nan)
    return Picture(cells, shape, tuple(steps), entry.stype != DENSE, labels)


def _add_cells(
    entry: Entry, steps: list[int], sums: NDArray, gaps: NDArray, progress: Progress | None
) -> None:
    """Add each cell's values to `sums`, and its count of missing ones to `gaps`."""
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
        terms = [(sums, values)]
        if entry.markers:
            marked = is_marked(carried.reshape(-1), array.dtype, entry.markers)
            marked = marked.reshape(values.shape)
            terms = [(sums, np.where(marked, 0, values)), (gaps, marked)]
        with np.errstate(all="ignore"):
            for totals, term in terms:
                narrow = np.add.reduceat(term, cuts, axis=1, dtype=np.float64)
                found = np.add.reduceat(narrow, firsts, axis=0)
                with lock:
                    totals[np.ix_(cells, columns)] += found

    Mover(None, progress, array.nbytes)([Transfer(entry.name, array, CallbackSink(add))])
