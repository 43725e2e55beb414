"""The formula of nearly every quantized weight: `(level - zero) * scale + bias`, in float32."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dltensor.kernels import native
from dltensor.kernels.bits import unpack
from dltensor.kernels.cast import CastCounts, Caster
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.lazy import NDArray, np


class AffineBlock(NamedTuple):
    """The operands for a matrix of values. All the arrays are C-contiguous.

    `codes` has a row of bytes for each row, in which the first `lead` codes are not wanted.
    `levels[byte]` are the float32 levels of the codes in that byte. Row `i` uses the row `rows[i]`
    of `scale`, `zero` and `bias`. Column `j` uses their column `groups[j]`, or else
    `(phase + j) // block`. The indexes are int32.
    """

    codes: NDArray
    levels: NDArray
    rows: NDArray
    scale: NDArray
    zero: NDArray | None
    bias: NDArray | None
    groups: NDArray | None
    lead: int
    block: int
    phase: int

    def decode(self, out: NDArray) -> None:
        """Fill a float32 matrix."""
        if (kernels := native.chosen()) != "numpy":
            self._in_c(out, "float32", kernels, False)
            return
        levels = np.take(self.levels, self.codes, axis=0).reshape(len(out), -1)
        self.apply(levels[:, self.lead :][:, : out.shape[1]], out)

    def apply(self, levels: NDArray, out: NDArray) -> None:
        """Fill `out` from levels that are already looked up. This is the reference."""
        groups = self.groups
        if groups is None:
            groups = np.arange(self.phase, self.phase + out.shape[1]) // self.block
        out[...] = levels
        steps = (np.subtract, self.zero), (np.multiply, self.scale), (np.add, self.bias)
        with np.errstate(all="ignore"):
            for step, operand in steps:
                if operand is not None:
                    step(out, np.take(operand[self.rows], groups, axis=1), out=out)

    def decode_cast(self, out: NDArray, caster: Caster) -> CastCounts | None:
        """Decode and round in one pass. Return None if no C loop can, or a value does not fit."""
        if caster.kernels == "numpy":
            return None
        counts = self._in_c(out, caster.target.name, caster.kernels, caster.measure)
        return None if counts.overflow and caster.overflow != "allow" else counts

    def _in_c(self, out: NDArray, target: str, kernels: str, measure: bool) -> CastCounts:
        from dltensor.kernels import _native

        operands = (b"" if operand is None else operand for operand in self[:7])
        sizes = (*self[7:], out.shape[1], self.scale.shape[1])
        found = _native.affine(*operands, out, *sizes, target, kernels != "portable", measure)
        return CastCounts(*found[:2], 0, *found[2:])


def levels_by_byte(levels: NDArray, bits: int, high_first: bool = False) -> NDArray:
    """Return for each of the 256 bytes the levels of the codes in it. `bits` divides 8."""
    codes = unpack(np.arange(256, dtype=np.uint8), bits).reshape(256, -1)
    return np.ascontiguousarray(levels[codes[:, ::-1] if high_first else codes], np.float32)


@functools.cache
def levels_of(dtype: DType, offset: int, bits: int) -> NDArray:
    """Return `levels_by_byte` for codes that are numbers of `dtype`, less `offset`."""
    codes = (np.arange(256) % (1 << dtype.bits)).astype(np.uint8).view(dtype.carrier)
    Caster(dtype, FLOAT32)(codes, levels := np.empty(256, np.float32))
    return levels_by_byte(levels - np.float32(offset), bits)
