"""The first byte of each msgpack value, and the words that Flax adds. Lengths are big-endian.

Specification: https://github.com/msgpack/msgpack/blob/master/spec.md
"""

from __future__ import annotations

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
