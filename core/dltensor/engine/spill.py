"""A temporary file of tiles, which is written with boxes of one shape and read with another."""

from __future__ import annotations

import math

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.chunked import chunk_slices
from dltensor.arrays.sinks import FileSink
from dltensor.arrays.stored import StoredArray
from dltensor.files.output import DiskFile
from dltensor.model.box import Box, box_shape, c_strides, tile_count, tile_counts
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np


class TiledFile(Array):
    """Room for the values of `like`. Each tile is one range of the file, padded at the edges."""

    def __init__(self, file: DiskFile, like: Array, tile: Shape) -> None:
        super().__init__(like.dtype, like.shape)
        self._file, self._tile = file, tile
        nbytes = math.prod(tile) * like.dtype.itemsize
        self._strides = [n * nbytes for n in c_strides(tile_counts(like.shape, tile))]
        file.truncate(tile_count(like.shape, tile) * nbytes)

    def _tile_at(self, position: Shape) -> StoredArray:
        offset = sum(map(int.__mul__, position, self._strides))
        return StoredArray(self._file, offset, self.dtype, self._tile)

    def write(self, box: Box, values: NDArray) -> None:
        for position, in_tile, in_box in chunk_slices(box, self._tile):
            tile, part = self._tile_at(position), np.ascontiguousarray(values[in_box])
            FileSink(self._file, tile.offset, tile).write(in_tile, part)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for position, in_tile, in_box in chunk_slices(box, self._tile):
            if (part := out[in_box]).flags.c_contiguous:
                self._tile_at(position).read(in_tile, part, scratch)
                continue
            with scratch.array(box_shape(in_tile), self.dtype) as values:
                self._tile_at(position).read(in_tile, values, scratch)
                part[...] = values
