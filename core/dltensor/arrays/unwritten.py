"""Arrays that may be mostly fill value, so that a tiny file can claim to hold any amount.

They can always be listed and sliced. Only reading the whole of a vast one is refused.
"""

from __future__ import annotations

import math
from abc import abstractmethod

from dltensor.arrays.base import Array, Wrapper
from dltensor.model import limits
from dltensor.model.box import tile_count
from dltensor.model.errors import LimitError
from dltensor.model.info import Shape
from dltensor.model.units import size_text

# What a file may stand for without storing it. Each comes to some tens of seconds of work.
MOST_BYTES, MOST_CHUNKS = limits.HASH_DENSE_BYTES, 1 << 18
# About the best that deflate achieves, so a store with this share written is no worse than a zip.
_CHUNKS_FOR_EACH_WRITTEN = 1024


class MaybeUnwritten(Array):
    __slots__ = ()

    @property
    @abstractmethod
    def unit(self) -> Shape:
        """The shape of a chunk, which is written either whole or not at all."""

    @abstractmethod
    def written_chunks(self, enough: int) -> int:
        """Counting may stop at `enough`, which is also the answer where it cannot be done."""

    def announce(self) -> bool:
        chunks = tile_count(self.shape, self.unit) if self.size else 0
        if self.memory_nbytes > MOST_BYTES or chunks > MOST_CHUNKS:
            enough = math.ceil(chunks / _CHUNKS_FOR_EACH_WRITTEN)
            if (written := self.written_chunks(enough)) < enough:
                raise LimitError(
                    f"only {written:,} of its {chunks:,} chunks ({size_text(self.memory_nbytes)}) "
                    f"were written, and filling in the rest would pass the limit of "
                    f"{size_text(MOST_BYTES)} or {MOST_CHUNKS:,} chunks; --slice reads a part"
                )
        return False


def check_written(array: Array) -> None:
    """For a part of a tensor, which is read with no announcement of its own."""
    while isinstance(array, Wrapper):
        array = array.inner
    if isinstance(array, MaybeUnwritten):
        array.announce()
