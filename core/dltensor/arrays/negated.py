"""Values whose signs are flipped as they are read: negated, conjugated or both."""

from __future__ import annotations

from collections.abc import Hashable

from dltensor.arrays.base import Array, Scratch, Wrapper
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box
from dltensor.model.dtype import COMPLEX_HALVES, DType
from dltensor.model.lazy import NDArray, np


def can_negate(dtype: DType) -> bool:
    """Some of the smallest floats have no sign bit, or keep their NaN where minus zero would be."""
    return dtype.in_numpy if dtype.is_integer else dtype.bits >= 16


class Negated(Wrapper):
    """`real` and `imaginary` say which parts change sign. Integers wrap around."""

    __slots__ = ("_flips",)

    def __init__(self, inner: Array, *, real: bool, imaginary: bool) -> None:
        super().__init__(inner, inner.dtype, inner.shape)
        self._flips = (real, imaginary) if inner.dtype in COMPLEX_HALVES else (real,)

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, "negated", self._flips)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self.inner.read(box, out, scratch)
        width = self.dtype.itemsize // len(self._flips)
        parts = as_bytes(out).view(f"u{width}").reshape(-1, len(self._flips)).T
        for part in (part for part, flips in zip(parts, self._flips, strict=True) if flips):
            if self.dtype.is_integer:
                np.negative(part, out=part)
            else:
                part ^= part.dtype.type(1 << 8 * width - 1)
