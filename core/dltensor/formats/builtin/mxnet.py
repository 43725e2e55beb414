"""MXNet's NDArray list (`.params`, `.nd`): little-endian, with no padding, index or checksum.

    file    u64 0x112, u64 0, u64 count, records, u64 name count (0 or count), names
    name    u64 length, UTF-8
    shape   i32 rank, i64 for each axis
    V2, V3  u32 magic, i32 storage type, [shape of the values], shape, i32 device type and id,
            i32 dtype, [i32 dtype and shape of each index array], values, [index arrays]
    V1      u32 magic, shape, device, dtype, values
    V0      u32 rank, u32 for each axis, device, dtype, values

The parts in brackets are for sparse arrays. Specification: `NDArray::Load` in MXNet's source.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import TypeVar

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry, with_int64_indices
from dltensor.arrays.stored import StoredArray, Zeros
from dltensor.files.source import Cursor
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.model import limits
from dltensor.model.dtype import DTYPES, INT64, DType
from dltensor.model.errors import DamagedError, DltError, wrong_format
from dltensor.model.info import Other, Shape, checked_shape
from dltensor.model.storage import CSR, DENSE, ROW_SPARSE, StorageType
from dltensor.model.units import abbreviate

_T = TypeVar("_T")

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_CPU = (1, 0)

# The code of a storage type or dtype is its index here.
_STYPES = (DENSE, ROW_SPARSE, CSR)
_DTYPES = tuple(
    DTYPES[name]
    for name in (
        *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
        *("int16", "uint16", "uint32", "uint64", "bfloat16"),
    )
)
_ONLY_IN_MXNET_2 = _DTYPES[8:12]
_INDEX_ARRAYS = {DENSE: (), ROW_SPARSE: ("indices",), CSR: ("indptr", "indices")}
_UNFILLED_ROWS = limits.Limit("the number of rows in csr arrays that store no indptr", 1 << 28)


def read(file: Input) -> Contents:
    cursor = Cursor(file.source)
    magic, _, count = cursor.unpack("<3Q", "the header")
    if magic != _LIST_MAGIC:
        raise wrong_format("an MXNet file", file.head)
    limits.TENSORS.check(count)
    records, unfilled_rows = [], 0
    for number in range(count):
        records.append((record := _RecordReader(cursor, number, count)).read())
        _UNFILLED_ROWS.check(unfilled_rows := unfilled_rows + record.unfilled_rows)
    names = _names(cursor, count)
    contents = Contents(nameless=not names)
    for name, entry in zip(names or map(str, range(count)), records, strict=True):
        if entry:
            contents.add(entry.renamed(name))
        else:
            contents.others.append(Other(name, "placeholder with no values"))
    return contents


def _names(cursor: Cursor, count: int) -> list[str]:
    named = cursor.integer("<Q", "the name count")
    if named not in (0, count):
        raise DamagedError(f"damaged: there are {count:,} arrays but {named:,} names")
    return cursor.take_names(named)


class _RecordReader:
    """The parser of one array. Names come last in the file, so messages give only its number."""

    def __init__(self, cursor: Cursor, number: int, count: int) -> None:
        self._cursor, self._number, self._count = cursor, number, count
        self._what, self.unfilled_rows = f"array {number + 1:,} of {count:,}", 0

    def read(self) -> Entry | None:
        version = self._cursor.integer("<I", self._what)
        stype = self._choice(_STYPES, "storage type") if version in (_V2, _V3) else DENSE
        if stype != DENSE:
            self._dims()  # the values' shape, which MXNet may write before it knows it
        dims = self._dims() if version in (_V1, _V2, _V3) else self._axes(version, "I")
        if dims is None or (version == _V3 and -1 in dims):
            return None
        if not dims and version != _V3 and not (version == _V2 and self._scalar_follows()):
            return None
        shape = checked_shape(dims)
        self._cursor.skip(8, self._what)  # the device that it lived on
        dtype = self._choice(_DTYPES, "dtype")
        if stype == DENSE:
            return Entry.dense("", self._array(dtype, shape))
        return self._sparse(stype, dtype, shape)

    def _sparse(self, stype: StorageType, dtype: DType, shape: Shape) -> Entry:
        layouts = {
            role: (self._choice(_DTYPES, "dtype"), checked_shape(self._dims() or ()))
            for role in _INDEX_ARRAYS[stype]
        }
        stored = math.prod(layouts["indices"][1])
        data_shape = checked_shape((stored, *shape[1:]) if stype == ROW_SPARSE else (stored,))
        parts = {"data": self._array(dtype, data_shape)}
        parts |= {role: self._array(*layout) for role, layout in layouts.items()}
        if stype == CSR and shape and not stored and parts["indptr"].shape == (0,):
            parts["indptr"] = Zeros(INT64, (shape[0] + 1,))  # allocated, but never filled
            self.unfilled_rows = shape[0]
        return sparse_entry(self._what, stype, shape, parts)

    def _scalar_follows(self) -> bool:
        """Return whether a V2 record of rank 0 has a value.

        Rank 0 means "no array" there, yet MXNet 1.9 also writes scalars so.
        """
        ahead = Cursor(self._cursor.source, self._cursor.position)
        if self._number + 1 < self._count:
            return ahead.integer("<I", self._what) not in (_V1, _V2, _V3)
        try:
            _names(ahead, self._count)
        except DltError:
            return True
        return ahead.position != ahead.source.size

    def _dims(self) -> tuple[int, ...] | None:
        rank = self._cursor.integer("<i", self._what)
        return None if rank == -1 else self._axes(rank, "q")

    def _axes(self, rank: int, letter: str) -> tuple[int, ...]:
        if not 0 <= rank < 1 << 16:
            raise DamagedError(f"damaged: {self._what} does not start with a known record")
        limits.RANK.check(rank)
        return self._cursor.unpack(f"<{rank}{letter}", self._what)

    def _choice(self, choices: tuple[_T, ...], what: str) -> _T:
        number = self._cursor.integer("<i", self._what)
        if not 0 <= number < len(choices):
            raise DamagedError(f"damaged: {self._what} has the unknown {what} {number}")
        return choices[number]

    def _array(self, dtype: DType, shape: Shape) -> Array:
        offset = self._cursor.skip(dtype.nbytes(math.prod(shape)), self._what)
        return StoredArray(self._cursor.source, offset, dtype, shape)


class Writer(ContiguousWriter):
    def lay_out(self) -> int:
        self._entries = [self._normalize(entry) for entry in self.contents.entries.values()]
        scalars = [entry.name for entry in self._entries if not entry.shape]
        # MXNet loads either V3 records or older ones, by its mode, so a file must not mix them.
        self._version = _V3 if scalars else _V2
        if scalars:
            self.warn(
                f"0-d tensors ({abbreviate(scalars)}) need V3 records: call mx.npx.set_np() first"
            )
        if wide := [entry.name for entry in self._entries if entry.dtype in _ONLY_IN_MXNET_2]:
            self.warn(
                f"only MXNet 2 loads the dtype of {abbreviate(wide)}; for MXNet 1, use --cast"
            )

        names = [entry.name.encode() for entry in self._entries]
        if self.contents.nameless and all(b"%d" % at == name for at, name in enumerate(names)):
            names = []
        self._footer = struct.pack("<Q", len(names))
        self._footer += b"".join(struct.pack("<Q", len(name)) + name for name in names)
        records = sum(len(self._preamble(entry)) + entry.nbytes for entry in self._entries)
        self.header = struct.pack("<3Q", _LIST_MAGIC, 0, len(self._entries))
        return len(self.header) + records + len(self._footer)

    def _normalize(self, entry: Entry) -> Entry:
        """Give a sparse entry int64 indices and no repeats, of which MXNet would keep only one."""
        return entry if entry.stype == DENSE else with_int64_indices(self.canonical(entry, "MXNet"))

    def _preamble(self, entry: Entry) -> bytes:
        fields = struct.pack("<Ii", self._version, _STYPES.index(entry.stype))
        if entry.stype != DENSE:
            fields += _pack_shape(entry.data.shape)
        fields += _pack_shape(entry.shape) + struct.pack("<3i", *_CPU, _DTYPES.index(entry.dtype))
        for role in _INDEX_ARRAYS[entry.stype]:
            fields += struct.pack("<i", _DTYPES.index(INT64)) + _pack_shape(entry.parts[role].shape)
        return fields

    def parts(self) -> Iterator[bytes | tuple[str, Array]]:
        for entry in self._entries:
            yield self._preamble(entry)
            for role in ("data", *_INDEX_ARRAYS[entry.stype]):
                yield entry.name, entry.parts[role]
        yield self._footer


def _pack_shape(shape: Shape) -> bytes:
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)
