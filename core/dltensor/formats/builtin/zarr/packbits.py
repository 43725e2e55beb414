"""Decodes Zarr's own `packbits` (zarr-extensions), which is not the filter of numcodecs.

It keeps a range of the bits of each number, and lays them end to end, lowest bit first. A byte
before or after them may count the bits that pad the last byte.
"""

from __future__ import annotations

from typing import NamedTuple

from dltensor.codecs import streams
from dltensor.codecs.compressors import Config
from dltensor.formats.builtin.zarr.nodes import field, invalid
from dltensor.model.dtype import COMPLEX_HALVES, DType
from dltensor.model.errors import DamagedError, UnsupportedError
from dltensor.model.lazy import np

# For each `padding_encoding`: where the numbers are, and where the count is.
_PADDINGS = {
    "none": (slice(None), slice(0)),
    "first_byte": (slice(1, None), slice(1)),
    "last_byte": (slice(-1), slice(-1, None)),
}
# Numbers are spread to a byte for each bit, this many at a time. It is a multiple of 8.
_RUN = 1 << 15


class Packing(NamedTuple):
    """How the numbers of one chunk are packed. A complex value counts as two of `dtype`."""

    dtype: DType
    number_count: int
    first_bit: int
    bits: int
    padding: str

    @staticmethod
    def of(config: Config, dtype: DType, nbytes: int) -> Packing:
        """Validate the settings for `nbytes` of values, each of which takes whole bytes."""
        for key in config.keys() - {"padding_encoding", "first_bit", "last_bit"}:
            raise UnsupportedError(f'the setting "{key[:80]}" of packbits is not supported')
        dtype = COMPLEX_HALVES.get(dtype, dtype)
        width = 1 if dtype.kind == "bool" else dtype.bits
        first, last = field(config, "first_bit", int, 0), field(config, "last_bit", int, width - 1)
        if not 0 <= first <= last < width:
            raise invalid(f"for {dtype}, the first and last bit", [first, last])
        if (padding := field(config, "padding_encoding", str, "none")) not in _PADDINGS:
            raise invalid("padding_encoding", padding)
        return Packing(dtype, nbytes // dtype.itemsize, first, last - first + 1, padding)

    def packed_nbytes(self, config: Config, nbytes: int) -> int:
        return (self.number_count * self.bits + 7) // 8 + (self.padding != "none")

    def undo(self, config: Config, data: memoryview, out: memoryview) -> memoryview:
        streams.check_size(len(data), self.packed_nbytes(config, len(out)))
        packed, counted = (np.frombuffer(data, np.uint8)[part] for part in _PADDINGS[self.padding])
        if (counted != (spare := -self.number_count * self.bits % 8)).any():
            raise DamagedError(f"damaged: it counts {counted[0]} bits of padding, not {spare}")
        numbers = np.frombuffer(out, np.uint8).reshape(self.number_count, self.dtype.itemsize)
        end = self.first_bit + self.bits
        for start in range(0, self.number_count, _RUN):
            run, source = numbers[start : start + _RUN], packed[start * self.bits // 8 :]
            kept = np.unpackbits(source, count=len(run) * self.bits, bitorder="little")
            spread = np.zeros((len(run), 8 * self.dtype.itemsize), np.uint8)
            spread[:, self.first_bit : end] = kept.reshape(-1, self.bits)
            if self.dtype.kind == "int":
                spread[:, end:] = spread[:, end - 1 : end]
            run[...] = np.packbits(spread, bitorder="little").reshape(run.shape)
        return out
