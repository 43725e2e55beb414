"""Parses the header of one file, and holds the constants that reading and writing share.

Text that is not UTF-8 keeps its bytes as lone surrogates.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from dltensor.arrays.entry import Attribute
from dltensor.files.source import Cursor, Source
from dltensor.model import limits
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import DamagedError, UnsupportedError, located, wrong_format
from dltensor.model.info import Shape, checked_shape
from dltensor.model.limits import Limit

MAGIC = b"GGUF"
ALIGNMENT_KEY, USUAL_ALIGNMENT = "general.alignment", 32
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

# In memory a value takes up to forty times its stored size. Real files have under a million.
VALUES = Limit("the number of metadata values", 10_000_000)
ARRAYS = Limit("the number of metadata keys and nested arrays", 500_000)

_TENSOR_TYPES = (
    "0 float32  1 float16  2 q4_0  3 q4_1  6 q5_0  7 q5_1  8 q8_0  9 q8_1  10 q2_k  11 q3_k  "
    "12 q4_k  13 q5_k  14 q6_k  15 q8_k  16 iq2_xxs  17 iq2_xs  18 iq3_xxs  19 iq1_s  20 iq4_nl  "
    "21 iq3_s  22 iq2_s  23 iq4_xs  24 int8  25 int16  26 int32  27 int64  28 float64  29 iq1_m  "
    "30 bfloat16  34 tq1_0  35 tq2_0  39 mxfp4  40 nvfp4  41 q1_0  42 q2_0"
)
DTYPE_OF = {int(id_): DTYPES[name] for id_, name in map(str.split, _TENSOR_TYPES.split("  "))}
ID_OF = {dtype: id_ for id_, dtype in DTYPE_OF.items()}

STRING, ARRAY = 8, 9
# The fewest bytes that one of each can take.
_KEY_BYTES, _TENSOR_BYTES, _STRING_BYTES, _ARRAY_BYTES = 13, 24, 8, 12


class Number(NamedTuple):
    """A type of metadata value. `code` is the struct module's."""

    id: int
    name: str
    code: str


NUMBERS = (
    Number(0, "uint8", "B"),
    Number(1, "int8", "b"),
    Number(2, "uint16", "H"),
    Number(3, "int16", "h"),
    Number(4, "uint32", "I"),
    Number(5, "int32", "i"),
    Number(6, "float32", "f"),
    Number(7, "bool", "?"),
    Number(10, "uint64", "Q"),
    Number(11, "int64", "q"),
    Number(12, "float64", "d"),
)
_NUMBER_OF = {number.id: number for number in NUMBERS}


def padded(nbytes: int, alignment: int) -> int:
    return nbytes + -nbytes % alignment


class Record(NamedTuple):
    """A row of the tensor table. `shape` is in numpy's order, and `dtype` None if unknown."""

    name: str
    shape: Shape
    type_id: int
    offset: int
    dtype: DType | None


class Header(Cursor):
    """A file's metadata and tensor table. `nbytes` is their size without the padding."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.attributes: dict[str, Attribute] = {}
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
        self.nbytes, self.held = self.position, b""

    def _is_big_endian(self) -> bool:
        if not MAGIC.startswith(head := self.source.read(0, min(4, self.source.size))):
            raise wrong_format("a GGUF file", head)
        word = self._take(8)[4:]
        big_endian = word[:2] == bytes(2)
        if (version := int.from_bytes(word, "big" if big_endian else "little")) not in (2, 3):
            raise UnsupportedError(f"this is GGUF version {version}; versions 2 and 3 are read")
        return big_endian

    def _read_key(self) -> None:
        self._what = "the metadata"
        key = self._strings(1)[0]
        self._what = f'the metadata "{key[:100]}"'
        if key in self.attributes:
            raise DamagedError(f"damaged: {self._what} is there twice")
        (type_id,) = self._unpack("I")
        if type_id == ARRAY:
            type_id, count = self._unpack("IQ")
            value = self._items(type_id, count, 1)
        else:
            value = self._items(type_id, 1, 0)[0]
        number = _NUMBER_OF.get(type_id)
        self.attributes[key] = Attribute(value, number.name if number else None)

    def _items(self, type_id: int, count: int, depth: int) -> list[Any]:
        limits.NESTING.check(depth)
        if number := _NUMBER_OF.get(type_id):
            width = struct.calcsize(self._order + number.code)
        elif type_id in (STRING, ARRAY):
            width = _STRING_BYTES if type_id == STRING else _ARRAY_BYTES
        else:
            raise DamagedError(f"damaged: {self._what} has the unknown value type {type_id:,}")
        self._check_room(count * width)
        self._count(count if depth else 0, arrays=count if type_id == ARRAY else 0)
        if number:
            return list(self._unpack(f"{count}{number.code}"))
        if type_id == STRING:
            return self._strings(count)
        heads = (self._unpack("IQ") for _ in range(count))
        return [self._items(inner_id, length, depth + 1) for inner_id, length in heads]

    def _strings(self, count: int) -> list[str]:
        """Read strings. A vocabulary is most of a header, so the loop avoids calls."""
        found: list[str] = []
        held, at, length_at = self.held, self.position - self.base, self._length_at
        size = len(held)
        for _ in range(count):
            start = at + 8
            if start <= size and (end := start + length_at(held, at)[0]) <= size:
                text, at = held[start:end], end
            else:
                self.position = self.base + at
                text = self._take(*self._unpack("Q"))
                held, at, size = self.held, self.position - self.base, len(self.held)
            found.append(text.decode("utf-8", "surrogateescape"))
        self.position = self.base + at
        return found

    def _record(self) -> Record:
        name = self._strings(1)[0]
        with located(name=name[:200]):
            (rank,) = self._unpack("I")
            limits.RANK.check(rank)
            *dims, type_id, offset = self._unpack(f"{rank}QIQ")
            return Record(name, checked_shape(dims[::-1]), type_id, offset, DTYPE_OF.get(type_id))

    def _count(self, values: int, arrays: int) -> None:
        self._values += values
        self._arrays += arrays
        VALUES.check(self._values)
        ARRAYS.check(self._arrays)

    def _check_room(self, nbytes: int) -> None:
        end = self.position + nbytes
        self.source.require(end, self._what)
        limits.HEADER_BYTES.check(end)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, nbytes: int) -> bytes:
        if self.position + nbytes > self.base + len(self.held):
            self._check_room(nbytes)
        return self.take(nbytes, self._what)
