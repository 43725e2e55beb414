"""Parses the header, then the entries into spools, and mirrors a symmetric matrix's half."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from dltensor.arrays.base import Array, Grid, Scratch
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import read_span
from dltensor.arrays.views import Transposed
from dltensor.formats.base import Contents, Input
from dltensor.formats.shared.text import parsing
from dltensor.formats.shared.text.parsing import Spool, has_overflow, load_rows
from dltensor.formats.shared.text.printing import COMPLEX128, UINT64
from dltensor.kernels.numbers import range_of
from dltensor.model.box import Box
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, TruncatedError, UnknownFormatError, UnsupportedError
from dltensor.model.info import Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.limits import Limit
from dltensor.model.storage import COO

# The last two are not NIST's; SciPy reads and writes them.
FIELDS = {
    "real": FLOAT64,
    "integer": INT64,
    "complex": COMPLEX128,
    "pattern": FLOAT64,
    "unsigned-integer": UINT64,
    "double": FLOAT64,
}
_COMMENT_BYTES = Limit("the length of the comments", 16 << 20)
_BANNER = re.compile(r"\s*%%?\s?matrixmarket", re.IGNORECASE)
_WORDS = {
    "object": ("matrix",),
    "layout": ("coordinate", "array"),
    "field": tuple(FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}

_FORTRAN = str.maketrans("Dd\u2212", "ee-")
_COMMENTS = re.compile(r"%.*+(?:\n%.*+)*+")
# How many numbers spell a value, where that is not one.
_VALUE_WORDS = {"pattern": 0, "complex": 2}


class Header(NamedTuple):
    """The banner and sizes. `entries` counts the lines of values, which follow `last_line`."""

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
    is_named = parsing.is_gzip(file) and file.name.lower().endswith(".mtx.gz")
    return is_named or bool(_BANNER.match(parsing.peek(file)))


def read_header(blocks: Iterator[str]) -> tuple[Header, str]:
    """Return the header, and the rest of the block in which it ends."""
    banner, comments, number, length = "", list[str](), 0, 0
    for block in blocks:
        used = 0
        for line in parsing.split(block):
            used, number, text = used + len(line) + 1, number + 1, line.strip()
            if text and not banner:
                if used > len(block) and "%%matrixmarket".startswith(text.lower()):
                    break
                if not (found := _BANNER.match(text)):
                    raise UnknownFormatError(
                        f"not Matrix Market: it starts with {parsing.quote(text)}, "
                        "not %%MatrixMarket"
                    )
                banner = text[found.end() :] + " "
            elif text.startswith("%"):
                comments += filter(None, [text.lstrip("%").strip()])
            elif text:
                is_whole = used <= len(block)
                return _parse(banner, text, "\n".join(comments), number, is_whole), block[used:]
        length += used
        _COMMENT_BYTES.check(length)
    raise TruncatedError("truncated: it ends before the line that gives the matrix's size")


def _parse(banner: str, sizes: str, comments: str, line: int, is_whole: bool) -> Header:
    words = banner.lower().split()
    if len(words) < len(_WORDS):
        raise DamagedError(f"damaged: the first line names no {list(_WORDS)[len(words)]}")
    for word, (what, known) in zip(words, _WORDS.items(), strict=False):
        if word not in known:
            raise UnsupportedError(
                f"the {what} is {parsing.quote(word)}; it must be {', '.join(known)}"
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
        raise DamagedError(f"line {line:,}: {parsing.quote(sizes)} should give {', '.join(wanted)}")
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


class Entries(NamedTuple):
    """A block's values. `positions` has each one's row and column from 0, if it is sparse."""

    positions: NDArray
    values: NDArray


class Parser:
    """Parses a block of entries through numpy, or line by line where that fails, to say why."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._indices = 2 if header.is_sparse else 0
        self._words = _VALUE_WORDS.get(header.field, 1)
        number = header.dtype.name if header.dtype.is_integer else "float64"
        self._record = np.dtype([("at", "i8", (self._indices,)), ("is", number, (self._words,))])

    def parse(self, block: str, first_line: int) -> Entries:
        records = self._parse_bulk(block)
        if records is None:
            numbered = enumerate(parsing.split(block), first_line)
            split = ((number, line.partition("%")[0].split()) for number, line in numbered)
            found = [self._parse_line(number, words) for number, words in split if words]
            records = np.array(found, self._record)
        if not self._words:
            return Entries(records["at"] - 1, np.ones(len(records)))
        values = np.ascontiguousarray(records["is"]).view(self._header.dtype.name)
        return Entries(records["at"] - 1, values.reshape(-1))

    def may_be_truncated(self, line: str) -> bool:
        """Return whether a line that does not parse may be the start of one that does."""
        return len(line.split()) < self._indices + self._words or line[-1] in "+-.eEdDiInNaA"

    def _parse_bulk(self, block: str) -> NDArray | None:
        if "%" in block:
            block = _COMMENTS.sub("", block)
        if not block or block.isspace():
            return np.empty(0, self._record)
        if "D" in block or "d" in block:
            block = block.translate(_FORTRAN)
        records = load_rows(parsing.split(block), self._record)
        if records is None or has_overflow(records["is"], block):
            return None
        records = records.reshape(-1)
        at = records["at"]
        is_inside = not at.size or (at.min() > 0 and (at <= self._header.shape).all())
        return records if is_inside else None

    def _parse_line(self, line: int, words: list[str]) -> tuple[list[float], list[float]]:
        header, wanted = self._header, self._indices + self._words
        if len(words) != wanted:
            raise DamagedError(
                f"line {line:,}, column {min(len(words), wanted) + 1}: an entry of this "
                f"{header.field} matrix is {wanted} numbers, not {len(words):,}"
            )
        numbers = []
        for column, word in enumerate(words):
            try:
                if column < self._indices:
                    what = ("row", "column")[column]
                    numbers.append(_integer(word, 1, header.shape[column], f"a {what}"))
                elif header.dtype.is_integer:
                    numbers.append(_integer(word, *range_of(header.dtype)[:2], "an integer"))
                else:
                    numbers.append(_real(word))
            except DamagedError as error:
                place = f"line {line:,}, column {column + 1}: {parsing.quote(word)}"
                raise DamagedError(f"{place} {error.detail}") from None
        return numbers[: self._indices], numbers[self._indices :]


def _real(word: str) -> float:
    try:
        value = float(word.translate(_FORTRAN).replace("_", "!"))
    except ValueError:
        raise DamagedError("is not a number") from None
    if math.isinf(value) and "inf" not in word.lower():
        raise DamagedError("is too large for float64")
    return value


def _integer(word: str, least: float, most: float, what: str) -> float:
    """Parse an integer in a range. Accept 2.0 and 2e0, since `savetxt` writes indices so."""
    try:
        value = Decimal(word.translate(_FORTRAN).replace("_", "!"))
        if least <= value <= most and value == value.to_integral_value():
            return int(value)
    except InvalidOperation:
        pass
    raise DamagedError(f"is not {what} from {least:,} to {most:,}")


def read(file: Input) -> Contents:
    blocks = parsing.blocks(file)
    header, rest = read_header(blocks)
    entries = _entries(header, itertools.chain([rest], blocks))
    contents = Contents(nameless=True, warnings=file.contents.warnings)
    contents.add((_sparse if header.is_sparse else _dense)(file, header, entries))
    if header.comments:
        contents.add_metadata({"comments": header.comments})
    return contents


def _entries(header: Header, blocks: Iterator[str]) -> Iterator[Entries]:
    parser, line, count = Parser(header), header.last_line + 1, 0
    for block in blocks:
        try:
            found = parser.parse(block, line)
        except DamagedError:
            # A last line with no end is a block of its own. It may be half of an entry.
            left = header.entries - count
            if "\n" in block or not left or (left == 1 and not parser.may_be_truncated(block)):
                raise
            break
        line, count = line + block.count("\n"), count + len(found.values)
        if count > header.entries:
            raise DamagedError(
                f"damaged: it has more than the {header.entries:,} entries "
                f"that line {header.last_line:,} calls for"
            )
        if header.is_skew and header.dtype == INT64 and range_of(INT64).low in found.values:
            raise DamagedError("damaged: it is skew-symmetric, but -2^63 has no negative in int64")
        yield found
    if count < header.entries:
        raise TruncatedError(
            f"truncated: it has {count:,} of the {header.entries:,} entries that line "
            f"{header.last_line:,} calls for; the download or copy may be incomplete"
        )


def _mirrored(header: Header, values: NDArray) -> NDArray:
    if header.is_skew:
        return -values
    return values.conj() if header.symmetry == "hermitian" else values


def _sparse(file: Input, header: Header, blocks: Iterator[Entries]) -> Entry:
    indices, data = Spool(file), Spool(file)
    sides = set[bool]()
    for positions, values in blocks:
        indices.append(positions)
        data.append(values)
        if header.symmetry == "general":
            continue
        is_off = positions[:, 0] != positions[:, 1]
        if header.is_skew and values[~is_off].any():
            raise DamagedError("damaged: it is skew-symmetric, but its diagonal is not zero")
        off = positions[is_off]
        sides.update(np.unique(off[:, 0] > off[:, 1]).tolist())
        if len(sides) > 1:
            raise DamagedError(
                f"it is {header.symmetry} but has entries on both sides of the diagonal, which "
                'mirroring could count twice; if all are there, write "general" in line 1'
            )
        indices.append(off[:, ::-1])
        data.append(_mirrored(header, values[is_off]) + 0)  # the mirror of 0 is not -0
    count = data.size // header.dtype.itemsize
    by_axis = Transposed(indices.array(INT64, (count, 2)))
    return Entry(file.stem, header.shape, data.array(header.dtype, (count,)), COO, by_axis)


def _dense(file: Input, header: Header, blocks: Iterator[Entries]) -> Entry:
    data = Spool(file)
    for _, values in blocks:
        data.append(values)
    if header.symmetry == "general":
        return Entry.dense(file.stem, Transposed(data.array(header.dtype, header.shape[::-1])))
    half = data.array(header.dtype, (header.entries,))
    return Entry.dense(file.stem, _SymmetricArray(header, half))


class _SymmetricArray(Array):
    """A square matrix from its lower half, which is stored column by column."""

    def __init__(self, header: Header, half: Array) -> None:
        super().__init__(header.dtype, header.shape)
        self._header, self._half = header, half

    @property
    def grid(self) -> Grid:
        return Grid(chunk=(256, 256))  # a box costs a read for each of its rows and columns

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        out.fill(0)
        rows, columns = box
        for at, first, values in self._columns(columns, rows, 1, scratch):
            out[at, first:] = _mirrored(self._header, values)
        for at, first, values in self._columns(rows, columns, self._header.is_skew, scratch):
            out[first:, at] = values

    def _columns(
        self, rows: slice, columns: slice, below: int, scratch: Scratch
    ) -> Iterator[tuple[int, int, NDArray]]:
        """Yield each column's values in a box, from `below` rows under the diagonal downward.

        Before the values come their column and first row, counted within the box.
        """
        side, skipped = self.shape[0], self._header.is_skew
        for column in range(columns.start, min(columns.stop, rows.stop - below)):
            first = max(rows.start, column + below)
            row_zero = column * side - column * (column + 1) // 2 - skipped * (column + 1)
            values = read_span(self._half, row_zero + first, row_zero + rows.stop, scratch)
            yield column - columns.start, first - rows.start, values
