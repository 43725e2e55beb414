"""Weighted sums of arrays, and low-rank updates of a matrix, computed in float32 or wider."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dltensor.arrays.base import Array, Grid, Scratch
from dltensor.arrays.derived import Derived, Map
from dltensor.arrays.views import astype
from dltensor.kernels.lowrank import add_product
from dltensor.model.box import Box, box_shape, slabs, whole
from dltensor.model.dtype import DTYPES, FLOAT32, FLOAT64, DType
from dltensor.model.errors import CastOverflowError
from dltensor.model.lazy import NDArray, np
from dltensor.threads import new_lock

_NORM_STEP = 1 << 18


def working_type(dtypes: Iterable[DType]) -> DType:
    """Return the narrowest type, from float32 up, that holds all these floats or complex types."""
    dtypes = list(dtypes)
    is_wide = any(dtype in (FLOAT64, "complex128") for dtype in dtypes)
    if any(dtype.kind == "complex" for dtype in dtypes):
        return DTYPES["complex128" if is_wide else "complex64"]
    return FLOAT64 if is_wide else FLOAT32


def weighted_sum(arrays: Sequence[Array], weights: Sequence[float]) -> Array:
    """Return the sum in the `working_type`. That of a float32 array is added up in float64."""
    dtype = working_type(array.dtype for array in arrays)
    is_widened = arrays[0].dtype == FLOAT32 == dtype

    def add(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        total = np.empty(out.shape, np.float64) if is_widened else out
        try:
            with np.errstate(all="ignore", over="raise"):
                np.multiply(blocks[0], weights[0], out=total, dtype=total.dtype)
                for block, weight in zip(blocks[1:], weights[1:], strict=True):
                    term = None if is_widened else block
                    total += np.multiply(block, weight, out=term, dtype=total.dtype)
                if is_widened:
                    out[...] = total
        except FloatingPointError:
            raise CastOverflowError(f"the weighted sum does not fit {dtype}") from None

    inputs, key = [astype(array, dtype) for array in arrays], ("sum", *weights)
    return Map(add, inputs, dtype, arrays[0].shape, key=key, temporaries=16 * is_widened)


class _Factors(NamedTuple):
    left: NDArray
    right: NDArray
    gains: NDArray | None = None  # of the matrix's shape, by broadcasting


class LowRankUpdate(Derived):
    """The matrix `base + scale * left @ right`, in float32, or float64 if the base is that.

    With `norms`, each row or column is then scaled to have its norm: that array has the shape
    (rows, 1) or (1, columns). The factors are held in memory from the first read until `verify`.
    """

    __slots__ = ("_factors", "_lock", "_scale")

    def __init__(
        self, base: Array, left: Array, right: Array, scale: float, norms: Array | None = None
    ) -> None:
        dtype = working_type([base.dtype])
        inputs = (astype(array, dtype) for array in (base, left, right, norms) if array)
        super().__init__(inputs, dtype, base.shape)
        self._scale, self._lock = scale, new_lock()
        self._factors: _Factors | None = None

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        first, *factors = self.inputs
        return [(first, box), *((array, whole(array.shape)) for array in factors)]

    @property
    def grid(self) -> Grid:
        return self.inputs[0].grid

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with self._lock:
            factors = self._factors = self._factors or self._loaded(scratch)
        self._update(box, out, scratch, factors)

    def _update(self, box: Box, out: NDArray, scratch: Scratch, factors: _Factors) -> None:
        self.inputs[0].read(box, out, scratch)
        add_product(out, factors.left[box[0]], np.ascontiguousarray(factors.right[:, box[1]]))
        if factors.gains is not None:
            out *= factors.gains[box]

    def _loaded(self, scratch: Scratch) -> _Factors:
        left, right, *norms = (array.read_all() for array in self.inputs[1:])
        factors = _Factors(left * left.dtype.type(self._scale), right)
        if not norms:
            return factors
        along = 1 if norms[0].shape == (self.shape[0], 1) else 0
        squares = np.zeros(self.shape[1 - along])
        for box in slabs(self.shape, _NORM_STEP):
            with scratch.array(box_shape(box), self.dtype) as values:
                self._update(box, values, scratch, factors)
                squares[box[1 - along]] += np.square(values, dtype=np.float64).sum(axis=along)
        with np.errstate(all="ignore"):
            gains = (norms[0] / np.sqrt(squares).reshape(norms[0].shape)).astype(left.dtype)
        return factors._replace(gains=np.broadcast_to(gains, self.shape))

    def verify(self) -> None:
        self._factors = None
        self.inputs[0].verify()
