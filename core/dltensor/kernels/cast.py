"""Casts between any two numeric dtypes, on arrays of carriers.

`_reference` defines the result. Lookup tables and the C loops are faster ways to the same bits,
NaN payloads aside.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from typing import Literal, NamedTuple, get_args

from dltensor.kernels import native
from dltensor.kernels.numbers import as_numbers, decode, range_of, round_to_float
from dltensor.model.dtype import BFLOAT16, COMPLEX_HALVES, DTYPES, FLOAT16, FLOAT32, NUMERIC, DType
from dltensor.model.errors import CastOverflowError, UnsupportedError, UsageError
from dltensor.model.lazy import NDArray, np

Overflow = Literal["error", "saturate", "allow"]

_WIDE, _FLOAT8 = (FLOAT32, FLOAT16, BFLOAT16), (DTYPES["float8_e4m3fn"], DTYPES["float8_e5m2"])
_NATIVE_PAIRS = {frozenset((a, b)) for a in _WIDE for b in (*_WIDE, *_FLOAT8) if a != b}
_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
# numpy makes a temporary for each step; at this length they all stay in cache.
_STEP = 1 << 15


class CastCounts(NamedTuple):
    """What a cast did to values.

    It counts those that did not fit, non-zero ones that became zero, and rounded integers. The
    sums of squares, if they were measured, leave out the places where either side is not finite.
    """

    overflow: int = 0
    underflow: int = 0
    rounded: int = 0
    error_squares: float = 0.0
    value_squares: float = 0.0

    def plus(self, other: CastCounts) -> CastCounts:
        return CastCounts._make(map(operator.add, self, other))

    @property
    def relative_l2(self) -> float:
        """The norm of the errors over the norm of the values."""
        if self.value_squares == math.inf:  # only clamping leaves such values finite
            return 1.0
        if not self.value_squares:  # all are zero, or so small that they became zero
            return float(self.underflow > 0)
        return math.sqrt(self.error_squares / self.value_squares)


class _CastResult(NamedTuple):
    carried: NDArray
    overflow: NDArray
    underflow: NDArray


def parse_overflow(word: str) -> Overflow:
    choices: tuple[Overflow, ...] = get_args(Overflow)
    if word not in choices:
        raise UsageError(f'--overflow is "{word}"; choose from {", ".join(choices)}')
    return choices[choices.index(word)]


def unit_roundoff(dtype: DType) -> float | None:
    """Return the most that rounding changes a normal value by, relative to it, if it is a float."""
    name = _real_type(dtype).name
    layout = re.search(r"_e\dm(\d)", name)
    bits = int(layout[1]) if layout else _FRACTION_BITS.get(name)
    return None if bits is None else 2.0 ** -(bits + 1)


class Caster:
    """A cast between two dtypes under one overflow rule. Threads may share it.

    With `measure`, a cast that rounds floats also gives the sums of squares in `CastCounts`.
    """

    __slots__ = ("has_loop", "kernels", "measure", "overflow", "source", "target")

    def __init__(
        self,
        source: DType,
        target: DType,
        overflow: Overflow = "error",
        kernels: str | None = None,
        measure: bool = False,
    ) -> None:
        if source not in NUMERIC or target not in NUMERIC:
            raise UnsupportedError(f"cannot cast {source} to {target}")
        self.source, self.target, self.overflow = source, target, overflow
        is_exact = _real_type(target).name in ("float32", "float64") and (
            _real_type(target).bits >= _real_type(source).bits
        )
        self.measure = measure and bool(unit_roundoff(source)) and target != "bool" and not is_exact
        self.has_loop = frozenset((source, target)) in _NATIVE_PAIRS
        self.kernels = (kernels or native.chosen()) if self.has_loop else "numpy"

    def __call__(self, values: NDArray, out: NDArray) -> CastCounts:
        """Cast `values` into `out`, which must be C-contiguous and of the same size."""
        assert out.flags.c_contiguous
        values, out = np.ascontiguousarray(values).reshape(-1), out.reshape(-1)
        if self.kernels != "numpy":
            return self.on_buffers(values, out)
        return self._in_steps(values, out)

    def on_buffers(self, values: NDArray | memoryview, out: NDArray | memoryview) -> CastCounts:
        """Cast in C; `kernels` must not be "numpy". Import numpy only if a value does not fit."""
        from dltensor.kernels import _native

        names = self.source.name, self.target.name
        found = _native.cast(*names, values, out, self.kernels != "portable", self.measure)
        counts = CastCounts(*found[:2], 0, *found[2:])
        if not counts.overflow or self.overflow == "allow":
            return counts
        # Go again in numpy, which can clamp the values that do not fit, or name one.
        arrays = np.frombuffer(values, self.source.carrier), np.frombuffer(out, self.target.carrier)
        return self._in_steps(*arrays)

    def _in_steps(self, values: NDArray, out: NDArray) -> CastCounts:
        counts = CastCounts()
        for start in range(0, len(values), _STEP):
            part = slice(start, start + _STEP)
            counts = counts.plus(self._in_numpy(values[part], out[part]))
        return counts

    def _in_numpy(self, values: NDArray, out: NDArray) -> CastCounts:
        saturate = self.overflow == "saturate"
        if self.source.itemsize <= 2:
            table = _table(self.source, self.target, saturate)
            patterns = values.view(f"u{self.source.itemsize}").astype(np.intp)
            np.take(table.carried, patterns, out=out, mode="wrap")
            overflow, underflow = (
                np.take(flags, patterns, mode="wrap") if len(flags) else flags
                for flags in (table.overflow, table.underflow)
            )
        else:
            out[:], overflow, underflow = _reference(values, self.source, self.target, saturate)
        counts = CastCounts(int(np.count_nonzero(overflow)), int(np.count_nonzero(underflow)))
        if counts.overflow and self.overflow == "error":
            raise self._overflow_error(values[overflow][:1])
        if self.measure:
            return CastCounts(*counts[:3], *self._squares(values, out))
        if self._may_round_integers():
            return counts._replace(
                rounded=max(self._count_changed(values, out) - counts.overflow, 0)
            )
        return counts

    def _may_round_integers(self) -> bool:
        real = _real_type(self.target)
        holds_all = real.bits >= max(2 * self.source.bits, 16)
        return self.source.is_integer and real.kind == "float" and not holds_all

    def _squares(self, values: NDArray, out: NDArray) -> tuple[float, float]:
        """Return the sums of squares of the errors and of the values."""
        with np.errstate(all="ignore"):
            old, new = as_numbers(values, self.source), as_numbers(out, self.target)
            old = old.astype(np.result_type(old, np.float64), copy=False)
            error = old - new
            if not math.isfinite(squares := np.vdot(error, error).real):
                old, error = old[is_finite := np.isfinite(error)], error[is_finite]
                squares = np.vdot(error, error).real
            return float(squares), float(np.vdot(old, old).real)

    def _count_changed(self, values: NDArray, out: NDArray) -> int:
        """Count the integers that changed. They are compared as integers too, as floats round."""
        whole = decode(values, self.source)
        with np.errstate(all="ignore"):
            result = decode(_halves(out, self.target)[0], _real_type(self.target))
            return int(np.count_nonzero((result != whole) | (result.astype(whole.dtype) != whole)))

    def _overflow_error(self, culprit: NDArray) -> CastOverflowError:
        halves = _halves(culprit, self.source)
        with np.errstate(all="ignore"):
            parts = [decode(half, _real_type(self.source))[0] for half in halves]
        shown = f"{complex(*parts):.9g}" if len(parts) == 2 else str(parts[0])
        if len(parts) == 2 and parts[1] != 0 and self.target.kind != "complex":
            return CastOverflowError(
                f"{shown} would lose its imaginary part in {self.target}; "
                "--overflow allow keeps the real part"
            )
        low, high = range_of(_real_type(self.target))[:2]
        span = f"{low} to {high}" if self.target.is_integer else f"{low:.6g} to {high:.6g}"
        return CastOverflowError(
            f"{shown} does not fit {self.target} ({span}); "
            "choose a wider dtype, or pass --overflow saturate or --overflow allow"
        )


@functools.lru_cache(maxsize=32)
def _table(source: DType, target: DType, saturate: bool) -> _CastResult:
    """Return the result for every bit pattern. Masks that are never set are left empty."""
    patterns = np.arange(1 << 8 * source.itemsize).astype(f"u{source.itemsize}")
    if source.bits < 8:
        patterns &= (1 << source.bits) - 1
    carried, *flags = _reference(patterns.view(source.carrier), source, target, saturate)
    return _CastResult(carried, *(flag if flag.any() else flag[:0] for flag in flags))


def _real_type(dtype: DType) -> DType:
    return COMPLEX_HALVES.get(dtype, dtype)


def _halves(carried: NDArray, dtype: DType) -> list[NDArray]:
    """Return the real part and, for a complex type, the imaginary part."""
    if dtype.kind != "complex":
        return [carried]
    pairs = carried.view(COMPLEX_HALVES[dtype].carrier)
    return [pairs[0::2], pairs[1::2]]


def _reference(carried: NDArray, source: DType, target: DType, saturate: bool) -> _CastResult:
    with np.errstate(all="ignore"):
        parts = [decode(half, _real_type(source)) for half in _halves(carried, source)]
        if target.kind == "bool":
            never = np.zeros(len(carried), bool)
            return _CastResult(np.any([part != 0 for part in parts], axis=0), never, never)
        convert = _to_integer if target.is_integer else _to_float
        real = convert(parts[0], _real_type(target), saturate)
        if target.kind != "complex":
            lost = real.overflow if len(parts) == 1 else real.overflow | (parts[1] != 0)
            return real._replace(overflow=lost)
        imaginary = parts[1] if len(parts) == 2 else np.zeros_like(parts[0])
        imag = convert(imaginary, _real_type(target), saturate)
    pairs = np.stack([real.carried, imag.carried], axis=-1).reshape(-1).view(target.carrier)
    return _CastResult(pairs, real.overflow | imag.overflow, real.underflow | imag.underflow)


def _to_float(values: NDArray, target: DType, saturate: bool) -> _CastResult:
    span = range_of(target)
    carried = round_to_float(values, target)
    result = decode(carried, target)
    if span.rounds_past is not None:
        overflow = ~(np.abs(values.astype(np.float64)) < span.rounds_past)
    else:
        overflow = ~np.isfinite(result)
        if overflow.any():
            overflow &= np.isfinite(values) if span.has_inf else ~np.isnan(values)
    if saturate and overflow.any():
        culprits = np.nan_to_num(values[overflow].astype(np.float64))
        carried[overflow] = round_to_float(np.clip(culprits, span.low, span.high), target)
    return _CastResult(carried, overflow, (result == 0) & (values != 0) & ~overflow)


def _to_integer(values: NDArray, target: DType, saturate: bool) -> _CastResult:
    low, high = map(int, range_of(target)[:2])
    container = np.dtype(f"{target.kind}{max(target.bits, 8)}")
    if values.dtype.kind == "f":
        truncated = np.trunc(values)
        # `high` may have no exact float; `high + 1` is a power of two, and has.
        above, below = truncated >= float(high + 1), truncated < float(low)
        overflow = above | below | np.isnan(values)
        result = np.where(overflow, 0, truncated).astype(container)
        underflow = (truncated == 0) & (values != 0)
        saturate = True  # C leaves the alternative undefined, and processors disagree on it
    else:
        above, below = values > high, values < low
        overflow, underflow = above | below, np.zeros(len(values), bool)
        result = values.astype(container)
    if saturate:
        result[above], result[below] = high, low
    if target.bits < 8:
        result = result.view(np.uint8) & ((1 << target.bits) - 1)
    return _CastResult(result, overflow, underflow)
