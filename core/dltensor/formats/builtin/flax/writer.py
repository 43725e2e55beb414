"""Nests names on their dots, and writes the bytes that Flax would for that tree."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import Any

from dltensor.arrays.base import Move, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import FileSink
from dltensor.files.output import DiskFile
from dltensor.files.source import Extent
from dltensor.formats import base
from dltensor.formats.builtin.flax.markers import ARRAY, CHUNKED, MARKERS, NUMBERS, TRUE, ChunkIndex
from dltensor.model import limits
from dltensor.model.dtype import DType
from dltensor.model.errors import CollisionError, UnsupportedError
from dltensor.model.info import Shape

# Flax cuts longer arrays into chunks of this size, since msgpack's lengths have 32 bits.
CHUNK_BYTES = 1 << 30
_CHUNKS = limits.Limit("the number of 1 GiB chunks in one array", 1 << 16)
_UNSIGNED = [(marker, layout) for marker, layout in NUMBERS.items() if layout[1].isupper()]


@functools.lru_cache(maxsize=1024)
def _head(family: str, length: int) -> bytes:
    forms = [(marker, form) for marker, (kind, form) in MARKERS.items() if kind == family]
    return _shortest(forms, length)


def _shortest(forms: Any, number: int) -> bytes:
    for marker, form in forms:
        if form == number:
            return bytes([marker])
        if isinstance(form, str) and number < 1 << 8 * struct.calcsize(form):
            return bytes([marker]) + struct.pack(form, number)
    raise AssertionError(f"msgpack has no room for {number}")


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else _shortest(_UNSIGNED, value)


def _text(text: str) -> bytes:
    data = text.encode()
    return _head("text", len(data)) + data


def _array_head(dtype: DType, shape: Shape, nbytes: int) -> bytes:
    fields = _head("list", 3) + _head("list", len(shape)) + b"".join(map(_number, shape))
    fields += _text(dtype.name) + _head("bytes", nbytes)
    return _head("extension", len(fields) + nbytes) + bytes([ARRAY]) + fields


class Writer(base.Writer):
    def lay_out(self) -> int:
        # The msgpack between the arrays, by offset; and the offset and size of every chunk.
        self._headers: list[tuple[int, bytes]] = []
        self._arrays: list[tuple[Entry, list[tuple[int, int]]]] = []
        self._pending, self._offset = bytearray(), 0
        self._lay_out_map(self._tree())
        return self._offset

    def _tree(self) -> dict[str, Any]:
        root: dict[str, Any] = {}
        entries = self.contents.entries
        for name, entry in entries.items():
            *parents, last = keys = name.split(".")
            if CHUNKED in keys:
                raise UnsupportedError(f"Flax reserves {CHUNKED}; use --rename", name=name)
            if len(keys) > limits.NESTING.most - 2:  # chunks take two more levels
                detail = f"its dots would nest it {len(keys):,} deep; use --rename"
                raise UnsupportedError(detail, name=name)
            node = root
            for depth, key in enumerate(parents, 1):
                if (parent := ".".join(keys[:depth])) in entries:
                    raise CollisionError(
                        f'Flax nests names on their dots, so "{parent}" would be both a tensor '
                        "and the map that holds this one; use --rename",
                        name=name,
                    )
                node = node.setdefault(key, {})
            node[last] = entry
        return root

    def _lay_out_map(self, node: dict[str, Any]) -> None:
        self._pending += _head("map", len(node))
        for key, child in node.items():
            self._pending += _text(key)
            if isinstance(child, dict):
                self._lay_out_map(child)
            else:
                self._arrays.append((child, list(self._lay_out_array(child))))

    def _lay_out_array(self, entry: Entry) -> Iterator[tuple[int, int]]:
        dtype, nbytes = entry.dtype, entry.data.memory_nbytes
        if nbytes <= CHUNK_BYTES:
            yield self._reserve(dtype, entry.shape, nbytes)
            return
        self._pending += _head("map", 3) + _text(CHUNKED) + bytes([TRUE])
        self._pending += _text("shape") + _head("map", len(entry.shape))
        for axis, dim in enumerate(entry.shape):
            self._pending += _text(str(axis)) + _number(dim)
        starts = range(0, nbytes, CHUNK_BYTES)
        _CHUNKS.check(len(starts))
        self._pending += _text("chunks") + _head("map", len(starts))
        for number, start in enumerate(starts):
            self._pending += _text(str(number))
            length = min(CHUNK_BYTES, nbytes - start)
            yield self._reserve(dtype, (length // dtype.itemsize,), length)

    def _reserve(self, dtype: DType, shape: Shape, nbytes: int) -> tuple[int, int]:
        header = bytes(self._pending + _array_head(dtype, shape, nbytes))
        self._headers.append((self._offset, header))
        self._pending.clear()
        self._offset += len(header) + nbytes
        return self._offset - nbytes, nbytes

    def write(self, file: DiskFile, move: Move) -> None:
        file.truncate(self.nbytes)
        for offset, header in self._headers:
            file.write_at(offset, header)
        move(
            Transfer(entry.name, entry.data, FileSink(_ChunkedFile(file, chunks), 0, entry.data))
            for entry, chunks in self._arrays
        )


class _ChunkedFile(DiskFile):
    """One array's chunks as a file of their own, so that kernel copies and casts still apply."""

    def __init__(self, file: DiskFile, chunks: list[tuple[int, int]]) -> None:
        super().__init__(file.fd, file.name)
        self._file, self._index = file, ChunkIndex(chunks)

    def write_at(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        for target, part in self._index.split(offset, len(data)):
            self._file.write_at(target, memoryview(data)[part])

    def write_directly(self, offset: int, piece: memoryview) -> None:
        self.write_at(offset, piece)  # since in the real file it is not aligned

    def copy_from(self, extent: Extent, offset: int) -> None:
        for target, part in self._index.split(offset, extent.nbytes):
            piece = Extent(extent.file, extent.offset + part.start, part.stop - part.start)
            self._file.copy_from(piece, target)
