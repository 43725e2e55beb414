"""TensorFlow's checkpoints and the variables of a SavedModel: `PREFIX.index` and its data files.

The index is a sorted table in LevelDB's layout. Its keys are names, and its values are protobuf
messages that say where the values lie. A partitioned variable has a further key for each slice.

    file    data blocks, a block of their handles, and a footer with that block's handle
    block   entries, the offsets of restarts, their count; then a compression byte and a checksum
    entry   varints: bytes shared with the last key, new bytes, value bytes; then those bytes
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import StoredArray
from dltensor.codecs.checksums import crc32c
from dltensor.codecs.text import decode_label
from dltensor.files.filesystem import Folder
from dltensor.files.source import MemorySource, Source, SourceView, steps_of
from dltensor.formats.base import Contents, Input, OpenFile
from dltensor.formats.shared.protobuf import FIXED32, VARINT, Span, Wire, decode_varint, tag
from dltensor.formats.shared.ranks import assembled, data_files
from dltensor.formats.signatures import SSTABLE_MAGIC
from dltensor.model import limits
from dltensor.model.box import Box, box_shape
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import (
    DamagedError,
    MissingPartError,
    TruncatedError,
    UnsupportedError,
    UsageError,
    located,
)
from dltensor.model.info import Other, Shape, checked_shape, shape_text
from dltensor.model.units import abbreviate
from dltensor.threads import new_lock

_FOOTER_BYTES, _STRING = 48, 7
_NUMBERS = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8"}
_NUMBERS |= {8: "complex64", 9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16"}
_NUMBERS |= {18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"}
_NUMBERS |= {24: "float8_e5m2", 25: "float8_e4m3fn"}
_SAVED_MODEL = "variables/variables.index"


class _Record(NamedTuple):
    """A `BundleEntryProto`. Each slice has a start and a length for each axis; -1 is all."""

    dtype: int
    shape: Shape
    file: int
    offset: int
    nbytes: int
    checksum: int
    slices: list[list[tuple[int, int]]]


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    found = []
    for _ in range(count):
        value, at = decode_varint(data, at)
        found.append(value)
    return found, at


def _block(source: Source, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    limits.HEADER_BYTES.check(size)
    data = source.read(offset, size + 5, "a block of the index")
    if _masked(crc32c(data[:-4])) != int.from_bytes(data[-4:], "little"):
        raise DamagedError(f"damaged: the block at byte {offset:,} fails its checksum")
    if data[size]:
        raise UnsupportedError("its index is compressed, which is not read")
    end, at, key = size - 4 * (1 + int.from_bytes(data[size - 4 : size], "little")), 0, b""
    while at < end:
        (shared, new, length), at = _varints(data, at, 3)
        key, at = key[:shared] + data[at : at + new], at + new + length
        if at > end:
            raise IndexError
        yield key, data[at - length : at]


def _table(source: Source) -> dict[bytes, bytes]:
    footer = source.read(max(source.size - _FOOTER_BYTES, 0), _FOOTER_BYTES, "the footer")
    if not footer.endswith(SSTABLE_MAGIC):
        raise TruncatedError("truncated: the footer is missing; the copy may be incomplete")
    table, ledger, end = {}, limits.NameLedger(), 0
    try:
        for _, handle in _block(source, *_varints(footer, 0, 4)[0][2:]):
            offset, size = _varints(handle, 0, 2)[0]
            if offset < end:
                raise IndexError
            end = offset + size + 1
            for key, value in _block(source, offset, size):
                ledger.charge(len(key))
                table[key] = value
    except IndexError:
        raise DamagedError("damaged: an entry of its index passes the end of its block") from None
    return table


def _numbers(wire: Wire, span: Span) -> dict[int, int]:
    fields = wire.fields(*span)
    return {key >> 3: wire.integer(start, end) for key, start, end in fields if key & 7 == VARINT}


def _record(message: bytes) -> _Record:
    wire = Wire(MemorySource(memoryview(message), "an entry of the index"))

    def inner(span: Span, number: int) -> list[Span]:
        return [Span(start, end) for key, start, end in wire.fields(*span) if key == tag(number)]

    numbers, crc = _numbers(wire, wire.whole), wire.last(wire.whole, tag(6, FIXED32))
    sides = (_numbers(wire, side) for shape in inner(wire.whole, 2) for side in inner(shape, 2))
    extents = ((_numbers(wire, e) for e in inner(each, 1)) for each in inner(wire.whole, 7))
    dtype, file, offset, nbytes = (numbers.get(n, 0) for n in (1, 3, 4, 5))
    if min(file, offset, nbytes) < 0:
        raise DamagedError("damaged: its place in the data is negative")
    return _Record(
        dtype,
        checked_shape(side.get(1, 0) for side in sides),
        file,
        offset,
        nbytes,
        int.from_bytes(b"".join(wire.take(*span) for span in crc.values()), "little"),
        [[(extent.get(1, 0), extent.get(2, -1)) for extent in each] for each in extents],
    )


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Return a slice's key, in which numbers have as many leading ones as they have bytes."""
    key = b"\0" + name + b"\0\1" + (bytes([1, len(extents) & 255]) if extents else b"\0")
    for number in itertools.chain(*extents):
        length = number.bit_length() // 7 + 1
        key += (
            b"\x7f" if number < 0 else (number | ((1 << length) - 1) << 7 * length).to_bytes(length)
        )
    return key


class _Summed(SourceView):
    """One tensor's bytes. Their checksum is kept up while they are read in order."""

    __slots__ = ("_crc", "_done", "_lock", "_recorded")
    checksum = "crc32c"

    def __init__(self, file: Source, record: _Record) -> None:
        super().__init__(file, record.offset, record.nbytes)
        self._recorded, self._crc, self._done, self._lock = record.checksum, 0, 0, new_lock()

    def read_into(self, offset: int, out: memoryview) -> None:
        super().read_into(offset, out)
        with self._lock:
            if offset == self._done:
                self._crc, self._done = crc32c(out, self._crc), offset + len(out)

    def verify(self) -> None:
        for _ in steps_of(SourceView(self, self._done, self.size - self._done)):
            pass
        if self._done < self.size:  # another thread has read a different step meanwhile
            self.verify()
        elif _masked(self._crc) != self._recorded:
            raise DamagedError("damaged: the data fails its CRC-32C", self.name)


def read(file: Input) -> Contents:
    contents, table = file.contents, _table(file.source)
    header = Wire(MemorySource(memoryview(table.pop(b"", b"")), file.path))
    settings, prefix = _numbers(header, header.whole), file.name.removesuffix(".index")
    limits.TENSORS.check(count := settings.get(1, 1))
    records = {key: _record(message) for key, message in table.items()}
    sizes: dict[int, int] = dict.fromkeys(range(count), 0)
    for record in (record for record in records.values() if not record.slices):
        if record.file not in sizes:
            raise DamagedError(f"damaged: it names the data file {record.file:,} of {count:,}")
        sizes[record.file] = max(sizes[record.file], record.offset + record.nbytes)
    named = {f"{prefix}.data-{at:05}-of-{count:05}": size for at, size in sizes.items()}
    files = list(data_files(file.folder, named, contents, file.resources).values())

    def stored(record: _Record | None, dtype: DType, shape: Shape) -> Array:
        if record is None or record.slices or record.nbytes != dtype.nbytes(math.prod(shape)):
            raise DamagedError(f"damaged: the index has no entry of {dtype} {shape_text(shape)}")
        is_big = settings.get(2) == 1
        return StoredArray(_Summed(files[record.file], record), 0, dtype, shape, big_endian=is_big)

    for key, record in ((key, each) for key, each in records.items() if key[:1] != b"\0"):
        name = decode_label(key)
        if record.dtype not in _NUMBERS:
            kind = (
                "strings"
                if record.dtype == _STRING
                else f"tensor of TensorFlow's type {record.dtype}"
            )
            contents.others.append(Other(name, kind))
            continue
        dtype, shape = DTYPES[_NUMBERS[record.dtype]], record.shape
        with located(name=name):
            boxes = [(_box(extents, shape), _slice_key(key, extents)) for extents in record.slices]
            tiles = [(box, stored(records.get(at), dtype, box_shape(box))) for box, at in boxes]
            array = assembled(dtype, shape, tiles) if tiles else stored(record, dtype, shape)
        contents.add(Entry.dense(name, array))
    return contents


def _box(extents: list[tuple[int, int]], shape: Shape) -> Box:
    if len(extents) != len(shape) or not all(
        0 <= a <= a + max(n, 0) <= dim < 1 << 55
        for (a, n), dim in zip(extents, shape, strict=False)
    ):
        raise DamagedError(f"damaged: a slice does not fit its shape, {shape_text(shape)}")
    return tuple(
        slice(a, dim if n < 0 else a + n) for (a, n), dim in zip(extents, shape, strict=True)
    )


def index_in(folder: Folder, names: list[str], open_file: OpenFile) -> str:
    """Return the name of the index that a folder means: its `checkpoint` file names the latest."""
    indexes = [name for name in names if name.endswith(".index")]
    if "saved_model.pb" in names or "saved_model.pbtxt" in names:
        indexes = [_SAVED_MODEL]
    elif "checkpoint" in names:
        text = decode_label(open_file(folder.path_of("checkpoint")).head)
        # The path is often absolute, and of the machine that trained.
        if latest := re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.+)"', text, re.MULTILINE):
            indexes = [f"{latest[1]}.index"]
    if len(indexes) != 1:
        raise UsageError(
            f"this folder has several checkpoints, or none; name one: {abbreviate(indexes)}"
        )
    if not folder.has(indexes[0]):
        raise MissingPartError(f"{indexes[0]} is missing")
    return indexes[0]


def read_folder(folder: Folder, names: list[str], open_file: OpenFile) -> Contents:
    with located((file := open_file(folder.path_of(index_in(folder, names, open_file)))).path):
        contents = read(file)
    contents.add_file(file)
    return contents
