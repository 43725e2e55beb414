"""Between ggml's quantized blocks and float32, with the same bits as the gguf package.

`block_layouts` defines the result, and the C loops are faster ways to it, NaN payloads aside.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

from dltensor.kernels import native
from dltensor.kernels.bits import as_bytes
from dltensor.kernels.block_layouts import DECODERS, ENCODERS, halves
from dltensor.model.dtype import DType
from dltensor.model.errors import CastOverflowError, DltError, MissingPackageError, UnsupportedError
from dltensor.model.lazy import NDArray, np, require

# These index grids of up to 2,048 points, which the gguf package carries.
_GRID_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
# numpy makes a temporary for each step; at this many values they all stay in cache.
_STEP = 1 << 16


def obstacle_to_dequantizing(dtype: DType) -> DltError | None:
    if dtype.name in DECODERS:
        return None
    if dtype.name not in _GRID_TYPES:
        return UnsupportedError(f"{dtype} cannot be dequantized, only copied to another gguf file")
    if importlib.util.find_spec("gguf") is None:
        return MissingPackageError(f"dequantizing {dtype} needs gguf: pip install gguf")
    return None


def check_quantizes(dtype: DType) -> None:
    if dtype.name not in ENCODERS:
        raise UnsupportedError(
            f"cannot quantize to {dtype}; choose {' or '.join(ENCODERS)}, or use llama-quantize"
        )


def dequantize(dtype: DType, packed: NDArray, out: NDArray, kernels: str | None = None) -> None:
    """Fill the float32 array `out` from as many blocks. Both are C-contiguous."""
    if obstacle := obstacle_to_dequantizing(dtype):
        raise obstacle
    if (kernels := kernels or native.chosen()) != "numpy":
        from dltensor.kernels import _native

        if _native.dequantize(dtype.name, as_bytes(packed), as_bytes(out), kernels == "avx2"):
            return
    decode = DECODERS.get(dtype.name)
    with np.errstate(all="ignore"):  # a file may hold infinite scales
        for blocks, values in _steps(dtype, packed, out):
            found = decode(blocks) if decode else _from_the_gguf_package(dtype, blocks)
            values[...] = found.reshape(values.shape)


def quantize(dtype: DType, values: NDArray, out: NDArray, kernels: str | None = None) -> None:
    """The reverse of `dequantize`. Refuses a block whose scale is not a finite float16."""
    check_quantizes(dtype)
    if (kernels := kernels or native.chosen()) != "numpy":
        from dltensor.kernels import _native

        if _native.quantize(dtype.name, as_bytes(values), as_bytes(out), kernels == "avx2"):
            return
        # Go again in numpy, which can point at the culprit.
    encoder = ENCODERS[dtype.name]
    with np.errstate(all="ignore"):
        for blocks, rows in _steps(dtype, out, values):
            blocks[...] = encoder.encode(rows)
            if (unfit := ~np.isfinite(halves(blocks, 0)[:, 0])).any():
                row = rows[unfit][0]
                raise CastOverflowError(
                    f"{row[np.abs(row).argmax()]:.9g} does not fit {dtype}, which holds finite "
                    f"values up to {encoder.largest:,} in size; keep a float dtype with --cast"
                )


def _steps(dtype: DType, packed: NDArray, values: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
    """Matching views of the two, with one block in each row."""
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
        message = f"dequantizing {dtype} needs a newer gguf: pip install -U gguf"
        raise MissingPackageError(message) from error
    return values
