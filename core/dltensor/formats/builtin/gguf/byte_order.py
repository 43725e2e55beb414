"""The tensors of big-endian files, whose header does not settle the order of all their bytes.

`gguf-convert-endian` and big-endian machines swap the float16 scales in each block. The gguf
package's writer, asked for a big-endian file, swaps nothing that it is handed as bytes: quantized
blocks, and often bfloat16. The values tell the two apart, because the byte that holds the exponent
changes little within a tensor, while the other is noise.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dltensor.arrays.base import Array, Scratch, Wrapper
from dltensor.arrays.stored import StoredArray, Unreadable
from dltensor.formats.builtin.gguf.file_type import Untouched
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box
from dltensor.model.dtype import BFLOAT16
from dltensor.model.errors import UnsupportedError
from dltensor.model.lazy import NDArray

# Where the float16 scales of a block start, for the types that have no other field over a byte.
_SCALES = {
    **dict.fromkeys(("q1_0", "q4_0", "q8_0", "iq4_nl"), (0,)),
    **dict.fromkeys(("q4_1", "q4_k", "q5_k"), (0, 2)),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q6_k": (208,),
    "tq1_0": (52,),
    "tq2_0": (64,),
}
_ONLY_BYTES = ("mxfp4", "nvfp4")
# These have wider fields too, which no tool is known to swap. Their scale still shows the order.
_FIRST_SCALE = {
    **{name: places[0] for name, places in _SCALES.items()},
    **dict.fromkeys(("q5_0", "q5_1", "iq4_xs", "iq1_s", "iq2_xxs", "iq2_xs", "iq2_s"), 0),
    **dict.fromkeys(("iq3_xxs", "iq3_s", "bfloat16"), 0),
}
_SAMPLED_TENSORS, _SAMPLED_ITEMS = 8, 128
# Random seven-bit numbers lie 32 from their median on average; exponents lie within about 6.
_NOISE, _ENOUGH = 16, 64


def in_true_order(arrays: list[StoredArray]) -> Iterator[Array]:
    """The arrays of a big-endian file, given as if it were little-endian."""
    blocks = _are_swapped(array for array in arrays if array.dtype.kind == "block")
    halves = _are_swapped(array for array in arrays if array.dtype == BFLOAT16)
    for array in arrays:
        dtype = array.dtype
        if dtype.kind != "block":
            swapped = dtype != BFLOAT16 or halves is not False
            yield Untouched(array.source, array.offset, dtype, array.shape, big_endian=swapped)
        elif blocks is False or dtype.name in _ONLY_BYTES or not array.size:
            yield array
        elif blocks and dtype.name in _SCALES:
            yield SwappedScales(array, dtype, array.shape)
        else:
            why = "has no agreed layout" if blocks else "may have its scales in either byte order"
            error = UnsupportedError(f"{dtype} in this big-endian file {why}")
            yield Unreadable(dtype, array.shape, error)


def _are_swapped(arrays: Iterable[StoredArray]) -> bool | None:
    """Whether the 16-bit floats are big-endian, or None if a sample leaves any doubt."""
    telling = [array for array in arrays if array.dtype.name in _FIRST_SCALE]
    count, spreads = 0, [0, 0]
    for array in sorted(telling, key=lambda array: -array.size)[:_SAMPLED_TENSORS]:
        width, at = array.dtype.itemsize, _FIRST_SCALE[array.dtype.name]
        items = min(array.size, _SAMPLED_ITEMS)
        raw = array.source.read(array.offset + (array.size - items) // 2 * width, items * width)
        pairs = set(zip(raw[at::width], raw[at + 1 :: width], strict=True))
        sizes = [(a & 0x7F, b & 0x7F) for a, b in pairs if (a | b) & 0x7F]
        columns = [sorted(column) for column in zip(*sizes, strict=True)]
        if not all(column[len(column) // 2] for column in columns):
            continue  # round numbers one way are subnormal ones the other way
        count += len(sizes)
        for side, column in enumerate(columns):
            spreads[side] += sum(abs(size - column[len(column) // 2]) for size in column)
    calm, noisy = sorted(spreads)
    if noisy < max(_NOISE * count, 3 * calm, calm + _ENOUGH):
        return None
    return spreads[0] == calm


class SwappedScales(Wrapper):
    __slots__ = ()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self.inner.read(box, out, scratch)
        blocks = as_bytes(out).reshape(-1, self.dtype.itemsize)
        for at in _SCALES[self.dtype.name]:
            blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
