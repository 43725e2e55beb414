"""Statistics of an array, which merge across blocks without losing precision."""

from __future__ import annotations

import math
from typing import NamedTuple

from dltensor.kernels import native
from dltensor.kernels.numbers import as_numbers
from dltensor.model.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from dltensor.model.lazy import NDArray, np

_NATIVE_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
# numpy makes a temporary for each step; at this length they all stay in cache.
_STEP = 1 << 15


class Moments(NamedTuple):
    """Summary statistics. `finite` counts the values that `low`, `high`, `mean` and `std` cover."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    std: float = 0.0

    @property
    def size(self) -> int:
        return self.finite + self.nan + self.inf

    @staticmethod
    def of_zeros(count: int) -> Moments:
        return Moments(count, zeros=count, low=0, high=0) if count else _NOTHING

    def plus(self, other: Moments) -> Moments:
        if other is _NOTHING or self is _NOTHING:
            return self if other is _NOTHING else other
        if other.finite > self.finite:  # the mean should move as little as it can
            return other.plus(self)
        finite, mean, std = self.finite + other.finite, self.mean, self.std
        if other.finite:
            ours, theirs = self.finite / finite, other.finite / finite
            half_gap = other.mean / 2 - self.mean / 2  # the whole of it can overflow
            mean = self.mean + half_gap * theirs + half_gap * theirs
            between = half_gap * (2 * math.sqrt(ours * theirs))
            std = math.hypot(self.std * math.sqrt(ours), other.std * math.sqrt(theirs), between)
        counts = self.nan + other.nan, self.inf + other.inf, self.zeros + other.zeros
        span = min(self.low, other.low), max(self.high, other.high)
        return Moments(finite, *counts, *span, mean, std)


_NOTHING = Moments()


def moments_of(carried: NDArray, dtype: DType, kernels: str | None = None) -> Moments:
    """Return the statistics of C-contiguous carriers; of their magnitudes, if complex."""
    kernels, flat = kernels or native.chosen(), carried.reshape(-1)
    if dtype in _NATIVE_TYPES and kernels != "numpy":
        return _in_c(flat, dtype, kernels != "portable")
    total = _NOTHING
    for start in range(0, len(flat), _STEP):
        total = total.plus(_in_numpy(real_values(flat[start : start + _STEP], dtype)))
    return total


def real_values(carried: NDArray, dtype: DType) -> NDArray:
    """Return real numbers. Complex values give magnitudes, finite where both parts are."""
    values = as_numbers(carried, dtype)
    if dtype.kind != "complex":
        return values
    with np.errstate(all="ignore"):
        sizes = np.abs(values.astype(np.complex128))
    sizes = np.where(np.isfinite(values), np.minimum(sizes, np.finfo(np.float64).max), sizes)
    return np.where(np.isnan(values), np.nan, sizes)


def _in_c(flat: NDArray, dtype: DType, use_simd: bool) -> Moments:
    from dltensor.kernels import _native

    nan, inf, zeros, low, high, pivot, total, squares = _native.sums(dtype.name, flat, use_simd)
    if not (finite := len(flat) - nan - inf):
        return Moments(0, nan, inf)
    std = math.sqrt(max(squares / finite - (total / finite) ** 2, 0))
    return Moments(finite, nan, inf, zeros, low, high, pivot + total / finite, std)


def _in_numpy(values: NDArray) -> Moments:
    nan = inf = 0
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        nan, inf = int(np.count_nonzero(np.isnan(values))), int(np.count_nonzero(np.isinf(values)))
        if not len(values := values[np.isfinite(values)]):
            return Moments(0, nan, inf)
        low, high = values.min().item(), values.max().item()
    if isinstance(low, int) and max(-low, high) > 1 << 53 and high - low < 1 << 53:
        # float64 would round away the differences among such integers, as of nanosecond times.
        shifted = _in_numpy(values - values.dtype.type(low))
        return Moments(len(values), 0, 0, 0, low, high, low + shifted.mean, shifted.std)
    # Scaling by a power of two is exact, and keeps the squares of any float64 in range.
    exponent = max(math.frexp(max(-low, high))[1], -1000)
    scaled = np.multiply(values, 2.0**-exponent, dtype=np.float64)
    mean = float(scaled.mean())
    scaled -= mean
    std = math.sqrt(float(np.dot(scaled, scaled)) / len(values)) if low != high else 0.0
    mean = min(max(math.ldexp(mean, exponent), float(low)), float(high))
    zeros = int(np.count_nonzero(values == 0))
    return Moments(len(values), nan, inf, zeros, low, high, mean, math.ldexp(std, exponent))


def histogram(values: NDArray, low: float, high: float, bins: int) -> NDArray:
    """Count finite values in equal bins from `low` to `high`; in the middle one if those meet."""
    values = values[np.isfinite(values)].astype(np.float64)
    half_span = high / 2 - low / 2
    places = (values / 2 - low / 2) / half_span if half_span else np.full(len(values), 0.5)
    return np.bincount(
        np.minimum(np.maximum(places * bins, 0), bins - 1).astype(np.intp), minlength=bins
    )
