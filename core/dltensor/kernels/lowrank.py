"""Adds a product of low rank to a matrix, with the same bits for any boxes and any threads."""

from __future__ import annotations

from dltensor.kernels import native
from dltensor.model.lazy import NDArray, np


def add_product(out: NDArray, left: NDArray, right: NDArray) -> None:
    """Add `left @ right` to `out`. All three are C-contiguous matrices of one float type."""
    if out.dtype == np.float32 and left.size and (kernels := native.chosen()) != "numpy":
        from dltensor.kernels import _native

        _native.add_product(left, right, out, len(right), kernels != "portable")
        return
    sums, term = np.zeros_like(out), np.empty_like(out)
    with np.errstate(all="ignore"):
        for column, row in zip(left.T, right, strict=True):
            sums += np.multiply(column[:, None], row, out=term)
        out += sums
