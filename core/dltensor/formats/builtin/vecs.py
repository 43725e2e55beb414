"""The matrices of nearest-neighbour benchmarks: little-endian, and known only by their suffixes.

In `.fvecs`, `.ivecs` and `.bvecs`, each row is an int32 length and then its values. In `.fbin`,
`.ibin`, `.u8bin` and `.i8bin`, the rows follow two uint32 counts: of rows, and of columns.
"""

from __future__ import annotations

import os
import struct

from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Source
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.model.box import Box
from dltensor.model.dtype import DTYPES, FLOAT32, UINT8, DType
from dltensor.model.errors import DamagedError, UnsupportedError, UsageError
from dltensor.model.info import shape_text
from dltensor.model.lazy import NDArray, np

_DTYPE_OF = {
    **dict.fromkeys((".fvecs", ".fbin"), FLOAT32),
    **dict.fromkeys((".ivecs", ".ibin"), DTYPES["int32"]),
    **dict.fromkeys((".bvecs", ".u8bin"), UINT8),
    ".i8bin": DTYPES["int8"],
}
_LENGTH, _COUNTS = struct.Struct("<i"), struct.Struct("<II")


def read(file: Input) -> Contents:
    named = (f".{(file.options.from_format or '').lstrip('.')}", os.path.splitext(file.name)[1])
    if (suffix := next((s.lower() for s in named if s.lower() in _DTYPE_OF), None)) is None:
        raise UsageError("only its suffix says what it holds; name that, as in --from fvecs")
    contents, source, dtype = file.contents, file.source, _DTYPE_OF[suffix]
    contents.nameless = True
    if suffix.endswith("vecs"):
        contents.add(Entry.dense(file.stem, _prefixed_rows(source, dtype)))
        return contents
    shape = _COUNTS.unpack(source.read(0, _COUNTS.size, "the header"))
    contents.add(Entry.dense(file.stem, values := StoredArray(source, _COUNTS.size, dtype, shape)))
    end = _COUNTS.size + values.nbytes
    if suffix == ".ibin" and source.size - end == values.nbytes > 0:  # a file of ground truth
        contents.add(Entry.dense("distances", StoredArray(source, end, FLOAT32, shape)))
        contents.nameless = False
    elif source.size > end:
        raise DamagedError(
            f"damaged: {dtype} {shape_text(shape)} ends at byte {end:,}, and the file has "
            f"{source.size:,}; the suffix may name the wrong dtype"
        )
    return contents


def _prefixed_rows(source: Source, dtype: DType) -> Array:
    (width,) = _LENGTH.unpack(source.read(0, _LENGTH.size, "the first row"))
    if width <= 0:
        raise DamagedError(f"damaged: its first row has the length {width}")
    row_nbytes = _LENGTH.size + dtype.nbytes(width)
    stored = StoredArray(source, 0, UINT8, (-(-source.size // row_nbytes), row_nbytes))

    def strip(box: Box, blocks: list[NDArray], out: NDArray) -> None:
        lengths = blocks[0][:, : _LENGTH.size].view("<i4")[:, 0]
        if len(odd := np.flatnonzero(lengths != width)):
            row = f"row {box[0].start + odd[0]:,} has the length {lengths[odd[0]]:,}"
            raise DamagedError(f"damaged: {row}, and the first has {width:,}")
        out[...] = blocks[0][:, _LENGTH.size :].view(dtype.carrier)[:, box[1]]

    regions = [lambda box: (box[0], slice(0, row_nbytes))]
    return Map(strip, [stored], dtype, (stored.shape[0], width), regions=regions)


class Writer(ContiguousWriter):
    def lay_out(self) -> int:
        ((self._name, entry),) = self.contents.entries.items()
        suffix = os.path.splitext(self.options.file_name)[1].lower()
        if suffix not in _DTYPE_OF:
            raise UsageError(f"only its suffix can say what it holds; use {' '.join(_DTYPE_OF)}")
        if entry.dtype != (dtype := _DTYPE_OF[suffix]):
            detail = f"{suffix} cannot hold {entry.dtype}; use --dtype {dtype}, or --cast"
            raise UnsupportedError(detail, name=self._name)
        is_prefixed = suffix.endswith("vecs")
        if (
            len(entry.shape) != 2
            or max(entry.shape) >= 1 << 31
            or (is_prefixed and 0 in entry.shape)
        ):
            detail = f"{suffix} holds a matrix, and not {shape_text(entry.shape)}; use --reshape"
            raise UnsupportedError(detail, name=self._name)
        self._values = _with_lengths(entry.data) if is_prefixed else entry.data
        self.header = b"" if is_prefixed else _COUNTS.pack(*entry.shape)
        return len(self.header) + self._values.nbytes

    def parts(self) -> list[tuple[str, Array]]:
        return [(self._name, self._values)]


def _with_lengths(values: Array) -> Array:
    rows, width = values.shape
    length = np.frombuffer(_LENGTH.pack(width), values.dtype.carrier)

    def prefix(box: Box, blocks: list[NDArray], out: NDArray) -> None:
        lead = length[box[1]]
        out[:, : len(lead)], out[:, len(lead) :] = lead, blocks[0]

    def region(box: Box) -> Box:
        return box[0], slice(*(max(at - len(length), 0) for at in (box[1].start, box[1].stop)))

    return Map(prefix, [values], values.dtype, (rows, len(length) + width), regions=[region])
