"""Each set of kernels against exact arithmetic."""

import functools
import statistics

import numpy as np
import pytest

from dltensor.kernels import native
from dltensor.kernels.stats import Moments, moments_of
from dltensor.model.dtype import DType
from helpers import DTYPE_NAMES, random_bits


def assert_describes(found, values):
    values = np.abs(values.astype("c16")) if "complex" in values.dtype.name else values
    with np.errstate(invalid="ignore"):
        wide = values.astype("f8")
    finite = wide[np.isfinite(wide)].tolist()
    assert found[:4] == (len(finite), np.isnan(wide).sum(), np.isinf(wide).sum(), finite.count(0))
    if finite:
        assert (float(found.low), float(found.high)) == (min(finite), max(finite))
        spread = statistics.pstdev(finite)
        assert found.std == pytest.approx(spread, rel=1e-6, abs=0)
        assert found.mean == pytest.approx(statistics.mean(finite), rel=1e-14, abs=spread * 1e-9)


def of(values, kernels=None):
    dtype = DType.parse(values.dtype)
    return moments_of(values.view(dtype.carrier), dtype, kernels)


@pytest.mark.parametrize("name", [name for name in DTYPE_NAMES if "complex" not in name])
def test_any_bits_of_any_dtype(name):
    assert_describes(of(values := random_bits(name, (3001,))), values)


@pytest.mark.parametrize("kernels", native.available())
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("count", [1, 7, 2048, 2049, 6500])
def test_the_loops_on_odd_lengths_and_addresses(kernels, name, count):
    values = random_bits(name, (count,))
    shifted = np.empty(values.nbytes + 1, "u1")[1:].view(values.dtype)
    shifted[:] = np.random.default_rng(0).standard_normal(count).round(1)
    shifted[:1], shifted[5000:] = np.nan, values[5000:]
    assert_describes(of(shifted, kernels), shifted)
    assert_describes(of(shifted[1:], kernels), shifted[1:])


@pytest.mark.parametrize("kernels", native.available())
@pytest.mark.parametrize(
    "values",
    [
        1e9 + np.random.default_rng(0).standard_normal(9000),
        np.float32(1e9) + np.float32(64) * (np.arange(9000) % 3000 == 0),
        np.arange(9000) % 3 + 10**9,
        np.full(9000, 0.1),
        np.array([1.7e308, -1.7e308, 1.7e308] * 9),
        np.array([5e-324, 1e-310] * 9),
        np.array([3 + 4j, complex(np.inf, 1), 0, 1j] * 9),
    ],
)
def test_hard_cases_in_pieces(values, kernels):
    pieces = (of(piece, kernels) for piece in np.array_split(values, 4))
    assert_describes(functools.reduce(Moments.plus, pieces), values)


def test_the_extremes_of_64_bit_integers_are_exact():
    assert of(np.array([2**63 - 1, -(2**63) + 1]))[4:6] == (-(2**63) + 1, 2**63 - 1)


@pytest.mark.parametrize("start", [1_700_000_000_000_000_000, -(1 << 63)])
def test_the_spread_of_huge_integers_is_not_rounded_away(start):
    found = moments_of(start + np.arange(100), DType.parse("int64"))
    assert (found.low, found.high) == (start, start + 99)
    assert found.std == pytest.approx(np.arange(100).std())
