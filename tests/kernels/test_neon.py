"""The Arm loops against numpy, built with a cross-compiler and run under qemu-user."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from dltensor.kernels import blocks
from dltensor.kernels.cast import Caster
from dltensor.kernels.numbers import as_numbers
from dltensor.model.dtype import DTYPES
from helpers import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
WIDE = ("float32", "float16", "bfloat16")
NARROWING = list(itertools.product(WIDE, ("float8_e4m3fn", "float8_e5m2")))


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    if not (all(map(shutil.which, (COMPILER, EMULATOR))) or os.environ.get("DLT_TEST_ARM")):
        pytest.skip(f"needs {COMPILER} and {EMULATOR}")
    program, source = tmp_path_factory.mktemp("arm") / "run_loop", Path(__file__).parent
    flags = ["-O3", "-ffp-contract=off", "-static", "-I", ROOT / "core/dltensor/kernels"]
    subprocess.run([COMPILER, *flags, source / "run_loop.c", "-o", program], check=True)

    def run(values, *words):
        command = [EMULATOR, program, *words]
        done = subprocess.run(command, input=values.tobytes(), capture_output=True, check=True)
        return done.stdout, list(map(float, done.stderr.split()))

    return run


def patterns(dtype):
    """Every value of a narrow type. For float32, every top half with tails around a tie."""
    if dtype.itemsize < 4:
        every = np.arange(256**dtype.itemsize + 3).astype(f"u{dtype.itemsize}")
        return every.view(dtype.carrier)
    tails = np.array([0, 0x1000, 0x8000, 0x8001, 0xF000], "u4")
    return np.add.outer(np.arange(1 << 16, dtype="u4") << 16, tails).ravel()[1:].view("f4")


def assert_same_but_for_nan_payloads(found, expected, dtype):
    is_nan = np.isnan(as_numbers(expected, dtype))
    assert np.array_equal(np.isnan(as_numbers(found, dtype)), is_nan)
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize(
    "names", [*itertools.permutations(WIDE, 2), *NARROWING, *(p[::-1] for p in NARROWING)], ids=str
)
def test_casts(on_arm, names):
    source, target = (DTYPES[name] for name in names)
    values = patterns(source)
    expected = np.empty(len(values), target.carrier)
    counts = Caster(source, target, "allow", "numpy")(values, expected)
    data, found_counts = on_arm(values, "cast", *names)
    assert_same_but_for_nan_payloads(np.frombuffer(data, target.carrier), expected, target)
    assert found_counts == [counts.overflow, counts.underflow]


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q4_k", "q5_k", "q6_k", "mxfp4"])
def test_decoders(on_arm, name):
    dtype = DTYPES[name]
    packed = np.frombuffer(np.random.default_rng(0).bytes(2000 * dtype.itemsize), dtype.carrier)
    blocks.dequantize(dtype, packed, expected := np.empty(2000 * dtype.block_size, "f4"), "numpy")
    found = np.frombuffer(on_arm(packed, "dequantize", name)[0], "f4")
    assert_same_but_for_nan_payloads(found, expected, DTYPES["float32"])


@pytest.mark.parametrize("name", WIDE)
def test_statistics(on_arm, name):
    dtype, chance = DTYPES[name], np.random.default_rng(0)
    made = chance.normal(3, 2, 20_001).astype("f4")
    made[[5, 6, 9000, 9001, 15_000]] = 0, -0.0, np.nan, -np.inf, 0
    Caster(DTYPES["float32"], dtype)(made, values := np.empty(len(made), dtype.carrier))
    exact = as_numbers(values, dtype).astype("f8")
    exact = exact[np.isfinite(exact)]
    *counted, pivot, total, squares = on_arm(values, "sums", name)[1]
    assert counted == [1, 1, 3, exact.min(), exact.max()]
    assert [total, squares] == pytest.approx([sum(exact - pivot), sum((exact - pivot) ** 2)], 1e-12)
