"""What makes a sparse tensor well formed, whether its parts come from a file or a caller."""

from __future__ import annotations

from collections.abc import Mapping

from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import DamagedError, UnsupportedError
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSC, CSR, DENSE, ROW_SPARSE, StorageType

# The one type in which no bit pattern means zero.
_NO_ZERO = DTYPES["float8_e8m0fnu"]


def check_layout(stype: StorageType, shape: Shape, dtype: DType) -> None:
    """Whether a tensor of this shape and dtype can have this storage type at all."""
    if not stype.allows_rank(len(shape)):
        raise UnsupportedError(f"{stype.rank_rule()}, and this tensor has rank {len(shape)}")
    if stype != DENSE and (dtype.block_size > 1 or dtype == _NO_ZERO):
        raise UnsupportedError(f"{dtype} cannot be sparse")


def check_shapes(stype: StorageType, shape: Shape, shapes: Mapping[str, Shape]) -> int:
    """Return the number of stored values, or of stored rows."""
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
    """The size of the axis that each row of `indices` counts along."""
    return shape if stype == COO else (shape[1 if stype == CSR else 0],)


def check_indices(indices: NDArray, bounds: Shape) -> None:
    for row, bound in zip(np.atleast_2d(indices), bounds, strict=True):
        for index in (int(row.min()), int(row.max())) if row.size else ():
            if not 0 <= index < bound:
                raise DamagedError(f"damaged: sparse index {index} is outside 0 to {bound - 1}")


def check_indptr(pointers: NDArray, count: int, is_start: bool, is_end: bool) -> None:
    """Check a stretch of an indptr, which may be its start, its end, both or neither."""
    first, last = int(pointers[0]), int(pointers[-1])
    rises = not (pointers[1:] < pointers[:-1]).any() and 0 <= first <= last <= count
    if not rises or (is_start and first) or (is_end and last != count):
        raise DamagedError(f"damaged: its indptr does not rise from 0 to {count:,}")


def check_parts(stype: StorageType, shape: Shape, parts: Mapping[str, NDArray]) -> None:
    """Every check of the indices, on parts that are whole in memory."""
    count = check_shapes(stype, shape, {role: part.shape for role, part in parts.items()})
    for role in stype.parts[1:]:
        check_index_type(role, DType.parse(parts[role].dtype))
    check_indices(parts["indices"], index_bounds(stype, shape))
    if stype.is_compressed:
        check_indptr(parts["indptr"], count, True, True)
