"""Changes the dtype or storage type of a tensor's parts. The arithmetic is done on the host."""

from __future__ import annotations

from typing import TypeAlias

from dltensor.kernels import sparse, sparse_checks
from dltensor.kernels.cast import Caster, Overflow
from dltensor.memory.strided import Strided
from dltensor.model.box import slab, tiles, view_of, whole
from dltensor.model.device import CPU, Device
from dltensor.model.dtype import INT64, DType
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE, StorageType

Parts: TypeAlias = dict[str, Strided]

_STEP = 1 << 18  # values at a time, so that temporaries stay in cache


def on_device(parts: Parts, device: Device) -> Parts:
    return {role: p if p.device == device else p.copied_to(device) for role, p in parts.items()}


def cast(values: Strided, dtype: DType, overflow: Overflow) -> Strided:
    """A new tensor on the host."""
    caster, result = Caster(values.dtype, dtype, overflow), Strided.empty(CPU, dtype, values.shape)
    source, target = values.on_host(), result.on_host()
    for box in tiles(whole(values.shape), slab(values.shape, _STEP * 16)):
        caster(view_of(source, box), view_of(target, box))
    return result


def relaid(parts: Parts, shape: Shape, stype: StorageType, wanted: StorageType) -> Parts:
    """New parts on the host. Sparse ones come out sorted and free of repeats."""
    dtype = parts["data"].dtype
    sparse_checks.check_layout(wanted, shape, dtype)
    if stype == DENSE:
        points = _nonzero(parts["data"].on_host(), dtype)
    else:
        arrays = {role: part.on_host() for role, part in parts.items()}
        sparse_checks.check_parts(
            stype, shape, arrays
        )  # they are in memory that anyone may write to
        points = sparse.points_of_parts(stype, shape, dtype, arrays)
    if wanted == DENSE:
        dense = Strided.empty(CPU, dtype, shape)
        dense.buffer.backend.clear(dense.buffer)
        dense.on_host().reshape(-1)[points.positions] = points.values
        return {"data": dense}
    arrays = sparse.parts_of_points(wanted, shape, points)
    return {
        role: Strided.of_array(array, dtype if role == "data" else INT64).copied_to(CPU)
        for role, array in arrays.items()
    }


def _nonzero(values: NDArray, dtype: DType) -> sparse.Points:
    collector = sparse.Collector(dtype)
    for box in tiles(whole(values.shape), slab(values.shape, _STEP)):
        collector.take(view_of(values, box))
    return collector.points()
