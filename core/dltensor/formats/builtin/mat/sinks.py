"""Where the writer's values go: split into real and imaginary parts, or into zlib streams."""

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


class Packer:
    """Appends compressed variables to a file, from blocks that any thread may deflate.

    Imaginary parts follow all the real ones, so they wait in a temporary file. That way the input
    is read once, and what a cast did to it is counted once.
    """

    def __init__(self, file: DiskFile, level: int, spills: ExitStack) -> None:
        self._file, self._spills, self.deflater = file, spills, Deflater(ZLIB, level)
        self._variable: BlockJoiner | None = None
        self._waiting: list[tuple[int, int, int, int]] = []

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
    def _spill(self) -> DiskFile:
        folder = os.path.dirname(self._file.name) or "."
        return self._spills.enter_context(temporary_file(folder, 0))

    def hold(self, block: DeflatedBlock) -> None:
        self._waiting.append((self._spill.size, len(block.data), block.nbytes, block.checksum))
        self._spill.append(block.data)

    def append_held(self) -> None:
        for offset, length, *rest in self._waiting:
            self.append(DeflatedBlock(self._spill.read(offset, length), *rest))
        if self._waiting:
            self._spill.truncate(0)
        self._waiting = []

    def end_variable(self) -> None:
        assert self._variable
        self._variable.end()
        tag = struct.pack("<2I", variables.COMPRESSED, self._file.size - self._start - 8)
        self._file.write_at(self._start, tag)
        self._variable = None


class PackingSink(Sink):
    """One array, with the bytes before it, between its halves and after it."""

    grid = STREAM
    is_ordered = True

    def __init__(
        self, packer: Packer, before: bytes, between: bytes, after: bytes, is_last: bool
    ) -> None:
        self._packer, self._is_last = packer, is_last
        self._before, self._between, self._after = before, between, after

    def encode(self, box: Box, values: NDArray) -> list[DeflatedBlock]:
        return [self._packer.deflater.block(as_bytes(half).data) for half in _halves(values)]

    def write(self, box: Box, encoded: list[DeflatedBlock]) -> None:
        self._begin()
        self._packer.append(encoded[0])
        for imaginary in encoded[1:]:
            self._packer.hold(imaginary)

    def finish(self) -> None:
        self._begin()
        self._packer.append_bytes(self._between)
        self._packer.append_held()
        self._packer.append_bytes(self._after)
        if self._is_last:
            self._packer.end_variable()

    def _begin(self) -> None:
        self._packer.append_bytes(self._before)
        self._before = b""
