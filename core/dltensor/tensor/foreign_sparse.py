"""Sparse tensors to and from SciPy and torch, which DLPack cannot describe."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dltensor.model.errors import ExchangeError, MissingPackageError
from dltensor.model.info import Shape, shape_text
from dltensor.model.storage import COO, CSC, CSR, DENSE, ROW_SPARSE, StorageType

if TYPE_CHECKING:
    from dltensor.tensor.mxtensor import MXTensor

# The methods of a compressed torch tensor that give its `indptr` and `indices`.
_TORCH_PARTS = {CSR: ("crow_indices", "col_indices"), CSC: ("ccol_indices", "row_indices")}


class SparseParts(NamedTuple):
    stype: StorageType
    shape: Shape
    parts: dict[str, Any]


def parts_of(values: Any) -> SparseParts | None:
    """Return the parts of a sparse array of SciPy or torch, or None for anything else."""
    if hasattr(values, "tocoo"):
        return _of_scipy(values)
    layout = str(getattr(values, "layout", ""))
    if layout.startswith("torch.sparse_"):
        return _of_torch(values.detach(), layout.removeprefix("torch.sparse_"))
    return None


def _of_scipy(matrix: Any) -> SparseParts:
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        parts = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
        return SparseParts(StorageType(matrix.format), matrix.shape, parts)
    coo = matrix.tocoo()
    indices = np.stack(getattr(coo, "coords", None) or (coo.row, coo.col))
    return SparseParts(COO, coo.shape, {"data": coo.data, "indices": indices})


def _of_torch(tensor: Any, layout: str) -> SparseParts:
    shape = tuple(tensor.shape)
    if layout in ("csr", "csc") and len(shape) == 2:
        stype = StorageType(layout)
        indptr, indices = (getattr(tensor, method)() for method in _TORCH_PARTS[stype])
        parts = {"data": tensor.values(), "indices": indices, "indptr": indptr}
        return SparseParts(stype, shape, parts)
    if layout == "coo" and not tensor.dense_dim():
        return SparseParts(COO, shape, {"data": tensor._values(), "indices": tensor._indices()})
    if layout == "coo" and tensor.sparse_dim() == 1:  # as the gradient of an embedding is
        parts = {"data": tensor._values(), "indices": tensor._indices()[0]}
        return SparseParts(ROW_SPARSE, shape, parts)
    raise ExchangeError(
        f"torch's sparse_{layout} of {shape_text(shape)} has blocks, batches or dense axes; "
        "use its to_dense(), or make it plain coo"
    )


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise MissingPackageError(f"to_{package}() needs {package}, which is absent") from error


def to_scipy(tensor: MXTensor) -> Any:
    sparse = _library("scipy.sparse")
    if not tensor.dtype.in_numpy or tensor.dtype == "float16":
        raise ExchangeError(f'SciPy has no sparse {tensor.dtype}; use astype("float32") first')
    if tensor.stype in (DENSE, ROW_SPARSE):
        tensor = tensor.tostype(CSR if tensor.ndim == 2 else COO)
    data, indices, *indptr = (np.asarray(tensor.parts[role]) for role in tensor.stype.parts)
    if tensor.stype == COO:
        return sparse.coo_array((data, tuple(indices)), shape=tensor.shape)
    return getattr(sparse, f"{tensor.stype}_array")((data, indices, *indptr), shape=tensor.shape)


def to_torch(tensor: MXTensor) -> Any:
    torch, stype = _library("torch"), tensor.stype
    if stype == DENSE:
        return torch.from_dlpack(tensor)
    if stype in _TORCH_PARTS and not _is_canonical(tensor):  # torch's kernels assume that it is
        tensor = tensor.astype(tensor.dtype)
    data, indices, *indptr = (torch.from_dlpack(tensor.parts[role]) for role in stype.parts)
    if not indptr:
        indices = indices.long() if stype == COO else indices.long()[None]
        return torch.sparse_coo_tensor(indices, data, tensor.shape, check_invariants=False)
    if indices.dtype != indptr[0].dtype or indices.dtype not in (torch.int32, torch.int64):
        indices, indptr = indices.long(), [indptr[0].long()]
    make = getattr(torch, f"sparse_{stype}_tensor")
    return make(*indptr, indices, data, tensor.shape, check_invariants=False)


def _is_canonical(tensor: MXTensor) -> bool:
    """Return whether the indices within each compressed row or column rise."""
    indices, indptr = (np.asarray(tensor.parts[role]) for role in ("indices", "indptr"))
    falls = np.flatnonzero(indices[1:] <= indices[:-1]) + 1
    return bool(np.isin(falls, indptr).all())
