import importlib.util
import struct

import numpy as np
import pytest

import dltensor
from dltensor.kernels import blocks, native
from dltensor.kernels.blocks import DECODERS, ENCODERS
from dltensor.model.dtype import DTYPES
from helpers import assert_same_bits, run_python

every_kernel = pytest.mark.parametrize("kernels", native.available())


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def dequantized(name, raw, kernels):
    dtype = DTYPES[name]
    packed = unaligned(np.frombuffer(raw, np.uint8)).view(dtype.carrier)
    out = unaligned(np.full((len(packed), dtype.block_size), 7, np.float32))
    blocks.dequantize(dtype, packed, out, kernels)
    return out


def quantized(name, values, kernels):
    dtype = DTYPES[name]
    out = unaligned(np.full(values.size // 32 * dtype.itemsize, 7, np.uint8)).view(dtype.carrier)
    blocks.quantize(dtype, unaligned(values.astype(np.float32)), out, kernels)
    return out.tobytes()


def by_formula(name, b, i):
    """Value `i` of block `b`, by index arithmetic that shares nothing with the kernels."""

    def half(at):
        return struct.unpack_from("<e", b, at)[0]

    def field(at, bits, run, i=i):
        per_byte = 8 // bits
        return b[at + i // (per_byte * run) * run + i % run] >> bits * (i // run % per_byte) & (
            (1 << bits) - 1
        )

    def signed(at):
        return (b[at] ^ 128) - 128

    j = i // 32
    if name == "q8_0":
        return half(0) * signed(2 + i)
    if name == "q4_0":
        return half(0) * (field(2, 4, 16) - 8)
    if name == "q1_0":
        return half(0) * (2 * field(2, 1, 1) - 1)
    if name == "q2_0":
        return half(0) * (field(2, 2, 1) - 1)
    if name == "q6_k":
        code = field(0, 4, 64) + 16 * field(128, 2, 32) - 32
        return half(208) * signed(192 + i // 16) * code
    scale = b[4 + j] & 63 if j < 4 else (b[8 + j] & 15) + 16 * (b[j] >> 6)
    offset = b[8 + j] & 63 if j < 4 else (b[8 + j] >> 4) + 16 * (b[4 + j] >> 6)
    return half(0) * scale * field(16, 4, 32) - half(2) * offset


@every_kernel
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q1_0", "q2_0", "q4_k", "q6_k"])
def test_values_follow_the_layout(name, kernels):
    block = np.random.default_rng(1).bytes(DTYPES[name].itemsize)
    expected = [by_formula(name, block, i) for i in range(DTYPES[name].block_size)]
    assert np.isfinite(expected).all()
    assert_same_bits(dequantized(name, block, kernels)[0], np.array(expected, np.float32))


@every_kernel
@pytest.mark.parametrize("name", DECODERS)
def test_dequantizing_matches_numpy_on_any_bytes(name, kernels):
    raw = np.random.default_rng(0).bytes(3001 * DTYPES[name].itemsize)
    found, expected = (dequantized(name, raw, each) for each in (kernels, "numpy"))
    for values in (found, expected):
        values[np.isnan(values)] = np.nan
    assert_same_bits(found, expected)


@every_kernel
def test_every_float16_scale(kernels):
    rows = np.ones((1 << 16, 34), np.uint8)
    rows[:, :2] = np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(-1, 2)
    with np.errstate(invalid="ignore"):
        expected = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    assert np.array_equal(dequantized("q8_0", rows.tobytes(), kernels)[:, 31], expected, True)


@every_kernel
def test_q8_0_rounds_halves_away_from_zero(kernels):
    values = np.array([127, 0.5, -0.5, 2.5, -2.5, np.nextafter(*np.float32([0.5, 0])), *[0] * 26])
    expected = struct.pack("<e32b", 1, 127, 1, -1, 3, -3, *[0] * 27)
    assert quantized("q8_0", values, kernels) == expected


@every_kernel
def test_q4_0_takes_its_sign_from_the_first_largest_value(kernels):
    values = np.array([1, 16, -16, *[0] * 29])
    assert (
        quantized("q4_0", values, kernels) == struct.pack("<e", -2) + b"\x88\x80\x8f" + b"\x88" * 13
    )


@every_kernel
@pytest.mark.parametrize("name", ENCODERS)
def test_quantizing_matches_numpy_at_every_scale(name, kernels):
    chance = np.random.default_rng(0)
    ties = chance.integers(-254, 255, (3000, 32)) * 2.0 ** chance.integers(-160, 8, (3000, 1))
    values = np.vstack([ties, chance.standard_normal((3000, 32)), np.full((1, 32), -0.0)])
    assert quantized(name, values, kernels) == quantized(name, values, "numpy")


@every_kernel
@pytest.mark.parametrize("name", ENCODERS)
def test_what_a_scale_cannot_reach_is_refused(name, kernels):
    values = np.ones((3, 32))
    values[1, 20] = largest = ENCODERS[name].largest
    assert dequantized(name, quantized(name, values, kernels), kernels)[1, 20] == largest
    for values[1, 20] in (np.nan, np.inf, -np.inf, -2 * largest):
        with pytest.raises(dltensor.CastOverflowError, match=f"^{values[1, 20]:.9g} does not fit"):
            quantized(name, values, kernels)


def test_the_c_loops_check_lengths():
    loops = pytest.importorskip("dltensor.kernels._native")
    for packed, values in ((34, 127), (35, 128), (68, 128), (34, 129)):
        with pytest.raises(ValueError, match="different numbers"):
            loops.dequantize("q8_0", bytes(packed), bytearray(values), True)
        with pytest.raises(ValueError, match="different numbers"):
            loops.quantize("q8_0", bytes(values), bytearray(packed), True)


def test_types_out_of_reach_are_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install gguf" in str(blocks.dequantize_error(DTYPES["iq2_xs"]))
    assert blocks.dequantize_error(DTYPES["q8_k"]).kind == "unsupported"
    assert blocks.dequantize_error(DTYPES["q4_k"]) is None
    with pytest.raises(dltensor.UnsupportedError, match="q4_k; choose q8_0 or q4_0"):
        blocks.check_quantizes(DTYPES["q4_k"])


def test_looking_for_read_errors_needs_no_numpy():
    code = """
import sys
from dltensor.kernels.blocks import dequantize_error
from dltensor.model.dtype import BLOCKS
list(map(dequantize_error, BLOCKS))
print("numpy" in sys.modules)
"""
    assert run_python(code) == "False"
