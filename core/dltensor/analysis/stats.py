"""Statistics of whole tensors, each read once."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dltensor.arrays.base import Array, Sink, Transfer
from dltensor.arrays.condensed import condensed, sample_runs
from dltensor.arrays.entry import Entry, find_ties
from dltensor.arrays.sparse import canonical, dense_array
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.numbers import is_marked
from dltensor.kernels.sparse import count_minus_zeros
from dltensor.kernels.stats import Moments, histogram, moments_of, real_values
from dltensor.model.box import Box
from dltensor.model.dtype import FLOAT16, DType
from dltensor.model.errors import located
from dltensor.model.info import TensorInfo
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSR, DENSE, StorageType

OUTLINE_BINS = 9
_SAMPLE_SIZE = 4096
# The least magnitude that rounds to float16's infinity.
_PAST_FLOAT16 = 65520
# Smaller savings, or those on small tensors, are not worth a change of storage type.
_SPARSE_GAIN, _SPARSE_FROM_BYTES = 3, 1 << 12


class Stats(NamedTuple):
    """A tensor's statistics. `minus_zeros` are among the zeros that `moments` counts.

    `outline` is a rough histogram, from a sample: each bin's share of the finite values.
    `missing` counts the values that equal a marker other than NaN, which all else leaves out.
    """

    moments: Moments
    outline: tuple[float, ...] = ()
    minus_zeros: int = 0
    missing: int = 0

    def overflows_float16(self, dtype: DType) -> bool:
        is_float = dtype.kind in ("float", "block") and dtype != FLOAT16
        return is_float and max(-self.moments.low, self.moments.high) >= _PAST_FLOAT16

    def sparse_form(self, info: TensorInfo) -> tuple[StorageType, int] | None:
        """Return a storage type that would be much smaller than dense, and the size in it."""
        if info.stype != DENSE or info.dtype.kind == "block" or info.nbytes < _SPARSE_FROM_BYTES:
            return None
        stored, rank = info.size - self.moments.zeros, len(info.shape)
        indices = stored + info.shape[0] + 1 if rank == 2 else stored * rank
        nbytes = info.dtype.nbytes(stored) + 8 * indices
        return (CSR if rank == 2 else COO, nbytes) if nbytes * _SPARSE_GAIN <= info.nbytes else None

    def to_json(self, info: TensorInfo) -> dict[str, Any]:
        found, sparse = self.moments, self.sparse_form(info)
        figures = {"min": found.low, "max": found.high, "mean": found.mean, "std": found.std}
        return {
            **(figures if found.finite else dict.fromkeys(figures)),
            "nan": found.nan,
            "inf": found.inf,
            "missing": self.missing,
            "zeros": found.zeros,
            "minus_zeros": self.minus_zeros,
            "overflows_float16": self.overflows_float16(info.dtype),
            "smaller_as": sparse and {"stype": sparse[0], "nbytes": sparse[1]},
        }


def stored_values(entry: Entry) -> tuple[Array, int]:
    """Return an entry's stored values, in the cheapest order, and its count of implicit zeros."""
    if entry.stype == DENSE:
        return dense_array(entry).unordered()[0], 0
    entry = canonical(entry)
    with located(name=entry.name):
        for part in filter(None, (entry.indices, entry.indptr)):
            part.verify()
    return entry.data, math.prod(entry.shape) - entry.data.size


class StatsSink(Sink):
    """Gathers statistics, which are in `stats` once it has finished. `values` may be condensed."""

    stats: Stats

    def __init__(
        self, values: Array, implicit_zeros: int, sampled: bool, markers: Iterable[float] = ()
    ) -> None:
        self._values, self._zeros, self._sampled = values, implicit_zeros, sampled
        self._markers = [marker for marker in markers if not math.isnan(marker)]
        self._boxes: list[_Seen] = []
        self._stride = max(values.size // _SAMPLE_SIZE, 1)
        # Or it would keep to a few columns.
        while values.size and math.gcd(self._stride, values.size) > 1:
            self._stride += 1

    def write(self, box: Box, encoded: NDArray) -> None:
        corner = [axis.start for axis in box]
        for stored, (_, times), _ in sample_runs(self._values, box, encoded):
            values = unmarked(stored, self._values.dtype, self._markers)
            moments = _repeated(moments_of(values, self._values.dtype), times)
            sample = values[:: self._stride].copy() if self._sampled else None
            minus = (
                count_minus_zeros(values, self._values.dtype)
                if self._sampled and moments.zeros
                else 0
            )
            missing = (len(stored) - len(values)) * times
            self._boxes.append(_Seen(corner, times, moments, sample, minus * times, missing))

    def finish(self) -> None:
        # In a fixed order, so that the last digits do not depend on which thread was first.
        boxes, self._boxes = sorted(self._boxes, key=lambda seen: seen.corner), []
        stored = functools.reduce(Moments.plus, [seen.moments for seen in boxes] or [Moments()])
        moments = stored.plus(Moments.of_zeros(self._zeros))
        has_outline = self._sampled and moments.finite
        self.stats = Stats(
            moments,
            self._outline(moments, boxes) if has_outline else (),
            sum(seen.minus_zeros for seen in boxes),
            sum(seen.missing for seen in boxes),
        )

    def _outline(self, moments: Moments, boxes: list[_Seen]) -> tuple[float, ...]:
        span = moments.low, moments.high, OUTLINE_BINS
        counts = histogram(np.zeros(1), *span) * float(self._zeros) if self._zeros else 0.0
        for times in {seen.times for seen in boxes}:
            alike = [seen for seen in boxes if seen.times == times]
            samples = np.concatenate([seen.sample for seen in alike if seen.sample is not None])
            sampled = histogram(real_values(samples, self._values.dtype), *span)
            finite = sum(seen.moments.finite for seen in alike)
            counts = counts + sampled * (finite / max(int(sampled.sum()), 1))
        shares: list[float] = np.asarray(counts).tolist()
        for end in (0, -1) if moments.low < moments.high else (OUTLINE_BINS // 2,):
            shares[end] = max(shares[end], 1)  # the sample may have missed the extremes
        total = sum(shares)
        return tuple(share / total for share in shares)


class _Seen(NamedTuple):
    corner: list[int]
    times: int
    moments: Moments
    sample: NDArray | None
    minus_zeros: int
    missing: int


def unmarked(carried: NDArray, dtype: DType, markers: Sequence[float]) -> NDArray:
    return carried[~is_marked(carried, dtype, markers)] if markers else carried


def _repeated(moments: Moments, times: int) -> Moments:
    if times == 1:
        return moments
    finite, nan, inf, zeros = (count * times for count in moments[:4])
    return moments._replace(finite=finite, nan=nan, inf=inf, zeros=zeros)


def stats_of(entries: list[Entry], progress: Progress | None = None) -> dict[str, Stats]:
    ties = find_ties(entry for entry in entries if not entry.markers)
    own = [entry for entry in entries if entry.name not in ties]
    sinks: dict[str, StatsSink] = {}

    def transfers() -> Iterator[Transfer]:
        for entry in own:
            values, zeros = stored_values(entry)
            (values,) = condensed(values)
            sinks[entry.name] = StatsSink(values, zeros, sampled=True, markers=entry.markers)
            yield Transfer(entry.name, values, sinks[entry.name])

    Mover(None, progress, nbytes_of_values(own))(transfers())
    return {entry.name: sinks[ties.get(entry.name, entry.name)].stats for entry in entries}


def nbytes_of_values(entries: list[Entry]) -> int:
    return sum((dense_array(e) if e.stype == DENSE else e.data).nbytes for e in entries)
