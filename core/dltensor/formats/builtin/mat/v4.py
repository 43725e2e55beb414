"""Version 4: matrices one after another, with no header or padding.

    i32 kind, rows, columns, whether complex, name length; name and NUL; real part; [imaginary]

The decimal digits of `kind` are the number format (0 little-endian, 1 big-endian), zero, the stored
type, and 0 for numbers, 1 for text or 2 for sparse. Every number is of class double. A sparse
matrix is a table of row, column, real part and perhaps imaginary part, counted from 1, whose last
line is the shape.
"""

from __future__ import annotations

import math

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import cast_lossless
from dltensor.arrays.sparse import read_span, sparse_entry
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Sliced, stack
from dltensor.files.source import Cursor
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.mat.variables import TEXT, column_major, of_class
from dltensor.model import limits
from dltensor.model.box import Box
from dltensor.model.dtype import DTYPES, FLOAT64, INT64
from dltensor.model.errors import DamagedError, located
from dltensor.model.info import Other, Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.storage import COO

_STORED = ("float64", "float32", "int32", "int16", "uint16", "uint8")
_NUMBERS, _TEXT, _SPARSE = range(3)
_KINDS = {
    (order, base + 10 * digit + what): (DTYPES[name], what)
    for order, base in (("<", 0), (">", 1000))
    for digit, name in enumerate(_STORED)
    for what in (_NUMBERS, _TEXT, _SPARSE)
}


def byte_order(head: bytes) -> str | None:
    """Return "<" or ">" if the file starts as a v4 matrix does, and otherwise None."""
    if len(head) >= 4 and ("<", int.from_bytes(head[:4], "little")) in _KINDS:
        return "<"
    return ">" if (">", int.from_bytes(head[:4], "big")) in _KINDS else None


def read(file: Input, order: str) -> Contents:
    source, contents, cursor = file.source, file.contents, Cursor(file.source)
    while (start := cursor.position) < source.size:
        kind, *dims, is_complex, length = cursor.unpack(f"{order}5I", "a variable's header")
        if (order, kind) not in _KINDS or is_complex > 1 or not 0 < length < 1 << 12:
            raise DamagedError(f"damaged: there is no MATLAB v4 variable at byte {start:,}")
        name = cursor.take(length, "a variable's name").partition(b"\0")[0].decode("latin-1")
        dtype, what = _KINDS[order, kind]
        with located(name=name):
            shape = checked_shape(dims)
            offset = cursor.skip(dtype.nbytes(math.prod(shape)) * (1 + is_complex), "the data")
            first = StoredArray(source, offset, dtype, shape, big_endian=order == ">")
            if what == _TEXT:
                contents.others.append(Other(name, TEXT))
                limits.TENSORS.check(len(contents.others))
            else:
                contents.add(_sparse(name, first) if what else _dense(name, first, is_complex))
    return contents


def _nth_array(first: StoredArray, number: int, shape: Shape) -> Array:
    """Return array `number` of several that have `shape`, and lie end to end from `first`."""
    offset = first.offset + number * first.dtype.nbytes(math.prod(shape))
    return StoredArray(first.source, offset, first.dtype, shape, big_endian=first.big_endian)


def _dense(name: str, first: StoredArray, is_complex: int) -> Entry:
    def stored(shape: Shape) -> Array:
        return of_class(FLOAT64, *(_nth_array(first, at, shape) for at in range(1 + is_complex)))

    return Entry.dense(name, column_major(first.shape, stored))


def _sparse(name: str, table: StoredArray) -> Entry:
    lines, width = table.shape
    if not lines or width not in (3, 4):
        raise DamagedError(f"damaged: a sparse matrix is stored as {shape_text(table.shape)}")
    columns = [_nth_array(table, at, (lines,)) for at in range(width)]
    coords = [cast_lossless(column, INT64) for column in columns[:2]]
    shape = checked_shape(int(read_span(axis, lines - 1, lines, Scratch())[0]) for axis in coords)
    data = of_class(FLOAT64, *(Sliced(column, slice(-1)) for column in columns[2:]))
    indices = stack([_from_zero(Sliced(axis, slice(-1))) for axis in coords])
    return sparse_entry(name, COO, shape, {"data": data, "indices": indices})


def _from_zero(indices: Array) -> Array:
    def less_one(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        out[...] = blocks[0] - 1

    return Map(less_one, [indices], indices.dtype, indices.shape)
