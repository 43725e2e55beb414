"""Values held as a repeated protobuf field, shown as the bytes that `raw_data` would have held."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Source
from dltensor.formats.builtin.onnx.schema import INT32_DATA
from dltensor.formats.shared.protobuf import BYTES, LONGEST_VARINT, RUN_BYTES, WIDTHS, Field
from dltensor.kernels import native
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.threads import new_lock

_PIECES = limits.Limit("the number of pieces that one field comes in", 1 << 20)
_BLOCK_BYTES = 1 << 18
_CONTINUATION_BYTES = bytes(range(128, 256))


class _Block(NamedTuple):
    """A byte range that holds `size` complete numbers, few enough to decode at once."""

    start: int
    end: int
    is_tagged: bool
    size: int


class Numbers:
    """The pieces of one repeated field. `key` is the tag that a number has when not packed."""

    def __init__(self, source: Source, key: int) -> None:
        self.source, self.key, self.width = source, key, WIDTHS.get(key & 7)
        self._pieces: list[Field] = []

    def add(self, piece: Field) -> None:
        self._pieces.append(piece)
        _PIECES.check(len(self._pieces))

    def blocks(self) -> Iterator[_Block]:
        """Cut the pieces into blocks. Only varints have to be read to be counted."""
        for key, start, end in self._pieces:
            is_tagged = key & 7 != BYTES
            while start < end:
                length = min(end - start, _BLOCK_BYTES if key & 7 == BYTES else RUN_BYTES)
                if self.width:
                    count, spare = divmod(length, self.width + is_tagged)
                else:
                    data = self.source.read(start, length, "the data").rstrip(_CONTINUATION_BYTES)
                    count = _count_varints(data) // (1 + is_tagged)
                    spare = length - len(data)
                if not count:
                    raise DamagedError(f"damaged: the number at byte {start:,} does not end")
                yield _Block(start, start + length - spare, is_tagged, count)
                start += length - spare

    def count(self) -> int:
        return sum(block.size for block in self.blocks())

    def array(self, dtype: DType, shape: Shape) -> StoredArray:
        # A number holds one byte of a packed 2- or 4-bit type, but a single 6-bit value.
        size, packed = math.prod(shape), dtype.bits in (2, 4)
        nbytes = dtype.nbytes(size) if packed else size * dtype.itemsize
        decoded = _Decoded(self, dtype, shape, nbytes)
        held = sum(end - start for _, start, end in self._pieces)
        if self.width:
            decoded.check_count(self.count())
            if len(self._pieces) == 1 and held == nbytes:
                return StoredArray(self.source, self._pieces[0][1], dtype, shape)
        elif not decoded.count <= held <= decoded.count * (LONGEST_VARINT + 1):
            decoded.check_count(self.count())
        return StoredArray(decoded, 0, dtype, shape, packed=packed)


class _Decoded(Source):
    """The numbers as bytes. The first read indexes the blocks, and the latest one is cached."""

    sequential = True

    def __init__(self, numbers: Numbers, dtype: DType, shape: Shape, size: int) -> None:
        self.name, self.size = numbers.source.name, size
        self._numbers, self._dtype, self._shape = numbers, dtype, shape
        self._width = numbers.width or dtype.itemsize
        self.count = size // self._width
        self._lock = new_lock()
        self._index: tuple[list[_Block], list[int]] | None = None
        self._last: tuple[_Block, memoryview] | None = None

    def check_count(self, found: int) -> None:
        if found != self.count:
            raise DamagedError(
                f"damaged: {shape_text(self._shape)} of {self._dtype} needs {self.count:,} "
                f"numbers, but it has {found:,}"
            )

    def read_into(self, offset: int, out: memoryview) -> None:
        blocks, starts = self._indexed()
        at, done = bisect.bisect_right(starts, offset) - 1, 0
        while done < len(out):
            last = self._last
            if last is None or last[0] is not blocks[at]:
                self._last = last = blocks[at], as_bytes(self._decode(blocks[at])).data
            part = last[1][offset + done - starts[at] :][: len(out) - done]
            out[done : done + len(part)] = part
            at, done = at + 1, done + len(part)

    def verify(self) -> None:
        self.drop_cache()

    def drop_cache(self) -> None:
        self._index = self._last = None

    def _indexed(self) -> tuple[list[_Block], list[int]]:
        with self._lock:
            if (index := self._index) is None:
                blocks = list(self._numbers.blocks())
                starts = [0, *itertools.accumulate(block.size * self._width for block in blocks)]
                self.check_count(starts[-1] // self._width)
                self._index = index = blocks, starts
            return index

    def _decode(self, block: _Block) -> NDArray:
        data = np.empty(block.end - block.start, np.uint8)
        self._numbers.source.read_into(block.start, data.data)
        if self._numbers.width:
            return np.ascontiguousarray(data.reshape(block.size, -1)[:, block.is_tagged :])
        values = _varints(data)[block.is_tagged :: 1 + block.is_tagged].view(np.int64)
        if len(values) != block.size:
            raise DamagedError("the file changed while it was being read")
        if self._numbers.key == INT32_DATA:
            values = values.astype(np.int32)  # protobuf ignores the upper half
        # Writers differ on whether a bit pattern is signed, so either reading may fit.
        bits = 6 if self._dtype.bits == 6 else 8 * self._width
        for value in (int(values.min()), int(values.max())):
            if not (0 if bits == 6 else -1 << bits - 1) <= value < 1 << bits:
                raise DamagedError(f"damaged: the number {value:,} does not fit {self._dtype}")
        return values.astype(f"<u{self._width}")


def _count_varints(data: bytes) -> int:
    if len(data) < RUN_BYTES:  # listing counts a few, and need not import numpy
        return len(data.translate(None, _CONTINUATION_BYTES))
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) < 128))


def _varints(data: NDArray) -> NDArray:
    """Decode complete varints. Each pass adds one more byte to the numbers that have one."""
    if native.chosen() != "numpy":
        from dltensor.kernels import _native

        if (count := _native.varints(data, room := np.empty(len(data), np.uint64))) >= 0:
            return room[:count]
    ends = np.flatnonzero(data < 128)
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends - starts + 1
    if (longest := int(lengths.max(initial=0))) > LONGEST_VARINT:
        raise DamagedError(f"damaged: one of its numbers is {longest:,} bytes long")
    digits = data & 127
    values: NDArray = digits.take(starts).astype(np.uint64)
    for place in range(1, longest):
        digit = digits[place:].take(starts, mode="clip") * (lengths > place)
        values |= digit.astype(np.uint64) << np.uint64(7 * place)
    return values
