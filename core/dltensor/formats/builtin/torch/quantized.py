"""torch's affine quantized tensors, read as the float32 values that they stand for."""

from __future__ import annotations

from collections.abc import Hashable

from dltensor.arrays.base import Array, Scratch, Wrapper
from dltensor.arrays.sparse import read_span
from dltensor.model.box import Box
from dltensor.model.dtype import FLOAT32
from dltensor.model.lazy import NDArray, np


class _Affine(Wrapper):
    """(stored - zero point) * scale, rounded as `Tensor.dequantize` rounds it."""

    __slots__ = ()

    @property
    def footprint(self) -> int:
        return super().footprint + 16

    def _terms(self, box: Box, scratch: Scratch) -> tuple[NDArray, NDArray]:
        """The scale and the zero point, in the types that torch computes with."""
        raise NotImplementedError

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with scratch.array(out.shape, self.inner.dtype) as stored, np.errstate(all="ignore"):
            scale, zero = self._terms(box, scratch)
            self.inner.read(box, stored, scratch)
            steps = np.subtract(stored, zero, dtype=zero.dtype, casting="unsafe")
            out[...] = np.multiply(steps, scale, dtype=scale.dtype, casting="unsafe")


class PerTensor(_Affine):
    __slots__ = ("_scale", "_zero")

    def __init__(self, inner: Array, scale: float, zero: int) -> None:
        super().__init__(inner, FLOAT32, inner.shape)
        self._scale, self._zero = scale, zero

    @property
    def identity(self) -> Hashable | None:
        return self.inner.identity and (self.inner.identity, self._scale, self._zero)

    def _terms(self, box: Box, scratch: Scratch) -> tuple[NDArray, NDArray]:
        return np.array(self._scale, np.float32), np.array(self._zero, np.int64)


class PerChannel(_Affine):
    __slots__ = ("_axis", "_scales", "_zeros")

    def __init__(self, inner: Array, scales: Array, zeros: Array, axis: int) -> None:
        super().__init__(inner, FLOAT32, inner.shape)
        self._scales, self._zeros, self._axis = scales, zeros, axis

    def _terms(self, box: Box, scratch: Scratch) -> tuple[NDArray, NDArray]:
        along, shape = box[self._axis], (-1,) + (1,) * (len(box) - self._axis - 1)
        scales, zeros = (
            read_span(part, along.start, along.stop, scratch).reshape(shape)
            for part in (self._scales, self._zeros)
        )
        return scales, zeros.astype(np.float32)

    def verify(self) -> None:
        for part in (self.inner, self._scales, self._zeros):
            part.verify()
