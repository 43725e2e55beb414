"""What `dlt show` draws: a tensor's edges or stored values, and its histogram."""

from __future__ import annotations

import itertools
import math
import threading
from typing import Any, NamedTuple

from dltensor.analysis.stats import Stats, stats_of, stored_values, unmarked
from dltensor.arrays.base import Scratch, Transfer
from dltensor.arrays.condensed import condensed, sample_runs
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import CallbackSink
from dltensor.arrays.sparse import dense_array, points_within
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.numbers import as_numbers
from dltensor.kernels.stats import Moments, histogram, real_values
from dltensor.model.box import Box, box_shape, unravelled, whole
from dltensor.model.errors import LimitError, located
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import CSR

# As numpy prints: all of up to 1000 values, and otherwise three from each end of every axis.
_WHOLE_UP_TO, _EDGE = 1000, 3
_MOST_STORED = 20
_MOST_ELIDED, MOST_IN_FULL = 50_000, 10_000_000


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


def _spans(shape: Shape, is_whole: bool) -> list[list[slice]]:
    if not math.prod(shape):
        return [[slice(0, min(dim, _EDGE))] for dim in shape]
    for edge in (max(shape, default=0),) if is_whole else range(_EDGE, 0, -1):
        if math.prod(min(dim, 2 * edge) for dim in shape) <= (
            MOST_IN_FULL if is_whole else _MOST_ELIDED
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

    @property
    def is_lopsided(self) -> bool:
        """Whether a tenth of the bins hold nearly all, so that true bars would hide the rest."""
        counts = sorted(filter(None, self.counts), reverse=True)
        most = sum(counts[: max(len(self.counts) // 10, 1)])
        return bool(counts) and most > 0.8 * sum(counts) and counts[0] > 100 * counts[-1]

    def to_json(self) -> dict[str, Any]:
        left_out = {"nan": self.moments.nan, "inf": self.moments.inf, "missing": self.missing}
        return {"edges": self.edges, "counts": self.counts} | left_out


def histogram_of(
    entry: Entry, bins: int, progress: Progress | None, stats: Stats | None = None
) -> Histogram:
    """Count exactly. Unless `stats` gives their range, the values are read twice."""
    stats = stats or stats_of([entry], progress)[entry.name]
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


class StoredValues(NamedTuple):
    """The first few of the `total` values that a sparse tensor stores, each with its index."""

    indices: list[Shape]
    values: NDArray
    total: int

    def to_json(self) -> dict[str, Any]:
        return Excerpt(self.values, list(map(list, self.indices))).to_json()


def stored_excerpt(entry: Entry, in_full: bool) -> StoredValues:
    most, box = MOST_IN_FULL if in_full else _MOST_STORED, whole(entry.shape)
    with located(name=entry.name):
        if entry.stype == CSR and entry.data.size > most:  # whose first rows are enough
            rows = slice(0, int(np.searchsorted(entry.parts["indptr"].read_all(), most)))
            box = (rows, box[1])
        positions, values = points_within(entry, box)
    total = len(values) if box == whole(entry.shape) else entry.data.size
    indices = [unravelled(position, entry.shape) for position in positions[:most].tolist()]
    return StoredValues(indices, as_numbers(values[:most], entry.dtype), total)
