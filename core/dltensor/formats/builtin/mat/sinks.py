"""The writer's sinks, which split complex values into their parts and compress variables."""

from __future__ import annotations

import functools
import os
import struct
from contextlib import ExitStack

from dltensor.arrays.base import STREAM, Sink
from dltensor.codecs.deflate import ZLIB, BlockJoiner, DeflatedBlock, Deflater
from dltensor.files.output import DiskFile, temporary_file
from dltensor.formats.builtin.mat import variables
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box
from dltensor.model.lazy import NDArray


def _halves(values: NDArray) -> list[NDArray]:
    return [values.real.copy(), values.imag.copy()] if values.dtype.kind == "c" else [values]


class ComplexSink(Sink):
    def __init__(self, real: Sink, imaginary: Sink) -> None:
        self._sinks = real, imaginary

    def write(self, box: Box, encoded: NDArray) -> None:
        for sink, half in zip(self._sinks, _halves(encoded), strict=True):
            sink.write(box, half)


class Compressor:
    """Appends compressed variables to a file, from blocks that any thread may deflate.

    Imaginary parts follow all the real ones, so they wait in a temporary file. That way the input
    is read once, and what a cast did to it is counted once.
    """

    def __init__(self, file: DiskFile, level: int, spills: ExitStack) -> None:
        self._file, self._spills, self.deflater = file, spills, Deflater(ZLIB, level)
        self._variable: BlockJoiner | None = None
        self._spilled: list[tuple[int, int, int, int]] = []

    def append(self, block: DeflatedBlock) -> None:
        if self._variable is None:
            self._start = self._file.size
            self._file.append(bytes(8))  # for its tag
            self._variable = BlockJoiner(self.deflater, self._file.append)
        self._variable.append(block)

    def append_bytes(self, data: bytes) -> None:
        if data:
            self.append(self.deflater.block(data))

    @functools.cached_property
    def _spill_file(self) -> DiskFile:
        folder = os.path.dirname(self._file.name) or "."
        return self._spills.enter_context(temporary_file(folder, 0))

    def spill(self, block: DeflatedBlock) -> None:
        """Spill a block of imaginary parts until `append_spilled`."""
        self._spilled.append((self._spill_file.size, len(block.data), block.nbytes, block.checksum))
        self._spill_file.append(block.data)

    def append_spilled(self) -> None:
        for offset, length, *rest in self._spilled:
            self.append(DeflatedBlock(self._spill_file.read(offset, length), *rest))
        if self._spilled:
            self._spill_file.truncate(0)
        self._spilled = []

    def end_variable(self) -> None:
        assert self._variable
        self._variable.end()
        tag = struct.pack("<2I", variables.COMPRESSED, self._file.size - self._start - 8)
        self._file.write_at(self._start, tag)
        self._variable = None


class CompressingSink(Sink):
    """A sink that compresses one array, and the bytes before, between and after its parts."""

    grid = STREAM
    is_ordered = True

    def __init__(
        self, compressor: Compressor, before: bytes, between: bytes, after: bytes, is_last: bool
    ) -> None:
        self._compressor, self._is_last = compressor, is_last
        self._before, self._between, self._after = before, between, after

    def encode(self, box: Box, values: NDArray) -> list[DeflatedBlock]:
        return [self._compressor.deflater.block(as_bytes(half).data) for half in _halves(values)]

    def write(self, box: Box, encoded: list[DeflatedBlock]) -> None:
        self._begin()
        self._compressor.append(encoded[0])
        for imaginary in encoded[1:]:
            self._compressor.spill(imaginary)

    def finish(self) -> None:
        self._begin()
        self._compressor.append_bytes(self._between)
        self._compressor.append_spilled()
        self._compressor.append_bytes(self._after)
        if self._is_last:
            self._compressor.end_variable()

    def _begin(self) -> None:
        self._compressor.append_bytes(self._before)
        self._before = b""
