"""A digest of a tensor's values that is the same in every format, layout and storage type."""

from __future__ import annotations

import hashlib

from dltensor.arrays.base import STREAM, Transfer
from dltensor.arrays.entry import Entry, find_ties
from dltensor.arrays.sinks import CallbackSink
from dltensor.arrays.sparse import dense_array
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.bits import as_bytes, without_spare_bits
from dltensor.model import limits
from dltensor.model.box import Box
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE


def sha256_of(entries: list[Entry], progress: Progress | None = None) -> dict[str, str | None]:
    """Hash each tensor's dense, C-order, little-endian values. A vast sparse one gets None."""
    ties = find_ties(entries)
    arrays = {
        entry.name: dense_array(entry)
        for entry in entries
        if entry.name not in ties
        and (entry.stype == DENSE or entry.dense_nbytes <= limits.HASH_DENSE_BYTES)
    }
    states = {name: hashlib.sha256() for name in arrays}

    def transfer(name: str) -> Transfer:
        def add(_: Box, values: NDArray) -> None:
            states[name].update(as_bytes(without_spare_bits(values, arrays[name].dtype)).data)

        return Transfer(name, arrays[name], CallbackSink(add, STREAM))

    Mover(None, progress, sum(array.nbytes for array in arrays.values()))(map(transfer, arrays))
    digests = {name: state.hexdigest() for name, state in states.items()}
    return {entry.name: digests.get(ties.get(entry.name, entry.name)) for entry in entries}
