"""Writes version 5, little-endian. Each variable is laid out as arrays with bytes between them."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from dltensor.arrays.base import Array, Move, Sink, Transfer
from dltensor.arrays.derived import exactly
from dltensor.arrays.entry import Entry
from dltensor.arrays.reshaped import Reshaped
from dltensor.arrays.sinks import FileSink
from dltensor.arrays.sparse import entry_of_points, is_canonical, load_points, stores_zeros
from dltensor.arrays.views import Transposed
from dltensor.files.output import DiskFile
from dltensor.formats import base
from dltensor.formats.builtin.mat import codes
from dltensor.formats.builtin.mat.names import Tree, tree_of
from dltensor.formats.builtin.mat.sinks import ComplexSink, Packer, PackingSink
from dltensor.formats.builtin.mat.variables import orders_differ
from dltensor.kernels import sparse
from dltensor.model.dtype import BOOL, COMPLEX_HALVES, DTYPES, UINT8, DType
from dltensor.model.errors import LimitError, located
from dltensor.model.info import Change, Shape, shape_text
from dltensor.model.storage import CSC, DENSE
from dltensor.model.units import size_text

_HEADER = b"MATLAB 5.0 MAT-file, written by dltensor".ljust(116) + bytes(8) + b"\0\1IM"
_MOST = (1 << 31) - 1  # for a variable's bytes, and for a dimension
_INT32 = DTYPES["int32"]


class _Run(NamedTuple):
    """Some bytes, and then the data of one element, or of two if the array is complex."""

    before: bytes
    name: str
    array: Array

    @property
    def element_nbytes(self) -> int:
        return self.array.size * _stored_type(self.array.dtype).itemsize

    @property
    def padding(self) -> bytes:
        return bytes(-self.element_nbytes % 8)

    @property
    def between(self) -> bytes:
        """What parts the real values from the imaginary ones."""
        return self.padding + _tag_for(self.array) if self.array.dtype.kind == "complex" else b""

    @property
    def nbytes(self) -> int:
        return len(self.before) + self.array.nbytes + len(self.between) + len(self.padding)


def _stored_type(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else COMPLEX_HALVES.get(dtype, dtype)


def _tag(code: int, nbytes: int) -> bytes:
    return struct.pack("<2I", code, min(nbytes, _MOST))  # more is refused once all is added up


def _tag_for(array: Array) -> bytes:
    stored = _stored_type(array.dtype)
    return _tag(codes.ELEMENT_OF[stored], array.size * stored.itemsize)


def _element(code: int, data: bytes) -> bytes:
    if 0 < len(data) <= 4:
        return struct.pack("<2H4s", code, len(data), data)
    return _tag(code, len(data)) + data + bytes(-len(data) % 8)


def _matrix(
    name: str, shape: Shape, flags: tuple[int, int], runs: list[_Run], lead: bytes = b""
) -> list[_Run]:
    head = _element(codes.UINT32, struct.pack("<2I", *flags))
    head += _element(codes.INT32, struct.pack(f"<{len(shape)}i", *shape))
    head += _element(codes.INT8, name.encode()) + lead
    tag = _tag(codes.MATRIX, len(head) + sum(run.nbytes for run in runs))
    return [runs[0]._replace(before=tag + head + runs[0].before), *runs[1:]]


def _runs(name: str, value: Entry | Tree) -> list[_Run]:
    if isinstance(value, Entry):
        return _tensor(name, value)
    width = 32 if max(map(len, value)) < 32 else 64
    fields = b"".join(field.encode().ljust(width, b"\0") for field in value)
    lead = _element(codes.INT32, struct.pack("<i", width)) + _element(codes.INT8, fields)
    runs = [run for inner in value.values() for run in _runs("", inner)]
    return _matrix(name, (1, 1), (codes.STRUCT, 0), runs, lead)


def _tensor(name: str, entry: Entry) -> list[_Run]:
    flags = codes.IS_LOGICAL * (entry.dtype == BOOL)
    flags |= codes.IS_COMPLEX * (entry.dtype.kind == "complex")
    if entry.stype == DENSE:
        kind, room = codes.CLASS_OF[_stored_type(entry.dtype)], 0
        arrays = [_in_column_order(entry.data)]
    else:
        kind, room = codes.SPARSE, min(max(entry.data.size, 1), _MOST)  # MATLAB refuses 0
        arrays = [*(exactly(entry.parts[r], _INT32) for r in ("indices", "indptr")), entry.data]
    runs = [_Run(_tag_for(array), entry.name, array) for array in arrays]
    return _matrix(name, _as_matrix(entry.shape), (flags | kind, room), runs)


def _as_matrix(shape: Shape) -> Shape:
    return (1,) * (2 - len(shape)) + shape


def _in_column_order(array: Array) -> Array:
    if not orders_differ(array.shape):
        return array
    turned = Transposed(array)
    return array.inner if isinstance(array, Transposed) and array.axes == turned.axes else turned


class Writer(base.Writer):
    def lay_out(self) -> int:
        # Sizes first, since putting a sparse matrix in order takes time in proportion to its own.
        self._variables = self._laid_out(self.contents.entries)
        entries = {name: self._as_matlab_wants(e) for name, e in self.contents.entries.items()}
        if any(entry.stype != DENSE for entry in entries.values()):
            self._variables = self._laid_out(entries)
        return len(_HEADER) + sum(run.nbytes for runs in self._variables for run in runs)

    def _laid_out(self, entries: dict[str, Entry]) -> list[list[_Run]]:
        for name, entry in entries.items():
            if (longest := max(entry.shape, default=0)) > _MOST:
                detail = f"an axis of {longest:,} is over MATLAB v5's limit of {_MOST:,}"
                raise LimitError(f"{detail}; leave it out with -x", name=name)
        variables = []
        for name, value in tree_of(entries).items():
            variables.append(runs := _runs(name, value))
            if (nbytes := sum(run.nbytes for run in runs)) > _MOST:
                cure = "narrow it with --cast, leave it out with -x"
                if not isinstance(value, Entry):
                    cure = r"make each field a variable with --rename 's/\./_/'"
                raise LimitError(
                    f"the variable takes {size_text(nbytes)} ({nbytes:,} bytes), over MATLAB v5's "
                    f"limit of 2 GiB; {cure}, or write .h5, which MATLAB's h5read reads",
                    name=name,
                )
        return variables

    def _as_matlab_wants(self, entry: Entry) -> Entry:
        """MATLAB takes a sparse matrix on trust: in order, with no repeats and no zeros."""
        if len(entry.shape) < 2:
            message = f"written as {shape_text(_as_matrix(entry.shape))}: MATLAB has no lower rank"
            self.warn(message, entry.name)
        with located(name=entry.name):
            if entry.stype == DENSE or (is_canonical(entry) and not stores_zeros(entry)):
                return entry
            message = "sorted its indices, added up repeats and dropped zeros, as MATLAB expects"
            self.changes.append(Change("stype", message, entry.name))
            points = sparse.without_zeros(load_points(entry), entry.dtype)
            return entry_of_points(entry, CSC, points)

    def read_back(self) -> Iterable[Entry]:
        for entry in self.contents.entries.values():
            if len(entry.shape) < 2:
                entry = Entry.dense(entry.name, Reshaped(entry.data, _as_matrix(entry.shape)))
            yield entry

    def write(self, file: DiskFile, move: Move) -> None:
        file.write_at(0, _HEADER)
        if self.compression:
            with ExitStack() as spills:
                move(self._packed(Packer(file, len(_HEADER), self.compression.level, spills)))
        else:
            file.truncate(self.nbytes)
            move(self._plain(file))

    def _plain(self, file: DiskFile) -> Iterator[Transfer]:
        offset = len(_HEADER)
        for run in (run for runs in self._variables for run in runs):
            file.write_at(offset, run.before)
            start, offset = offset + len(run.before), offset + run.nbytes
            sink: Sink = FileSink(file, start, run.array)
            if run.between:
                file.write_at(start := start + run.element_nbytes, run.between)
                sink = ComplexSink(sink, FileSink(file, start + len(run.between), run.array))
            yield Transfer(run.name, run.array, sink)

    def _packed(self, packer: Packer) -> Iterator[Transfer]:
        for runs in self._variables:
            for run in runs:
                sink = PackingSink(packer, run.before, run.between, run.padding, run is runs[-1])
                yield Transfer(run.name, run.array, sink)
