"""Sparse arithmetic in memory, for every dtype, in space proportional to what is stored.

Every layout converts through `Points`: the stored values with their flat, C-order positions.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from dltensor.kernels.bits import as_bytes, without_spare_bits
from dltensor.kernels.cast import Caster
from dltensor.model.box import c_strides
from dltensor.model.dtype import DTYPES, FLOAT64, INT64, DType
from dltensor.model.errors import CastOverflowError, LimitError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSC, CSR, ROW_SPARSE, StorageType
from dltensor.model.units import size_text


class Points(NamedTuple):
    """Values (as carriers) at int64 positions."""

    positions: NDArray
    values: NDArray


def is_stored(values: NDArray, dtype: DType) -> NDArray:
    """Which values a sparse form must keep. Minus zero is among them, so that no bit is lost."""
    raw = as_bytes(np.ascontiguousarray(without_spare_bits(values, dtype)))
    words: NDArray = raw.view(f"u{min(dtype.itemsize, 8)}") != 0
    return words if dtype.itemsize <= 8 else words[0::2] | words[1::2]


def points_of_dense(values: NDArray, dtype: DType, first_position: int = 0) -> Points:
    found = np.flatnonzero(is_stored(values, dtype))
    return Points(found + first_position, values.reshape(-1)[found])


def without_zeros(points: Points, dtype: DType) -> Points:
    kept = is_stored(points.values, dtype)
    return Points(points.positions[kept], points.values[kept])


class Collector:
    """Gathers the non-zero values of a dense tensor that arrives in runs, in C order."""

    def __init__(self, dtype: DType) -> None:
        self._dtype, self._position = dtype, 0
        self._found = [points_of_dense(np.empty(0, dtype.carrier), dtype)]

    def take(self, values: NDArray) -> None:
        self._found.append(points_of_dense(values, self._dtype, self._position))
        self._position += values.size

    def points(self) -> Points:
        return Points(*map(np.concatenate, zip(*self._found, strict=True)))


def points_of_parts(
    stype: StorageType, shape: Shape, dtype: DType, parts: dict[str, NDArray]
) -> Points:
    """The stored values in rising order of position, with repeats added up."""
    values, indices = parts["data"].reshape(-1), parts["indices"].astype(np.int64, copy=False)
    if stype == ROW_SPARSE:
        found, values = points_of_dense(values, dtype)
        slot, column = np.divmod(found, max(math.prod(shape[1:]), 1))
        positions = indices[slot] * math.prod(shape[1:]) + column
    elif stype == COO:
        positions = np.zeros(len(values), np.int64)
        for along_axis, stride in zip(indices, c_strides(shape), strict=True):
            positions += along_axis * stride
    else:
        lines = expand_indptr(parts["indptr"])
        rows, columns = (lines, indices) if stype == CSR else (indices, lines)
        positions = rows * shape[1] + columns
    return summed(Points(positions, values), dtype)


def parts_of_points(stype: StorageType, shape: Shape, points: Points) -> dict[str, NDArray]:
    """Lay out points that are sorted and free of repeats. Indices come out as int64."""
    positions, values = points
    if stype == COO:
        indices = np.empty((len(shape), len(values)), np.int64)
        for axis, stride in enumerate(c_strides(shape)):
            indices[axis], positions = np.divmod(positions, stride)
        return {"data": values, "indices": indices}
    row_size = math.prod(shape[1:])
    lines, indices = np.divmod(positions, max(row_size, 1))
    if stype == ROW_SPARSE:
        is_first = _first_of_each(lines)
        data = _zero_rows(int(np.count_nonzero(is_first)), row_size, values.dtype)
        data[np.cumsum(is_first) - 1, indices] = values
        return {"data": data.reshape(len(data), *shape[1:]), "indices": lines[is_first]}
    if stype == CSC:
        order = np.argsort(indices, kind="stable")
        lines, indices, values = indices, lines[order], values[order]
    indptr = np.zeros(shape[0 if stype == CSR else 1] + 1, np.int64)
    np.cumsum(np.bincount(lines, minlength=len(indptr) - 1), out=indptr[1:])
    return {"data": values, "indices": indices, "indptr": indptr}


def _zero_rows(count: int, row_size: int, carrier: np.dtype[Any]) -> NDArray:
    """One value costs a whole row, so this can be vastly more than the points took."""
    try:
        return np.zeros((count, row_size), carrier)
    except MemoryError:
        size = size_text(count * row_size * carrier.itemsize)
        raise LimitError(
            f"as row_sparse its {count:,} stored rows take {size}, more than the memory holds"
        ) from None


def expand_indptr(indptr: NDArray) -> NDArray:
    """The line that each stored value is on, counting lines from zero."""
    counts: NDArray = np.diff(indptr.astype(np.int64, copy=False))
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)


def is_rising(positions: NDArray) -> bool:
    return bool((positions[1:] > positions[:-1]).all())


def summed(points: Points, dtype: DType) -> Points:
    """Sort by position and add up repeats. `values` may have further axes, as rows do."""
    if is_rising(points.positions):
        return points
    order = np.argsort(points.positions, kind="stable")
    positions, values = points.positions[order], points.values[order]
    if is_rising(positions):
        return Points(positions, values)
    starts = np.flatnonzero(_first_of_each(positions))
    sums = values[starts]
    # Only true repeats go through arithmetic, so lone values keep their NaN payloads.
    repeated = np.diff(starts, append=len(positions)) > 1
    sums[repeated] = _add_runs(values, starts, dtype)[repeated]
    return Points(positions[starts], sums)


def _first_of_each(sorted_positions: NDArray) -> NDArray:
    is_first = np.ones(len(sorted_positions), bool)
    is_first[1:] = sorted_positions[1:] != sorted_positions[:-1]
    return is_first


def _add_runs(values: NDArray, starts: NDArray, dtype: DType) -> NDArray:
    """Add as SciPy does where it has the type; otherwise add in a wide type and round once."""
    with np.errstate(all="ignore"):
        if dtype.in_numpy and dtype != "float16":
            return np.add.reduceat(values, starts, axis=0, dtype=values.dtype)
        wide = {"float": FLOAT64, "complex": DTYPES["complex128"]}.get(dtype.kind, INT64)
        widened = np.empty(values.shape, wide.carrier)
        Caster(dtype, wide)(values, widened)
        totals = np.add.reduceat(widened, starts, axis=0)
    sums = np.empty(totals.shape, dtype.carrier)
    if Caster(wide, dtype, "allow")(totals, sums).overflow:
        raise CastOverflowError(f"values at a repeated index add up to more than {dtype} holds")
    return sums
