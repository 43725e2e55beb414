"""A digest of a tensor's values that is the same in every format, layout and storage type."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from dltensor.arrays.base import STREAM, Sink, Transfer
from dltensor.arrays.entry import Entry, find_ties
from dltensor.arrays.sparse import dense_array
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.bits import as_bytes, without_spare_bits
from dltensor.model import limits
from dltensor.model.box import Box
from dltensor.model.dtype import DType
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE


class _DigestSink(Sink):
    grid = STREAM

    def __init__(self, name: str, dtype: DType, digests: dict[str, str | None]) -> None:
        self._name, self._dtype, self._digests, self._state = name, dtype, digests, hashlib.sha256()

    def write(self, box: Box, encoded: NDArray) -> None:
        self._state.update(as_bytes(without_spare_bits(encoded, self._dtype)).data)

    def finish(self) -> None:
        self._digests[self._name] = self._state.hexdigest()


def sha256_of(entries: list[Entry], progress: Progress | None = None) -> dict[str, str | None]:
    """Over the dense, C-order, little-endian values. None for a vast sparse tensor."""
    digests: dict[str, str | None] = dict.fromkeys(entry.name for entry in entries)
    ties = find_ties(entries)
    todo = [
        entry
        for entry in entries
        if entry.name not in ties
        and (entry.stype == DENSE or entry.dense_nbytes <= limits.HASH_DENSE_BYTES)
    ]

    def transfers() -> Iterator[Transfer]:
        for entry in todo:
            array = dense_array(entry)
            yield Transfer(entry.name, array, _DigestSink(entry.name, array.dtype, digests))

    Mover(None, progress, sum(dense_array(entry).nbytes for entry in todo))(transfers())
    digests.update({name: digests[first] for name, first in ties.items()})
    return digests
