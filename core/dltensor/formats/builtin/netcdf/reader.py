"""Reads NetCDF-3, in which everything is big-endian.

    file       "CDF", the variant, the number of records, dimensions, attributes, variables, data
    list       a tag, a count, and the items
    variable   name, the numbers of its dimensions, attributes, type, size, offset

Variables whose first dimension is the unlimited one are interleaved, a row of each in each record.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from dltensor.arrays.base import PLAIN, STREAM, Array, Grid, Scratch
from dltensor.arrays.entry import Attribute, Entry, Opaque
from dltensor.arrays.fixed_width import bytes_dtype, items_of
from dltensor.arrays.stored import StoredArray
from dltensor.codecs.text import decode_label
from dltensor.files.source import Cursor, Source
from dltensor.formats.base import Contents, Input
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, view_of
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import DamagedError, located, wrong_format
from dltensor.model.info import Shape, checked_shape
from dltensor.model.lazy import NDArray, np

_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_CHAR = bytes_dtype(1)
# By their numbers from 1, with their codes in `struct`. Those from uint8 on came with CDF-5.
_TYPE_NAMES = "int8 char int16 int32 float32 float64 uint8 uint16 uint32 int64 uint64"
_TYPES = dict(enumerate(zip(_TYPE_NAMES.split(), "bshifdBHIqQ", strict=True), 1))
# Records up to this long are cheaper to read whole than a row at a time.
_NEAR_BYTES, _STEP_BYTES = 8 << 10, 1 << 20


class _Variable(NamedTuple):
    name: str
    dims: list[tuple[str, int]]
    attributes: dict[str, Attribute]
    dtype: DType
    offset: int

    @property
    def has_records(self) -> bool:
        return bool(self.dims) and not self.dims[0][1]

    @property
    def row_nbytes(self) -> int:
        return math.prod(length for _, length in self.dims[1:]) * self.dtype.itemsize


class _Header:
    def __init__(self, source: Source, variant: int) -> None:
        self._cursor = Cursor(source, 4)
        self._count, self._offset = ">Q" if variant == 5 else ">I", ">I" if variant == 1 else ">Q"

    def count(self, what: str) -> int:
        return self._cursor.integer(self._count, what)

    def _bytes(self, nbytes: int, what: str) -> bytes:
        self._cursor.source.require(end := self._cursor.position + nbytes, what)
        limits.HEADER_BYTES.check(end)
        return self._cursor.take(nbytes + -nbytes % 4, what)[:nbytes]

    def names(self, tag: int, what: str) -> Iterator[str]:
        """Yield the name of each item of a list, for the caller to read the rest."""
        found, count = self._cursor.integer(">I", what), self.count(what)
        if found != tag and (found or count):
            raise DamagedError(f"damaged: {what} have the tag {found}, and not {tag}")
        self._cursor.source.require(self._cursor.position + 8 * count, what)
        limits.TENSORS.check(count)
        for _ in range(count):
            yield decode_label(self._bytes(self.count("a name"), "a name"))

    def _type(self) -> tuple[DType, str]:
        if (number := self._cursor.integer(">I", "a type")) not in _TYPES:
            raise DamagedError(f"damaged: there is no type {number}")
        return DTYPES.get(_TYPES[number][0], _CHAR), _TYPES[number][1]

    def attributes(self) -> dict[str, Attribute]:
        found = {}
        for name in self.names(_ATTRIBUTES, "the attributes"):
            (dtype, code), count = self._type(), self.count("an attribute")
            data = self._bytes(count * dtype.itemsize, f'the attribute "{name}"')
            if dtype is _CHAR:
                found[name] = Attribute(decode_label(data.replace(b"\0", b"")))
            else:
                values = list(struct.unpack(f">{count}{code}", data))
                found[name] = Attribute(values[0] if count == 1 else values, dtype.name)
        return found

    def variable(self, name: str, dims: list[tuple[str, int]]) -> _Variable:
        limits.RANK.check(rank := self.count("its rank"))
        numbers = [self.count("its dimensions") for _ in range(rank)]
        if any(n >= len(dims) or (at and not dims[n][1]) for at, n in enumerate(numbers)):
            raise DamagedError(
                "damaged: it has a dimension that is unknown, or unlimited and not first"
            )
        attributes, (dtype, _) = self.attributes(), self._type()
        self.count("its size")  # which is padded, and wrong from 4 GiB on
        offset = self._cursor.integer(self._offset, "its offset")
        if offset < self._cursor.position:
            raise DamagedError(f"damaged: its data would start in the header, at byte {offset:,}")
        return _Variable(name, [dims[n] for n in numbers], attributes, dtype, offset)


def read(file: Input) -> Contents:
    if file.head[:4] not in (b"CDF\1", b"CDF\2", b"CDF\5"):
        raise wrong_format("a NetCDF file", file.head)
    header, contents, source = _Header(file.source, file.head[3]), file.contents, file.source
    records = header.count("the number of records")
    dims = [
        (name, header.count("a length")) for name in header.names(_DIMENSIONS, "the dimensions")
    ]
    contents.groups[""], variables = header.attributes(), []
    for name in header.names(_VARIABLES, "the variables"):
        with located(name=name):
            variables.append(header.variable(name, dims))
    contents.unlimited = {name for name, length in dims if not length}
    rows = [each.row_nbytes for each in variables if each.has_records]
    stride = rows[0] if len(rows) == 1 else sum(nbytes + -nbytes % 4 for nbytes in rows)
    if (
        rows and records == (1 << (64 if file.head[3] == 5 else 32)) - 1
    ):  # it was written as a stream
        first = min(each.offset for each in variables if each.has_records)
        records = -(-max(source.size - first, 0) // stride)
    for each in variables:
        shape = checked_shape(length or records for _, length in each.dims)
        with located(name=each.name):
            if each.has_records and len(rows) > 1 and records > 1:
                array: Array = _Interleaved(source, each.offset, stride, each.dtype, shape)
            else:
                offset = each.offset if all(shape) else 0
                array = StoredArray(source, offset, each.dtype, shape, big_endian=True)
        names = tuple(name for name, _ in each.dims) or None
        if each.dtype is _CHAR:
            items = items_of("strings", array, "S1")
            contents.add_named(each.name, Opaque("strings", shape, items, names, each.attributes))
        else:
            contents.add(Entry(each.name, shape, array, dims=names, attributes=each.attributes))
    return contents


class _Interleaved(Array):
    """A variable whose rows are `stride` bytes apart."""

    __slots__ = ("_offset", "_source", "_stride")

    def __init__(
        self, source: Source, offset: int, stride: int, dtype: DType, shape: Shape
    ) -> None:
        super().__init__(dtype, shape)
        self._source, self._offset, self._stride = source, offset, stride
        self._row(shape[0] - 1)  # which must lie within the file

    def _row(self, number: int) -> StoredArray:
        at = self._offset + number * self._stride
        return StoredArray(self._source, at, self.dtype, self.shape[1:], big_endian=True)

    @property
    def grid(self) -> Grid:
        return STREAM if self._source.sequential else PLAIN

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        rows = range(box[0].start, box[0].stop)
        if self._stride > _NEAR_BYTES:
            for at, number in enumerate(rows):
                self._row(number).read(
                    box[1:], out[at : at + 1].reshape(box_shape(box[1:])), scratch
                )
            return
        step, stored = _STEP_BYTES // self._stride, np.dtype(self.dtype.carrier).newbyteorder(">")
        for at in range(0, len(rows), step):
            first, count = self._row(rows[at]), len(rows[at : at + step])
            data = self._source.read(first.offset, (count - 1) * self._stride + first.nbytes)
            values = np.ndarray(
                (count, first.size), stored, data, 0, (self._stride, stored.itemsize)
            )
            out[at : at + count] = view_of(values.reshape(count, *first.shape), box, skip=1)
