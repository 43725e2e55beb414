"""Parses the rows, a block at a time: regular blocks in bulk, the others line by line.

The C loops are only shortcuts, and give the same values.

Whether the table is integers is known only at its end. So every value is spooled as float64, and
the integers too large for that are spooled once more, exactly, with their positions.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dltensor.arrays.base import Array
from dltensor.formats.base import Input
from dltensor.formats.builtin.csv import dialect
from dltensor.formats.builtin.csv.columns import EXACT_BELOW, Batch, Columns
from dltensor.formats.builtin.csv.dialect import BLANKS, TEXT, Record, Splitter, kinds_of
from dltensor.formats.builtin.csv.outline import Outline
from dltensor.formats.shared.text import parsing
from dltensor.formats.shared.text.parsing import Spool, has_fraction, has_overflow, load_rows, quote
from dltensor.kernels import native
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, UsageError
from dltensor.model.info import Other
from dltensor.model.lazy import NDArray, np
from dltensor.model.limits import Limit
from dltensor.model.units import pluralize

_NARROW = 6  # the most columns for which a block is parsed as one long line
_CHARS_PER_PIECE = 1 << 10
_FRACTION, _OTHER = 1, 2  # as in kernels/_text.h

_MOST_NOTES, _GAPS_AT_ONCE, _WORDS_TRIED = 20, 1 << 16, 4
_TOTALS = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)
_ANY_TOTALS = re.compile(rf"\0(?i:{_TOTALS.pattern})\0")

_OPEN_ROW = Limit("the length of a row with line breaks in its cells", 4 << 20)
# Quotes, and letters that are not in 1e3, nan or infinity. Labels put one near a block's start.
_NOT_PLAIN, _HEAD_CHARS = re.compile(r'(?i)["b-dghj-mo-su-xz]'), 256
_LONG_INTEGER = re.compile(r"(?<![\d.])\d{16,}(?![\d.eE])")


class MixedRows(NamedTuple):
    """Rows of plain numbers, but for `cells`, which belong at `positions` in the flat `values`.

    `has_fraction` tells, for each column, whether one of its plain numbers is not an integer.
    """

    values: NDArray
    has_fraction: NDArray
    cells: list[str]
    positions: NDArray


def plain_rows(block: str, delimiter: str, width: int, dtype: Any) -> tuple[NDArray | None, int]:
    """Return the values and the number of lines, or (None, 0) unless all are plain numbers."""
    if native.chosen() != "numpy" and delimiter.isascii():
        from dltensor.kernels import _native

        rows = np.empty((min(block.count("\n"), len(block) // width) + 1, width))
        if (count := _native.parse_rows(block, delimiter, width, rows)) > 0:
            return rows[:count], count
    if width <= _NARROW and block.endswith("\n"):
        # numpy is quicker on one long line than on many short ones, but cannot then count cells.
        full_row = (delimiter * (width - 1) + "\n").encode()
        marks = block.encode().translate(None, bytes(range(256)).translate(None, full_row))
        count = len(marks) // width
        if marks == full_row * count:
            values = load_rows([block[:-1].replace("\n", delimiter)], dtype, delimiter)
            if values is not None and values.size == count * width:
                return values.reshape(count, width), count
    lines = parsing.split(block)
    values = load_rows(lines, dtype, None if delimiter == BLANKS else delimiter)
    # numpy skips empty lines, which in one column are cells.
    if values is None or values.shape[1] != width or (width == 1 and len(values) != len(lines)):
        return None, 0
    return values, len(lines)


def mixed_rows(block: str, delimiter: str, width: int, decimal: str | None) -> MixedRows | None:
    """Parse in C, or return None unless each line is a full row that `Splitter` would cut alike.

    While `decimal` is unknown, no number with a mark is plain.
    """
    if native.chosen() == "numpy" or not delimiter.isascii() or not block:
        return None
    from dltensor.kernels import _native

    room = len(block) + 1  # a cell takes at least its delimiter; unused pages cost nothing
    values, kinds = np.empty(room), np.empty(room, np.uint8)
    others = np.empty(len(block) * (1 if block.isascii() else 4) + 1, np.uint8)
    mark = ord(decimal) if decimal else -1
    rows, nbytes = _native.parse_cells(block, delimiter, mark, width, values, kinds, others)
    if rows <= 0:
        return None
    text = "\0" + str(others[:nbytes].data, "utf-8")
    if delimiter == BLANKS:  # a run of them is one delimiter
        if re.search(r"\0\0|[\t-\r\x1c-\x1f]", text):
            return None
    elif '"' in block and ("\0 " in text or '" ' in block):
        return None  # blanks beside quotes are dropped
    kinds = kinds[: rows * width]
    return MixedRows(
        values[: rows * width],
        (kinds == _FRACTION).reshape(rows, width).any(axis=0),
        text.split("\0")[1:-1],
        np.flatnonzero(kinds == _OTHER),
    )


class RowFilter:
    """Picks the table's rows from its records, and lists the records that it leaves out.

    Totals, prose and the empty lines of a one-column table are held back until another row follows.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._repeat = outline.header if TEXT in kinds_of(outline.header) else None
        self._words = [word for word in outline.header if dialect.kind_of(word) == TEXT][
            :_WORDS_TRIED
        ]
        self._gaps = 0
        self._totals: Record | None = None
        self._notes: list[Record] = []
        # For each kind of row that is skipped, the line of the first and their number.
        self._skipped: dict[str, tuple[int, int]] = {}
        self.count = 0

    @property
    def has_pending(self) -> bool:
        return bool(self._gaps or self._notes or self._totals)

    def rows(self, records: list[Record]) -> Iterator[list[Record]]:
        """Yield the rows among `records` in batches, each row fitted to the table's width."""
        batch, width = list[Record](), self._outline.width
        for record in records:
            line, cells = record
            if len(cells) != width or not cells[-1].strip() or cells == self._repeat:
                if not (fitted := self._fit_to_width(line, cells)):
                    continue
                record = line, fitted
            if self._notes:
                raise self._width_error(*self._notes[0])
            if self._totals:
                batch.append(self._totals)
                self._totals = None
            if width > 1 and self.count and _TOTALS.fullmatch(cells[0]):
                self._totals = record
                continue
            while self._gaps:
                count = min(self._gaps, _GAPS_AT_ONCE)
                batch += [(line, [""])] * count
                self._gaps -= count
                if len(batch) >= _GAPS_AT_ONCE:
                    yield batch
                    batch = []
            batch.append(record)
            self.count += 1
        if batch:
            yield batch

    def are_ordinary(self, cells: list[str], positions: NDArray) -> bool:
        """Return whether `rows` would surely pass some full rows unchanged.

        `cells` are only those that are not plain numbers, and `positions` are their flat indices.
        """
        width = self._outline.width
        if width == 1:
            return all(map(str.strip, cells)) and not self._may_repeat(cells)
        labels = itertools.compress(cells, (positions % width == 0).tobytes())
        if self._may_repeat(cells) or _ANY_TOTALS.search("\0".join(["", *labels, ""])):
            return False
        runs = np.flatnonzero(positions[width - 1 :] - positions[: 1 - width] == width - 1)
        for first in runs[positions[runs] % width == 0].tolist():  # the rows with no plain number
            filled = any(map(str.strip, cells[first + 1 : first + width]))
            if not filled and not (self._outline.is_labelled and cells[first].strip()):
                return False
        return True

    def _may_repeat(self, cells: list[str]) -> bool:
        return bool(self._repeat) and all(word in cells for word in self._words)

    def comment(self, record: Record) -> None:
        """List a comment that may have been meant as a row, such as `# of users,30,40`."""
        line, cells = record
        if len(cells) == self._outline.width > 1 and not kinds_of(cells[1:]).strip(dialect.NUMBERS):
            self._skip(line, "comment that looks like a row; quote its first cell if it is one")

    def others(self) -> list[Other]:
        found = [
            Other(f"line {line}", what if count == 1 else f"{what}, and {count - 1:,} more")
            for what, (line, count) in self._skipped.items()
        ]
        if self._totals:
            found.append(Other(f"line {self._totals[0]}", "last row, of totals"))
        for line, cells in self._notes:
            found.append(Other(f"line {line}", f"text below the table: {quote(' '.join(cells))}"))
        return found

    def _fit_to_width(self, line: int, cells: list[str]) -> list[str] | None:
        """Return the cells padded or cut to the table's width, or None if they are not a row."""
        width, filled = self._outline.width, len(cells)
        while filled and not cells[filled - 1].strip():
            filled -= 1
        if not filled:
            has_begun = bool(self.count or self._outline.header)
            if width == 1:
                self._gaps += has_begun
            elif len(cells) > 1:
                self._skip(line, "row of empty cells")
            return None
        if self._repeat and cells[:width] == self._repeat:
            self._skip(line, "repeat of the headings")
            return None
        fits = self._outline.least <= len(cells) and filled <= width
        if self._is_note(cells[:filled], fits) and len(self._notes) < _MOST_NOTES:
            self._notes.append((line, cells[:filled]))
            return None
        if not fits:
            raise self._width_error(*(self._notes[0] if self._notes else (line, cells)))
        return (cells + [""] * (width - len(cells)))[:width]

    def _is_note(self, cells: list[str], fits: bool) -> bool:
        """Return whether it is prose, as `Source: the survey` is. A lone label is a cut-off row."""
        if fits and (self._outline.is_labelled or len(cells) > 1 or self._outline.width == 1):
            return False
        is_prose = re.search(r"[^\W\d]{2}[:\s]", " ".join(cells).strip())
        kinds = kinds_of(cells)
        is_row = self._outline.is_labelled and kinds.strip(TEXT)
        return bool(is_prose) and kinds[0] == TEXT and not is_row

    def _skip(self, line: int, what: str) -> None:
        first, count = self._skipped.get(what, (line, 0))
        self._skipped[what] = first, count + 1

    def _width_error(self, line: int, cells: list[str]) -> DamagedError:
        width = self._outline.width
        return DamagedError(
            f"line {line:,}, column {min(len(cells), width) + 1:,}: the row has "
            f"{pluralize(len(cells), 'cell')} where the table has {width:,}"
        )


class Body:
    def __init__(self, file: Input, delimiter: str, outline: Outline) -> None:
        self._file, self._width, self._line = file, outline.width, outline.first_line
        self._splitter = Splitter(delimiter, outline.width if outline.is_labelled else 0)
        self._unfinished: list[str] = []
        self._values, self._large = Spool(file), Spool(file)
        # For each block, the number of its rows and of its large integers.
        self._blocks: list[tuple[int, int]] = []
        self.decimal = file.options.decimal
        self.filter = RowFilter(outline)
        self.columns = Columns(outline.width, outline.header)

    def take(self, block: str) -> None:
        """Take whole lines. A few comments are cut out, so that the rest can be parsed in bulk."""
        # While the decimal mark is open, all the cells of a block have a say in it.
        is_settled = self.decimal or (self._splitter.delimiter == "," and '"' not in block)
        pieces = dialect.around_comments(block) if is_settled else [block]
        for piece in pieces if len(pieces) * _CHARS_PER_PIECE < len(block) else [block]:
            self._take(piece)

    def _take(self, block: str) -> None:
        is_between_rows = not self._unfinished and not self.filter.has_pending
        if is_between_rows and (self._take_plain(block) or self._take_mixed(block)):
            return
        lines = self._unfinished + parsing.split(block)
        records, self._unfinished = self._splitter.records(lines, self._line, self.filter.comment)
        for batch in self.filter.rows(records):
            self._take_records(batch)
        self._line += len(lines) - len(self._unfinished)
        _OPEN_ROW.check(sum(map(len, self._unfinished)))

    def end(self) -> None:
        if self._unfinished:
            raise DamagedError(f"line {self._line:,}: a quoted cell is never closed")

    def array(self, kept: NDArray, dtype: DType) -> Array:
        shape = (self.columns.rows, int(kept.sum()))
        if dtype == FLOAT64 and kept.all():
            return self._values.array(dtype, shape)
        final, first, first_large = Spool(self._file), 0, 0
        for rows, count in self._blocks:
            values = self._values.array(FLOAT64, (rows, self._width), first).read_all()
            large = self._large.array(INT64, (count, 2), first_large).read_all()
            first, first_large = first + values.size, first_large + large.size
            if dtype != FLOAT64:
                values = np.where(np.abs(values) < EXACT_BELOW, values, 0).astype(np.int64)
                values.reshape(-1)[large[:, 0]] = large[:, 1]
            final.append(values[:, kept] if not kept.all() else values)
        self._values.close()
        return final.array(dtype, shape)

    def _store(self, values: NDArray, large: list[tuple[int, int]]) -> None:
        self.columns.count_rows(values)
        self._values.append(values)
        self._large.append(np.array(large, np.uint64))
        self._blocks.append((len(values), len(large)))

    def _take_plain(self, block: str) -> bool:
        """Store the block and return True, if it is only full rows of plainly spelled numbers."""
        delimiter = self._splitter.delimiter
        if not block.isascii() or not block.lstrip() or _NOT_PLAIN.search(block, 0, _HEAD_CHARS):
            return False
        shows_point = self.decimal is None and "." in block
        if self.decimal == delimiter or (shows_point and delimiter == ";"):
            return False
        if self.decimal == ",":
            block = block.translate(dialect.SWAP_MARKS)
        is_float = has_fraction(block)
        dtype = np.float64 if is_float or "-0" in block else np.int64
        values, line_count = plain_rows(block, delimiter, self._width, dtype)
        if values is None:
            return False
        values = values.astype(np.float64, copy=False)
        is_large = (np.abs(values) >= EXACT_BELOW).any()
        if is_large and (has_overflow(values, block) or _LONG_INTEGER.search(block)):
            return False
        self.decimal = "." if shows_point else self.decimal
        self.columns.is_float |= is_float
        self.filter.count += len(values)
        self._line += line_count
        self._store(values, [])
        return True

    def _take_mixed(self, block: str) -> bool:
        """Store the block and return True, if it is only full rows, whatever their cells."""
        if dialect.has_comments(block):
            return False
        mixed = mixed_rows(block, self._splitter.delimiter, self._width, self.decimal)
        if mixed is None or not self.filter.are_ordinary(mixed.cells, mixed.positions):
            return False
        values, large = mixed.values.reshape(-1, self._width), list[tuple[int, int]]()
        if mixed.cells:
            lines = range(self._line, self._line + len(values))
            mixed.values[mixed.positions], large = self._parse(mixed.cells, mixed.positions, lines)
        self.columns.is_float |= mixed.has_fraction
        self.filter.count += len(values)
        self._line += len(values)
        self._store(values, large)
        return True

    def _take_records(self, records: list[Record]) -> None:
        cells = list(itertools.chain.from_iterable(cells for _, cells in records))
        values, large = self._parse(cells, np.arange(len(cells)), [line for line, _ in records])
        self._store(values.reshape(-1, self._width), large)

    def _parse(
        self, cells: list[str], positions: NDArray, line_numbers: Sequence[int]
    ) -> tuple[NDArray, list[tuple[int, int]]]:
        batch = Batch(cells, positions, line_numbers, self.columns)
        if self.decimal is None:
            mark = dialect.decimal_mark(cells, self._splitter.delimiter)
            if isinstance(mark, int):
                raise UsageError(
                    f"{batch.cell(mark)} may have a decimal mark or a thousands mark, and no cell "
                    "near it shows which; pass --decimal . or --decimal ,"
                )
            self.decimal = mark
        return batch.parse(self.decimal == ",")
