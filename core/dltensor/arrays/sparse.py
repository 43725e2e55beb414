"""Sparse entries: checking their parts, and reading them as dense arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dltensor.arrays.base import STREAM, Array, Grid, Scratch
from dltensor.arrays.derived import Checked, Derived
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import dequantize
from dltensor.arrays.stored import MemoryArray
from dltensor.arrays.views import Transposed, astype
from dltensor.kernels import native, sparse
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box, runs, whole
from dltensor.model.dtype import INT64
from dltensor.model.errors import located
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSC, CSR, DENSE, ROW_SPARSE, StorageType
from dltensor.threads import cached_property, new_lock

# Stored values handled at a time: each needs several int64 temporaries.
_STEP = 1 << 16
_MOST_HELD, _MOST_PASSES = 1 << 23, 3


def sparse_entry(name: str, stype: StorageType, shape: Shape, parts: dict[str, Array]) -> Entry:
    """Make an entry from a file's parts. Shapes are checked now, and indices when read."""
    data, indices = parts["data"], parts["indices"]
    with located(name=name):
        count = sparse.check_shapes(stype, shape, {r: part.shape for r, part in parts.items()})
        sparse.check_layout(stype, shape, data.dtype)
        for role in stype.parts[1:]:
            sparse.check_index_type(role, parts[role].dtype)
            parts[role].check_written()
    bounds = sparse.index_bounds(stype, shape)
    indptr = _checked_indptr(parts["indptr"], count) if stype.is_compressed else None
    return Entry(name, shape, data, stype, _checked_indices(indices, bounds), indptr)


def _checked_indices(indices: Array, bounds: Shape) -> Array:
    def check(box: Box, values: NDArray, _: Scratch) -> None:
        sparse.check_indices(values, bounds[box[0]] if values.ndim == 2 else bounds)

    return Checked(indices, check)


def _checked_indptr(indptr: Array, count: int) -> Array:
    def check(box: Box, values: NDArray, scratch: Scratch) -> None:
        # The pointer before the box counts too, so that a fall between two boxes shows.
        start, stop = max(box[0].start - 1, 0), box[0].stop
        pointers = np.concatenate([read_span(indptr, start, box[0].start, scratch), values])
        sparse.check_indptr(pointers, count, start == 0, stop == indptr.size)

    return Checked(indptr, check)


def dense_array(entry: Entry) -> Array:
    """Return any entry as one lazy, dense array. Quantized blocks become float32."""
    if entry.dtype.kind == "block":
        return dequantize(entry.data)
    if entry.stype == DENSE:
        return entry.data
    if entry.stype == CSC:
        return Transposed(_DenseOfCsr(entry, entry.shape[::-1]))
    if entry.stype == CSR:
        return _DenseOfCsr(entry, entry.shape)
    return (_DenseOfPoints if entry.stype == COO else _DenseOfRows)(entry, entry.shape)


def read_span(array: Array, start: int, stop: int, scratch: Scratch) -> NDArray:
    """Read a range of a one-dimensional array into new memory."""
    out = np.empty(stop - start, array.dtype.carrier)
    if stop > start:
        array.read((slice(start, stop),), out, scratch)
    return out


def read_slots(array: Array, slots: NDArray, rest: Box, out: NDArray, scratch: Scratch) -> None:
    """Fill `out` from the given places along the first axis, and `rest` of the other axes."""
    cuts = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist(), len(slots)]
    for start, stop in itertools.pairwise(cuts):
        stored = slice(int(slots[start]), int(slots[stop - 1]) + 1)
        array.read((stored, *rest), out[start:stop], scratch)


def csr_pieces(
    entry: Entry, lines: slice, scratch: Scratch
) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """Yield spans of the data of some csr or csc lines, with each value's line and index.

    A span holds whole lines, so that repeats of one position are always in the same span.
    """
    parts = entry.parts
    for first in range(lines.start, lines.stop, _STEP):
        end = min(first + _STEP, lines.stop)
        pointers = read_span(parts["indptr"], first, end + 1, scratch).astype(np.int64)
        at = 0
        while at < len(pointers) - 1:
            until = max(at + 1, int(np.searchsorted(pointers, pointers[at] + _STEP, "right")) - 1)
            span = slice(int(pointers[at]), int(pointers[until]))
            indices = read_span(parts["indices"], span.start, span.stop, scratch)
            on_line = sparse.expand_indptr(pointers[at : until + 1]) + (first + at)
            yield span, on_line, indices.astype(np.int64)
            at = until


class _Densified(Derived):
    """A sparse entry as a dense array. Parts in `_STREAMED` are read in order; others are held."""

    _STREAMED: tuple[str, ...] = ()

    def __init__(self, entry: Entry, shape: Shape) -> None:
        super().__init__(entry.parts.values(), entry.dtype, shape)
        self._entry = entry
        self._lock = new_lock()

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        """Give none for less than the whole, since only the indices tell where its values lie."""
        parts = [self._entry.parts[role] for role in self._STREAMED]
        return [(part, whole(part.shape)) for part in parts] if box == whole(self.shape) else ()

    @property
    def footprint(self) -> int:
        return self.dtype.itemsize

    def verify(self) -> None:
        super().verify()
        vars(self).pop("_index", None)  # a conversion holds its arrays to the end


class _DenseOfCsr(_Densified):
    """Holds a few lines at a time, as long as the boxes run along the lines.

    Boxes that cut across them would have every line read again and again. A matrix of modest size
    is then held whole, and a larger one is a stream, which has the mover turn it on disk.
    """

    _STREAMED = CSR.parts

    def __init__(self, entry: Entry, shape: Shape) -> None:
        super().__init__(replace(entry, shape=shape, stype=CSR), shape)
        self._lines_read = 0
        self._is_modest = entry.data.size + shape[0] <= _MOST_HELD

    @property
    def grid(self) -> Grid:
        return super().grid if self._is_modest else STREAM

    @cached_property
    def _index(self) -> Array:
        return _DenseOfPoints(self._entry, self.shape)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with self._lock:
            self._lines_read += box[0].stop - box[0].start
            is_wasteful = self._lines_read > _MOST_PASSES * self.shape[0]
            held = self._index if is_wasteful and self._is_modest else None
        if held:
            held.read(box, out, scratch)
            return
        as_bytes(out).fill(0)
        rows, columns = box
        for span, lines, indices in csr_pieces(self._entry, rows, scratch):
            values = read_span(self._entry.data, span.start, span.stop, scratch)
            inside = (indices >= columns.start) & (indices < columns.stop)
            positions = (lines - rows.start) * out.shape[1] + (indices - columns.start)
            points = sparse.summed(sparse.Points(positions[inside], values[inside]), self.dtype)
            out.reshape(-1)[points.positions] = points.values


class _DenseOfRows(_Densified):
    """Holds the row numbers, and reads the rows that a box touches."""

    _STREAMED = ("data",)

    @cached_property
    def _index(self) -> tuple[NDArray, NDArray]:
        rows = self._entry.parts["indices"].read_all().astype(np.int64)
        slots = np.argsort(rows, kind="stable")
        return rows[slots], slots

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        as_bytes(out).fill(0)
        with self._lock:
            rows, slots = self._index
        first, end = np.searchsorted(rows, [box[0].start, box[0].stop])
        if first == end:
            return
        rows, slots = rows[first:end], slots[first:end]
        with scratch.array((len(slots), *out.shape[1:]), self.dtype) as values:
            read_slots(self._entry.data, slots, box[1:], values, scratch)
            points = sparse.summed(sparse.Points(rows - box[0].start, values), self.dtype)
            out[points.positions] = points.values


class _DenseOfPoints(_Densified):
    """Holds every stored value, since coordinates can come in any order."""

    @cached_property
    def _index(self) -> sparse.Points:
        return load_points(self._entry)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        as_bytes(out).fill(0)
        with self._lock:
            positions, values = self._index
        _, length, starts = runs(box, self.shape)
        origins = np.array(starts, np.int64)
        firsts, ends = np.searchsorted(positions, [origins, origins + length])
        bounds = np.concatenate([[0], np.cumsum(ends - firsts)])
        run = sparse.expand_indptr(bounds)
        slots = np.arange(bounds[-1]) + (firsts - bounds[:-1])[run]
        out.reshape(-1, length)[run, positions[slots] - origins[run]] = values[slots]


def load_points(entry: Entry) -> sparse.Points:
    """Read all that a sparse entry stores, sorted and with repeats added up."""
    parts = {role: entry.parts[role].read_all() for role in entry.stype.parts[1:]}
    if entry.stype == ROW_SPARSE:
        parts["data"] = entry.data.read_all()
        return sparse.points_of_parts(entry.stype, entry.shape, entry.dtype, parts)
    positions = sparse.positions_of(entry.stype, entry.shape, parts)
    del parts  # to make room for the values and the sort
    return sparse.summed(sparse.Points(positions, entry.data.read_all()), entry.dtype)


def points_within(entry: Entry, box: Box) -> sparse.Points:
    """Return at least those of `load_points` that are in a box. Of csr and csc, hold no others."""
    if not entry.stype.is_compressed:
        return load_points(entry)
    (along, across), scratch = box[:: 1 if entry.stype == CSR else -1], Scratch()
    found = [sparse.Points(np.empty(0, np.int64), np.empty(0, entry.dtype.carrier))]
    for span, lines, indices in csr_pieces(entry, along, scratch):
        kept = np.flatnonzero((indices >= across.start) & (indices < across.stop))
        rows, columns = (lines[kept], indices[kept])[:: 1 if entry.stype == CSR else -1]
        values = read_span(entry.data, span.start, span.stop, scratch)
        found.append(sparse.Points(rows * entry.shape[1] + columns, values[kept]))
    # As for a dense slice, a checksum is compared only if most of what it covers was read.
    if 2 * (along.stop - along.start) >= entry.parts["indptr"].size - 1:
        for part in entry.parts.values():
            part.verify()
    return sparse.summed(sparse.Points(*map(np.concatenate, zip(*found, strict=True))), entry.dtype)


def transposed_parts(entry: Entry) -> dict[str, Array] | None:
    """Return the parts of a csr or csc matrix's transpose, by a counting sort of its indices.

    Return None where that cannot be done, as for repeats, which must be added up.
    """
    if not entry.stype.is_compressed or native.chosen() == "numpy":
        return None
    from dltensor.kernels import _native

    count, size = entry.shape if entry.stype == CSR else entry.shape[::-1]
    if size > max(entry.data.size, _MOST_HELD):
        return None
    indptr, scratch = np.zeros(size + 1, np.int64), Scratch()
    for start in range(0, entry.data.size, _STEP):
        keys = read_span(
            entry.parts["indices"], start, min(start + _STEP, entry.data.size), scratch
        )
        _native.take_places(keys.astype(np.int64), indptr[1:])
    following = np.cumsum(indptr, out=indptr).copy()
    data, indices = (np.empty(entry.data.size, t) for t in (entry.dtype.carrier, np.int64))
    for span, lines, places in csr_pieces(entry, slice(0, count), scratch):
        if not sparse.is_rising(lines * size + places):
            return None
        _native.take_places(places, following)
        data[places], indices[places] = read_span(entry.data, span.start, span.stop, scratch), lines
    for part in entry.parts.values():
        part.verify()
    arrays = MemoryArray(data, entry.dtype), MemoryArray(indices), MemoryArray(indptr)
    return dict(zip(("data", "indices", "indptr"), arrays, strict=True))


def is_canonical(entry: Entry) -> bool:
    """Return whether a sparse entry's positions are sorted and without repeats."""
    indices = entry.parts["indices"]
    if entry.stype == ROW_SPARSE:
        return sparse.is_rising(indices.read_all())
    if entry.stype == COO:
        parts = {"indices": indices.read_all()}
        return sparse.is_rising(sparse.positions_of(COO, entry.shape, parts))
    line_count, line_size = entry.shape if entry.stype == CSR else entry.shape[::-1]
    pieces = csr_pieces(entry, slice(0, line_count), Scratch())
    return all(sparse.is_rising(lines * line_size + along) for _, lines, along in pieces)


def stores_zeros(entry: Entry) -> bool:
    """Return whether a csr, csc or coo entry stores any zero."""
    data, scratch = entry.data, Scratch()
    spans = ((at, min(at + _STEP, data.size)) for at in range(0, data.size, _STEP))
    pieces = (read_span(data, *span, scratch) for span in spans)
    return not all(sparse.is_stored(values, data.dtype).all() for values in pieces)


def entry_of_points(like: Entry, stype: StorageType, points: sparse.Points) -> Entry:
    """Return an entry that is held in memory, with the name, shape, dtype and labels of `like`."""
    parts = sparse.parts_of_points(stype, like.shape, points)
    arrays = {
        r: MemoryArray(part, like.dtype if r == "data" else None) for r, part in parts.items()
    }
    return like.with_parts(stype, like.shape, arrays)


def canonical(entry: Entry) -> Entry:
    """Return the entry itself if it is dense or canonical, or else a canonical copy in memory."""
    with located(name=entry.name):
        if entry.stype == DENSE or is_canonical(entry):
            return entry
        return entry_of_points(entry, entry.stype, load_points(entry))


def with_int64_indices(entry: Entry) -> Entry:
    indices, indptr = (part and astype(part, INT64) for part in (entry.indices, entry.indptr))
    return replace(entry, indices=indices, indptr=indptr)
