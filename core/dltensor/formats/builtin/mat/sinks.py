"""Where the writer's values go: split into real and imaginary parts, or into zlib streams."""

from __future__ import annotations

import os
import struct
import zlib
from contextlib import ExitStack
from typing import NamedTuple

from dltensor.arrays.base import STREAM, Sink
from dltensor.files.inflate import LAST_BLOCK, deflated_piece
from dltensor.files.output import DiskFile, temporary_file
from dltensor.formats.builtin.mat import variables
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box
from dltensor.model.lazy import NDArray

_ZLIB_HEADER = b"\x78\x9c"
_ADLER_MODULUS = 65521


def _halves(values: NDArray) -> list[NDArray]:
    return [values.real.copy(), values.imag.copy()] if values.dtype.kind == "c" else [values]


class ComplexSink(Sink):
    def __init__(self, real: Sink, imaginary: Sink) -> None:
        self._sinks = real, imaginary

    def write(self, box: Box, encoded: NDArray) -> None:
        for sink, half in zip(self._sinks, _halves(encoded), strict=True):
            sink.write(box, half)


class DeflatedBlock(NamedTuple):
    """A stretch of a stream, deflated by itself. `nbytes` and `adler` are of the plain bytes."""

    data: bytes
    nbytes: int
    adler: int


class Packer:
    """Appends compressed variables to a file, from pieces that any thread may prepare.

    Imaginary parts follow all the real ones, so they wait in a temporary file. That way the input
    is read once, and what a cast did to it is counted once.
    """

    def __init__(self, file: DiskFile, position: int, level: int, spills: ExitStack) -> None:
        self._file, self._position, self._level, self._spills = file, position, level, spills
        self._start: int | None = None
        self._adler = 1
        self._spill: DiskFile | None = None
        self._waiting: list[tuple[int, int, int]] = []
        self._spilled = 0

    def prepare(self, data: bytes | memoryview) -> DeflatedBlock:
        return DeflatedBlock(deflated_piece(data, self._level), len(data), zlib.adler32(data))

    def append(self, piece: DeflatedBlock) -> None:
        if self._start is None:
            self._start, self._adler = self._position, 1
            self._put(bytes(8) + _ZLIB_HEADER)
        self._put(piece.data)
        self._adler = _adler_join(self._adler, piece.adler, piece.nbytes)

    def append_bytes(self, data: bytes) -> None:
        if data:
            self.append(self.prepare(data))

    def hold(self, piece: DeflatedBlock) -> None:
        if self._spill is None:
            folder = os.path.dirname(self._file.name) or "."
            self._spill = self._spills.enter_context(temporary_file(folder, 0))
        self._spill.write_at(self._spilled, piece.data)
        self._spilled += len(piece.data)
        self._waiting.append((len(piece.data), piece.nbytes, piece.adler))

    def append_held(self) -> None:
        offset = 0
        for length, nbytes, adler in self._waiting:
            assert self._spill
            self._spill.read_into(offset, data := memoryview(bytearray(length)))
            self.append(DeflatedBlock(bytes(data), nbytes, adler))
            offset += length
        self._waiting, self._spilled = [], 0

    def end_variable(self) -> None:
        assert self._start is not None
        self._put(LAST_BLOCK + self._adler.to_bytes(4, "big"))
        tag = struct.pack("<2I", variables.COMPRESSED, self._position - self._start - 8)
        self._file.write_at(self._start, tag)
        self._file.truncate(self._position)
        self._start = None

    def _put(self, data: bytes) -> None:
        self._file.write_at(self._position, data)
        self._position += len(data)


def _adler_join(first: int, second: int, second_nbytes: int) -> int:
    """The low half is 1 plus the sum of the bytes, and the high half the sum of its history."""
    carried = (first & 0xFFFF) - 1
    low = (carried + (second & 0xFFFF)) % _ADLER_MODULUS
    high = ((first >> 16) + (second >> 16) + carried * second_nbytes) % _ADLER_MODULUS
    return high << 16 | low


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
        return [self._packer.prepare(as_bytes(half).data) for half in _halves(values)]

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
