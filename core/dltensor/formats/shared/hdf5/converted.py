"""Datasets that only the library can read: odd number formats, and filters other than ours."""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from h5py import h5r, h5s, h5t

from dltensor.arrays.base import STREAM, Grid, Scratch
from dltensor.arrays.chunked import pieces
from dltensor.arrays.unwritten import MaybeUnwritten
from dltensor.formats.shared.hdf5 import filters
from dltensor.formats.shared.hdf5.library import LIBRARY_ERRORS, File, address_of
from dltensor.formats.shared.hdf5.types import Element
from dltensor.kernels.bits import swap_bytes
from dltensor.model.box import Box, box_shape, view_of, whole
from dltensor.model.errors import DamagedError, DltError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray

# Tests shrink this.
HUGE_CHUNK_BYTES = 16 << 20


class LibraryArray(MaybeUnwritten):
    """Read by one thread at a time. `chunk` includes the axes of an array type."""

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
        """The library keeps its latest chunk, so huge ones that lie in order need no box each."""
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
    def obstacle(self) -> DltError | None:
        for at, (number, _) in enumerate(self.filters):
            if not filters.is_available(number) and self._was_applied(at):
                return filters.lack_of(number, self.file.source.name)
        return None

    def _was_applied(self, at: int) -> bool:
        """A writer skips an optional filter that it lacks, or that gains nothing."""
        try:
            with self.opened() as dataset:
                return bool(dataset.chunk_iter(lambda c: not c.filter_mask >> at & 1 or None))
        except (AttributeError, DamagedError):
            return True

    def chunk_name(self, inside: Box) -> str:
        """HDF5 knows a chunk by the coordinates of its first value."""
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
                self._read_or_blame(dataset, box[:rank], out)
        except DamagedError as error:
            raise self.obstacle or error from error.__cause__
        if self.element.big_endian and self.dtype.itemsize > 1:
            swap_bytes(out, self.dtype)

    def _read_or_blame(self, dataset: Any, box: Box, out: NDArray) -> None:
        try:
            self._read_elements(dataset, box, out)
        except LIBRARY_ERRORS as error:
            where = self._chunk_at_fault(dataset, box) if self.chunk else None
            detail = f"damaged: {where}: {error}" if where else f"damaged: {error}"
            raise DamagedError(detail, self.file.source.name) from error

    def _chunk_at_fault(self, dataset: Any, box: Box) -> str | None:
        one = np.empty(self.element.axes, self.dtype.carrier)
        for piece in pieces(box, (self.chunk or ())[: len(box)]):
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
