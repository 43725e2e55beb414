"""Version 5: after the header, one element for each variable, plain or in a zlib stream.

    element  u32 type, u32 length, data padded to 8; or u16 type, u16 length, 4 bytes of data
    matrix   an element of these elements: flags and class, dimensions, name, and then
      numbers  real part, [imaginary part]
      sparse   row indices, column pointers, real part, [imaginary part]
      struct   length of a field's name, the names, a matrix for each field of each element

Listing inflates only the start of a dense variable, but the indices of a sparse one and nearly all
of a struct, since their later headers lie behind data.
"""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from dltensor.arrays.base import Array
from dltensor.arrays.derived import DeferredArray
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.formulas import cast_lossless
from dltensor.arrays.sparse import sparse_entry
from dltensor.arrays.stored import StoredArray, Unreadable, Zeros
from dltensor.files.inflate import SeekPoints, ZlibStream
from dltensor.files.source import Cursor
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.mat import variables
from dltensor.formats.builtin.mat.variables import Fields, column_major, complex_type, of_class
from dltensor.model import limits
from dltensor.model.dtype import BOOL, FLOAT64, UINT8, DType
from dltensor.model.errors import DamagedError, TruncatedError, located
from dltensor.model.info import Other, Shape, checked_shape
from dltensor.model.storage import CSC

_NOT_NUMBERS = {
    variables.CHAR: variables.TEXT,
    variables.FUNCTION: variables.FUNCTION_HANDLE,
}
_LONGEST_NAME, _MOST_NAME_BYTES = 1 << 12, 1 << 24
_QUICK_TO_VERIFY = 1 << 20


def read(file: Input, order: str) -> Contents:
    source, contents = file.source, file.contents
    if source.size == variables.HEADER_NBYTES:
        raise TruncatedError("truncated or empty: the file ends after its header, with no variable")
    (objects_at,) = struct.unpack_from(f"{order}Q", file.head, 116)
    cursor, seek_points = Cursor(source, variables.HEADER_NBYTES), SeekPoints()
    fields = Fields(source.size)
    while (start := cursor.position) < source.size:
        what = f"the variable at byte {start:,}"
        code, nbytes = cursor.unpack(f"{order}2I", what)
        if code not in (variables.MATRIX, variables.COMPRESSED) or not nbytes:
            raise DamagedError(f"damaged: {what} is {nbytes:,} bytes of element type {code}")
        source.require(end := cursor.position + nbytes, what)
        stream = ZlibStream(source, start + 8, nbytes, seek_points)
        elements = _Elements(cursor, end, order)
        variable = _Variable(fields, f"(variable at byte {start})", nbytes)
        if start != objects_at:  # the objects' data; each object is listed as its own variable
            for found in variable.read(elements, stream if code == variables.COMPRESSED else None):
                if isinstance(found, Entry):
                    contents.add(found)
                elif isinstance(found, _Cells):
                    contents.add_named(*found)
                else:
                    contents.others.append(found)
            limits.TENSORS.check(len(contents.others))
        cursor.position = end
    return contents


class _InflatingCursor(Cursor):
    """A cursor that stops reading ahead at damage, so that the headers before it still show."""

    most_ahead = Cursor.least_ahead  # what is read ahead has to be inflated

    def take(self, nbytes: int, what: str) -> bytes:
        try:
            return super().take(nbytes, what)
        except DamagedError:
            self.least_ahead = self.most_ahead = 0
            return super().take(nbytes, what)


class _Element(NamedTuple):
    code: int
    offset: int
    nbytes: int


class _Elements:
    """Steps through the elements of one matrix, which ends at `end`."""

    __slots__ = ("cursor", "end", "order", "position")

    def __init__(self, cursor: Cursor, end: int, order: str) -> None:
        self.cursor, self.position, self.end, self.order = cursor, cursor.position, end, order

    def next(self, what: str) -> _Element:
        self.cursor.position = at = self.position
        self._require(at + 8, what)
        code, nbytes = self.cursor.unpack(f"{self.order}2I", what)
        if 0 < code >> 16 <= 4:
            self.position += 8
            return _Element(code & 0xFFFF, at + 4, code >> 16)
        self._require(at + 8 + nbytes, what)
        self.position += 8 + nbytes + -nbytes % 8
        return _Element(code, at + 8, nbytes)

    def _require(self, end: int, what: str) -> None:
        if end > self.end:
            raise DamagedError(f"damaged: {what} would end {end - self.end:,} bytes too late")

    def inside(self, what: str) -> _Elements:
        element = self.next(what)
        if element.code != variables.MATRIX:
            raise DamagedError(f"damaged: {what} has element type {element.code}, not a matrix")
        return _Elements(self.cursor, element.offset + element.nbytes, self.order)

    def raw(self, what: str, most: int = _LONGEST_NAME) -> bytes:
        _, self.cursor.position, nbytes = self.next(what)
        if nbytes > most:
            raise DamagedError(f"damaged: {what} would take {nbytes:,} bytes")
        return self.cursor.take(nbytes, what)

    def integers(self, what: str, least: int) -> tuple[int, ...]:
        raw = self.raw(what)
        if len(raw) % 4 or len(raw) < 4 * least:
            raise DamagedError(f"damaged: {what} cannot be {len(raw)} bytes long")
        return struct.unpack(f"{self.order}{len(raw) // 4}i", raw)

    def array(self, element: _Element, shape: Shape | None = None) -> StoredArray:
        """Return the element's first values in `shape`, or by default all of them as a vector."""
        if (dtype := variables.DTYPE_OF_ELEMENT.get(element.code)) is None:
            raise DamagedError(f"damaged: its numbers have the unknown type {element.code}")
        shape = shape or (element.nbytes // dtype.itemsize,)
        if dtype.nbytes(count := math.prod(shape)) > element.nbytes:
            raise _size_error(element, dtype, count)
        source, big_endian = self.cursor.source, self.order == ">"
        return StoredArray(source, element.offset, dtype, shape, big_endian=big_endian)

    def exact(self, what: str, shape: Shape) -> Array:
        """Return the next element's values, which must fill `shape` exactly."""
        array = self.array(element := self.next(what), shape)
        if array.nbytes != element.nbytes:
            raise _size_error(element, array.dtype, array.size)
        return array


def _size_error(element: _Element, dtype: DType, count: int) -> DamagedError:
    return DamagedError(f"damaged: it has {element.nbytes:,} bytes for {count:,} {dtype} values")


def _name(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="surrogateescape")


class _Head(NamedTuple):
    """A matrix's header. `dtype` is that of the class or of each complex part, if numeric."""

    name: str
    shape: Shape
    kind: int
    dtype: DType | None
    is_complex: bool

    @staticmethod
    def read(elements: _Elements) -> _Head:
        flags = elements.integers("its flags", 2)[0]
        kind = flags & 0xFF
        dims = () if kind == variables.OPAQUE else elements.integers("its shape", 1)
        dtype = FLOAT64 if kind == variables.SPARSE else variables.DTYPE_OF_CLASS.get(kind)
        is_complex = bool(flags & variables.IS_COMPLEX)
        if dtype and flags & variables.IS_LOGICAL and not is_complex:
            dtype = BOOL
        return _Head(_name(elements.raw("its name")), checked_shape(dims), kind, dtype, is_complex)


class _Cells(NamedTuple):
    name: str
    found: Opaque


def _dense_cells(count: int, elements: _Elements) -> list[Array]:
    """Return a cell array's cells, or none as soon as one is not a dense array of numbers."""
    cells: list[Array] = []
    for _ in range(count):
        inner = elements.inside("a cell")
        if inner.position == inner.end:
            cells.append(Zeros(FLOAT64, (0, 0)))
        elif (head := _Head.read(inner)).dtype and head.kind != variables.SPARSE:
            cells.append(_dense("", head, inner).data)
        else:
            return []
    return cells


class _Variable:
    """The parser of one variable. A damaged one is listed as unreadable, and the rest go on.

    It is listed as plain bytes if the damage comes before its dtype and shape.
    """

    def __init__(self, fields: Fields, name: str, nbytes: int) -> None:
        self._fields, self._name = fields, name
        self._dtype_and_shape: tuple[DType, Shape] = UINT8, (nbytes,)

    def read(self, elements: _Elements, stream: ZlibStream | None) -> list[Entry | Other | _Cells]:
        try:
            if stream:
                _, nbytes = struct.unpack(f"{elements.order}2I", stream.read(0, 8))
                stream.require(8 + nbytes, "the variable")
                stream.size = 8 + nbytes
                whole = _Elements(_InflatingCursor(stream), stream.size, elements.order)
                elements = whole.inside("the variable")
            head = _Head.read(elements)
            self._name = head.name or self._name
            if head.dtype:
                dtype = complex_type(head.dtype) if head.is_complex else head.dtype
                self._dtype_and_shape = dtype, head.shape
            found = list(self._matrix(self._name, head, elements, 0))
            # Nobody will read what is not a tensor, yet it may be a tensor with a damaged class.
            is_unread = not any(isinstance(each, Entry) for each in found)
            if stream and is_unread and stream.size <= _QUICK_TO_VERIFY:
                stream.verify()
        except (DamagedError, variables.TooManyFieldsError) as error:
            place = "" if error.name in (None, self._name) else f' (in "{error.name}")'
            error = type(error)(error.detail + place, error.path)  # with no traceback to hold
            return [Entry.dense(self._name, Unreadable(*self._dtype_and_shape, error))]
        return found

    def _matrix(
        self, name: str, head: _Head, elements: _Elements, depth: int
    ) -> Iterator[Entry | Other | _Cells]:
        if head.dtype:
            yield (_sparse if head.kind == variables.SPARSE else _dense)(name, head, elements)
        elif head.kind == variables.STRUCT:
            yield from self._struct(name, head.shape, elements, depth + 1)
        elif head.kind == variables.CELL:
            count = math.prod(head.shape)
            cells = _dense_cells(count, elements) if self._fields.has_room(count) else []
            yield _Cells(name, variables.cell_array(head.shape, cells))
        elif head.kind in _NOT_NUMBERS:
            yield Other(name, _NOT_NUMBERS[head.kind])
        elif head.kind in (variables.OBJECT, variables.OPAQUE):
            if head.kind == variables.OPAQUE:
                elements.raw("its kind of object")
            yield Other(name, f"{_name(elements.raw('its class'))} object")
        else:
            raise DamagedError(f"damaged: it has the unknown class {head.kind}")

    def _struct(
        self, name: str, shape: Shape, elements: _Elements, depth: int
    ) -> Iterator[Entry | Other | _Cells]:
        limits.NESTING.check(depth)
        fields = _field_names(elements, self._fields)
        if not fields or 0 in shape:
            yield Other(name, variables.EMPTY_STRUCT)
        if 8 * len(fields) * math.prod(shape) > max(elements.end - elements.position, 0):
            raise DamagedError(f"damaged: it is too short for {math.prod(shape):,} elements")
        for field in self._fields.names(name, shape, fields):
            with located(name=field):
                inner = elements.inside("a field")
                if inner.position == inner.end:  # how MATLAB stores [] in a field never set
                    yield Entry.dense(field, Zeros(FLOAT64, (0, 0)))
                else:
                    yield from self._matrix(field, _Head.read(inner), inner, depth)


def _field_names(elements: _Elements, fields: Fields) -> list[str]:
    """Read a struct's field names. Old versions cut them short; number repeats as SciPy does."""
    width = elements.integers("the length of its field names", 1)[0]
    raw = elements.raw("its field names", _MOST_NAME_BYTES)
    if raw and (width <= 0 or len(raw) % width):
        raise DamagedError(f"damaged: {len(raw):,} bytes do not divide into names of {width:,}")
    fields.check_room(len(raw) // max(width, 1))
    names, seen = [], Counter[str]()
    for name in (_name(raw[at : at + width]) for at in range(0, len(raw), max(width, 1))):
        names.append(f"_{seen[name]}_{name}" if name in seen else name)
        seen[name] += 1
    return names


def _dense(name: str, head: _Head, elements: _Elements) -> Entry:
    def stored(shape: Shape) -> Array:
        assert head.dtype
        real = elements.exact("its data", shape)
        if not head.is_complex:
            return of_class(head.dtype, real)
        real, position = cast_lossless(real, dtype := head.dtype), elements.position

        def imaginary() -> Array:  # its own header lies behind all of the real part
            rest = _Elements(Cursor(elements.cursor.source, position), elements.end, elements.order)
            return cast_lossless(rest.exact("its imaginary part", shape), dtype)

        if not real.size:
            return of_class(dtype, real, real)
        return of_class(dtype, real, DeferredArray(real, shape, imaginary))

    return Entry.dense(name, column_major(head.shape, stored))


def _sparse(name: str, head: _Head, elements: _Elements) -> Entry:
    """Parse a sparse matrix. Its parts may have room to spare; the last pointer is the count."""
    assert head.dtype
    rows = elements.next("its row indices")
    indptr = elements.array(elements.next("its column pointers"), (head.shape[-1] + 1,))
    width = indptr.dtype.itemsize
    elements.cursor.position = indptr.offset + indptr.nbytes - width
    last = elements.cursor.take(width, "its column pointers")
    count = int.from_bytes(last, "big" if indptr.big_endian else "little")
    indices, halves = elements.array(rows, (count,)), []
    for _ in range(1 + head.is_complex):
        values = elements.next("its data")
        # MATLAB labels the bytes of a logical matrix as doubles.
        if head.dtype == BOOL and values.nbytes in (count, elements.array(rows).size):
            values = values._replace(code=variables.ELEMENT_OF[UINT8])
        halves.append(elements.array(values, (count,)))
    parts = {"data": of_class(head.dtype, *halves), "indices": indices, "indptr": indptr}
    return sparse_entry(name, CSC, head.shape, parts)
