import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from dltensor import CastOverflowError, DType, UsageError
from dltensor.kernels import native
from dltensor.kernels.cast import CastCounts, Caster
from helpers import DTYPE_NAMES, numpy_dtype, random_bits

FAST_TYPES = ("float32", "float16", "bfloat16")
SMALL_FLOATS = [
    n for n in DTYPE_NAMES if DType.parse(n).kind == "float" and DType.parse(n).bits < 32
]


def cast(values, name, overflow="error", kernels=None):
    source, target = DType.parse(values.dtype), DType.parse(name)
    out = np.empty(values.shape, target.carrier)
    counts = Caster(source, target, overflow, kernels)(values.view(source.carrier), out)
    return target.show(out), counts


def hard_float32s():
    """Every 16-bit rounding boundary with its neighbours, and the subnormals of float16."""
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    lows = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xEFFF]
    lows += [0xF000, 0xFFFF]
    bits = (tops[:, None] | np.array(lows, np.uint32)).reshape(-1)
    assert {0x7FFFFFFF, 0x7F800001, 0x477FF000, 0x33000000} <= set(bits.tolist())
    return bits.view(np.float32)


def every_value(name):
    if name == "float32":
        return hard_float32s()
    return np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(name))


@pytest.mark.parametrize("kernels", native.available())
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FAST_TYPES, 2)))
def test_fast_casts_match_numpy_and_ml_dtypes(source, target, kernels):
    values = every_value(source)
    found, counts = cast(values, target, "allow", kernels)
    with np.errstate(all="ignore"):
        wide = values.astype(np.float32)
        expected = wide.astype(numpy_dtype(target))
        result = expected.astype(np.float32)
        assert np.array_equal(np.isnan(found.astype(np.float32)), np.isnan(wide))
        assert found[~np.isnan(wide)].tobytes() == expected[~np.isnan(wide)].tobytes()
        assert counts.overflow == np.count_nonzero(np.isfinite(wide) & np.isinf(result))
        assert counts.underflow == np.count_nonzero((wide != 0) & (result == 0))


@pytest.mark.parametrize("kernels", native.available())
@pytest.mark.parametrize("wide", FAST_TYPES)
@pytest.mark.parametrize("narrow", ["float8_e4m3fn", "float8_e5m2"])
def test_fast_float8_casts_match_ml_dtypes(narrow, wide, kernels):
    patterns = np.arange(256, dtype=np.uint8).view(numpy_dtype(narrow))
    for values, target in ((every_value(wide), narrow), (patterns, wide)):
        found, counts = cast(values, target, "allow", kernels)
        with np.errstate(all="ignore"):
            expected = values.astype(np.float32).astype(numpy_dtype(target))
            is_nan = np.isnan(expected.astype(np.float32))
            assert np.array_equal(np.isnan(found.astype(np.float32)), is_nan)
        assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()
        assert counts == cast(values, target, "allow", "numpy")[1]


@pytest.mark.parametrize("kernels", native.available())
@pytest.mark.parametrize("count", [0, 1, 7, 15, 16, 17, 33, (1 << 21) + 3])
def test_odd_lengths_and_unaligned_buffers(count, kernels):
    values = np.zeros(4 * count + 1, np.uint8)[1:].view(np.float32)
    values[:] = 1e-30
    room = np.full(2 * count + 3, 0xAA, np.uint8)
    caster = Caster(DType.parse("f32"), DType.parse("f16"), kernels=kernels)
    assert caster(values, room[1:-2].view(np.float16)) == CastCounts(underflow=count)
    assert room.tobytes() == b"\xaa" + bytes(2 * count) + b"\xaa\xaa"


def test_the_kernels_can_be_chosen(monkeypatch):
    monkeypatch.setenv("DLT_KERNELS", "numpy")
    assert native.chosen() == "numpy"
    monkeypatch.setenv("DLT_KERNELS", "fast")
    with pytest.raises(UsageError, match="DLT_KERNELS"):
        native.chosen()


@pytest.mark.parametrize("name", [n for n in SMALL_FLOATS if n != "float8_e8m0fnu"])
def test_float64_is_rounded_in_one_step(name):
    dtype = DType.parse(name)
    patterns = np.arange(1 << dtype.bits - 1).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        steps = patterns.view(numpy_dtype(name)).astype(np.float64)
    steps = steps[np.isfinite(steps)]
    ties = (steps[:-1] + steps[1:]) / 2
    even = np.where(np.arange(len(ties)) % 2, steps[1:], steps[:-1])
    cases = [
        (np.nextafter(ties, 0), steps[:-1]),
        (np.nextafter(ties, np.inf), steps[1:]),
        (ties, even),
    ]
    for (values, expected), sign in itertools.product(cases, (1, -1)):
        assert np.array_equal(cast(sign * values, name)[0].astype(np.float64), sign * expected)


@pytest.mark.parametrize("source", ["int64", "uint64"])
def test_long_integers_are_rounded_in_one_step(source):
    tie = (1 << 60) + (1 << 52)  # halfway between two bfloat16s
    sign = -1 if source == "int64" else 1
    values = np.array([sign * (tie - 1), sign * tie, sign * (tie + 1)], source)
    found = [Fraction(float(value)) for value in cast(values, "bfloat16")[0]]
    assert found == [sign * n for n in (1 << 60, 1 << 60, (1 << 60) + (1 << 53))]


@pytest.mark.parametrize(
    ("source", "value", "target", "saturated"),
    [
        ("float32", 65520, "float16", 65504),
        ("float32", -1e9, "float16", -65504),
        ("float32", 3.4e38, "bfloat16", float(ml_dtypes.finfo("bfloat16").max)),
        ("float64", 1e300, "float32", float(np.finfo("f4").max)),
        ("bfloat16", 480, "float8_e4m3fn", 448),
        ("float32", np.inf, "float8_e4m3fn", 448),
        ("float32", 7, "float4_e2m1fn", 6),
        ("float32", np.nan, "float4_e2m1fn", 0),
        ("float32", 0, "float8_e8m0fnu", 2.0**-127),
        ("int32", 70000, "float16", 65504),
        ("int32", 128, "int8", 127),
        ("int8", -1, "uint64", 0),
        ("uint64", 1 << 63, "int64", (1 << 63) - 1),
        ("int8", -9, "int4", -8),
        ("float32", 2.0**31, "int32", (1 << 31) - 1),
        ("float64", 2.0**64, "uint64", (1 << 64) - 1),
        ("float16", -1, "uint8", 0),
        ("float32", np.nan, "int32", 0),
        ("complex64", 1 + 2j, "float32", 1),
        ("complex128", 1e300j, "complex64", float(np.finfo("f4").max) * 1j),
    ],
)
def test_values_that_do_not_fit(source, value, target, saturated):
    values = np.array([1, value], numpy_dtype(source))
    with pytest.raises(CastOverflowError, match=f"{target}.*--overflow"):
        cast(values, target)
    found, counts = cast(values, target, "saturate")
    assert (found.tolist(), counts) == ([1, saturated], CastCounts(overflow=1))
    assert cast(values, target, "allow")[1].overflow == 1


@pytest.mark.parametrize(
    ("source", "values", "target", "expected"),
    [
        ("float32", [65519, np.inf, -np.inf], "float16", [65504, np.inf, -np.inf]),
        ("float32", [6.9, -0.74], "float4_e2m1fn", [6, -0.5]),
        ("float32", [127.9, -128.9, 1.5], "int8", [127, -128, 1]),
        ("float64", [-(2.0**63)], "int64", [-(1 << 63)]),
        ("int4", [-8, 7, -1], "float32", [-8, 7, -1]),
        ("float32", [0, 0.5, -0.0], "bool", [False, True, False]),
        ("bool", [True, False], "bfloat16", [1, 0]),
        ("complex64", [3 + 0j], "int8", [3]),
        ("int16", [-3], "complex128", [-3 + 0j]),
    ],
)
def test_values_that_fit(source, values, target, expected):
    found, counts = cast(np.array(values, numpy_dtype(source)), target)
    assert (found.tolist(), counts) == (expected, CastCounts())


def test_allow_wraps_integers_and_gives_infinities():
    assert cast(np.array([300, -1]), "uint8", "allow")[0].tolist() == [44, 255]
    assert cast(np.array([1e9], "f4"), "float16", "allow")[0].tolist() == [np.inf]


@pytest.mark.parametrize("source", DTYPE_NAMES)
def test_every_pair_keeps_what_both_can_hold(source):
    one = -1 if source == "int1" else 1
    values = np.full(3, one).astype(np.float32).astype(numpy_dtype(source))
    for target in DTYPE_NAMES:
        cast(random_bits(source, (64,)), target, "saturate")
        if "int1" not in (source, target):
            assert cast(cast(values, target)[0], "float64")[0].tolist() == [1, 1, 1]
    assert cast(values, "int64")[0].tolist() == [one] * 3


@pytest.mark.parametrize("kernels", native.available())
@pytest.mark.parametrize("source", [*FAST_TYPES, "float64"])
@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_the_measured_error_is_that_of_the_finite_results(kernels, source, target):
    rng = np.random.default_rng(0)
    for scale, count in itertools.product([0, 1e-30, 1e-6, 1, 300, 1e30], [7, 10_001]):
        with np.errstate(all="ignore"):
            values = (rng.standard_normal(count) * scale).astype(numpy_dtype(source))
        if scale == 1 and target != "int8":
            values[[1, -1]] = np.nan, np.inf
        old, new = DType.parse(source), DType.parse(target)
        out = np.empty(count, new.carrier)
        counts = Caster(old, new, "allow", kernels, measure=True)(values.view(old.carrier), out)
        exact, result = values.astype("f8"), new.show(out).astype("f8")
        finite = np.isfinite(result) & np.isfinite(exact)
        error, norm = np.linalg.norm(result[finite] - exact[finite]), np.linalg.norm(exact[finite])
        assert counts.relative_l2 == pytest.approx(error / norm if norm else 0, 1e-4)
