"""Changes a tensor's dtype or storage type. Both are computed on the host."""

from __future__ import annotations

import contextlib
from typing import Any, TypeAlias

from dltensor.kernels import sparse
from dltensor.kernels.cast import Caster, Overflow
from dltensor.memory.strided import StridedBuffer
from dltensor.model.box import slabs, view_of
from dltensor.model.device import CPU
from dltensor.model.dtype import INT64, DType
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE, StorageType

Parts: TypeAlias = dict[str, StridedBuffer]

_STEP = 1 << 18  # values at a time, so that temporaries stay in cache


def exact_array(values: Any, dtype: DType) -> Any:
    """Return Python numbers as an array that suits `dtype`, and anything else as it is.

    Left to itself, numpy rounds `[1, 2**63 + 1]` to floats, and makes an object of `2**70`.
    """
    if not isinstance(values, int | list | tuple):
        return values
    for wide in ("int64", "uint64") if dtype.is_integer else ():
        with contextlib.suppress(OverflowError, TypeError, ValueError, DeprecationWarning):
            if (found := np.array(values, wide)).tolist() == np.array(values, object).tolist():
                return found
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if np.asarray(values).dtype == object:
            return np.array(np.array(values, object) + 0, np.float64)  # `+` refuses None
    return values


def cast_values(values: StridedBuffer, dtype: DType, overflow: Overflow) -> StridedBuffer:
    """Return `values` as `dtype`, in new memory on the host."""
    caster = Caster(values.dtype, dtype, overflow)
    result = StridedBuffer.empty(CPU, dtype, values.shape)
    source, target = values.on_host(), result.on_host()
    for box in slabs(values.shape, _STEP * 16):
        caster(view_of(source, box), view_of(target, box))
    return result


def with_stype(parts: Parts, shape: Shape, stype: StorageType, wanted: StorageType) -> Parts:
    """Return new host parts of storage type `wanted`. Sparse ones are sorted, with no repeats."""
    dtype = parts["data"].dtype
    sparse.check_layout(wanted, shape, dtype)
    if stype == DENSE:
        points = _nonzero(parts["data"].on_host(), dtype)
    else:
        arrays = {role: part.on_host() for role, part in parts.items()}
        sparse.check_parts(stype, shape, arrays)  # they are in memory that anyone may write to
        points = sparse.points_of_parts(stype, shape, dtype, arrays)
    if wanted == DENSE:
        dense = StridedBuffer.empty(CPU, dtype, shape)
        dense.buffer.backend.clear(dense.buffer)
        dense.on_host().reshape(-1)[points.positions] = points.values
        return {"data": dense}
    arrays = sparse.parts_of_points(wanted, shape, points)
    return {
        role: StridedBuffer.of_array(array, dtype if role == "data" else INT64).copied_to(CPU)
        for role, array in arrays.items()
    }


def _nonzero(values: NDArray, dtype: DType) -> sparse.Points:
    collector = sparse.Collector(dtype)
    for box in slabs(values.shape, _STEP):
        collector.take(view_of(values, box))
    return collector.points()
