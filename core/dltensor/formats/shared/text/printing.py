"""Writes numbers as text that reads back to the same values, gzipped if asked."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from dltensor.arrays.base import STREAM, Array, Move, Sink, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.views import Reshaped, astype
from dltensor.codecs.deflate import GZIP, BlockJoiner, DeflatedBlock, Deflater
from dltensor.files.output import DiskFile
from dltensor.formats import base
from dltensor.formats.base import Compression
from dltensor.model.box import Box
from dltensor.model.dtype import DTYPES, FLOAT64, INT64
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray

_TextOf: TypeAlias = Callable[[Box, NDArray], Iterable[str]]

UINT64, COMPLEX128 = DTYPES["uint64"], DTYPES["complex128"]

# The number of values that are turned into Python objects at one time.
_STEP = 1 << 13


def steps(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _STEP, count)) for start in range(0, count, _STEP))


def matrix_shape(shape: Shape) -> Shape:
    """Return the shape with two axes. A vector becomes one column."""
    return (*shape, 1, 1)[:2]


class TextSink(Sink):
    """A sink that appends the text of each box to a file, through gzip if asked."""

    grid = STREAM
    is_ordered = True

    def __init__(
        self, file: DiskFile, compression: Compression | None, preamble: str, text_of: _TextOf
    ) -> None:
        self._text_of = text_of
        self._deflater = Deflater(GZIP, compression.level if compression else None)
        self._joiner = BlockJoiner(self._deflater, file.append)
        self._joiner.append(self._deflater.block(preamble.encode()))

    def encode(self, box: Box, values: NDArray) -> DeflatedBlock:
        return self._deflater.block(b"".join(text.encode() for text in self._text_of(box, values)))

    def write(self, box: Box, encoded: DeflatedBlock) -> None:
        self._joiner.append(encoded)

    def finish(self) -> None:
        self._joiner.end()


class TextWriter(base.Writer):
    """The writer of one tensor as text. Values are printed in `dtype`, the widest of their kind.

    `%r` gives the fewest digits that read back as the same float64, and always a point or an
    exponent. The fewest for a float32 would read back as another number.
    """

    def lay_out(self) -> int:
        (self.entry,) = self.contents.entries.values()
        given, shape = self.entry.dtype, matrix_shape(self.entry.shape)
        self.dtype = {"float": FLOAT64, "complex": COMPLEX128}.get(given.kind, INT64)
        self.dtype = UINT64 if given == UINT64 else self.dtype
        if self.options.file_name.lower().endswith(".gz"):
            self.compression = self.compression or Compression("gzip", 6)
        if (self.dtype, shape) != (given, self.entry.shape):
            message = f"the same values will be read back as {self.dtype} {shape_text(shape)}"
            self.warn(message, self.entry.name)
        return self.plan_text()

    @abstractmethod
    def plan_text(self) -> int:
        """Finish `lay_out`: check the format's own limits, and return the estimated size."""

    @property
    def value_nbytes(self) -> int:
        """The estimated length of one value as text."""
        bits = self.entry.dtype.bits
        return {"float": 18, "complex": 36}.get(self.dtype.kind, 2 + bits // 16)

    def matrix(self) -> Array:
        values = astype(dense_array(self.entry), self.dtype)
        return values if len(values.shape) == 2 else Reshaped(values, matrix_shape(values.shape))

    def read_back(self) -> Iterable[Entry]:
        if len(self.entry.shape) == 2:
            return [replace(self.entry, data=astype(self.entry.data, self.dtype))]
        return [Entry.dense(self.entry.name, self.matrix())]

    def print(
        self, file: DiskFile, move: Move, array: Array, text_of: _TextOf, preamble: str = ""
    ) -> None:
        sink = TextSink(file, self.compression, preamble, text_of)
        move([Transfer(self.entry.name, array, sink)])
