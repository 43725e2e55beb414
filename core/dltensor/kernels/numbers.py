"""What each real dtype can represent, and exact ways in and out of its carrier."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from dltensor.model.dtype import BFLOAT16, COMPLEX_HALVES, FLOAT16, DType
from dltensor.model.lazy import NDArray, np


class Range(NamedTuple):
    """The finite values of a type, and what it does with the others.

    `rounds_past` is the least magnitude that no longer rounds to `high`. It is given for the
    floats that have neither inf nor NaN, because their casts clamp without a sign of it.
    """

    low: float
    high: float
    has_inf: bool = False
    rounds_past: float | None = None


@functools.cache
def range_of(dtype: DType) -> Range:
    if dtype.kind == "int":
        return Range(-(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1)
    if dtype.kind == "uint":
        return Range(0, (1 << dtype.bits) - 1)
    if dtype.in_numpy:
        high = float(np.finfo(dtype.name).max)
        return Range(-high, high, has_inf=True)
    values = decode(np.arange(1 << dtype.bits).astype(dtype.carrier), dtype)
    finite = np.sort(values[np.isfinite(values)])
    low, below, high = float(finite[0]), float(finite[-2]), float(finite[-1])
    rounds_past = high + (high - below) / 2 if len(finite) == len(values) else None
    return Range(low, high, bool(np.isinf(values).any()), rounds_past)


def decode(carried: NDArray, dtype: DType) -> NDArray:
    """Return the same numbers in a type that numpy computes well with, copying only if needed."""
    if dtype == BFLOAT16:
        return (carried.astype(np.uint32) << 16).view(np.float32)
    if dtype == FLOAT16:
        return carried.astype(np.float32)
    if dtype.kind == "bool":
        return np.minimum(carried.view(np.uint8), 1)
    if dtype.in_numpy:
        return carried
    if dtype.is_integer:
        spare = 8 - dtype.bits
        return (carried << spare).view(np.int8 if dtype.kind == "int" else np.uint8) >> spare
    return dtype.show(carried).astype(np.float32)


def as_numbers(carried: NDArray, dtype: DType) -> NDArray:
    """Decode a 1-d array as `decode` does, but of complex types too."""
    if dtype.kind != "complex" or dtype.in_numpy:
        return decode(carried, dtype)
    half = COMPLEX_HALVES[dtype]
    return decode(np.ascontiguousarray(carried).view(half.carrier), half).view(np.complex64)


def is_marked(carried: NDArray, dtype: DType, markers: Iterable[float]) -> NDArray:
    """Return where a 1-d array equals a marker, taken as the nearest float if it holds floats."""
    values, found = as_numbers(carried, dtype), np.zeros(len(carried), bool)
    for marker in markers:
        if dtype.kind == "float":
            with np.errstate(all="ignore"):
                near = decode(round_to_float(np.array([marker], np.float64), dtype), dtype)[0]
            if math.isfinite(near) == math.isfinite(marker):
                found |= np.isnan(values) if math.isnan(marker) else values == near
        elif range_of(dtype).low <= marker <= range_of(dtype).high and marker == int(marker):
            found |= values == values.dtype.type(marker)
    return found


def round_to_float(values: NDArray, dtype: DType) -> NDArray:
    """Return carriers of `dtype` for real numbers, rounded to nearest even as if in one step."""
    if dtype.bits >= 32:
        return values.astype(dtype.name)
    singles = _float32_rounded_to_odd(values)
    if dtype == BFLOAT16:
        bits = singles.view(np.uint32)
        top = bits >> 16
        rounded = (bits + (0x7FFF + (top & 1))) >> 16
        return np.where(np.isnan(singles), top | 0x40, rounded).astype(np.uint16)
    return singles.astype(dtype.to_numpy()).view(dtype.carrier)


def _float32_rounded_to_odd(values: NDArray) -> NDArray:
    """Narrow to float32, setting the last bit of whatever is inexact.

    Rounding twice to nearest can turn a near tie into a tie and then go the wrong way. After
    rounding to odd, the second rounding gives what a single one would have.
    """
    if values.dtype == np.float32 or values.itemsize <= 2:
        return values.astype(np.float32, copy=False)
    if values.dtype.kind in "iu" and values.itemsize == 8:
        inexact_low_bits = (values & 0x7FF) != 0
        coarse = (values >> 11 | inexact_low_bits) << 11
        values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, coarse)
    doubles = values.astype(np.float64, copy=False)
    singles = doubles.astype(np.float32)
    bits = singles.view(np.uint32)
    rounded_away = np.abs(singles) > np.abs(doubles)
    inexact = (singles != doubles) & ~np.isnan(doubles)
    odd: NDArray = (bits - rounded_away) | inexact
    return odd.view(np.float32)
