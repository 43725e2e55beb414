"""Changes an entry's storage type. Sparse to sparse never passes through dense."""

from __future__ import annotations

from dltensor.arrays.base import Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import StreamSink
from dltensor.arrays.sparse import dense_array, entry_of_points, load_points
from dltensor.kernels import sparse, sparse_checks
from dltensor.model.errors import located
from dltensor.model.storage import DENSE, StorageType
from dltensor.ops.mover import Mover


def with_storage_type(entry: Entry, stype: StorageType) -> Entry:
    """A dense result is lazy. A sparse one is made now, since its size depends on the values."""
    if stype == entry.stype:
        return entry
    if stype == DENSE:
        return Entry.dense(entry.name, dense_array(entry))
    with located(name=entry.name):
        sparse_checks.check_layout(stype, entry.shape, entry.dtype)
        points = _nonzero_points(entry) if entry.stype == DENSE else load_points(entry)
        return entry_of_points(entry, stype, points)


def _nonzero_points(entry: Entry) -> sparse.Points:
    collector = sparse.Collector(entry.dtype)
    Mover()([Transfer(entry.name, entry.data, StreamSink(collector.take))])
    return collector.points()
