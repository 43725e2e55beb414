"""Changes an entry's storage type. Sparse to sparse never passes through dense."""

from __future__ import annotations

from collections.abc import Iterator

from dltensor.arrays.base import STREAM, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import without_minus_zeros
from dltensor.arrays.sinks import CallbackSink
from dltensor.arrays.sparse import dense_array, entry_of_points, load_points
from dltensor.arrays.stored import MemoryArray
from dltensor.engine.mover import Mover
from dltensor.kernels import sparse
from dltensor.model.box import Box, view_of
from dltensor.model.errors import located
from dltensor.model.info import Change
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE, ROW_SPARSE, StorageType


def with_storage_type(entry: Entry, stype: StorageType) -> Entry:
    """Convert an entry. A dense result is lazy, and a sparse one is built in memory now."""
    if stype == entry.stype:
        return entry
    if stype == DENSE:
        return entry.with_data(dense_array(entry))
    with located(name=entry.name):
        sparse.check_layout(stype, entry.shape, entry.dtype)
        if (entry.stype, stype) == (DENSE, ROW_SPARSE):
            return _nonzero_rows(entry)
        points = _nonzero_points(entry) if entry.stype == DENSE else load_points(entry)
        return entry_of_points(entry, stype, points)


def drop_minus_zeros(entry: Entry) -> Entry:
    """Return an entry whose minus zeros are zeros. If it is sparse, it then stores no zero."""
    if entry.dtype.kind not in ("float", "complex"):
        return entry
    parts = entry.parts | {"data": without_minus_zeros(entry.data)}
    entry = entry.with_parts(entry.stype, entry.shape, parts)
    if entry.stype == DENSE:
        return entry
    with located(name=entry.name):
        points = sparse.without_zeros(load_points(entry), entry.dtype)
        return entry_of_points(entry, entry.stype, points)


def minus_zeros_stored(entry: Entry) -> Iterator[Change]:
    """Warn of the minus zeros that take room in an entry that was just made sparse."""
    if entry.stype == DENSE or entry.dtype.kind not in ("float", "complex") or not entry.data.size:
        return
    rows = entry.data.read_all().reshape(entry.data.shape[0], -1)
    is_needless = sparse.is_zero(rows, entry.dtype).all(axis=1)
    if count := sparse.count_minus_zeros(rows[is_needless], entry.dtype):
        message = f"minus zeros stored, which --drop-minus-zeros leaves out: {count:,}"
        yield Change("minus_zeros", message, entry.name, count)


def _nonzero_points(entry: Entry) -> sparse.Points:
    collector = sparse.Collector(entry.dtype)
    sink = CallbackSink(lambda _, values: collector.take(values), STREAM)
    Mover()([Transfer(entry.name, entry.data, sink)])
    return collector.points()


def _nonzero_rows(entry: Entry) -> Entry:
    """Collect rows directly, since the positions of their values would take more memory."""
    pieces: list[tuple[NDArray, Box, NDArray]] = []

    def keep(box: Box, values: NDArray) -> None:
        is_stored = sparse.is_stored(values, entry.dtype).reshape(len(values), -1)
        if len(rows := np.flatnonzero(is_stored.any(axis=1))):
            pieces.append((rows + box[0].start, box[1:], values[rows]))

    Mover()([Transfer(entry.name, entry.data, CallbackSink(keep, STREAM))])
    indices = np.unique(np.concatenate([np.empty(0, np.int64), *(p[0] for p in pieces)]))
    data = sparse.zero_rows(len(indices), entry.shape, np.dtype(entry.dtype.carrier))
    while pieces:
        rows, rest, values = pieces.pop()
        view_of(data, (slice(None), *rest))[np.searchsorted(indices, rows)] = values
    parts = {"data": MemoryArray(data, entry.dtype), "indices": MemoryArray(indices)}
    return entry.with_parts(ROW_SPARSE, entry.shape, parts)
