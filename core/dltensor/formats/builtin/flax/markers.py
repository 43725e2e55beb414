"""What the reader and writer share: msgpack's markers, Flax's codes, and the index of chunks.

A marker is the first byte of a value. Lengths are big-endian.

Specification: https://github.com/msgpack/msgpack/blob/master/spec.md
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence

# Flax's extension codes, and the key that marks a map as one array in chunks.
ARRAY, COMPLEX, SCALAR = 1, 2, 3
CHUNKED = "__msgpack_chunked_array__"

TRUE = 0xC3
CONSTANTS = {0xC0: None, 0xC2: False, TRUE: True}
NUMBERS = {0xCA + at: f">{letter}" for at, letter in enumerate("fdBHIQbhiq")}

# A marker's family, and the length that it implies or the layout of the one that follows it.
# Within a family, shorter forms come first.
MARKERS: dict[int, tuple[str, int | str]] = {
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("list", length) for length in range(16)},
    **{0xA0 + length: ("text", length) for length in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    **{
        first + at: (family, f">{letter}")
        for family, first, letters in (
            ("bytes", 0xC4, "BHI"),
            ("extension", 0xC7, "BHI"),
            ("text", 0xD9, "BHI"),
            ("list", 0xDC, "HI"),
            ("map", 0xDE, "HI"),
        )
        for at, letter in enumerate(letters)
    },
}


class ChunkIndex:
    """Where the bytes of one array lie in a file, given the offset and size of each chunk."""

    def __init__(self, chunks: Sequence[tuple[int, int]]) -> None:
        self._chunks = chunks
        self._starts = [0, *itertools.accumulate(nbytes for _, nbytes in chunks)]

    def split(self, offset: int, nbytes: int) -> Iterator[tuple[int, slice]]:
        """Cut a range of the array at chunk ends. Yield each part's file offset and slice of it."""
        done = 0
        while done < nbytes:
            at = bisect.bisect_right(self._starts, offset + done) - 1
            end = min(self._starts[at + 1] - offset, nbytes)
            yield self._chunks[at][0] + offset + done - self._starts[at], slice(done, end)
            done = end
