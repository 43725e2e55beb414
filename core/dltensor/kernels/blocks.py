"""Conversion between ggml's quantized blocks and float32, with the same bits as the gguf package.

A block is a float16 scale or two and small integer codes; the K types add a small integer scale
for each group of 16 or 32 values. Decoders and encoders work on rows of one block each, and
multiply left to right, as `ggml-quants.c` does. They define the result, and the C loops are
faster ways to it, NaN payloads aside.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dltensor.kernels import native
from dltensor.kernels.bits import as_bytes
from dltensor.model.dtype import DType
from dltensor.model.errors import CastOverflowError, DltError, MissingPackageError, UnsupportedError
from dltensor.model.install import install_hint
from dltensor.model.lazy import NDArray, np, require

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# float4_e2m1fn doubled, so that the levels are integers; the scales are halved to match.
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# These index grids of up to 2,048 points, which the gguf package carries.
_GRID_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
# numpy makes a temporary for each step; at this many values they all stay in cache.
_STEP = 1 << 16


def _fp16(blocks: NDArray, at: int) -> NDArray:
    """Return the float16 at byte `at` of each block, as a column of float32."""
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def _fields(packed: NDArray, bits: int, run: int) -> NDArray:
    """Unpack as ggml packs: the lowest field of each of `run` bytes, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: NDArray = (packed.reshape(len(packed), -1, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(packed), -1).view(np.int8)


def _levels(levels: tuple[int, ...], codes: NDArray) -> NDArray:
    return np.array(levels, np.int8).take(codes)


def _scaled(scales: NDArray, codes: NDArray, offsets: NDArray | None = None) -> NDArray:
    """Return `codes * scales - offsets`. Each column of scales serves an equal share of codes."""
    values = codes.reshape(*scales.shape, -1).astype(np.float32)
    values *= scales[..., None]
    if offsets is not None:
        values -= offsets[..., None]
    return values


def _five_bit_codes(b: NDArray, at: int) -> NDArray:
    codes: NDArray = _fields(b[:, at + 4 :], 4, 16) + 16 * _fields(b[:, at : at + 4], 1, 1)
    return codes


def _q2_k(b: NDArray) -> NDArray:
    scales, offsets = _fp16(b, 80) * (b[:, :16] & 15), _fp16(b, 82) * (b[:, :16] >> 4)
    return _scaled(scales, _fields(b[:, 16:80], 2, 32), offsets)


def _q3_k(b: NDArray) -> NDArray:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    codes = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
    return _scaled(_fp16(b, 108) * scales, codes)


def _with_six_bit_scales(b: NDArray, codes: NDArray) -> NDArray:
    """Scale `codes` by the 8 scales and 8 offsets in 12 bytes. The last 4 of each are split."""
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = np.hstack([first & 63, (rest & 15) | (first >> 6 << 4)])
    offsets = np.hstack([second & 63, (rest >> 4) | (second >> 6 << 4)])
    return _scaled(_fp16(b, 0) * scales, codes, _fp16(b, 2) * offsets)


def _q5_k(b: NDArray) -> NDArray:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32))


def _q6_k(b: NDArray) -> NDArray:
    codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(_fp16(b, 208) * b[:, 192:208].view(np.int8), codes)


def _iq4_xs(b: NDArray) -> NDArray:
    scales = _fields(b[:, 4:8], 4, 1) + 16 * _fields(b[:, 2:4], 2, 1) - 32
    return _scaled(_fp16(b, 0) * scales, _levels(_IQ4_LEVELS, _fields(b[:, 8:], 4, 16)))


def _mxfp4(b: NDArray) -> NDArray:
    scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return _scaled(scales, _levels(_FP4_LEVELS, _fields(b[:, 1:], 4, 16)))


def _nvfp4(b: NDArray) -> NDArray:
    """Decode blocks whose four scales are float8_e4m3fn without a sign. Its NaN counts as zero."""
    exponent, fraction = (b[:, :4] >> 3 & 15).astype(np.int32), b[:, :4] & 7
    steps = np.where(exponent > 0, fraction + 8, fraction).astype(np.float32)
    scales = np.ldexp(steps * (b[:, :4] != 0x7F), np.maximum(exponent, 1) - 11)
    return _scaled(scales, _levels(_FP4_LEVELS, _fields(b[:, 4:], 4, 8)))


def _tq1_0(b: NDArray) -> NDArray:
    """Decode blocks in which a byte is a fraction of 256 whose digits in base 3 are the codes."""
    parts = [(b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)]
    shifted = np.hstack([part * np.uint8(3**at) for part, digits in parts for at in range(digits)])
    return _scaled(_fp16(b, 52), (shifted.astype(np.int16) * 3 >> 8) - 1)


DECODERS: dict[str, Callable[[NDArray], NDArray]] = {
    "q1_0": lambda b: _scaled(_fp16(b, 0), 2 * _fields(b[:, 2:], 1, 1) - 1),
    "q2_0": lambda b: _scaled(_fp16(b, 0), _fields(b[:, 2:], 2, 1) - 1),
    "q4_0": lambda b: _scaled(_fp16(b, 0), _fields(b[:, 2:], 4, 16) - 8),
    "q4_1": lambda b: _fp16(b, 0) * _fields(b[:, 4:], 4, 16) + _fp16(b, 2),
    "q5_0": lambda b: _scaled(_fp16(b, 0), _five_bit_codes(b, 2) - 16),
    "q5_1": lambda b: _fp16(b, 0) * _five_bit_codes(b, 4) + _fp16(b, 2),
    "q8_0": lambda b: _scaled(_fp16(b, 0), b[:, 2:].view(np.int8)),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32)),
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": lambda b: _scaled(_fp16(b, 0), _levels(_IQ4_LEVELS, _fields(b[:, 2:], 4, 16))),
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "tq1_0": _tq1_0,
    "tq2_0": lambda b: _scaled(_fp16(b, 64), _fields(b[:, :64], 2, 32) - 1),
}


def _divided_by(scales: NDArray, rows: NDArray) -> NDArray:
    steps: NDArray = rows * np.where(scales == 0, np.float32(0), np.float32(1) / scales)
    return steps


def _block_of(scales: NDArray, codes: NDArray) -> NDArray:
    return np.hstack([scales.astype("<f2").view(np.uint8), codes.view(np.uint8)])


def _finite_or_zero(codes: NDArray) -> NDArray:
    """Return codes as int8, with zeros where the scale was too small to invert, as gguf on x86."""
    return np.where(np.isfinite(codes), codes, np.float32(0)).astype(np.int8)


def _to_q8_0(rows: NDArray) -> NDArray:
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
    steps = _divided_by(scales, rows)
    whole = np.trunc(steps)
    return _block_of(scales, _finite_or_zero(whole + np.trunc(2 * (steps - whole))))


def _to_q4_0(rows: NDArray) -> NDArray:
    """Encode each row so that its first value of the largest magnitude gets the code for -8."""
    peaks = np.take_along_axis(rows, np.abs(rows).argmax(axis=1)[:, None], axis=1)
    scales = peaks / np.float32(-8)
    codes = np.minimum(_finite_or_zero(_divided_by(scales, rows) + np.float32(8.5)), 15)
    return _block_of(scales, codes[:, :16] | codes[:, 16:] << 4)


class Encoder(NamedTuple):
    """A quantizer and its largest input. Blocks start with a scale that is not finite past that."""

    encode: Callable[[NDArray], NDArray]
    largest: int


ENCODERS = {"q8_0": Encoder(_to_q8_0, 127 * 65504), "q4_0": Encoder(_to_q4_0, 8 * 65504)}


def dequantize_error(dtype: DType) -> DltError | None:
    if dtype.name in DECODERS:
        return None
    if dtype.name not in _GRID_TYPES:
        return UnsupportedError(f"{dtype} cannot be dequantized, only copied to another gguf file")
    if importlib.util.find_spec("gguf") is None:
        return MissingPackageError(install_hint(f"dequantizing {dtype}", "gguf"))
    return None


def check_quantizes(dtype: DType) -> None:
    if dtype.name not in ENCODERS:
        raise UnsupportedError(
            f"cannot quantize to {dtype}; choose {' or '.join(ENCODERS)}, or use llama-quantize"
        )


def dequantize(dtype: DType, packed: NDArray, out: NDArray, kernels: str | None = None) -> None:
    """Fill the float32 array `out` from as many blocks. Both are C-contiguous."""
    if error := dequantize_error(dtype):
        raise error
    if (kernels := kernels or native.chosen()) != "numpy":
        from dltensor.kernels import _native

        if _native.dequantize(dtype.name, as_bytes(packed), as_bytes(out), kernels != "portable"):
            return
    decode = DECODERS.get(dtype.name)
    with np.errstate(all="ignore"):  # a file may hold infinite scales
        for blocks, values in _steps(dtype, packed, out):
            found = decode(blocks) if decode else _from_the_gguf_package(dtype, blocks)
            values[...] = found.reshape(values.shape)


def quantize(dtype: DType, values: NDArray, out: NDArray, kernels: str | None = None) -> None:
    """Fill `out` with blocks of float32 `values`. Raise `CastOverflowError` if one cannot fit."""
    check_quantizes(dtype)
    if (kernels := kernels or native.chosen()) != "numpy":
        from dltensor.kernels import _native

        if _native.quantize(dtype.name, as_bytes(values), as_bytes(out), kernels != "portable"):
            return
        # Go again in numpy, which can name the value that does not fit.
    encoder = ENCODERS[dtype.name]
    with np.errstate(all="ignore"):
        for blocks, rows in _steps(dtype, out, values):
            blocks[...] = encoder.encode(rows)
            if (unfit := ~np.isfinite(_fp16(blocks, 0)[:, 0])).any():
                row = rows[unfit][0]
                raise CastOverflowError(
                    f"{row[np.abs(row).argmax()]:.9g} does not fit {dtype}, which holds finite "
                    f"values up to {encoder.largest:,} in size; keep a float dtype with --cast"
                )


def _steps(dtype: DType, packed: NDArray, values: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield matching views of blocks and of values, a step at a time, with one block in a row."""
    blocks = as_bytes(packed).reshape(-1, dtype.itemsize)
    rows = as_bytes(values).view(np.float32).reshape(len(blocks), dtype.block_size)
    step = _STEP // dtype.block_size
    for start in range(0, len(blocks), step):
        yield blocks[start : start + step], rows[start : start + step]


def _from_the_gguf_package(dtype: DType, blocks: NDArray) -> NDArray:
    gguf = require("gguf", f"dequantizing {dtype}")
    try:
        # As one row, because the package loops over groups of rows in Python.
        values: NDArray = gguf.dequantize(
            blocks.reshape(1, -1), gguf.GGMLQuantizationType[dtype.name.upper()]
        )
    except (AttributeError, KeyError, NotImplementedError) as error:
        message = install_hint(f"dequantizing {dtype}", "gguf", upgrade=True)
        raise MissingPackageError(message) from error
    return values
