"""TVM's parameter dictionary (`save_param_dict`): little-endian, with no padding or version.

    file    u64 magic, u64 0, u64 count, names, u64 count, tensors
    name    u64 length, UTF-8
    tensor  u64 magic, u64 0, i32 device type and id, i32 rank, DLPack's u8 code, u8 bits and
            u16 lanes, i64 for each axis, i64 byte count, values

TVM 0.21 gave new meanings to the type codes from 6 on, and nothing in a file says which it uses.
Specification: `SaveParams` and `SaveDLTensor` in TVM's source.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.derived import Checked, Map
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.stored import StoredArray, Unreadable
from dltensor.files.source import Cursor
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.kernels.bits import as_bytes, without_spare_bits
from dltensor.model import limits
from dltensor.model.box import Box
from dltensor.model.dtype import BOOL, DTYPES, NUMERIC
from dltensor.model.errors import DamagedError, UnsupportedError, located, wrong_format
from dltensor.model.info import checked_shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.units import abbreviate

_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_TENSOR_HEAD = "<2Q3iBBH"
_CPU = (1, 0)

# By code and bits. Before 0.23, bool was a one-bit uint; it took a byte all the same.
_DTYPE_OF = {(dtype.code, dtype.bits): dtype for dtype in NUMERIC} | {
    (1, 1): BOOL,
    (8, 4): DTYPES["float4_e2m1fn"],  # in 0.20
}
# Its code was float8_e5m2's up to 0.20, and any byte is a value of both.
_E3M4 = DTYPES["float8_e3m4"]


def read(file: Input) -> Contents:
    cursor = Cursor(file.source)
    if not struct.pack("<Q", _LIST_MAGIC).startswith(file.head[:8]):
        raise wrong_format("a TVM file", file.head)
    _, _, named = cursor.unpack("<3Q", "the header")
    limits.TENSORS.check(named)
    names = cursor.take_names(named)
    if (count := cursor.integer("<Q", "the tensor count")) != len(names):
        raise DamagedError(f"damaged: there are {count:,} tensors but {len(names):,} names")
    contents = file.contents
    for name in names:
        with located(name=name):
            contents.add_named(name, _array(cursor))
    file.source.require_end(cursor.position, "the last tensor")
    if ambiguous := _ambiguous_names(contents):
        contents.warnings.append(
            f"{abbreviate(ambiguous)}: type code 7 is taken as {_E3M4}, "
            "but means float8_e5m2 if TVM 0.20 or older wrote the file"
        )
    return contents


def _array(cursor: Cursor) -> Array | Opaque:
    """Parse the next tensor. One of an unknown type code is an `Opaque`."""
    start = cursor.position
    magic, _, _, _, rank, code, bits, lanes = cursor.unpack(_TENSOR_HEAD, "its header")
    if magic != _TENSOR_MAGIC or rank < 0 or not lanes:
        raise DamagedError(f"damaged: byte {start:,} does not start a tensor")
    limits.RANK.check(rank)
    *dims, nbytes = cursor.unpack(f"<{rank}qQ", "its header")
    shape = checked_shape(dims)
    # TVM counts a whole byte for each narrower value, and nothing for lanes.
    needed = math.prod(shape) * ((bits + 7) // 8)
    if nbytes not in (needed, needed * lanes):
        raise DamagedError(
            f"damaged: {shape_text(shape)} of {bits}-bit values needs {needed:,} bytes, "
            f"but it has {nbytes:,}"
        )
    offset = cursor.skip(nbytes, "the data")
    if (dtype := _DTYPE_OF.get((code, bits))) is None:
        return Opaque(f"tensor of unknown type code {code} with {bits} bits")
    if lanes > 1:
        shape = checked_shape((*shape, lanes))
    if nbytes < needed * lanes:
        detail = f"TVM saved only {nbytes:,} bytes of this tensor of {lanes}-lane vectors"
        return Unreadable(dtype, shape, UnsupportedError(detail, cursor.source.name))
    if dtype.bits < 8:
        detail = f"TVM packs {dtype} in more than one way, and the file does not say which"
        return Unreadable(dtype, shape, UnsupportedError(detail, cursor.source.name))
    array = StoredArray(cursor.source, offset, dtype, shape)
    return _checked_bool(array, code) if dtype == BOOL else array


def _ambiguous_names(contents: Contents) -> list[str]:
    """Return the names of tensors of code 7, unless another code shows the newer numbering."""
    entries = contents.entries.values()
    if any(entry.dtype.bits == 8 and (entry.dtype.code or 0) > 7 for entry in entries):
        return []
    return [entry.name for entry in entries if entry.dtype == _E3M4]


def _checked_bool(array: Array, code: int) -> Array:
    """Make reading raise for a byte over 1: each code of bool has also meant another type."""

    def check(_: Box, values: NDArray, __: Scratch) -> None:
        if (most := int(as_bytes(values).max())) > 1:
            other = "packed bits" if code == 1 else "float8_e4m3fn from TVM 0.20 or older"
            raise UnsupportedError(
                f"its type code {code} means bool, yet it holds the byte {most}, so it may "
                f"be {other}; -x leaves it out"
            )

    return Checked(array, check)


def _zero_or_one(array: Array) -> Array:
    """Return bools as 0 or 1. Other formats allow any byte, which here would look like float8."""

    def clear(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        out[...] = without_spare_bits(blocks[0], BOOL)

    return Map(clear, [array], BOOL, array.shape)


class Writer(ContiguousWriter):
    def lay_out(self) -> int:
        entries = self.contents.entries.values()
        if ambiguous := _ambiguous_names(self.contents):
            self.warn(f"TVM 0.20 and older would take {abbreviate(ambiguous)} for float8_e5m2")
        if empty := [entry.name for entry in entries if not entry.nbytes and entry.shape[0]]:
            self.warn(
                f"TVM cannot load {abbreviate(empty)}: an empty tensor needs a first axis of 0"
            )
        names = (entry.name.encode() for entry in entries)
        self.header = struct.pack("<3Q", _LIST_MAGIC, 0, len(entries))
        self.header += b"".join(struct.pack("<Q", len(name)) + name for name in names)
        self.header += struct.pack("<Q", len(entries))
        return len(self.header) + sum(len(_preamble(entry)) + entry.nbytes for entry in entries)

    def parts(self) -> Iterator[bytes | tuple[str, Array]]:
        for name, entry in self.contents.entries.items():
            yield _preamble(entry)
            yield name, _zero_or_one(entry.data) if entry.dtype == BOOL else entry.data


def _preamble(entry: Entry) -> bytes:
    rank, dtype = len(entry.shape), entry.dtype
    head = struct.pack(_TENSOR_HEAD, _TENSOR_MAGIC, 0, *_CPU, rank, dtype.code, dtype.bits, 1)
    return head + struct.pack(f"<{rank}qQ", *entry.shape, entry.nbytes)
