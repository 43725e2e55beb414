"""Sinks that several formats and jobs share. Bytes are written little-endian, in C order."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dltensor.arrays.base import PLAIN, STREAM, Array, Grid, Sink
from dltensor.files.output import DiskFile
from dltensor.kernels.bits import as_bytes, copy_array, group_size, pack
from dltensor.model.box import Box, runs, view_of
from dltensor.model.lazy import NDArray, np

if TYPE_CHECKING:
    from dltensor.codecs.deflate import BlockJoiner, DeflatedBlock
    from dltensor.files.zip.writer import ZipWriter


class FileSink(Sink):
    """A plain range of a file, with sub-byte values one to a byte. Takes any box at any time."""

    def __init__(self, file: DiskFile, offset: int, array: Array) -> None:
        self.file, self.offset, self._shape = file, offset, array.shape

    def write(self, box: Box, encoded: NDArray) -> None:
        _, length, starts = runs(box, self._shape)
        view, width = as_bytes(encoded).data, encoded.itemsize
        for number, start in enumerate(starts):
            run = view[number * length * width : (number + 1) * length * width]
            self.file.write_at(self.offset + start * width, run)


class PackedFileSink(Sink):
    """A range of a file for sub-byte values, which boxes may cut in the middle of a byte."""

    grid = STREAM

    def __init__(self, file: DiskFile, offset: int, array: Array) -> None:
        self._file, self._offset, self._bits = file, offset, array.dtype.bits
        self._left_over = np.empty(0, np.uint8)

    def write(self, box: Box, encoded: NDArray) -> None:
        values = np.concatenate([self._left_over, encoded.reshape(-1)])
        cut = len(values) - len(values) % group_size(self._bits)
        self._put(values[:cut])
        self._left_over = values[cut:].copy()

    def finish(self) -> None:
        self._put(self._left_over)

    def _put(self, values: NDArray) -> None:
        packed = pack(values, self._bits)
        self._file.write_at(self._offset, packed.data)
        self._offset += len(packed)


class MemorySink(Sink):
    """A numpy array of carriers."""

    def __init__(self, target: NDArray) -> None:
        self._target = target

    def window(self, box: Box) -> NDArray | None:
        part = view_of(self._target, box)
        return part if part.flags.c_contiguous else None

    def write(self, box: Box, encoded: NDArray) -> None:
        copy_array(view_of(self._target, box), encoded)


class CallbackSink(Sink):
    """Calls `take(box, values)`. With the grid `STREAM`, the boxes come one by one in C order."""

    def __init__(self, take: Callable[[Box, NDArray], object], grid: Grid = PLAIN) -> None:
        self._take, self.grid = take, grid

    def write(self, box: Box, encoded: NDArray) -> None:
        self._take(box, encoded)


class MemberSink(Sink):
    """One member of a zip, which holds `preamble` and then the values."""

    grid = STREAM
    is_ordered = True

    def __init__(self, archive: ZipWriter, name: str, preamble: bytes = b"") -> None:
        self._archive, self._name, self._preamble = archive, name, preamble
        self._data: BlockJoiner | None = None

    def encode(self, box: Box, values: NDArray) -> DeflatedBlock:
        return self._archive.deflater.block(as_bytes(values).data)

    def write(self, box: Box, encoded: DeflatedBlock) -> None:
        self._begun().append(encoded)

    def finish(self) -> None:
        self._archive.end(self._begun())

    def _begun(self) -> BlockJoiner:
        if self._data is None:
            self._data = self._archive.begin(self._name)
            self._data.append(self._archive.deflater.block(self._preamble))
        return self._data
