"""Checks, conversions and index arithmetic for sparse tensors in memory, of any dtype.

Every layout converts through `Points`: the stored values with their flat, C-order positions.
The memory used is proportional to what is stored.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dltensor.kernels.bits import as_bytes, without_spare_bits
from dltensor.kernels.cast import Caster
from dltensor.kernels.numbers import as_numbers
from dltensor.model.box import c_strides
from dltensor.model.dtype import DTYPES, FLOAT64, INT64, DType
from dltensor.model.errors import CastOverflowError, DamagedError, LimitError, UnsupportedError
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSC, CSR, DENSE, ROW_SPARSE, StorageType
from dltensor.model.units import size_text

# The one type in which no bit pattern means zero.
_NO_ZERO = DTYPES["float8_e8m0fnu"]


def check_layout(stype: StorageType, shape: Shape, dtype: DType) -> None:
    """Raise `UnsupportedError` unless a tensor of this shape and dtype can have this `stype`."""
    if not stype.allows_rank(len(shape)):
        raise UnsupportedError(f"{stype.rank_rule()}, and this tensor has rank {len(shape)}")
    if stype != DENSE and (dtype.block_size > 1 or dtype == _NO_ZERO):
        raise UnsupportedError(f"{dtype} cannot be sparse")


def check_shapes(stype: StorageType, shape: Shape, shapes: Mapping[str, Shape]) -> int:
    """Check the parts' shapes, and return the number of stored values, or of stored rows."""
    if not stype.allows_rank(len(shape)):
        raise DamagedError(f"damaged: {stype.rank_rule()}, but the shape is {shape_text(shape)}")
    count = shapes["indices"][-1] if shapes["indices"] else 0
    expected = {
        "data": (count, *shape[1:]) if stype == ROW_SPARSE else (count,),
        "indices": (len(shape), count) if stype == COO else (count,),
        "indptr": (shape[-1 if stype == CSC else 0] + 1,),
    }
    for role in stype.parts:
        if shapes[role] != expected[role]:
            found, wanted = shape_text(shapes[role]), shape_text(expected[role])
            raise DamagedError(f"damaged: its {role} has shape {found}, not {wanted}")
    return count


def check_index_type(role: str, dtype: DType) -> None:
    if not (dtype.is_integer and dtype.in_numpy):
        raise DamagedError(f"damaged: its {role} is {dtype}, not integers")


def index_bounds(stype: StorageType, shape: Shape) -> Shape:
    """Return the size of the axis that each row of `indices` counts along."""
    return shape if stype == COO else (shape[1 if stype == CSR else 0],)


def check_indices(indices: NDArray, bounds: Shape) -> None:
    for row, bound in zip(np.atleast_2d(indices), bounds, strict=True):
        for index in (int(row.min()), int(row.max())) if row.size else ():
            if not 0 <= index < bound:
                raise DamagedError(f"damaged: sparse index {index} is outside 0 to {bound - 1}")


def check_indptr(pointers: NDArray, count: int, is_start: bool, is_end: bool) -> None:
    """Check a slice of an indptr, which may include its start, its end, both or neither."""
    first, last = int(pointers[0]), int(pointers[-1])
    rises = not (pointers[1:] < pointers[:-1]).any() and 0 <= first <= last <= count
    if not rises or (is_start and first) or (is_end and last != count):
        raise DamagedError(f"damaged: its indptr does not rise from 0 to {count:,}")


def check_parts(stype: StorageType, shape: Shape, parts: Mapping[str, NDArray]) -> None:
    """Raise `DamagedError` unless parts that are whole in memory form a valid sparse tensor."""
    count = check_shapes(stype, shape, {role: part.shape for role, part in parts.items()})
    for role in stype.parts[1:]:
        check_index_type(role, DType.parse(parts[role].dtype))
    check_indices(parts["indices"], index_bounds(stype, shape))
    if stype.is_compressed:
        check_indptr(parts["indptr"], count, True, True)


class Points(NamedTuple):
    """Values (as carriers) at int64 positions."""

    positions: NDArray
    values: NDArray


def is_stored(values: NDArray, dtype: DType) -> NDArray:
    """Return a mask of the values to store. It includes minus zero, so that no bit is lost."""
    raw = as_bytes(np.ascontiguousarray(without_spare_bits(values, dtype)))
    words: NDArray = raw.view(f"u{min(dtype.itemsize, 8)}") != 0
    return words if dtype.itemsize <= 8 else words[0::2] | words[1::2]


def is_zero(values: NDArray, dtype: DType) -> NDArray:
    """Return a mask, of the same shape, of the values that equal zero, whatever their sign."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        found: NDArray = as_numbers(values.reshape(-1), dtype) == 0
    return found.reshape(values.shape)


def count_minus_zeros(values: NDArray, dtype: DType) -> int:
    """Count the values that equal zero and would be stored all the same."""
    return int(np.count_nonzero(is_stored(values, dtype) & is_zero(values, dtype).reshape(-1)))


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
    """Return the stored values in rising order of position, with repeats added up."""
    values = parts["data"].reshape(-1)
    if stype != ROW_SPARSE:
        return summed(Points(positions_of(stype, shape, parts), values), dtype)
    found, values = points_of_dense(values, dtype)
    slot, positions = np.divmod(found, max(math.prod(shape[1:]), 1))
    positions += parts["indices"].astype(np.int64, copy=False)[slot] * math.prod(shape[1:])
    return summed(Points(positions, values), dtype)


def positions_of(stype: StorageType, shape: Shape, parts: dict[str, NDArray]) -> NDArray:
    """Return the flat position of each value of a csr, csc or coo tensor. `data` is not used."""
    axes = list(parts["indices"]) if stype == COO else [parts["indices"]]
    if stype != COO:
        axes.insert(stype == CSC, expand_indptr(parts["indptr"]))
    positions: NDArray = axes[0].astype(np.int64, copy=stype != CSR)
    for along_axis, dim in zip(axes[1:], shape[1:], strict=True):
        positions *= dim
        np.add(positions, along_axis, out=positions, dtype=np.int64, casting="unsafe")
    return positions


def parts_of_points(stype: StorageType, shape: Shape, points: Points) -> dict[str, NDArray]:
    """Lay out points that are sorted and free of repeats. Indices come out as int64."""
    positions, values = points
    row_size = max(math.prod(shape[1:]), 1)
    if stype == COO:
        indices = np.empty((len(shape), len(values)), np.int64)
        indices[0] = positions
        for axis, stride in enumerate(c_strides(shape)[:-1]):
            np.divmod(indices[axis], stride, out=(indices[axis], indices[axis + 1]))
        return {"data": values, "indices": indices}
    if stype == ROW_SPARSE:
        rows, columns = np.divmod(positions, row_size)
        is_first = _first_of_each(rows)
        data = zero_rows(int(np.count_nonzero(is_first)), shape, values.dtype)
        data.reshape(-1, row_size)[np.cumsum(is_first) - 1, columns] = values
        return {"data": data, "indices": rows[is_first]}
    if stype == CSR:
        indptr = _indptr(positions // row_size, shape[0])
        return {"data": values, "indices": positions % row_size, "indptr": indptr}
    columns, order = _sorted(positions % row_size)
    indptr = _indptr(columns, shape[1])
    del columns
    rows = positions[order]
    rows //= row_size
    return {"data": values[order], "indices": rows, "indptr": indptr}


def _indptr(lines: NDArray, line_count: int) -> NDArray:
    """Return the indptr for values on these rows or columns. This overwrites `lines`."""
    lines += 1
    with _room_for(f"its indptr for {line_count:,} lines takes", 8 * (line_count + 1)):
        indptr = np.bincount(lines, minlength=line_count + 1).astype(np.int64, copy=False)
    return np.cumsum(indptr, out=indptr)


def zero_rows(count: int, shape: Shape, carrier: np.dtype[Any]) -> NDArray:
    """Return zeros for the `data` of a row_sparse tensor with `count` stored rows."""
    nbytes = count * math.prod(shape[1:]) * carrier.itemsize
    with _room_for(f"as row_sparse its {count:,} stored rows take", nbytes):
        return np.zeros((count, *shape[1:]), carrier)


@contextlib.contextmanager
def _room_for(what: str, nbytes: int) -> Iterator[None]:
    """Turn `MemoryError` into `LimitError`, for parts that can be far larger than the points."""
    try:
        yield
    except MemoryError:
        raise LimitError(f"{what} {size_text(nbytes)}, more than the memory holds") from None


def expand_indptr(indptr: NDArray) -> NDArray:
    """Return the row (for csc, the column) of each stored value, counting from zero."""
    counts: NDArray = np.diff(indptr.astype(np.int64, copy=False))
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)


def is_rising(positions: NDArray) -> bool:
    return bool((positions[1:] > positions[:-1]).all())


def summed(points: Points, dtype: DType) -> Points:
    """Sort by position and add up repeats. `values` may have further axes, as rows do."""
    if is_rising(points.positions):
        return points
    positions, order = _sorted(points.positions)
    is_first = _first_of_each(positions)
    if is_first.all():
        return Points(positions, points.values[order])
    # Only true repeats go through arithmetic, so lone values keep their NaN payloads.
    is_repeated = ~is_first
    is_repeated[:-1] |= ~is_first[1:]
    starts = np.flatnonzero(is_first[is_repeated])
    sums = _add_runs(points.values[order[is_repeated]], starts, dtype)
    positions = positions[is_first]
    order = order[is_first]
    values = points.values[order]
    values[is_repeated[is_first]] = sums
    return Points(positions, values)


def _sorted(keys: NDArray) -> tuple[NDArray, NDArray]:
    """Sort non-negative keys stably. Return them, and the index that each had.

    numpy sorts plain integers many times faster than it finds their order, so each key carries
    its index in its low bits where there is room.
    """
    shift = len(keys).bit_length()
    if not len(keys) or int(keys.max()).bit_length() + shift > 64:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    packed = keys.astype(np.uint64)
    packed <<= np.uint64(shift)
    order = np.arange(len(keys), dtype=np.uint64)
    packed |= order
    packed.sort()
    np.bitwise_and(packed, np.uint64((1 << shift) - 1), out=order)
    packed >>= np.uint64(shift)
    return packed.view(np.int64), order.view(np.int64)


def _first_of_each(sorted_positions: NDArray) -> NDArray:
    is_first = np.ones(len(sorted_positions), bool)
    is_first[1:] = sorted_positions[1:] != sorted_positions[:-1]
    return is_first


def _add_runs(values: NDArray, starts: NDArray, dtype: DType) -> NDArray:
    """Add as SciPy does where it has the type; otherwise add in a wide type and round once."""
    too_much = CastOverflowError(f"values at a repeated index add up to more than {dtype} holds")
    with np.errstate(all="ignore"):
        if dtype.in_numpy and dtype.is_integer:  # SciPy would wrap around
            sums: NDArray = np.add.reduceat(values, starts, axis=0, dtype=values.dtype)
            roughly = np.add.reduceat(values, starts, axis=0, dtype=np.float64)
            if (np.abs(roughly - sums) >= 2.0 ** (dtype.bits - 1)).any():
                raise too_much
            return sums
        if dtype.in_numpy and dtype != "float16":
            return np.add.reduceat(values, starts, axis=0, dtype=values.dtype)
        wide = {"float": FLOAT64, "complex": DTYPES["complex128"]}.get(dtype.kind, INT64)
        widened = np.empty(values.shape, wide.carrier)
        Caster(dtype, wide)(values, widened)
        totals = np.add.reduceat(widened, starts, axis=0)
    sums = np.empty(totals.shape, dtype.carrier)
    if Caster(wide, dtype, "allow")(totals, sums).overflow:
        raise too_much
    return sums


def coordinates(positions: NDArray, shape: Shape, axis: int) -> NDArray:
    found: NDArray = positions // c_strides(shape)[axis] % max(shape[axis], 1)
    return found


def sliced_points(points: Points, shape: Shape, ranges: Sequence[range]) -> Points:
    """Return the points within a range on each axis, sorted by their new positions."""
    positions, values = points
    moved = np.zeros(len(positions), np.int64)
    for axis, taken in enumerate(ranges):
        along, between = np.divmod(coordinates(positions, shape, axis) - taken.start, taken.step)
        kept = (between == 0) & (along >= 0) & (along < len(taken))
        positions, values = positions[kept], values[kept]
        moved = moved[kept] * len(taken) + along[kept]
    return _in_order(moved, values)


def transposed_points(points: Points, shape: Shape, axes: Shape) -> Points:
    moved = np.zeros(len(points.positions), np.int64)
    for axis in axes:
        moved = moved * shape[axis] + coordinates(points.positions, shape, axis)
    return _in_order(moved, points.values)


def aligned(a: Points, b: Points) -> tuple[NDArray, NDArray, NDArray]:
    """Return the positions that either of two sorted `Points` stores, and each one's values."""
    if np.array_equal(a.positions, b.positions):
        return a.positions, a.values, b.values
    positions = np.union1d(a.positions, b.positions)
    spread = []
    for side in (a, b):
        spread.append(np.zeros(len(positions), side.values.dtype))
        spread[-1][np.searchsorted(positions, side.positions)] = side.values
    return positions, spread[0], spread[1]


def _in_order(positions: NDArray, values: NDArray) -> Points:
    if is_rising(positions):
        return Points(positions, values)
    order = np.argsort(positions)
    return Points(positions[order], values[order])
