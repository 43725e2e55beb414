"""Datasets as arrays.

Contiguous and chunked data is read straight from the source where possible, since the library's
one lock allows only one thread. The library reads the rest: odd number formats and other filters.
"""

from __future__ import annotations

import array
import math
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np
from h5py import h5d, h5r, h5s, h5t

from dltensor.arrays.base import STREAM, Array, Grid, Scratch
from dltensor.arrays.chunked import CHUNK_BYTES, Cache, ChunkedArray, ChunkSlice, chunk_slices
from dltensor.arrays.entry import Opaque
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.unwritten import MaybeUnwritten
from dltensor.arrays.views import Sliced
from dltensor.codecs import streams
from dltensor.files.source import MemorySource, Source, coalesce_reads, steps_of
from dltensor.formats.shared.hdf5 import filters
from dltensor.formats.shared.hdf5.filters import can_undo
from dltensor.formats.shared.hdf5.library import LIBRARY_ERRORS, File, address_of
from dltensor.formats.shared.hdf5.types import Element, element_of
from dltensor.kernels.bits import as_bytes, swap_bytes
from dltensor.model.box import (
    Box,
    box_shape,
    c_strides,
    tile_count,
    tile_counts,
    unravelled,
    view_of,
    whole,
)
from dltensor.model.errors import DamagedError, DltError
from dltensor.model.info import Shape, checked_shape
from dltensor.model.lazy import NDArray

# Tests shrink this.
HUGE_CHUNK_BYTES = 16 << 20
# Chunks are listed once one in this many has been read, or at once if there are few.
_INDEXED_SHARE, _ALWAYS_INDEXED = 64, 2048


class LibraryArray(MaybeUnwritten):
    """A dataset read through h5py. `chunk` includes the axes of an array type."""

    __slots__ = ("_address", "_reference", "chunk", "element", "file", "filters")

    def __init__(
        self, file: File, dataset: Any, element: Element, shape: Shape, chunk: Shape | None
    ) -> None:
        super().__init__(element.dtype, shape)
        self.file, self.element, self.chunk = file, element, chunk
        self.filters = filters.filters_of(dataset.get_create_plist()) if chunk else ()
        self._reference, self._address = h5r.create(dataset, b".", h5r.OBJECT), address_of(dataset)

    def opened(self) -> AbstractContextManager[Any]:
        return self.file.dataset(self._reference)

    @property
    def unit(self) -> Shape:
        return self.chunk or self.shape

    def written_chunks(self, enough: int) -> int:
        with self.opened() as dataset:
            return int(dataset.get_num_chunks() if self.chunk else dataset.get_storage_size() > 0)

    def written_positions(self, most: int) -> list[Shape] | None:
        if self.element.axes:
            return None  # the fill value is then an array
        try:
            return None if self.written_chunks(most + 1) else []
        except DamagedError:  # which reading will meet in its turn
            return None

    @property
    def grid(self) -> Grid:
        """Huge chunks in C order are read as a stream, since the library caches the latest."""
        if self.chunk and math.prod(self.chunk) * self.dtype.itemsize > HUGE_CHUNK_BYTES:
            sides = tuple(map(min, self.chunk, self.shape))
            first = next((axis for axis, side in enumerate(sides) if side > 1), 0)
            if sides[first + 1 :] == self.shape[first + 1 :]:
                return STREAM
        return Grid(chunk=self.chunk)

    @property
    def identity(self) -> Hashable | None:
        return (self.file, self._address) if self.size else None

    @property
    def checksum(self) -> str | None:
        return filters.checksum_of(self.filters) or self.file.source.checksum

    def verify(self) -> None:
        self.file.source.verify()

    @property
    def read_error(self) -> DltError | None:
        for at, (number, _) in enumerate(self.filters):
            if not filters.is_available(number) and self._was_applied(at):
                return filters.missing_error(number, self.file.source.name)
        return None

    def _was_applied(self, at: int) -> bool:
        """Return whether any chunk went through filter `at`. Writers may skip optional ones."""
        try:
            with self.opened() as dataset:
                return bool(dataset.chunk_iter(lambda c: not c.filter_mask >> at & 1 or None))
        except (AttributeError, DamagedError):
            return True

    def chunk_name(self, inside: Box) -> str:
        """Name the chunk that holds a box as HDF5 does, by the coordinates of its first value."""
        sides = (self.chunk or ())[: len(self.shape) - len(self.element.axes)]
        corner = [axis.start - axis.start % n for axis, n in zip(inside, sides, strict=False)]
        return f"the chunk at {corner}"

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        rank = len(box) - len(self.element.axes)
        if box_shape(box[rank:]) != self.element.axes:  # the library reads only whole elements
            elements = box[:rank] + whole(self.element.axes)
            with scratch.array(box_shape(elements), self.dtype) as values:
                self.read(elements, values, scratch)
                out[...] = view_of(values, box, skip=rank)
            return
        try:
            with self.opened() as dataset:
                self._read_naming_chunk(dataset, box[:rank], out)
        except DamagedError as error:
            raise self.read_error or error from error.__cause__
        if self.element.big_endian and self.dtype.itemsize > 1:
            swap_bytes(out, self.dtype)

    def _read_naming_chunk(self, dataset: Any, box: Box, out: NDArray) -> None:
        try:
            self._read_elements(dataset, box, out)
        except LIBRARY_ERRORS as error:
            where = self._failing_chunk(dataset, box) if self.chunk else None
            detail = f"damaged: {where}: {error}" if where else f"damaged: {error}"
            raise DamagedError(detail, self.file.source.name) from error

    def _failing_chunk(self, dataset: Any, box: Box) -> str | None:
        one = np.empty(self.element.axes, self.dtype.carrier)
        for piece in chunk_slices(box, (self.chunk or ())[: len(box)]):
            starts = (a.start + b.start for a, b in zip(box, piece.in_box, strict=True))
            first = tuple(slice(start, start + 1) for start in starts)
            try:
                self._read_elements(dataset, first, one)
            except LIBRARY_ERRORS:
                return self.chunk_name(first)
        return None

    def _read_elements(self, dataset: Any, box: Box, out: NDArray) -> None:
        in_file = in_memory = h5s.ALL
        if box:
            in_file, in_memory = dataset.get_space(), h5s.create_simple(box_shape(box))
            in_file.select_hyperslab(tuple(axis.start for axis in box), box_shape(box))
        as_type = dataset.get_type()
        if not self.element.verbatim:
            # In the file's byte order: asked to swap too, the library forgets to extend the sign.
            plain = np.dtype(self.dtype.name)
            as_type = h5t.py_create(plain.newbyteorder(">") if self.element.big_endian else plain)
        out.fill(0)  # the library leaves unwritten parts alone when the fill time is "never"
        dataset.read(in_memory, in_file, out, as_type)


def can_index(dataset: Any, user_block: int) -> bool:
    """Return whether the library lists this dataset's chunks correctly."""
    if not hasattr(dataset, "chunk_iter"):
        return False
    if user_block and h5py.version.hdf5_version_tuple < (1, 14, 4):
        return False  # the offsets may leave the user block out
    # Up to 2.0 at least, it mixes the axes up if the only one that can grow is not the first.
    grows = [most == h5s.UNLIMITED for most in dataset.get_space().get_simple_extent_dims(True)]
    return bool(sum(grows) != 1 or grows[0])


class _ChunkInfo(NamedTuple):
    """A chunk's byte range. Bit `i` of `skipped` is set if filter `i` was not applied to it."""

    offset: int
    nbytes: int
    skipped: int


_Chunks: TypeAlias = tuple[Source, dict[Shape, _ChunkInfo | None]]


class _Index:
    """The byte ranges of a dataset's chunks, held in 32 bytes for each."""

    def __init__(self, dataset: Any, shape: Shape, chunk: Shape) -> None:
        self._counts = tile_counts(shape, chunk)
        self._strides = c_strides(self._counts)
        rows = array.array("Q")

        def note(info: Any) -> None:
            corner = info.chunk_offset
            if all(map(int.__lt__, corner, shape)):
                number = self._number(tuple(map(int.__floordiv__, corner, chunk)))
                rows.extend((number, info.byte_offset, info.size, info.filter_mask))

        dataset.chunk_iter(note)
        table = np.frombuffer(rows, np.uint64).reshape(-1, 4)
        order = np.argsort(table[:, 0], kind="stable")
        self._numbers, self._rows = table[order, 0].astype(np.int64), table[order, 1:]
        if (np.diff(self._numbers) == 0).any():
            raise DamagedError("damaged: its index lists a chunk twice")

    def _number(self, position: Shape) -> int:
        return sum(map(int.__mul__, position, self._strides))

    def positions(self) -> list[Shape]:
        return [unravelled(number, self._counts) for number in self._numbers.tolist()]

    def find(self, position: Shape) -> _ChunkInfo | None:
        at = self._numbers.searchsorted(number := self._number(position))
        is_there = at < len(self._numbers) and self._numbers[at] == number
        return _ChunkInfo(*self._rows[at].tolist()) if is_there else None


class ChunkedDataset(ChunkedArray):
    """A dataset whose chunks we decode. `library` supplies its index and its fill value."""

    __slots__ = ("_chunks_read", "_library", "_memo")

    def __init__(self, library: LibraryArray, chunk: Shape) -> None:
        super().__init__(library.dtype, library.shape, chunk, bool(library.filters))
        self._library, self._memo, self._chunks_read = library, Cache(), 0

    @property
    def identity(self) -> Hashable | None:
        return self._library.identity

    @property
    def checksum(self) -> str | None:
        return self._library.checksum

    def verify(self) -> None:
        super().verify()
        self._memo.clear()
        self._library.verify()

    def written_chunks(self, enough: int) -> int:
        return self._library.written_chunks(enough)

    def written_positions(self, most: int) -> list[Shape] | None:
        try:
            if self._library.element.axes or self.written_chunks(most + 1) > most:
                return None
            return self._memo.get("index", 0, self._index).positions()
        except DamagedError:  # which reading will meet in its turn
            return None

    def _index(self) -> _Index:
        with self._library.opened() as dataset:
            rank = dataset.rank  # an array type's axes are never cut
            return _Index(dataset, self.shape[:rank], self.chunk[:rank])

    def _indexed(self, positions: list[Shape]) -> _Chunks:
        index = self._memo.get("index", 0, self._index)
        found = {position: index.find(position) for position in positions}
        spans = (at[:2] for at in found.values() if at)
        return coalesce_reads(self._library.file.source, spans), found

    def _fetched(self, positions: list[Shape]) -> _Chunks | None:
        """Have the library find a few chunks of many, which it does without listing them all.

        It must not decode them, since it takes a chunk that is too short for a whole one.
        """
        self._chunks_read += len(positions)
        least = max(self._chunks_read * _INDEXED_SHARE, _ALWAYS_INDEXED)
        if tile_count(self.shape, self.chunk) <= least:
            return None
        data, found = bytearray(), dict[Shape, _ChunkInfo | None]()
        try:
            with self._library.opened() as dataset:
                for position in positions:
                    corner = tuple(map(int.__mul__, position, self.chunk))[: dataset.rank]
                    skipped, stored = dataset.read_direct_chunk(corner)
                    found[position] = _ChunkInfo(len(data), len(stored), skipped)
                    data += stored
        except (DamagedError, MemoryError):  # or a chunk was never written; the index tells which
            return None
        return MemorySource(memoryview(data), self._library.file.source.name), found

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        positions = [piece.position for piece in chunk_slices(box, self.chunk)]
        source, found = self._fetched(positions) or self._indexed(positions)

        def read_chunk(position: Shape, box: Box, out: NDArray, scratch: Scratch) -> bool:
            if stored := found[position]:
                self._decode(source, stored, self.inside(position), box, out, scratch)
            return stored is not None

        self.assemble(read_chunk, box, out, scratch)

    def read_absent(self, piece: ChunkSlice, out: NDArray) -> None:
        rank = len(self.shape) - len(self._library.element.axes)

        def fill_value() -> NDArray:
            corner = [axis.start for axis in self.inside(piece.position)[:rank]]
            return Sliced(self._library, tuple(corner)).read_all()

        out[...] = view_of(self._memo.get("fill", 0, fill_value), piece.in_chunk[rank:])

    def _decode(
        self,
        source: Source,
        stored: _ChunkInfo,
        inside: Box,
        box: Box,
        out: NDArray,
        scratch: Scratch,
    ) -> None:
        """Fill `out` with `box` of one chunk. `inside` is the part of the array that it holds."""
        library, is_edge = self._library, box_shape(inside) != self.chunk
        if library.filters and stored.nbytes == self.chunk_nbytes and is_edge:
            # A writer can ask that edge chunks go unfiltered, and only the library knows.
            with scratch.array(box_shape(inside), self.dtype) as values:
                library.read(inside, values, scratch)
                out[whole(values.shape)] = values
            return
        big_endian = library.element.big_endian and self.dtype.itemsize > 1
        with streams.naming(lambda: library.chunk_name(inside)):
            window = source.view(stored.offset, stored.nbytes, "it")
            if not library.filters:
                streams.check_size(window.size, self.chunk_nbytes)
                plain = StoredArray(window, 0, self.dtype, self.chunk, big_endian=big_endian)
                plain.read(box, out, scratch)
                return
            applied = [f for at, f in enumerate(library.filters) if not stored.skipped >> at & 1]
            filters.undo(applied, steps_of(window), as_bytes(out))
        if big_endian:
            swap_bytes(out, self.dtype)


def is_elsewhere(settings: Any) -> bool:
    return bool(settings.get_layout() == h5d.VIRTUAL or settings.get_external_count())


def open_dataset(dataset: Any, file: File, label: object = None) -> Array | Opaque:
    """Return the values of a dataset, given its low-level id, or what it holds instead of numbers.

    `label` names the dtype of opaque bytes. Call this within `file.explaining()`.
    """
    element, settings = element_of(dataset.get_type(), label), dataset.get_create_plist()
    if is_elsewhere(settings):  # first, since even a virtual dataset's shape comes from them
        return Opaque("dataset stored in other files, which are not followed")
    if dataset.shape is None:
        return Opaque("dataset with no dataspace")
    if isinstance(element, Opaque):
        return element._replace(shape=dataset.shape)
    layout = settings.get_layout()
    shape = checked_shape(dataset.shape + element.axes)
    nbytes = math.prod(shape) * element.dtype.itemsize
    # After a user block, a dataset that was never written claims an offset all the same.
    is_written = layout == h5d.CONTIGUOUS and 0 < nbytes == dataset.get_storage_size()
    if is_written and element.verbatim and (offset := dataset.get_offset()) is not None:
        return StoredArray(file.source, offset, element.dtype, shape, big_endian=element.big_endian)
    chunk = settings.get_chunk() + element.axes if layout == h5d.CHUNKED else None
    array = LibraryArray(file, dataset, element, shape, chunk)
    is_ours = element.verbatim and can_undo(array.filters) and can_index(dataset, file.user_block)
    if chunk and is_ours and math.prod(chunk) * element.dtype.itemsize <= CHUNK_BYTES.most:
        return ChunkedDataset(array, chunk)
    return array
