"""Arrays that may be mostly fill value, so that a tiny file can claim to hold any amount.

They can always be listed and sliced. Only visiting every place of a vast one is refused.
"""

from __future__ import annotations

import math
from abc import abstractmethod

from dltensor.arrays.base import Array, Repetition
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, is_nearly_all, tile_count
from dltensor.model.errors import LimitError
from dltensor.model.info import Shape
from dltensor.model.units import size_text

# What a file may stand for without storing it. Each comes to some tens of seconds of work.
MOST_BYTES, MOST_CHUNKS = limits.HASH_DENSE_BYTES, 1 << 18
# Of a sparse tensor, whose indices are held and sorted. Only an indptr is ever truly all zeros.
MOST_INDEX_BYTES = {"indices": 16 << 20, "indptr": 2 << 30}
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
        """Count the written chunks, up to `enough`. Return that if they cannot be counted."""

    def written_positions(self, most: int) -> list[Shape] | None:
        """Return the grid positions of the chunks outside which all values are equal.

        None if there are more than `most`, or they are not cheap to find.
        """
        return None

    def repetition(self) -> Repetition | None:
        return Repetition(chunk=self.unit, written=self.written_positions)

    def prefetch(self, box: Box) -> bool:
        if is_nearly_all(math.prod(box_shape(box)), self.size):
            self.check_written()
        return False

    def check_written(self, most_nbytes: int | None = None) -> None:
        most_nbytes = most_nbytes or MOST_BYTES
        chunks = tile_count(self.shape, self.unit) if self.size else 0
        if self.memory_nbytes > most_nbytes or chunks > MOST_CHUNKS:
            enough = math.ceil(chunks / _CHUNKS_FOR_EACH_WRITTEN)
            if (written := self.written_chunks(enough)) < enough:
                raise LimitError(
                    f"only {written:,} of its {chunks:,} chunks ({size_text(self.memory_nbytes)}) "
                    f"were written, and filling in the rest would pass the limit of "
                    f"{size_text(most_nbytes)} or {MOST_CHUNKS:,} chunks; "
                    "`dlt show` and `dlt convert` read a part with --slice"
                )
