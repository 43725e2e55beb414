"""The banner, the comments and the line of sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from dltensor.formats.base import Input
from dltensor.formats.shared.text import lines
from dltensor.formats.shared.text.printing import COMPLEX128, UINT64
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import (
    DamagedError,
    TruncatedError,
    UnknownFormatError,
    UnsupportedError,
)
from dltensor.model.info import Shape, checked_shape, shape_text
from dltensor.model.limits import Limit

# The last two are not NIST's; SciPy reads and writes them.
FIELDS = {
    "real": FLOAT64,
    "integer": INT64,
    "complex": COMPLEX128,
    "pattern": FLOAT64,
    "unsigned-integer": UINT64,
    "double": FLOAT64,
}
_COMMENTS = Limit("the length of the comments", 16 << 20)
_BANNER = re.compile(r"\s*%%?\s?matrixmarket", re.IGNORECASE)
_WORDS = {
    "object": ("matrix",),
    "layout": ("coordinate", "array"),
    "field": tuple(FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


class Header(NamedTuple):
    """`entries` counts the lines of values, which start after line `last_line`."""

    is_sparse: bool
    field: str
    symmetry: str
    shape: Shape
    entries: int
    comments: str
    last_line: int

    @property
    def dtype(self) -> DType:
        return FIELDS[self.field]

    @property
    def is_skew(self) -> bool:
        return self.symmetry == "skew-symmetric"


def recognizes(file: Input) -> bool:
    is_named = lines.is_gzip(file) and file.name.lower().endswith(".mtx.gz")
    return is_named or bool(_BANNER.match(lines.peek(file)))


def read_header(blocks: Iterator[str]) -> tuple[Header, str]:
    """Also gives the rest of the block in which the header ends."""
    banner, comments, number, length = "", list[str](), 0, 0
    for block in blocks:
        used = 0
        for line in lines.split(block):
            used, number, text = used + len(line) + 1, number + 1, line.strip()
            if text and not banner:
                if used > len(block) and "%%matrixmarket".startswith(text.lower()):
                    break
                if not (found := _BANNER.match(text)):
                    raise UnknownFormatError(
                        f"not Matrix Market: it starts with {lines.shown(text)}, not %%MatrixMarket"
                    )
                banner = text[found.end() :] + " "
            elif text.startswith("%"):
                comments += filter(None, [text.lstrip("%").strip()])
            elif text:
                is_whole = used <= len(block)
                return _parse(banner, text, "\n".join(comments), number, is_whole), block[used:]
        length += used
        _COMMENTS.check(length)
    raise TruncatedError("truncated: it ends before the line that gives the matrix's size")


def _parse(banner: str, sizes: str, comments: str, line: int, is_whole: bool) -> Header:
    words = banner.lower().split()
    if len(words) < len(_WORDS):
        raise DamagedError(f"damaged: the first line names no {list(_WORDS)[len(words)]}")
    for word, (what, known) in zip(words, _WORDS.items(), strict=False):
        if word not in known:
            raise UnsupportedError(
                f"the {what} is {lines.shown(word)}; it must be {', '.join(known)}"
            )
    _, layout, field, symmetry = words[:4]
    is_sparse = layout == "coordinate"
    if field == "pattern" and not is_sparse:
        raise DamagedError("damaged: an array cannot be a pattern")
    if field == "unsigned-integer" and symmetry == "skew-symmetric":
        raise DamagedError("damaged: unsigned integers cannot be skew-symmetric")

    counts = sizes.partition("%")[0].split()
    wanted = ("rows", "columns", "entries")[: 2 + is_sparse]
    if len(counts) != len(wanted) or not all(re.fullmatch("[0-9]{1,19}", n) for n in counts):
        if not is_whole and len(counts) < len(wanted):
            raise TruncatedError(f"truncated: it ends within line {line:,}, which gives the size")
        raise DamagedError(f"line {line:,}: {lines.shown(sizes)} should give {', '.join(wanted)}")
    rows, columns = shape = checked_shape(map(int, counts[:2]))
    if symmetry != "general" and rows != columns:
        raise DamagedError(f"damaged: it is {symmetry} but {shape_text(shape)}, not square")
    if is_sparse:
        entries = int(counts[2])
    elif symmetry == "general":
        entries = rows * columns
    else:
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    return Header(is_sparse, field, symmetry, shape, entries, comments, line)
