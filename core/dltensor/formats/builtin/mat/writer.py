"""Writes version 5, little-endian, with dotted names as nested structs.

Each variable is laid out as arrays with bytes between them. A name that MATLAB cannot take is
refused, with the `--rename` that would fix it.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import shlex
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

from dltensor.arrays.base import STREAM, Array, Move, Sink, Transfer
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.formulas import cast_lossless
from dltensor.arrays.sinks import FileSink
from dltensor.arrays.sparse import entry_of_points, is_canonical, load_points, stores_zeros
from dltensor.arrays.stored import MemoryArray
from dltensor.arrays.views import Reshaped, Transposed
from dltensor.codecs.deflate import ZLIB, BlockJoiner, DeflatedBlock, Deflater
from dltensor.files.output import DiskFile, temporary_file
from dltensor.formats import base
from dltensor.formats.builtin.mat import variables
from dltensor.kernels import sparse
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.box import Box, whole
from dltensor.model.dtype import BOOL, COMPLEX_HALVES, DTYPES, UINT8, DType
from dltensor.model.errors import LimitError, UnsupportedError, located
from dltensor.model.info import Change, Shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.storage import CSC, DENSE
from dltensor.model.units import size_text


def _halves(values: NDArray) -> list[NDArray]:
    return [values.real.copy(), values.imag.copy()] if values.dtype.kind == "c" else [values]


class ComplexSink(Sink):
    def __init__(self, real: Sink, imaginary: Sink) -> None:
        self._sinks = real, imaginary

    def write(self, box: Box, encoded: NDArray) -> None:
        for sink, half in zip(self._sinks, _halves(encoded), strict=True):
            sink.write(box, half)


class Compressor:
    """Appends compressed variables to a file, from blocks that any thread may deflate.

    Imaginary parts follow all the real ones, so they wait in a temporary file. That way the input
    is read once, and what a cast did to it is counted once.
    """

    def __init__(self, file: DiskFile, level: int, spills: ExitStack) -> None:
        self._file, self._spills, self.deflater = file, spills, Deflater(ZLIB, level)
        self._variable: BlockJoiner | None = None
        self._spilled: list[tuple[int, int, int, int]] = []

    def append(self, block: DeflatedBlock) -> None:
        if self._variable is None:
            self._start = self._file.size
            self._file.append(bytes(8))  # for its tag
            self._variable = BlockJoiner(self.deflater, self._file.append)
        self._variable.append(block)

    def append_bytes(self, data: bytes) -> None:
        if data:
            self.append(self.deflater.block(data))

    @functools.cached_property
    def _spill_file(self) -> DiskFile:
        folder = os.path.dirname(self._file.name) or "."
        return self._spills.enter_context(temporary_file(folder, 0))

    def spill(self, block: DeflatedBlock) -> None:
        """Spill a block of imaginary parts until `append_spilled`."""
        self._spilled.append((self._spill_file.size, len(block.data), block.nbytes, block.checksum))
        self._spill_file.append(block.data)

    def append_spilled(self) -> None:
        for offset, length, *rest in self._spilled:
            self.append(DeflatedBlock(self._spill_file.read(offset, length), *rest))
        if self._spilled:
            self._spill_file.truncate(0)
        self._spilled = []

    def end_variable(self) -> None:
        assert self._variable
        self._variable.end()
        tag = struct.pack("<2I", variables.COMPRESSED, self._file.size - self._start - 8)
        self._file.write_at(self._start, tag)
        self._variable = None


class CompressingSink(Sink):
    """A sink that compresses one array, and the bytes before, between and after its parts."""

    grid = STREAM
    is_ordered = True

    def __init__(
        self, compressor: Compressor, before: bytes, between: bytes, after: bytes, is_last: bool
    ) -> None:
        self._compressor, self._is_last = compressor, is_last
        self._before, self._between, self._after = before, between, after

    def encode(self, box: Box, values: NDArray) -> list[DeflatedBlock]:
        return [self._compressor.deflater.block(as_bytes(half).data) for half in _halves(values)]

    def write(self, box: Box, encoded: list[DeflatedBlock]) -> None:
        self._begin()
        self._compressor.append(encoded[0])
        for imaginary in encoded[1:]:
            self._compressor.spill(imaginary)

    def finish(self) -> None:
        self._begin()
        self._compressor.append_bytes(self._between)
        self._compressor.append_spilled()
        self._compressor.append_bytes(self._after)
        if self._is_last:
            self._compressor.end_variable()

    def _begin(self) -> None:
        self._compressor.append_bytes(self._before)
        self._before = b""


Tree: TypeAlias = "dict[str, Entry | Opaque | Tree]"
_Rule: TypeAlias = tuple[str, str]

_VALID = re.compile(r"[A-Za-z]\w{0,62}(\.[A-Za-z]\w{0,62})*", re.ASCII)
_KEYWORD = re.compile(
    r"(break|case|catch|classdef|continue|else|elseif|end|for|function|global|if|otherwise|parfor"
    r"|persistent|return|spmd|switch|try|while)(?=[./]|$)"
)
_MOST_SINGLE_RULES = 5

_HEADER = b"MATLAB 5.0 MAT-file, written by dltensor".ljust(116) + bytes(8) + b"\0\1IM"
_MOST = (1 << 31) - 1  # for a variable's bytes, and for a dimension
_INT32 = DTYPES["int32"]


def tree_of(entries: dict[str, Entry | Opaque]) -> Tree:
    for name, why in _bad_names(entries):
        raise UnsupportedError(f"{why}; use {_rename_advice(list(entries))}", name=name)
    tree: Tree = {}
    for name, entry in entries.items():
        *structs, field = name.split(".")
        with located(name=name):
            limits.NESTING.check(len(structs))
        level = tree
        for step in structs:
            inner = level.setdefault(step, {})
            assert isinstance(inner, dict)
            level = inner
        level[field] = entry
    return tree


def _bad_names(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each name that MATLAB cannot take, with the reason."""
    for name in names:
        if not _VALID.fullmatch(name):
            yield name, "a MATLAB name, or field, is a letter and up to 62 letters, digits or _"
        elif keyword := _KEYWORD.match(name):
            yield name, f"{keyword[1]} is a keyword in MATLAB"
    # Of the characters in valid names the dot sorts first, so a struct's fields directly follow.
    for name, after in itertools.pairwise(sorted(names)):
        if f"{after}.".startswith(f"{name}."):
            yield name, f'it cannot be both a tensor and the struct that holds "{after}"'


def _rename_advice(names: list[str]) -> str:
    """Return `--rename` flags that make all names valid. Those that would clash go first."""
    rules, renamed = _general_rules(names, flatten=False)
    if any(_bad_names(renamed)):
        rules, renamed = _general_rules(names, flatten=True)
    clashing = {name for name, _ in _bad_names(renamed)}
    odd = [old for old, new in zip(names, renamed, strict=True) if new in clashing and old != new]
    if len(odd) > _MOST_SINGLE_RULES:
        return f"{_flags(rules)}, after renaming the {len(odd):,} that this would make clash"
    if odd:
        taken = {name.partition(".")[0] for name in renamed}
        spare = (name for at in itertools.count(1) if (name := f"tensor{at}") not in taken)
        new = dict(zip(odd, spare, strict=False))
        rules = [(f"^{_escaped(old)}\\Z", new[old]) for old in odd]
        rules += _general_rules([new.get(name, name) for name in names], flatten=True)[0]
    return _flags(rules)


def _general_rules(names: list[str], *, flatten: bool) -> tuple[list[_Rule], list[str]]:
    """Return the rules that are needed, and the new names. One that matches none is an error."""
    keywords = sorted({found[1] for found in map(_KEYWORD.match, names) if found})
    rules = []
    for old, new in (
        ("/", "."),
        ("[^A-Za-z0-9_.]", "_"),
        (r"\." if flatten else r"\.(?![A-Za-z])", "_"),
        ("^(?![A-Za-z])", "x"),
        (rf"^(?=({'|'.join(keywords) or '_'})\b)", "x"),
        (r"(\w{62})(?=\w)", r"\1.x"),
    ):
        if any(_bad_names(names)) and (renamed := [re.sub(old, new, n) for n in names]) != names:
            rules.append((old, new))
            names = renamed
    return rules, names


def _escaped(name: str) -> str:
    return re.sub(r"\W", lambda char: f"\\U{ord(char[0]):08x}", name).replace(r"\U000000", r"\x")


def _flags(rules: list[_Rule]) -> str:
    texts = (f"s|{old}|{new}|" if old == "/" else f"s/{old}/{new}/" for old, new in rules)
    return " ".join(f"--rename {shlex.quote(text)}" for text in texts)


class _Run(NamedTuple):
    """A run of the file: some bytes, then one element's data, or two for a complex array."""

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
        """The bytes between the real values and the imaginary ones."""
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
    return _tag(variables.ELEMENT_OF[stored], array.size * stored.itemsize)


def _element(code: int, data: bytes) -> bytes:
    if 0 < len(data) <= 4:
        return struct.pack("<2H4s", code, len(data), data)
    return _tag(code, len(data)) + data + bytes(-len(data) % 8)


def _matrix(
    name: str, shape: Shape, flags: tuple[int, int], runs: list[_Run], lead: bytes = b""
) -> list[_Run]:
    head = _element(variables.UINT32, struct.pack("<2I", *flags))
    head += _element(variables.INT32, struct.pack(f"<{len(shape)}i", *shape))
    head += _element(variables.INT8, name.encode()) + lead
    tag = _tag(variables.MATRIX, len(head) + sum(run.nbytes for run in runs))
    return [runs[0]._replace(before=tag + head + runs[0].before), *runs[1:]]


def _cells(name: str, found: Opaque) -> list[_Run]:
    items, shape = found.items, found.shape or ()
    assert items
    cells = items.cells or list(map(MemoryArray, items.read(whole(shape)).T.reshape(-1)))
    runs = [run for cell in cells for run in _tensor("", Entry.dense(name, cell))]
    return _matrix(name, _as_matrix(shape), (variables.CELL, 0), runs)


def _runs(name: str, value: Entry | Opaque | Tree) -> list[_Run]:
    if isinstance(value, Opaque):
        return _cells(name, value)
    if isinstance(value, Entry):
        return _tensor(name, value)
    width = 32 if max(map(len, value)) < 32 else 64
    fields = b"".join(field.encode().ljust(width, b"\0") for field in value)
    lead = _element(variables.INT32, struct.pack("<i", width)) + _element(variables.INT8, fields)
    runs = [run for inner in value.values() for run in _runs("", inner)]
    return _matrix(name, (1, 1), (variables.STRUCT, 0), runs, lead)


def _tensor(name: str, entry: Entry) -> list[_Run]:
    flags = variables.IS_LOGICAL * (entry.dtype == BOOL)
    flags |= variables.IS_COMPLEX * (entry.dtype.kind == "complex")
    if entry.stype == DENSE:
        kind, room = variables.CLASS_OF[_stored_type(entry.dtype)], 0
        arrays = [_in_column_order(entry.data)]
    else:
        kind, room = variables.SPARSE, min(max(entry.data.size, 1), _MOST)  # MATLAB refuses 0
        arrays = [cast_lossless(entry.parts[role], _INT32) for role in ("indices", "indptr")]
        arrays.append(entry.data)
    runs = [_Run(_tag_for(array), entry.name, array) for array in arrays]
    return _matrix(name, _as_matrix(entry.shape), (flags | kind, room), runs)


def _as_matrix(shape: Shape) -> Shape:
    return (1,) * (2 - len(shape)) + shape


def _in_column_order(array: Array) -> Array:
    if not variables.orders_differ(array.shape):
        return array
    stored, axes = (turned := Transposed(array)).unordered()
    return stored if list(axes) == sorted(axes) else turned


class Writer(base.Writer):
    def lay_out(self) -> int:
        # Sizes first, since putting a sparse matrix in order takes time in proportion to its own.
        self._variables = self._laid_out(self.contents.entries)
        entries = {name: self._normalize(e) for name, e in self.contents.entries.items()}
        if any(entry.stype != DENSE for entry in entries.values()):
            self._variables = self._laid_out(entries)
        return len(_HEADER) + sum(run.nbytes for runs in self._variables for run in runs)

    def _laid_out(self, entries: dict[str, Entry]) -> list[list[_Run]]:
        for name, entry in entries.items():
            if (longest := max(entry.shape, default=0)) > _MOST:
                detail = f"an axis of {longest:,} is over MATLAB v5's limit of {_MOST:,}"
                raise LimitError(f"{detail}; leave it out with -x", name=name)
        laid_out = []
        for name, value in tree_of({**entries, **self.contents.opaque}).items():
            laid_out.append(runs := _runs(name, value))
            if (nbytes := sum(run.nbytes for run in runs)) > _MOST:
                advice = "narrow it with --cast, leave it out with -x"
                if isinstance(value, dict):
                    advice = r"make each field a variable with --rename 's/\./_/'"
                raise LimitError(
                    f"the variable takes {size_text(nbytes)} ({nbytes:,} bytes), over MATLAB v5's "
                    f"limit of 2 GiB; {advice}, or write .h5, which MATLAB's h5read reads",
                    name=name,
                )
        return laid_out

    def _normalize(self, entry: Entry) -> Entry:
        """Sort a sparse entry and drop repeats and zeros, since MATLAB assumes that unchecked."""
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
        file.append(_HEADER)
        if self.compression:
            with ExitStack() as spills:
                move(self._compressed(Compressor(file, self.compression.level, spills)))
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

    def _compressed(self, compressor: Compressor) -> Iterator[Transfer]:
        for runs in self._variables:
            for run in runs:
                is_last = run is runs[-1]
                sink = CompressingSink(compressor, run.before, run.between, run.padding, is_last)
                yield Transfer(run.name, run.array, sink)
