"""Chunked datasets that we decode ourselves, since the library's one lock allows one thread."""

from __future__ import annotations

import array
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5s

from dltensor.arrays.base import Scratch
from dltensor.arrays.chunked import Cache, ChunkedArray, Piece, pieces
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Sliced
from dltensor.codecs import streams
from dltensor.files.source import Source
from dltensor.files.windows import Window, gathered, steps_of
from dltensor.formats.shared.hdf5 import filters
from dltensor.formats.shared.hdf5.converted import LibraryArray
from dltensor.kernels.bits import as_bytes, swap_bytes
from dltensor.model.box import Box, box_shape, c_strides, tile_counts, unravelled, view_of, whole
from dltensor.model.errors import DamagedError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray


def can_index(dataset: Any, user_block: int) -> bool:
    """Whether the library lists this dataset's chunks correctly."""
    if not hasattr(dataset, "chunk_iter"):
        return False
    if user_block and h5py.version.hdf5_version_tuple < (1, 14, 4):
        return False  # the offsets may leave the user block out
    # Up to 2.0 at least, it mixes the axes up if the only one that can grow is not the first.
    grows = [most == h5s.UNLIMITED for most in dataset.get_space().get_simple_extent_dims(True)]
    return bool(sum(grows) != 1 or grows[0])


class _Stored(NamedTuple):
    """Bit `i` of `skipped` says that filter `i` was not applied to this chunk."""

    offset: int
    nbytes: int
    skipped: int


class _Index:
    """Where the chunks are, in 32 bytes for each."""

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

    def find(self, position: Shape) -> _Stored | None:
        at = self._numbers.searchsorted(number := self._number(position))
        is_there = at < len(self._numbers) and self._numbers[at] == number
        return _Stored(*self._rows[at].tolist()) if is_there else None


class ChunkedDataset(ChunkedArray):
    """`library` is the same dataset. It is asked for the index, and for the fill value."""

    __slots__ = ("_known", "_library")

    def __init__(self, library: LibraryArray, chunk: Shape) -> None:
        super().__init__(library.dtype, library.shape, chunk, bool(library.filters))
        self._library, self._known = library, Cache()

    @property
    def identity(self) -> Hashable | None:
        return self._library.identity

    @property
    def checksum(self) -> str | None:
        return self._library.checksum

    def verify(self) -> None:
        super().verify()
        self._known.clear()
        self._library.verify()

    def written_chunks(self, enough: int) -> int:
        return self._library.written_chunks(enough)

    def written_positions(self, most: int) -> list[Shape] | None:
        try:
            if self._library.element.axes or self.written_chunks(most + 1) > most:
                return None
            return self._known.get("index", 0, self._index).positions()
        except DamagedError:  # which reading will meet in its turn
            return None

    def _index(self) -> _Index:
        with self._library.opened() as dataset:
            rank = dataset.rank  # an array type's axes are never cut
            return _Index(dataset, self.shape[:rank], self.chunk[:rank])

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        index = self._known.get("index", 0, self._index)
        found = {piece.position: index.find(piece.position) for piece in pieces(box, self.chunk)}
        source = gathered(self._library.file.source, (at[:2] for at in found.values() if at))
        self.assemble(functools.partial(self._read_chunk, source, found), box, out, scratch)

    def read_absent(self, piece: Piece, out: NDArray) -> None:
        rank = len(self.shape) - len(self._library.element.axes)

        def fill_value() -> NDArray:
            corner = [axis.start for axis in self.inside(piece.position)[:rank]]
            return Sliced(self._library, tuple(corner)).read_all()

        out[...] = view_of(self._known.get("fill", 0, fill_value), piece.in_chunk[rank:])

    def _read_chunk(
        self,
        source: Source,
        found: dict[Shape, _Stored | None],
        position: Shape,
        box: Box,
        out: NDArray,
        scratch: Scratch,
    ) -> bool:
        if (stored := found[position]) is None:
            return False
        library, inside = self._library, self.inside(position)
        if (
            library.filters
            and stored.nbytes == self.chunk_nbytes
            and box_shape(inside) != self.chunk
        ):
            # A writer can ask that edge chunks go unfiltered, and only the library knows.
            with scratch.array(box_shape(inside), self.dtype) as values:
                library.read(inside, values, scratch)
                out[whole(values.shape)] = values
            return True
        big_endian = library.element.big_endian and self.dtype.itemsize > 1
        with streams.naming(lambda: library.chunk_name(inside)):
            window = Window(source, stored.offset, stored.nbytes, "it")
            if not library.filters:
                streams.check_size(window.size, self.chunk_nbytes)
                plain = StoredArray(window, 0, self.dtype, self.chunk, big_endian=big_endian)
                plain.read(box, out, scratch)
                return True
            applied = [f for at, f in enumerate(library.filters) if not stored.skipped >> at & 1]
            filters.undo(applied, steps_of(window), as_bytes(out))
        if big_endian:
            swap_bytes(out, self.dtype)
        return True
