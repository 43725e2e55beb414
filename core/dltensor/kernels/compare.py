"""Statistics of how two arrays differ, which merge across blocks. Their dtypes may differ too."""

from __future__ import annotations

import math
from typing import NamedTuple

from dltensor.kernels.bits import as_bytes
from dltensor.kernels.numbers import as_numbers
from dltensor.model.dtype import DType
from dltensor.model.lazy import NDArray, np

_STEP = 1 << 14


class Tolerance(NamedTuple):
    """The tolerances of `np.isclose(a, b)`: `rtol` is relative to b."""

    atol: float = 0.0
    rtol: float = 0.0


class DiffStats(NamedTuple):
    """`unequal` counts the values beyond the tolerance, and `first` is the earliest of them.

    `max_abs` is NaN where a NaN faces a number. The norms and the cosine leave out the places
    where either side is not finite.
    """

    unequal: int = 0
    first: int | None = None
    max_abs: float = 0.0
    norm_a: float = 0.0
    norm_b: float = 0.0
    norm_gap: float = 0.0
    cosine: float = 0.0

    def repeated(self, times: int) -> DiffStats:
        norm_a, norm_b, norm_gap = (math.sqrt(times) * norm for norm in self[3:6])
        unequal = self.unequal * times
        return self._replace(unequal=unequal, norm_a=norm_a, norm_b=norm_b, norm_gap=norm_gap)

    def plus(self, other: DiffStats) -> DiffStats:
        norm_a = math.hypot(self.norm_a, other.norm_a)
        norm_b = math.hypot(self.norm_b, other.norm_b)
        sides = (self, other) if norm_a and norm_b else ()
        return DiffStats(
            self.unequal + other.unequal,
            min((at for at in (self.first, other.first) if at is not None), default=None),
            other.max_abs if math.isnan(other.max_abs) else max(self.max_abs, other.max_abs),
            norm_a,
            norm_b,
            math.hypot(self.norm_gap, other.norm_gap),
            sum(side.cosine * (side.norm_a / norm_a) * (side.norm_b / norm_b) for side in sides),
        )


def same_bits(a: NDArray, b: NDArray) -> bool:
    width = next(width for width in (8, 4, 2, 1) if a.nbytes % width == 0)
    return np.array_equal(as_bytes(a).view(f"u{width}"), as_bytes(b).view(f"u{width}"))


def diff_stats(
    a: NDArray, a_dtype: DType, b: NDArray, b_dtype: DType, within: Tolerance
) -> DiffStats:
    """Compare C-contiguous carriers of one size. NaN equals NaN, and zero equals minus zero."""
    a, b, total = a.reshape(-1), b.reshape(-1), DiffStats()
    with np.errstate(all="ignore"):
        for start in range(0, len(a), _STEP):
            part = slice(start, start + _STEP)
            step = _diff_step(as_numbers(a[part], a_dtype), as_numbers(b[part], b_dtype), within)
            if step.first is not None:
                step = step._replace(first=step.first + start)
            total = total.plus(step)
    return total


def _diff_step(a: NDArray, b: NDArray, within: Tolerance) -> DiffStats:
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    wide_a, wide_b = a.astype(wide), b.astype(wide)
    diffs = wide_a - wide_b
    if any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (a, b)):
        diffs += _lost_in_float64(a) - _lost_in_float64(b)
    sizes = np.abs(diffs)
    allowed = within.atol + within.rtol * np.abs(wide_b) if within.rtol else within.atol
    unequal = ~(sizes <= allowed)
    max_abs = float(sizes.max())
    if not math.isfinite(max_abs):
        nonfinite = ~(np.isfinite(wide_a) & np.isfinite(wide_b))
        alike = _alike(wide_a.real, wide_b.real) & _alike(wide_a.imag, wide_b.imag)
        unequal = np.where(nonfinite, ~alike, unequal)
        max_abs = float(np.where(alike, 0, sizes).max())
        wide_a, wide_b, diffs = (np.where(nonfinite, 0, side) for side in (wide_a, wide_b, diffs))
    count = int(np.count_nonzero(unequal))
    (norm_a, unit_a), (norm_b, unit_b) = _normalized(wide_a), _normalized(wide_b)
    first, cosine = int(unequal.argmax()) if count else None, float(np.vdot(unit_a, unit_b).real)
    return DiffStats(count, first, max_abs, norm_a, norm_b, _normalized(diffs)[0], cosine)


def _alike(a: NDArray, b: NDArray) -> NDArray:
    alike: NDArray = (a == b) | (np.isnan(a) & np.isnan(b))
    return alike


def _lost_in_float64(values: NDArray) -> NDArray:
    """Return what float64 rounds off 64-bit integers. Without it, neighbours would be equal."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return np.zeros(len(values))
    coarse = (values >> 32 << 32).astype(np.float64)
    rest: NDArray = coarse - values.astype(np.float64) + (values & 0xFFFFFFFF)
    return rest


def _normalized(values: NDArray) -> tuple[float, NDArray]:
    """Return the L2 norm and the unit vector, scaling first if squares leave float64's range."""
    scale, squares = 1.0, float(np.vdot(values, values).real)
    if not 1e-200 < squares < 1e200:
        scale = float(np.abs(values).max())
        if not 0 < scale < math.inf:
            return scale, np.zeros_like(values)
        values = values / scale
        squares = float(np.vdot(values, values).real)
    return scale * math.sqrt(squares), values * (1 / math.sqrt(squares))
