"""Parses the header of one file. Text that is not UTF-8 keeps its bytes as lone surrogates."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from dltensor.files.source import Source
from dltensor.formats.base import Origin
from dltensor.formats.builtin.gguf import spec
from dltensor.model import limits
from dltensor.model.errors import (
    DamagedError,
    DltError,
    UnknownFormatError,
    UnsupportedError,
)
from dltensor.model.info import Metadata, Shape, checked_shape

_NUMBER_OF = {number.id: number for number in spec.NUMBERS}
_FIRST_READ, _LARGEST_READ = 1 << 16, 1 << 22
# The fewest bytes that one of each can take.
_KEY_BYTES, _TENSOR_BYTES, _STRING_BYTES, _ARRAY_BYTES = 13, 24, 8, 12


class Record(NamedTuple):
    """A row of the tensor table. `shape` is in numpy's order."""

    name: str
    shape: Shape
    type_id: int
    offset: int


class Header:
    """`nbytes` is its size without the padding. A key's origin names its type, if numeric."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.metadata: Metadata = {}
        self.origins: dict[str, Origin] = {}
        self._held, self._start, self._at = b"", 0, 0
        self._what = "the header"
        self._values = self._arrays = 0
        self.big_endian = self._is_big_endian()
        self._order = ">" if self.big_endian else "<"
        self._length_at = struct.Struct(self._order + "Q").unpack_from
        tensors, keys = self._unpack("QQ")
        self._check_room(tensors * _TENSOR_BYTES + keys * _KEY_BYTES)
        limits.TENSORS.check(tensors)
        self._count(keys, arrays=keys)
        for _ in range(keys):
            self._read_key()
        self._what = "the tensor table"
        self.records = [self._record() for _ in range(tensors)]
        self.nbytes, self._held = self._start + self._at, b""

    def _is_big_endian(self) -> bool:
        if not spec.MAGIC.startswith(head := self.source.read(0, min(4, self.source.size))):
            raise UnknownFormatError(f"not a GGUF file: it starts with {head!r}")
        word = self._take(8)[4:]
        big_endian = word[:2] == bytes(2)
        if (version := int.from_bytes(word, "big" if big_endian else "little")) not in (2, 3):
            raise UnsupportedError(f"this is GGUF version {version}; versions 2 and 3 are read")
        return big_endian

    def _read_key(self) -> None:
        self._what = "the metadata"
        key = self._strings(1)[0]
        self._what = f'the metadata "{key[:100]}"'
        if key in self.metadata:
            raise DamagedError(f"damaged: {self._what} is there twice")
        (type_id,) = self._unpack("I")
        if type_id == spec.ARRAY:
            type_id, count = self._unpack("IQ")
            self.metadata[key] = self._items(type_id, count, 1)
        else:
            self.metadata[key] = self._items(type_id, 1, 0)[0]
        if type_id in _NUMBER_OF:
            self.origins[key] = Origin(_NUMBER_OF[type_id].name)

    def _items(self, type_id: int, count: int, depth: int) -> list[Any]:
        limits.NESTING.check(depth)
        if number := _NUMBER_OF.get(type_id):
            width = struct.calcsize(self._order + number.code)
        elif type_id in (spec.STRING, spec.ARRAY):
            width = _STRING_BYTES if type_id == spec.STRING else _ARRAY_BYTES
        else:
            raise DamagedError(f"damaged: {self._what} has the unknown value type {type_id:,}")
        self._check_room(count * width)
        self._count(count if depth else 0, arrays=count if type_id == spec.ARRAY else 0)
        if number:
            return list(self._unpack(f"{count}{number.code}"))
        if type_id == spec.STRING:
            return self._strings(count)
        heads = (self._unpack("IQ") for _ in range(count))
        return [self._items(inner_id, length, depth + 1) for inner_id, length in heads]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary is most of a header, so this loop makes no calls that it can avoid."""
        found: list[str] = []
        held, at, length_at = self._held, self._at, self._length_at
        size = len(held)
        for _ in range(count):
            start = at + 8
            if start <= size and (end := start + length_at(held, at)[0]) <= size:
                text, at = held[start:end], end
            else:
                self._at = at
                text = self._take(*self._unpack("Q"))
                held, at, size = self._held, self._at, len(self._held)
            found.append(text.decode("utf-8", "surrogateescape"))
        self._at = at
        return found

    def _record(self) -> Record:
        name = self._strings(1)[0]
        try:
            (rank,) = self._unpack("I")
            limits.RANK.check(rank)
            *dims, type_id, offset = self._unpack(f"{rank}QIQ")
            return Record(name, checked_shape(dims[::-1]), type_id, offset)
        except DltError as error:
            raise error.locate(name=name[:200]) from None

    def _count(self, values: int, arrays: int) -> None:
        self._values += values
        self._arrays += arrays
        spec.VALUES.check(self._values)
        spec.ARRAYS.check(self._arrays)

    def _check_room(self, nbytes: int) -> None:
        end = self._start + self._at + nbytes
        self.source.require(end, self._what)
        limits.HEADER_BYTES.check(end)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, nbytes: int) -> bytes:
        """Reads grow with the header, whose length is unknown, so a remote file needs few."""
        if self._at + nbytes > len(self._held):
            self._check_room(nbytes)
            self._start, self._at = self._start + self._at, 0
            ahead = min(max(_FIRST_READ, 3 * self._start), _LARGEST_READ)
            ahead = min(ahead, self.source.size - self._start)
            self._held = self.source.read(self._start, max(nbytes, ahead))
        self._at += nbytes
        return self._held[self._at - nbytes : self._at]
