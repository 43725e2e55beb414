"""What stands out in a file's statistics, and where in each tensor it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from dltensor.analysis.stats import Stats
from dltensor.arrays.base import Array, Sink, Transfer
from dltensor.arrays.condensed import condensed, sample_runs
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array, load_points
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.numbers import is_marked
from dltensor.kernels.stats import Moments, real_values
from dltensor.model.box import Box, unravelled
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE

_Test: TypeAlias = Callable[[NDArray], NDArray]
# An outlier is this many standard deviations from the mean. Finding one takes a second reading,
# so only the furthest few get an index.
_OUTLIER_DEVIATIONS, _MOST_LOCATED = 20, 5


class Finding(NamedTuple):
    """`first_index` is that of the first such value, where it was looked for."""

    kind: Literal["nan", "inf", "outlier", "constant"]
    name: str
    message: str
    first_index: Shape | None = None


class _Search(Sink):
    def __init__(self, values: Array, test: _Test, is_in_order: bool) -> None:
        self._values, self._test, self._is_in_order = values, test, is_in_order
        self.found: list[Shape] = []

    def write(self, box: Box, encoded: NDArray) -> None:
        for run in sample_runs(self._values, box, encoded):
            if (hits := self._test(run.values)).any():
                self.found.append(run.index_of(int(hits.argmax())))
                self.is_done = self._is_in_order


def first_index(entry: Entry, test: _Test, progress: Progress | None = None) -> Shape | None:
    """Return the first index, in C order, of a value that passes `test` and is not missing."""
    whole, markers = dense_array(entry), [m for m in entry.markers if not math.isnan(m)]

    def is_hit(carried: NDArray) -> NDArray:
        hits = test(real_values(carried, whole.dtype))
        return hits & ~is_marked(carried, whole.dtype, markers) if markers else hits

    if entry.stype != DENSE:
        positions, stored = load_points(entry)
        hits = positions[is_hit(stored)]
        return unravelled(int(hits[0]), entry.shape) if len(hits) else None
    (values,) = condensed(whole)
    search = _Search(values, is_hit, values is whole and values.grid.in_c_order(values.shape))
    Mover(1, progress, values.nbytes)([Transfer(entry.name, values, search)])
    return min(search.found, default=None)


def _furthest(found: Moments) -> tuple[float, float]:
    """Return how many standard deviations out the furthest value is, and that value."""
    value = max(found.low, found.high, key=lambda end: abs(end / 2 - found.mean / 2))
    # Among mostly zeros, any other value would be far out, so the spread is that of the others.
    spread = found.std * math.sqrt(found.finite / max(found.finite - found.zeros, 1))
    return (abs(value / spread - found.mean / spread) if spread else 0), value


def findings_of(
    entries: Sequence[Entry], stats: Mapping[str, Stats], progress: Progress | None = None
) -> list[Finding]:
    """Return NaN and inf first, then outliers from the furthest, then tensors of one value."""
    odd, far, constant = list[Finding](), list[tuple[float, float, Entry]](), list[Finding]()
    for entry in entries:
        name, found = entry.name, stats[entry.name].moments
        if found.nan:
            message = f"{found.nan:,} NaN in {found.size:,}"
            odd.append(Finding("nan", name, message, first_index(entry, np.isnan, progress)))
        if found.inf:
            message = f"{found.inf:,} inf in {found.size:,}"
            odd.append(Finding("inf", name, message, first_index(entry, np.isinf, progress)))
        if found.finite < 2 or entry.dtype.kind not in ("float", "block"):
            continue
        # A vector of ones is how a norm starts out, and says nothing.
        if found.low == found.high and (not found.low or len(entry.shape) > 1):
            what = "all" if found.finite == found.size else "all finite"
            constant.append(Finding("constant", name, f"{what} values are {found.low + 0.0:.4g}"))
        elif (furthest := _furthest(found))[0] >= _OUTLIER_DEVIATIONS:
            far.append((*furthest, entry))
    for place, (deviations, value, entry) in enumerate(sorted(far, key=lambda each: -each[0])):
        message = f"{value:.3g} is {deviations:.0f} std from the mean"
        is_located = place < _MOST_LOCATED
        index = first_index(entry, partial(np.equal, value), progress) if is_located else None
        odd.append(Finding("outlier", entry.name, message, index))
    return odd + constant
