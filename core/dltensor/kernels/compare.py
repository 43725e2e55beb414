"""Statistics of how two arrays differ, which merge across blocks. Their dtypes may differ too."""

from __future__ import annotations

import math
from fractions import Fraction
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

    `max_abs` is NaN where a NaN faces a number. The sums of products leave out the places where
    either side is not finite. They are fractions because they can lie far outside float64's range.
    """

    unequal: int = 0
    first: int | None = None
    max_abs: float = 0.0
    squares_a: Fraction = Fraction()
    squares_b: Fraction = Fraction()
    squares_gap: Fraction = Fraction()
    dot: Fraction = Fraction()

    def repeated(self, times: int) -> DiffStats:
        sums = (times * each for each in self[3:])
        return DiffStats(self.unequal * times, self.first, self.max_abs, *sums)

    def plus(self, other: DiffStats) -> DiffStats:
        return DiffStats(
            self.unequal + other.unequal,
            min((at for at in (self.first, other.first) if at is not None), default=None),
            other.max_abs if math.isnan(other.max_abs) else max(self.max_abs, other.max_abs),
            *(ours + theirs for ours, theirs in zip(self[3:], other[3:], strict=True)),
        )

    @property
    def relative_l2(self) -> float:
        """|a - b| / |b|."""
        if not self.squares_b:
            return math.inf if self.squares_gap else 0.0
        return _root(self.squares_gap / self.squares_b)

    @property
    def cosine(self) -> float | None:
        """The cosine of the angle between the sides, or None if one is all zero."""
        if not (squares := self.squares_a * self.squares_b):
            return None
        return min(_root(self.dot**2 / squares), 1.0) * (-1 if self.dot < 0 else 1)

    @property
    def has_like_norms(self) -> bool:
        """Whether the norms agree to about 1%."""
        return 50 * abs(self.squares_a - self.squares_b) <= max(self.squares_a, self.squares_b)


def _root(square: Fraction) -> float:
    """Return the square root, or inf if float64 cannot hold it."""
    exponent = (square.numerator.bit_length() - square.denominator.bit_length()) // 2
    try:
        return math.ldexp(math.sqrt(square / Fraction(4) ** exponent), exponent)
    except OverflowError:
        return math.inf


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


def subtracted(a: NDArray, b: NDArray) -> NDArray:
    """Return `a - b`, which is 0 wherever `diff_stats` finds them equal."""
    with np.errstate(all="ignore"):
        wide_a, wide_b, diffs = _widened(a, b)
    is_same = (np.isnan(wide_a) & np.isnan(wide_b)) | (np.isinf(wide_a) & (wide_a == wide_b))
    return np.where(is_same, 0, diffs)


def _widened(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return both in 64-bit floats, and their difference, in which no integer was rounded."""
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    wide_a, wide_b = a.astype(wide), b.astype(wide)
    diffs = wide_a - wide_b
    if any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (a, b)):
        diffs += _lost_in_float64(a) - _lost_in_float64(b)
    return wide_a, wide_b, diffs


def _diff_step(a: NDArray, b: NDArray, within: Tolerance) -> DiffStats:
    wide_a, wide_b, diffs = _widened(a, b)
    sizes = np.abs(diffs)
    allowed = within.atol + within.rtol * np.abs(wide_b) if within.rtol else within.atol
    unequal = ~(sizes <= allowed)
    max_abs, gap_factor = float(sizes.max()), 1
    if not math.isfinite(max_abs):
        nonfinite = ~(np.isfinite(wide_a) & np.isfinite(wide_b))
        alike = _alike(wide_a.real, wide_b.real) & _alike(wide_a.imag, wide_b.imag)
        unequal = np.where(nonfinite, ~alike, unequal)
        max_abs = float(np.where(alike, 0, sizes).max())
        wide_a, wide_b, diffs = (np.where(nonfinite, 0, side) for side in (wide_a, wide_b, diffs))
        if not np.isfinite(diffs).all():  # finite values can be further apart than float64 holds
            diffs, gap_factor = wide_a / 2 - wide_b / 2, 4
    count = int(np.count_nonzero(unequal))
    ours, theirs = _scaled(wide_a), _scaled(wide_b)
    return DiffStats(
        count,
        int(unequal.argmax()) if count else None,
        max_abs,
        ours.squares,
        theirs.squares,
        gap_factor * _scaled(diffs).squares,
        _times_power_of_two(np.dot(ours.values, theirs.values), ours.exponent + theirs.exponent),
    )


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


class _Scaled(NamedTuple):
    """The real vector `values * 2**exponent`, and the sum of its squares."""

    values: NDArray
    exponent: int
    squares: Fraction


def _scaled(finite: NDArray) -> _Scaled:
    """Scale a vector so that its products stay in float64's range. A complex value is two reals."""
    values, exponent = finite.view(np.float64), 0
    if not 1e-200 < (squares := np.dot(values, values)) < 1e200:
        exponent = math.frexp(np.abs(values).max())[1]
        values = np.ldexp(values, -exponent) if exponent else values
        squares = np.dot(values, values)
    return _Scaled(values, exponent, _times_power_of_two(squares, 2 * exponent))


def _times_power_of_two(value: float, exponent: int) -> Fraction:
    return Fraction(value) * Fraction(2) ** exponent if exponent else Fraction(value)
